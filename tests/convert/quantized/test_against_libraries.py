"""Layers that each format's own library wrote and decoded. make_samples.py remakes them."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import nspeed
from nspeed.convert.config import Config
from nspeed.convert.quantized.methods import quantization_method
from nspeed.convert.readers.torch_file import _lazy
from support.weights.packing import file_weights, replace_layers

with np.load(Path(__file__).with_name("samples.npz")) as archive:
    SAMPLES = {name: data.tobytes() for name, data in archive.items()}
LAYERS = ("model.layers.0.self_attn.k_proj", "model.layers.0.self_attn.v_proj")
ROPE_ORDER = np.arange(32).reshape(2, 2, 8).swapaxes(1, 2).ravel()


def sample(name):
    data = SAMPLES[name]
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    parts = safetensors.torch.load(data)
    return json.loads(header["__metadata__"]["config"]), parts, parts.pop("decoded")


@pytest.mark.parametrize("name", SAMPLES)
def test_imported_weights_equal_what_the_library_decodes(llama, name):
    settings, parts, decoded = sample(name)
    if settings:
        path = nspeed.convert_model(replace_layers(llama, dict.fromkeys(LAYERS, parts), settings))
    else:
        torch.save({f"{layer}.{part}": one for layer in LAYERS for part, one in parts.items()}, "state.pt")
        path = nspeed.convert_model(llama, low_precision_checkpoint="state.pt")
    values, formats = file_weights(path)
    assert set(formats) == {"blk.0.attn_k.weight", "blk.0.attn_v.weight"}
    # The libraries round the product of code and scale to 16 bits.
    keys, plain = (torch.from_numpy(values[tensor]).to(decoded.dtype) for tensor in sorted(formats))
    torch.testing.assert_close(plain, decoded, rtol=0, atol=0)
    torch.testing.assert_close(keys, decoded[ROPE_ORDER], rtol=0, atol=0)


def test_nf4_runs_on_the_int8_kernels_only_if_asked(llama):
    settings, parts, _ = sample("bitsandbytes.nf4-double")
    replace_layers(llama, {LAYERS[1]: parts}, settings)
    name, paths = "blk.0.attn_v.weight", [nspeed.convert_model(llama, compute_dtype=kind) for kind in ("auto", "int8")]
    assert [path.name for path in paths] == [f"tiny-bitsandbytes-nf4-g64{end}.gguf" for end in ("", "-compute_int8")]
    (exact, exact_formats), (fast, fast_formats) = map(file_weights, paths)
    assert (exact_formats[name].compute, fast_formats[name].compute) == ("f32", "int8")
    assert 0 < np.abs(fast[name] - exact[name]).max() <= np.abs(exact[name]).max() / 254
    with nspeed.load(paths[0], threads=1) as first, nspeed.load(paths[1], threads=1) as second:
        expected = first.logits([5, 6, 7])
        assert np.linalg.norm(second.logits([5, 6, 7]) - expected) < 0.02 * np.linalg.norm(expected)


def test_fp8_is_refused_int8_compute(llama):
    settings, parts, _ = sample("compressed_tensors.fp8-tensor")
    with pytest.raises(nspeed.Error, match="int8 cannot hold fp8"):
        nspeed.convert_model(replace_layers(llama, {LAYERS[1]: parts}, settings), compute_dtype="int8")


@pytest.mark.parametrize("name", [name for name in SAMPLES if name.endswith(("gemm", "double", "asym", "int4-g16"))])
def test_a_tensor_that_is_cut_short_is_noticed(name):

    settings, parts, _ = sample(name)
    method = quantization_method(Config({"quantization_config": settings}, "config.json"))
    for part in parts:
        tensors = {f"layer.{key}": _lazy(one[1:] if key == part else one) for key, one in parts.items()}
        try:
            method.unpack(tensors)
        except nspeed.Error as error:
            assert "layer" in str(error)
        else:  # Binding then refuses the shape.
            assert tensors["layer.weight"].shape != (32, 64), part
