"""Stacks of experts in MXFP4, against transformers' decoder."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import nspeed
from nspeed.convert.config import Config
from nspeed.convert.quantized.methods import quantization_method
from nspeed.convert.readers.safetensors_file import read_safetensors
from nspeed.convert.tensors import rows_of_each
from support.conversion import edit_config, edited_tensors

SETTINGS = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def random_stack(name, experts, inputs, outputs, exponents=(120, 124)):
    """The stored tensors, and their values as a float checkpoint has them: [experts, inputs, outputs]."""
    rng = np.random.default_rng(list(name.encode()))
    blocks = torch.from_numpy(rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8))
    scales = torch.from_numpy(rng.integers(*exponents, blocks.shape[:3], np.uint8))
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def pack_experts(folder):
    """Gives a gpt-oss checkpoint experts in MXFP4, and returns a copy that has their values as floats."""
    floats = shutil.copytree(folder, folder.with_name("floats"))
    with edited_tensors(folder) as tensors, edited_tensors(floats) as decoded:
        for name in [name for name in tensors if name.endswith("_proj")]:
            stored, decoded[name] = random_stack(name, *tensors.pop(name).shape)
            tensors |= stored
    edit_config(folder, quantization_config=SETTINGS)
    return floats


def unpacked(folder, stored):
    save_file(stored, folder / "model.safetensors")
    tensors = read_safetensors(folder / "model.safetensors")
    quantization_method(Config({"quantization_config": SETTINGS}, "config.json")).unpack(tensors)
    return tensors


@pytest.mark.parametrize("first", [0, 1])
def test_any_run_of_interleaved_rows_has_its_values(tmp_path, first):
    stored, values = random_stack("w", 3, 96, 10, exponents=(1, 250))
    half = rows_of_each(3, first, 5, step=2)(unpacked(tmp_path, stored)["w.weight"])
    expected = values[..., first::2].transpose(1, 2).numpy()
    np.testing.assert_array_equal(half.read(), expected)
    for start, stop in ((0, 1), (4, 6), (3, 15)):
        np.testing.assert_array_equal(half.matrix().rows(start, stop), expected.reshape(15, 96)[start:stop])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scales: {}, "it lacks scales"),
        (lambda scales: {"w_scales": scales[:, :5].clone()}, r"scales \[3, 5, 3\]"),
        (lambda scales: {"w_scales": scales.float()}, "its scales has type F32"),
        (lambda scales: {"w_scales": scales | 255}, "its scales hold NaN"),
    ],
)
def test_wrong_scales_are_named(tmp_path, change, message):
    stored, _ = random_stack("w", 3, 96, 10)
    stored.update(change(stored.pop("w_scales")))
    with pytest.raises(nspeed.Error, match=f"layer w cannot be read.*{message}"):
        unpacked(tmp_path, stored)["w.weight"].read()
