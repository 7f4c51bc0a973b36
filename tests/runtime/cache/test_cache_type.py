"""The 8-bit cache is the default only where it loses little beside what the weights have lost."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import nspeed
from nspeed.runtime.runner import SequenceInput
from support.models.checkpoints import SIZES, TRAINING_TEXT, tiny_checkpoint
from support.models.gated_delta import write_next, write_text

WIDE_HEADS = SIZES["llama"] | {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
TOKENS = np.random.default_rng(0).integers(0, 320, 300).tolist()


def quantized(folder, weight_dtype="int4"):
    return nspeed.quantize_model(folder, folder / f"{weight_dtype}.gguf", weight_dtype=weight_dtype, method="rtn")


def default_type(path):
    with nspeed.load(path, threads=1) as model:
        return model.engine.memory_dtype


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), **WIDE_HEADS)


@pytest.mark.parametrize(
    ("weight_dtype", "expected"), [("int3", "int8_rotated"), ("int4", "int8_rotated"), ("int5", "f16"), ("bf16", "f16")]
)
def test_it_goes_with_narrow_weights(llama, weight_dtype, expected):
    assert default_type(quantized(llama, weight_dtype)) == expected


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", WIDE_HEADS | {"head_dim": 32}),
        ("llama", WIDE_HEADS | {"head_dim": 80}),
        ("llama", WIDE_HEADS | {"head_dim": 100}),
        ("llama", WIDE_HEADS | {"attention_bias": True}),
        ("gptj", {"n_embd": 128, "n_layer": 2, "n_head": 2, "rotary_dim": 16}),
        ("granite", WIDE_HEADS | {"attention_multiplier": 1.0}),
    ],
    ids=["small heads", "small rotation", "no rotation", "biased keys", "LayerNorm", "unscaled scores"],
)
def test_layers_whose_scores_may_blur_keep_f16(tmp_path, model_type, config):
    assert default_type(quantized(tiny_checkpoint(tmp_path, model_type, **config))) == "f16"


@pytest.mark.parametrize(("outlier", "expected"), [(3, "int8_rotated"), (100, "f16")])
def test_one_large_weight_in_a_qk_norm_decides(tmp_path, outlier, expected):
    weights = tiny_checkpoint(tmp_path, "qwen3", **WIDE_HEADS) / "model.safetensors"
    tensors = {name: values.copy() for name, values in load_file(weights).items()}
    tensors["model.layers.1.self_attn.k_norm.weight"][7] = outlier
    save_file(tensors, weights)
    assert default_type(quantized(tmp_path)) == expected


@pytest.mark.parametrize(("write", "expected"), [(write_next, "int8_rotated"), (write_text, "f16")])
def test_a_decoder_that_may_get_a_tower_from_another_file_keeps_f16(tmp_path, write, expected):
    """Both have the same layers, and only Qwen3.5's has RoPE for images."""
    assert default_type(quantized(write(tmp_path, head_dim=64))) == expected


def test_a_reference_never_has_it(llama, tmp_path):
    path, text = quantized(llama), tmp_path / "text.txt"
    text.write_text(TRAINING_TEXT)
    options = {"memory_dtype": ["f16", "auto"], "ctx_size": 32, "chunks": 1, "threads": 1}
    fine, coarse = nspeed.perplexity(path, text, reference=path, **options)
    assert coarse.memory_dtype == "int8_rotated"
    assert fine.kl == 0 < coarse.kl


def test_under_it_no_bit_depends_on_steps_threads_or_neighbours(llama):
    path = quantized(llama)
    with nspeed.load(path, threads=1) as model:
        expected = model.logits(TOKENS)
    with nspeed.load(path, threads=3, prompt_chunk=37) as model:
        np.testing.assert_array_equal(model.logits(TOKENS), expected)
        long, short = model.engine.new_sequence(), model.engine.new_sequence()
        model.engine.extend(long, TOKENS[:290])
        model.engine.extend(short, TOKENS[:21])
        inputs = [SequenceInput(long, TOKENS[290:293], 3), SequenceInput(short, TOKENS[21:22], 1)]
        np.testing.assert_array_equal(model.engine.step(inputs), expected[[290, 291, 292, 21]])
