"""Quantized weights keep their values. The oracle is the native engine on an f32 file of the decoded weights."""

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import to_array

import nspeed
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import QuantizedTensor, matrix_roles, save_model
from nspeed.formats.source import ModelSource
from nspeed.formats.weights.codes import Codes
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import Tiled
from nspeed.runtime.runner import SequenceInput
from support.models.checkpoints import tiny_checkpoint
from support.models.family_cases import TOKENS, all_cases


def assert_same_logits(path, folder):
    """Returns the export's graph."""
    with ModelFile(path) as file:
        save_model(folder / "decoded.gguf", file.source(), {})
    exported = nspeed.export_onnx(path, folder / "onnx", compute_dtype="fp32")
    with nspeed.load(folder / "decoded.gguf", threads=1) as ours, nspeed.load(exported, threads=1) as theirs:
        np.testing.assert_allclose(theirs.logits(TOKENS), ours.logits(TOKENS), rtol=0, atol=2e-4)
    return onnx.load(exported).graph


def ops(graph):
    return [node.op_type for node in graph.node]


@pytest.fixture(scope="module")
def wide_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    tiny_checkpoint(folder, hidden_size=256, intermediate_size=256, num_hidden_layers=1, tie_word_embeddings=True)
    return nspeed.convert_model(folder, folder / "model.gguf")


@pytest.mark.parametrize("name", ["llama", "opt", "gpt_neox", "mixtral"])
def test_int4_has_the_same_weights(name, tmp_path):
    next(case for case in all_cases() if case.name == name).prepare(tmp_path)
    path = nspeed.quantize_model(tmp_path, tmp_path / "int4.gguf", group_size=32, method="rtn", threads=1)
    graph = assert_same_logits(path, tmp_path)
    tensors = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    checked = 0
    with ModelFile(path) as file:
        for node in graph.node:
            if node.op_type == "MatMulNBits" and (weight := file.weights.get(node.input[1])):
                packed, bits = tensors[node.input[1]].astype(np.float32), weight.format.bits
                codes = packed if bits == 8 else np.stack([packed % 16, packed // 16], axis=3)
                values = (codes.reshape(*packed.shape[:2], -1) - 2 ** (bits - 1)) * tensors[node.input[2]][..., None]
                np.testing.assert_array_equal(values.reshape(len(values), -1)[:, : weight.shape[1]], weight.read())
                checked += bits == 4
    assert checked >= 4


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_dtype": "int4"},
        {"weight_dtype": "int4", "alg": "asym", "group_size": 32, "override": {"token_embd*": "int4"}},
        {"weight_dtype": "int8"},
        {"weight_dtype": "int8", "alg": "asym", "group_size": 16},
        {"weight_dtype": "int3", "group_size": 256, "override": {"token_embd*": "int3"}},
        {"weight_dtype": "int5", "alg": "asym", "group_size": -1},
        {"weight_dtype": "fp4"},
        {"weight_dtype": "nf4"},
        {"weight_dtype": "tcq4", "group_size": -1, "override": {"token_embd*": "tcq5"}},
    ],
    ids=lambda settings: "-".join(map(str, list(settings.values())[:3])),
)
def test_our_formats_become_matmul_nbits(settings, tied_file, tmp_path):
    graph = assert_same_logits(
        nspeed.quantize_model(tied_file, tmp_path / "q.gguf", method="rtn", threads=1, **settings), tmp_path
    )
    assert ops(graph).count("MatMulNBits") == 15
    assert sum(tensor.name == "token_embd.weight" for tensor in graph.initializer) == 1


@pytest.mark.parametrize("precision", ["q4_0", "q4_1", "q5_0", "q8_0", "q4_k_m"])
def test_ggml_blocks_become_matmul_nbits(precision, wide_file, tmp_path):
    path = nspeed.quantize_model(wide_file, tmp_path / "q.gguf", precision=precision, method="rtn", threads=1)
    assert ops(assert_same_logits(path, tmp_path)).count("MatMulNBits") == 8


@pytest.mark.parametrize("weight_dtype", ["fp8", "fp8_e5m2"])
def test_uneven_values_become_floats_with_a_warning(weight_dtype, tied_file, tmp_path, caplog):
    path = nspeed.quantize_model(tied_file, tmp_path / "q.gguf", weight_dtype=weight_dtype, method="rtn", threads=1)
    assert_same_logits(path, tmp_path)
    assert f"cannot hold {weight_dtype}" in caplog.text
    assert "--weight_dtype int8" in caplog.text


def test_the_default_file_keeps_its_values_and_the_export_says_how_to_keep_its_size(wide_file, tmp_path, caplog):
    path = nspeed.quantize_model(wide_file, tmp_path / "q.gguf", threads=1, calib_iters=2, calib_len=32)
    with ModelFile(path) as file:
        assert any(weight.transform and weight.format.name == "tcq4" for weight in file.weights.values())
    assert ops(assert_same_logits(path, tmp_path)).count("MatMulNBits") == 8
    assert "holds tcq4 in 8 bits" in caplog.text
    assert "--method gptq" in caplog.text


@pytest.mark.parametrize("outtype", ["f16", "bf16"])
def test_short_floats_keep_their_size(outtype, tied_file, tmp_path):
    graph = assert_same_logits(nspeed.convert_model(tied_file.parent, tmp_path / "h.gguf", outtype=outtype), tmp_path)
    assert next(len(one.raw_data) for one in graph.initializer if one.name == "token_embd.weight") == 320 * 72 * 2


@pytest.mark.parametrize("offset", ["zero_point", "float"])
def test_input_transforms_and_offsets_reach_products_and_the_tied_embedding(offset, wide_file, tmp_path):
    rng = np.random.default_rng(0)
    transform = InputTransform(rng.permutation(256), rng.uniform(0.5, 2, 256), 64)

    def quantized(shape):
        scales = rng.uniform(0.005, 0.015, (shape[0], 8)).astype(np.float16)
        # A zero point of 16 does not fit four bits. GPTQ's first format can give it.
        offsets = scales * -7 if offset == "float" else rng.choice([0, 7, 8, 9, 16], scales.shape).astype(np.uint8)
        codes = rng.integers(0, 16, shape, np.uint8)
        form = Tiled("int4", 4, 32, offset=offset)
        return QuantizedTensor.of(shape, form, lambda a, b: Codes(codes[a:b], scales[a:b], offsets[a:b]), transform)

    with ModelFile(wide_file) as file:
        source = file.source()
        changed = {name: quantized(source.tensors[name].shape) for name in matrix_roles(source)}
        save_model(tmp_path / "q.gguf", ModelSource(source.metadata, {**source.tensors, **changed}), {})
    assert ops(assert_same_logits(tmp_path / "q.gguf", tmp_path)).count("MatMulNBits") == 8


@pytest.mark.parametrize("compute_dtype", ["int8", "fp32"])
def test_products_follow_the_files_compute_type_and_the_head_keeps_its_precision(compute_dtype, tied_file, tmp_path):
    path = nspeed.quantize_model(tied_file, tmp_path / "q.gguf", compute_dtype=compute_dtype, method="rtn", threads=1)
    exported = nspeed.export_onnx(path, tmp_path / "onnx")
    products = [node for node in onnx.load(exported).graph.node if node.op_type == "MatMulNBits"]
    asked = [any(one.name == "accuracy_level" for one in node.attribute) for node in products]
    assert asked == [compute_dtype == "int8"] * 15
    with nspeed.load(path, threads=1) as ours, nspeed.load(exported, threads=1) as theirs, ModelFile(path) as file:
        hidden = np.empty((len(TOKENS), 72), np.float32)
        logits = theirs.engine.step([SequenceInput(theirs.engine.new_sequence(), TOKENS, len(TOKENS))], hidden=hidden)
        np.testing.assert_allclose(logits, hidden @ file.weights["token_embd.weight"].read().T, rtol=0, atol=5e-4)
        assert np.corrcoef(logits.ravel(), ours.logits(TOKENS).ravel())[0, 1] > 0.99
