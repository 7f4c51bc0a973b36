"""Tiny checkpoints in the layouts of models that are published quantized, against transformers on their values."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from convert.models.cases import gemma4
from convert.quantized.test_float_codes import NVFP4, PER_TENSOR, logits, nvfp4, per_tensor, quantized
from convert.quantized.test_mxfp4 import pack_experts

import nspeed
from nspeed.api.load import open_model_file
from nspeed.quantize.options import USUAL_WINDOWS
from support.commands import ns_ok
from support.conversion import TOKENS, edit_config, edited_tensors
from support.models.family_cases import all_cases
from support.weights.packing import file_weights

CASES = {case.name: case for case in all_cases()}


def assert_keeps_codes(folder, case, floats, label, count):
    path = nspeed.convert_model(folder, folder.with_name("exact.gguf"), compute_dtype="fp32")
    assert [form.label for form in file_weights(path)[1].values()] == [label] * count
    expected = case.oracle(floats).logits(TOKENS)
    np.testing.assert_allclose(logits(path), expected, rtol=0, atol=2e-4)
    return expected


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tiny").mkdir()
    return tmp_path / "tiny"


@pytest.fixture
def gpt_oss_floats(folder):
    """Leaves a checkpoint in MXFP4 in `folder`."""
    CASES["gpt_oss"].prepare(folder)
    return pack_experts(folder)


def test_gpt_oss_keeps_its_mxfp4_experts_and_runs_them_on_the_int8_kernels(folder, gpt_oss_floats):
    expected = assert_keeps_codes(folder, CASES["gpt_oss"], gpt_oss_floats, "mxfp4 g32", 6)
    path = nspeed.convert_model(folder, folder.with_name("default.gguf"))
    assert {form.compute for form in file_weights(path)[1].values()} == {"int8"}
    # Rounded activations send a few tokens to another expert.
    assert 0 < np.median(np.linalg.norm(logits(path) - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.03


def test_running_gpt_oss_by_name_advises_no_flag_of_another_program(folder, gpt_oss_floats, monkeypatch):
    monkeypatch.setenv("NSPEED_CACHE", str(folder.with_name("cache")))
    notes = ns_ok("pull", folder).stderr
    assert ("llama.cpp" in notes, " --" in notes) == (False, False)


def experts_of(path):
    with open_model_file(path) as file:
        stacks = {name: one for name, one in file.source().tensors.items() if name.endswith("_exps.weight")}
        return {name: one.read() for name, one in stacks.items()}


FEW_TOKENS = {"calib_iters": 2, "calib_len": 32}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "rtn"},
        {"weight_dtype": "int8"},
        {"precision": "q4_k_m", **FEW_TOKENS},
        {"target_size": "1MB", **FEW_TOKENS},
        *({"method": method, **FEW_TOKENS} for method in ("gptq", "smoothquant")),
    ],
    ids=lambda options: str(next(iter(options.values()), "default")),
)
def test_quantizing_gpt_oss_keeps_its_experts_and_rounds_the_rest(folder, gpt_oss_floats, options, monkeypatch, caplog):
    monkeypatch.setitem(USUAL_WINDOWS, "auto", 2)
    recipe = folder.with_name("recipe.json")
    path = nspeed.quantize_model(folder, folder.with_name("small.gguf"), threads=1, save_recipe=recipe, **options)
    published = experts_of(nspeed.convert_model(gpt_oss_floats, folder.with_name("f32.gguf")))
    assert len(published) == 6
    np.testing.assert_equal(experts_of(path), published)
    types = {one.name: one.tensor_type.name for one in gguf.GGUFReader(path).tensors}
    assert {types[name] for name in published} == {"MXFP4" if "precision" in options else "I8"}
    assert types["blk.0.attn_q.weight"] not in ("F32", "F16")
    assert "another format" not in caplog.text
    again = nspeed.quantize_model(folder, folder.with_name("again.gguf"), threads=1, recipe=recipe)
    np.testing.assert_array_equal(logits(again), logits(path))


@pytest.mark.parametrize("options", [{"method": "rtn"}, {"method": "gptq", **FEW_TOKENS}], ids=["rtn", "gptq"])
def test_the_rest_of_gpt_oss_is_rounded_as_beside_experts_of_floats(folder, gpt_oss_floats, options):
    ours, expected = (
        nspeed.quantize_model(one, one.with_suffix(".gguf"), threads=1, compute_dtype="fp32", override=rule, **options)
        for one, rule in ((folder, None), (gpt_oss_floats, {"*_exps": "f32"}))
    )
    np.testing.assert_allclose(logits(ours), logits(expected), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "rtn", "weight_dtype": "int3"},
        {"method": "rtn", "override": {"*_exps": "int5"}},
        {"method": "auto", **FEW_TOKENS},
    ],
)
def test_options_for_other_bits_quantize_gpt_oss_as_its_floats(folder, gpt_oss_floats, options, caplog):
    if options["method"] == "auto":
        usual = nspeed.quantize_model(folder, folder.with_name("usual.gguf"), method="rtn")
        options = options | {"target_size": usual.stat().st_size - 30_000}
    ours, expected = (
        nspeed.quantize_model(one, one.with_suffix(".gguf"), threads=1, **options) for one in (folder, gpt_oss_floats)
    )
    np.testing.assert_equal(experts_of(ours), experts_of(expected))
    assert caplog.text.count("6 matrices were published as MXFP4") == 1


def test_gemma_4_has_its_experts_one_by_one_in_nvfp4(folder):
    case = gemma4.case("gemma4", "a4b", gemma4.A4B)
    case.prepare(folder)
    floats = shutil.copytree(folder, folder.with_name("floats"))
    with edited_tensors(folder) as tensors, edited_tensors(floats) as decoded:
        stacks = [name for name in tensors if ".experts." in name]
        for name in stacks:
            start, roles = name.rsplit(".", 1)[0], ("gate", "up") if "gate_up" in name else ("down",)
            for expert, matrix in enumerate(tensors.pop(name)):
                parts, values = zip(*map(nvfp4, matrix.chunk(len(roles))), strict=True)
                decoded[name][expert] = torch.cat(values)
                for role, one in zip(roles, parts, strict=True):
                    tensors |= {f"{start}.{expert}.{role}_proj.{part}": tensor for part, tensor in one.items()}
        for name in [name for name in tensors if name.endswith(("k_proj.weight", "v_proj.weight"))]:
            tensors[name.replace("weight", f"{name[-13]}_scale")] = torch.tensor(0.1)
    four_bits = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
    group = {"input_activations": four_bits, "weights": four_bits, "targets": ["Linear"]}
    cache = {"dynamic": False, "num_bits": 8, "type": "float"}
    edit_config(folder, quantization_config=NVFP4 | {"config_groups": {"group_0": group}, "kv_cache_scheme": cache})
    assert stacks
    assert_keeps_codes(folder, case, floats, "nvfp4 g16", len(stacks) // 2 * 3)


def test_devstral_has_fp8_text_layers_inside_its_wrapper(folder):
    CASES["mistral3"].prepare(folder)
    settings = PER_TENSOR | {"dequantize": False, "modules_to_not_convert": ["model.vision_tower", "lm_head"]}
    floats = quantized(folder, per_tensor, settings, within="language_model")
    assert_keeps_codes(folder, CASES["mistral3"], floats, "fp8 per-channel", 14)
