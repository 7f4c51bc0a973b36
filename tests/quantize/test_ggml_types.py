"""The ggml types that we write, read by the gguf package. tests/llama_cpp has llama.cpp itself read them."""

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nspeed
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import save_model
from nspeed.formats.source import ModelSource, Tensor
from nspeed.formats.weights.ggml_blocks import BLOCK_FORMATS, from_codes
from support.conversion import TOKENS
from support.models.checkpoints import tiny_checkpoint
from support.models.encoder_decoders import write_t5
from support.weights.ggml_data import random_blocks, to_codes
from support.weights.quantizing import (
    GGML_TYPES,
    decoded,
    quantize_matrix,
    relative_error,
    stored_tensors,
    stored_types,
)

NOISE = np.random.default_rng(0).standard_t(5, (64, 512)).astype(np.float32) / 20


@pytest.mark.parametrize("name", BLOCK_FORMATS)
@given(seed=st.integers(0, 2**32), rows=st.integers(1, 3))
def test_packing_is_the_inverse_of_unpacking(name, seed, rows):
    data = random_blocks(name, rows, 512, seed)
    np.testing.assert_array_equal(from_codes(name, to_codes(name, data, 512)), data)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_the_simple_types_have_the_bytes_of_the_gguf_package(out, name):
    ties = np.random.default_rng(1).integers(-254, 255, NOISE.shape).astype(np.float32) / 16
    matrix = np.vstack([NOISE, ties, NOISE.round(1), abs(NOISE) + 1])
    matrix[matrix == 0] = 0  # NumPy leaves open which of 0 and -0 is the minimum.
    stored = stored_tensors(quantize_matrix(out, matrix, precision=name))["inner.weight"]
    np.testing.assert_array_equal(stored.data, gguf.quantize(matrix, gguf.GGMLQuantizationType[name]))


@pytest.mark.parametrize(
    ("name", "rival", "share"),
    [("iq4_nl", "Q4_0", 0.9), ("q4_k", "Q4_1", 1), ("q5_k", "Q5_1", 1), ("q6_k", "Q5_0", 0.5)],
)
def test_the_searched_types_beat_the_simple_ones(out, name, rival, share):
    """The gguf package cannot write these. Q4_K and Q5_K have fewer bits than their rivals, and Q6_K one more."""
    kind = gguf.GGMLQuantizationType[rival]
    simple = relative_error(gguf.dequantize(gguf.quantize(NOISE, kind), kind), NOISE)
    assert relative_error(decoded(quantize_matrix(out, NOISE, precision=name)), NOISE) < share * simple


@pytest.mark.parametrize("name", [*GGML_TYPES, "q4_k_m"])
def test_logits_match_a_float_model_of_the_decoded_values(wide_f32, out, name):
    nspeed.quantize_model(wide_f32, out, precision=name, method="rtn")
    with ModelFile(wide_f32) as file:
        values = {tensor: decoded(out, tensor) for tensor in file.weights}
        tensors = {tensor: Tensor(x.shape, lambda start, stop, x=x: x[start:stop]) for tensor, x in values.items()}
        save_model(out.with_name("float.gguf"), ModelSource(file.source().metadata, tensors), {})
    with nspeed.load(out, threads=1) as model, nspeed.load(out.with_name("float.gguf"), threads=1) as simulation:
        assert relative_error(model.logits(TOKENS), simulation.logits(TOKENS)) < 0.05


@pytest.mark.parametrize("name", GGML_TYPES)
def test_the_head_is_q6_k_or_finer_and_nothing_is_in_our_own_formats(wide_f32, out, name):
    types = stored_types(nspeed.quantize_model(wide_f32, out, precision=name, method="rtn"))
    assert types.pop("output.weight") == ("Q8_0" if name == "q8_0" else "Q6_K")
    assert types == {tensor: "F32" if "norm" in tensor else name.upper() for tensor in types}
    fields = gguf.GGUFReader(out).fields
    assert name.upper() in gguf.LlamaFileType(fields["general.file_type"].contents()).name
    assert fields["general.quantization_version"].contents() == gguf.GGML_QUANT_VERSION


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "q4_0"),
        ({"weight_dtype": "int4", "group_size": 32, "scale_dtype": "fp16", "compute_dtype": "int8"}, "q4_0"),
        ({"alg": "asym"}, "q4_1"),
        ({"weight_dtype": "int8"}, "q8_0"),
        ({"alg": "asym", "group_size": 256}, "q4_k"),
        ({"weight_dtype": "int6"}, "q6_k"),
    ],
)
def test_use_ggml_picks_the_type_that_the_flags_describe(wide_f32, out, options, name):
    by_flags = nspeed.quantize_model(wide_f32, out, use_ggml=True, method="rtn", **options).read_bytes()
    assert nspeed.quantize_model(wide_f32, out, precision=name, method="rtn").read_bytes() == by_flags


@pytest.mark.parametrize(
    ("name", "columns", "taken"),
    [("q4_k", 576, "Q5_0"), ("q5_k", 576, "Q5_1"), ("q6_k", 576, "Q8_0"), ("q4_k", 72, "F16"), ("q4_0", 72, "F16")],
)
def test_rows_that_are_not_whole_blocks_get_a_finer_type_with_a_note(out, caplog, name, columns, taken):
    caplog.set_level("INFO", "nspeed")
    matrix = NOISE.reshape(-1)[: 32 * columns].reshape(32, columns)
    assert stored_types(quantize_matrix(out, matrix, precision=name))["inner.weight"] == taken
    assert f"Rows of {columns} values are not whole {name.upper()} blocks" in caplog.text
    assert relative_error(decoded(out), matrix) < 0.07


def test_q4_k_m_gives_more_bits_to_the_layers_that_llama_cpp_favours(tmp_path, out):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 8, "head_dim": 8}
    types = stored_types(
        nspeed.quantize_model(tiny_checkpoint(tmp_path / "model", **sizes), out, precision="q4_k_m", method="rtn")
    )
    favoured = {f"blk.{layer}.{kind}.weight" for layer in (0, 3, 6, 7) for kind in ("attn_v", "ffn_down")}
    assert {name for name, kind in types.items() if kind == "Q6_K"} == favoured | {"output.weight"}


def test_q4_k_m_counts_the_layers_of_an_encoder_and_of_its_decoder_apart(tmp_path, out):
    write_t5(tmp_path / "model", d_model=256, d_ff=256, d_kv=8, num_layers=8, num_decoder_layers=2)
    types = stored_types(nspeed.quantize_model(tmp_path / "model", out, precision="q4_k_m", method="rtn", threads=1))
    encoder = {f"enc.blk.{layer}.{kind}.weight" for layer in (0, 3, 6, 7) for kind in ("attn_v", "ffn_down")}
    decoder = {f"dec.blk.1.{kind}.weight" for kind in ("attn_v", "cross_attn_v", "ffn_down")}
    assert {name for name, kind in types.items() if kind == "Q6_K"} == encoder | decoder | {"token_embd.weight"}
