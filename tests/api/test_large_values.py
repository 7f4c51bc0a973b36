"""A model that was trained in bf16 may have weights, keys and values far outside the range of f16."""

import shutil

import numpy as np
import pytest
import torch

import nspeed
from support.models.checkpoints import reference_logits, reference_model, tiny_checkpoint
from support.weights.quantizing import formats_of, relative_error

TOKENS = np.random.default_rng(0).integers(1, 250, 40).tolist()
FACTOR = 2.0**26
CALIBRATED = {"calib_iters": 2, "calib_len": 32}


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("ordinary"), dtype="bfloat16")


@pytest.fixture(scope="module")
def extreme(ordinary, tmp_path_factory):
    """The same function: K and V are huge, and Q and the output projection make up for it."""
    folder = shutil.copytree(ordinary, tmp_path_factory.mktemp("extreme") / "model")
    model = reference_model(ordinary)
    for attention in (layer.self_attn for layer in model.model.layers):
        for large, small in ((attention.k_proj, attention.q_proj), (attention.v_proj, attention.o_proj)):
            large.weight.data *= FACTOR
            small.weight.data /= FACTOR
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def expected(extreme):
    return reference_logits(extreme, TOKENS)


def logits(path):
    with nspeed.load(path, threads=1) as model:
        return model.logits(TOKENS)


def test_the_default_cache_gives_the_logits_of_transformers(extreme, expected, tmp_path):
    with nspeed.load(nspeed.convert_model(extreme, tmp_path / "a.gguf", outtype="bf16")) as model:
        assert model.engine.memory_dtype == "f16"
        found = model.logits(TOKENS)
        assert relative_error(found, expected) < 2e-3
        parent = model.engine.new_sequence()
        model.engine.extend(parent, TOKENS[:20])
        np.testing.assert_array_equal(model.engine.extend(parent.fork(), TOKENS[20:]), found[-1:])


@pytest.mark.parametrize(
    "options",
    [
        {"method": "rtn"},
        CALIBRATED,
        {"weight_dtype": "int8", "compute_dtype": "fp32", "scale_dtype": "fp8"},
        {"method": "gptq", **CALIBRATED},
        {"method": "best", **CALIBRATED},
        {"method": "smoothquant", "alpha": "auto", **CALIBRATED},
    ],
    ids=["rtn", "auto", "fp8 scales", "gptq", "best", "smoothquant"],
)
def test_every_method_loses_no_more_than_on_the_ordinary_model(ordinary, extreme, expected, tmp_path, options):
    recipe = tmp_path / "recipe.json"
    usual = nspeed.quantize_model(ordinary, tmp_path / "usual.gguf", threads=1, **options)
    path = nspeed.quantize_model(extreme, tmp_path / "a.gguf", threads=1, save_recipe=recipe, **options)
    assert relative_error(logits(path), expected) < 1.3 * relative_error(logits(usual), expected)
    assert formats_of(path)["blk.0.ffn_up"].scale == formats_of(usual)["blk.0.ffn_up"].scale
    again = nspeed.quantize_model(extreme, tmp_path / "again.gguf", threads=1, recipe=recipe)
    assert again.read_bytes() == path.read_bytes()


@pytest.mark.parametrize("method", ["rtn", "auto", "gptq", "best", "smoothquant"])
def test_every_method_refuses_fp16_scales_that_were_named(extreme, tmp_path, method):
    options = {} if method == "rtn" else CALIBRATED
    with pytest.raises(nspeed.ModelFileError, match=r"blk\.0\.attn_.* fp16 scales. Leave scale_dtype out"):
        nspeed.quantize_model(extreme, tmp_path / "a.gguf", scale_dtype="fp16", method=method, threads=1, **options)
    assert not list(tmp_path.iterdir())


def test_an_export_gives_the_logits_of_transformers(extreme, expected, tmp_path):
    from nspeed.tools.onnx.export import export_onnx

    path = nspeed.convert_model(extreme, tmp_path / "a.gguf", outtype="bf16")
    assert relative_error(logits(export_onnx(path, tmp_path / "onnx")), expected) < 1e-4
