"""Whole checkpoints in fp8 and NVFP4, against transformers running the floats that they stand for."""

import json
import shutil

import numpy as np
import pytest
import torch

import nspeed
from support.conversion import TOKENS, edit_config, edited_tensors
from support.models.checkpoints import SIZES, reference_logits, tiny_checkpoint
from support.weights.packing import file_weights

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
PER_TENSOR = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
EXPERTS = SIZES["llama"] | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def fp8(weight, scale):
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return codes, codes.float() * scale.float()


def per_tensor(weight):
    scale = (weight.abs().max() / 440).bfloat16()
    codes, values = fp8(weight, scale)
    return {"weight": codes, "weight_scale_inv": scale, "activation_scale": torch.tensor(0.1)}, values


def per_row(weight):
    scale = weight.abs().amax(1, keepdim=True) / 440
    codes, values = fp8(weight, scale)
    return {"weight": codes, "weight_scale": scale}, values


def nvfp4(weight):
    groups, overall = weight.reshape(len(weight), -1, 16), weight.abs().max() / 6 / 440
    scale = (groups.abs().amax(-1) / 6 / overall).to(torch.float8_e4m3fn)
    step = (scale.float() * overall)[..., None]
    codes = ((groups / step)[..., None] - E2M1).abs().argmin(-1)
    pairs = codes.reshape(len(weight), -1, 2).to(torch.uint8)
    parts = {"weight": pairs[..., 0] | pairs[..., 1] << 4, "weight_scale": scale, "weight_scale_2": overall}
    return parts | {"input_scale": torch.tensor(0.1)}, (E2M1[codes] * step).reshape(weight.shape)


def quantized(folder, pack, settings, within=""):
    """Quantizes the projections in place, and returns a copy with the floats that they stand for."""
    floats = shutil.copytree(folder, folder.with_name("floats"))
    with edited_tensors(folder) as tensors, edited_tensors(floats) as decoded:
        for name in [name for name in tensors if name.endswith("_proj.weight") and within in name]:
            parts, decoded[name] = pack(tensors[name].float())
            tensors |= {name.removesuffix("weight") + part: one for part, one in parts.items()}
    if settings:
        edit_config(folder, quantization_config=settings)
    return floats


def logits(path):
    with nspeed.load(path, threads=1, memory_dtype="f32") as model:
        return model.logits(TOKENS)


@pytest.mark.parametrize(
    ("model_type", "config"), [("ministral3", SIZES["llama"] | {"head_dim": 16}), ("qwen3_moe", EXPERTS)]
)
@pytest.mark.parametrize(
    ("pack", "settings", "label"),
    [
        (per_tensor, PER_TENSOR, "fp8 per-channel"),
        (per_row, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "fp8 per-channel"),
        (nvfp4, NVFP4, "nvfp4 g16"),
    ],
)
def test_codes_are_kept_and_give_transformers_logits(tmp_path, model_type, config, pack, settings, label):
    folder = tiny_checkpoint(tmp_path / "tiny", model_type, **config)
    floats = quantized(folder, pack, settings)
    path = nspeed.convert_model(folder, tmp_path / "m.gguf", compute_dtype="fp32")
    assert [form.label for form in file_weights(path)[1].values()] == [label] * 14
    np.testing.assert_allclose(logits(path), reference_logits(floats, TOKENS), rtol=0, atol=1e-4)


@pytest.mark.parametrize("compute", ["auto", "int8"])
def test_nvfp4_is_exact_on_the_int8_kernels_and_its_settings_may_lie_beside_the_config(llama, compute):
    floats = quantized(llama, nvfp4, None)
    (llama / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    values, formats = file_weights(path := nspeed.convert_model(llama, compute_dtype=compute))
    assert path.name.startswith("tiny-modelopt-nvfp4-g16")
    assert {form.compute for form in formats.values()} == {"int8"}
    for name, expected in file_weights(nspeed.convert_model(floats))[0].items():
        np.testing.assert_array_equal(values[name], expected)
    expected = reference_logits(floats, TOKENS)
    assert np.linalg.norm(logits(path) - expected) < 0.05 * np.linalg.norm(expected)


def test_fp8_is_quantized_as_the_floats_that_it_stands_for(llama):
    floats = quantized(llama, per_tensor, PER_TENSOR)
    ours, expected = (logits(nspeed.quantize_model(folder, method="rtn")) for folder in (llama, floats))
    np.testing.assert_array_equal(ours, expected)


def test_experts_in_one_tensor_have_a_scale_each(tmp_path):
    folder = tiny_checkpoint(tmp_path / "tiny", "qwen3_moe", **EXPERTS)
    floats = quantized(folder, per_tensor, PER_TENSOR)
    with edited_tensors(folder) as tensors:
        for start in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
            for part, suffix in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
                for name, halves in (("down_proj", ["down"]), ("gate_up_proj", ["gate", "up"])):
                    each = [[tensors.pop(f"{start}.{at}.{half}_proj.{part}") for half in halves] for at in range(4)]
                    joined = [row[0].reshape(1, 1) if suffix else torch.cat(row) for row in each]
                    tensors[f"{start}.{name}{suffix}"] = torch.stack(joined)
        with edited_tensors(floats) as decoded:  # The gate's scale serves both halves.
            for name in [name for name in decoded if ".up_proj." in name]:
                start, expert = name.removesuffix(".up_proj.weight").rsplit(".", 1)
                codes, scale = (tensors[f"{start}.gate_up_proj{end}"][int(expert)] for end in ("", "_scale_inv"))
                decoded[name] = codes[32:].float() * scale.float()
    path = nspeed.convert_model(folder, tmp_path / "m.gguf")
    np.testing.assert_allclose(logits(path), reference_logits(floats, TOKENS), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("pack", "settings", "part", "change", "message"),
    [
        (per_tensor, PER_TENSOR, "weight_scale_inv", lambda scale: torch.ones(2, 2), r"weight_scale_inv \[2, 2\]"),
        (nvfp4, NVFP4, "weight_scale", lambda scale: scale[:, :2].clone(), r"weight_scale \[32, 2\]"),
        (nvfp4, NVFP4, "weight_scale_2", lambda scale: scale / 0, "NaN or infinity"),
    ],
)
def test_a_wrong_scale_is_named(llama, pack, settings, part, change, message):
    quantized(llama, pack, settings)
    with edited_tensors(llama) as tensors:
        name = f"model.layers.0.self_attn.v_proj.{part}"
        tensors[name] = change(tensors[name])
    with pytest.raises(nspeed.Error, match=f"v_proj cannot be read.*{message}"):
        nspeed.convert_model(llama)
