"""llama.cpp reads our files, on random models whose rows are whole blocks of every type."""

import functools

import numpy as np
import pytest

import nspeed
from support.llama_cpp import assert_same_predictions
from support.models.checkpoints import tiny_checkpoint
from support.weights.quantizing import GGML_TYPES, decoded, relative_error, stored_tensors, stored_types

SIZES = {
    "llama": {"hidden_size": 256, "intermediate_size": 512},
    "gpt2": {"n_embd": 256},
    "gpt_neox": {"hidden_size": 256, "intermediate_size": 512},
}


@pytest.fixture(scope="module")
def f32_of(tmp_path_factory):
    @functools.cache
    def make(model_type, **config):
        folder = tiny_checkpoint(tmp_path_factory.mktemp(model_type), model_type, **SIZES[model_type], **config)
        return nspeed.convert_model(folder, folder / "f32.gguf")

    return make


@pytest.mark.parametrize(
    ("model_type", "precision"),
    [
        *(("llama", name) for name in ("f32", "f16", "bf16", *GGML_TYPES, "q4_k_m")),
        *((model_type, name) for model_type in ("gpt2", "gpt_neox") for name in ("f32", "f16", "q4_0", "q4_k_m")),
    ],
)
def test_llama_cpp_gives_our_tokens_and_logits(llama, f32_of, tmp_path, model_type, precision):
    path = f32_of(model_type)
    if precision != "f32":
        path = nspeed.quantize_model(path, tmp_path / "ours.gguf", precision=precision, method="rtn")
    # Each program rounds activations in its own way. Weights that were misread would give a difference above 1.
    most = {"f32": 0.01, "f16": 0.01, "bf16": 0.03}.get(precision, 0.08)
    assert_same_predictions(llama, path, tmp_path, most)


@pytest.mark.parametrize("model_type", SIZES)
def test_q4_k_m_gives_each_tensor_the_type_that_llama_quantize_does(llama, f32_of, tmp_path, model_type):
    f32 = f32_of(model_type, num_hidden_layers=9)
    llama("quantize", f32, tmp_path / "theirs.gguf", "Q4_K_M", 1)
    ours = nspeed.quantize_model(f32, tmp_path / "ours.gguf", precision="q4_k_m", method="rtn")
    assert stored_types(ours) == stored_types(tmp_path / "theirs.gguf")


@pytest.mark.parametrize("model_type", SIZES)
def test_a_q4_k_m_from_llama_quantize_predicts_here_what_it_does_there(llama, f32_of, tmp_path, model_type):
    llama("quantize", f32_of(model_type), tmp_path / "theirs.gguf", "Q4_K_M", 1)
    assert_same_predictions(llama, tmp_path / "theirs.gguf", tmp_path, 0.08)


@pytest.mark.parametrize("precision", GGML_TYPES)
def test_weights_are_as_close_to_the_original_as_llama_quantize_s(llama, f32_of, tmp_path, precision):
    f32, theirs, name = f32_of("llama"), tmp_path / "theirs.gguf", "blk.1.ffn_up.weight"
    llama("quantize", f32, theirs, precision.upper(), 1)
    ours = nspeed.quantize_model(f32, tmp_path / "ours.gguf", precision=precision, method="rtn")
    assert stored_types(ours)[name] == stored_types(theirs)[name]
    if precision.endswith(("_0", "_1")):
        np.testing.assert_array_equal(stored_tensors(ours)[name].data, stored_tensors(theirs)[name].data)
    errors = [relative_error(decoded(path, name), decoded(f32, name)) for path in (ours, theirs)]
    print(f"{precision}: error {errors[0]:.5f}, by llama-quantize {errors[1]:.5f}")
    assert errors[0] <= errors[1]
