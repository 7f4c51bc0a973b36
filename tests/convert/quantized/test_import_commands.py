"""What the commands and neural-speed's class make of a quantized checkpoint, and what they refuse."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import nspeed
from nspeed.compat import Model
from nspeed.convert.config import Config, read_config
from nspeed.convert.quantized.methods import quantization_method
from nspeed.formats.model_file import ModelFile
from support.commands import assert_refused, ns_ok
from support.conversion import edit_config, edited_tensors
from support.weights.packing import file_weights, gptq_layer, gptq_settings, replace_layers, words

LAYER, TENSOR = "model.layers.0.mlp.down_proj", "blk.0.ffn_down.weight"
PARTS, WEIGHTS = gptq_layer((64, 96), np.random.default_rng(0), version=1, symmetric=True, act_order=True)
SETTINGS = gptq_settings(version=1)


@pytest.fixture
def gptq(llama):
    return replace_layers(llama, {LAYER: {**PARTS, "bias": torch.zeros(64)}}, SETTINGS)


def labels(path):
    with ModelFile(path) as file:
        return [file.weights[name].format.label for name in (TENSOR, "output.weight", "output_norm.weight")]


@pytest.mark.parametrize(
    ("flags", "name", "head"),
    [
        ([], "tiny-gptq-int4-g16.gguf", "f16"),
        (["--outtype", "f32"], "tiny-gptq-int4-g16-rest_f32.gguf", "f32"),
        (["--outtype", "INT8"], "tiny-gptq-int4-g16-rest_int8.gguf", "int8 g32 sym"),
    ],
)
def test_the_name_and_the_other_matrices(gptq, flags, name, head):
    assert ns_ok("convert", gptq, *flags).stdout.startswith(f"Wrote {name} ")
    assert labels(name) == ["int4 g16 sym", head, "f32"]
    np.testing.assert_array_equal(file_weights(name)[0][TENSOR], WEIGHTS)


def test_settings_beside_the_config_and_a_file_named_by_the_quantizer(gptq):
    edit_config(gptq, without=["quantization_config"])
    (gptq / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 16}))
    torch.save(load_file(gptq / "model.safetensors"), gptq / "gptq_model-4bit-16g.bin")
    (gptq / "model.safetensors").unlink()
    np.testing.assert_array_equal(file_weights(nspeed.convert_model(gptq))[0][TENSOR], WEIGHTS)
    (gptq / "other.bin").touch()
    assert_refused(["convert", gptq], 1, "several sets of weights")


def test_a_published_config_is_read_from_either_file(shared_data, tmp_path):
    configs = shared_data / "configs"
    assert quantization_method(read_config(configs, configs / "genz-70b-gptq.json")).name == "gptq"
    (tmp_path / "quantize_config.json").write_bytes((configs / "genz-70b-gptq.quantize_config.json").read_bytes())
    assert quantization_method(Config({}, "config.json"), tmp_path).name == "gptq"


def test_nothing_rounds_it_again(gptq):
    assert_refused(["quantize", gptq], 1, "already quantized", "ns-convert")
    assert_refused(["quantize", nspeed.convert_model(gptq)], 1, "already quantized")
    assert_refused(["convert", gptq, "--verify"], 1, "gptq", "without --verify")
    (adapter := Path("adapter")).mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    factors = {"lora_A": torch.ones(2, 96), "lora_B": torch.ones(64, 2)}
    torch.save({f"base_model.model.{LAYER}.{k}.weight": v for k, v in factors.items()}, adapter / "adapter_model.bin")
    assert_refused(["convert", gptq, "--lora", adapter], 1, "adapter cannot be merged")


def test_options_for_quantized_checkpoints_are_refused_for_floats(llama):
    assert_refused(["convert", llama, "--outtype", "int8"], 2, "ns-quantize")
    assert_refused(["convert", llama, "--compute_dtype", "int8"], 2, "ns-quantize")
    assert_refused(["convert", edit_config(llama, quantization_config=SETTINGS)], 1, "no layer is stored")


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("g_idx", lambda groups: groups.clamp(max=4), "g_idx does not put 96 inputs into groups of 16"),
        ("scales", lambda scales: scales / 0, "NaN or infinity"),
        ("qweight", lambda codes: codes.float(), "qweight has type F32"),
        ("qzeros", lambda zeros: zeros.repeat(1, 2), "qzeros [6, 16]"),
        ("bias", lambda bias: bias + 1, "no place"),
    ],
)
def test_a_damaged_layer_is_named(gptq, part, change, message):
    with edited_tensors(gptq) as tensors:
        tensors[f"{LAYER}.{part}"] = change(tensors[f"{LAYER}.{part}"])
    assert_refused(["convert", gptq], 1, LAYER, message)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"quant_method": "aqlm"}, "aqlm"),
        (SETTINGS | {"checkpoint_format": "marlin"}, "marlin"),
        (SETTINGS | {"is_marlin_format": True}, "Marlin"),
        (SETTINGS | {"bits": 5}, "bits to 5"),
        (SETTINGS | {"dynamic": {".*": {"bits": 6}}}, "bits to 6"),
        (SETTINGS | {"pack_dtype": "int16"}, "int16"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "GEMV"),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}, "mx_fp"),
        ({"quant_method": "auto-round", "bits": 4, "packing_format": "auto_round:mlx"}, "auto_round:mlx"),
        ({"quant_method": "auto-round", "bits": 4, "extra_config": {"a": {"data_type": "nv_fp"}}}, "nv_fp"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit"),
        (compressed() | {"format": "mxfp4-pack-quantized"}, "mxfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"a": {"quant_algo": "MXFP8"}},
            },
            "MXFP8",
        ),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed(type="float", num_bits=4), "num_bits to 4"),
    ],
)
def test_an_unsupported_variant_is_named(settings, word):
    with pytest.raises(nspeed.Error, match=word):
        quantization_method(Config({"quantization_config": settings}, "config.json"))


def test_a_whole_state_dict_on_either_command(llama):
    state = load_file(llama / "model.safetensors") | {f"{LAYER}.{part}": one for part, one in PARTS.items()}
    del state[f"{LAYER}.weight"]
    torch.save(state | {"model.norm.weight": torch.full((64,), 2.0)}, "state.pt")
    flags = [llama, "--low-precision-checkpoint", "state.pt"]
    ns_ok("convert", *flags)
    ns_ok("quantize", *flags, "--out_file", "small.gguf")
    for path, head in (("tiny-gptq-int4-g16.gguf", "f16"), ("small.gguf", "int8 g32 sym")):
        values, _ = file_weights(path)
        np.testing.assert_array_equal(values[TENSOR], WEIGHTS)
        assert (values["output_norm.weight"] == 2).all()
        assert labels(path)[1] == head
    assert_refused(["quantize", *flags, "--weight_dtype", "int8"], 2, "--weight_dtype")
    assert_refused(["convert", *flags, "--verify"], 2, "--verify")
    assert_refused(["convert", *flags, "--outfile", "state.pt"], 1, "overwrite the input")
    assert_refused(["convert", llama, flags[1], "missing.pt"], 1, "missing.pt")
    assert_refused(["convert", llama, flags[1], llama / "model.safetensors"], 1, "not a GPTQ state dict")


@pytest.mark.parametrize("lists_groups", [False, True])
def test_a_legacy_state_dict_with_an_activation_order(llama, lists_groups):
    rng = np.random.default_rng(0)
    codes, zeros, order = rng.integers(16, size=(64, 96)), rng.integers(16, size=(64, 3)), rng.permutation(96)
    scales, groups = rng.random((64, 3), np.float32), np.argsort(order) // 32
    parts = {"packed_weight": words(codes, 4), "packed_zp": words(zeros, 4), "scale": scales}
    parts["g_idx"] = groups if lists_groups else order
    torch.save({f"{LAYER}.{part}": torch.from_numpy(array) for part, array in parts.items()}, "state.pt")
    values, _ = file_weights(nspeed.convert_model(llama, low_precision_checkpoint="state.pt"))
    np.testing.assert_array_equal(values[TENSOR], (codes - zeros[:, groups]).astype(np.float32) * scales[:, groups])


@pytest.mark.parametrize("flag", ["use_gptq", "use_awq", "use_autoround"])
def test_neural_speeds_flags_import_it(gptq, float_llama, flag):
    model = Model()
    model.init(gptq, **{flag: True})
    np.testing.assert_array_equal(file_weights(model.bin_file)[0][TENSOR], WEIGHTS)
    assert len(model.generate([[5, 6]], max_new_tokens=2, min_new_tokens=2, threads=1)[0]) == 4
    with pytest.raises(nspeed.Error, match="is not quantized"):
        model.init(float_llama, **{flag: True})


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_the_other_matrices_keep_values_beyond_fp16_scales_in_int8(gptq, size):
    with edited_tensors(gptq) as tensors:
        head = tensors["lm_head.weight"] = tensors["lm_head.weight"].float() * size
    found = file_weights(nspeed.convert_model(gptq, outtype="int8"))[0]["output.weight"]
    np.testing.assert_allclose(found, head.numpy(), atol=float(head.abs().max()) / 127)


def test_another_import_of_the_same_name_keeps_the_first(gptq):
    first = nspeed.convert_model(gptq)
    before = first.read_bytes()
    with edited_tensors(gptq) as tensors:
        tensors["lm_head.weight"] = -tensors["lm_head.weight"]
    assert nspeed.convert_model(gptq).name == "tiny-gptq-int4-g16~2.gguf"
    assert first.read_bytes() == before
