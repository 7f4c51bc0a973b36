"""What tests/convert/models does not reach: damaged checkpoints with experts, and the layouts of llama.cpp's files."""

import numpy as np
import pytest
from convert.models.cases.experts import CASES

import nspeed
from nspeed import ir
from nspeed.convert import open_checkpoint
from nspeed.convert.tensors import constant
from nspeed.formats.save import save_model
from nspeed.formats.source import ModelSource
from support.conversion import TOKENS, edit_config, edited_tensors


def prepare(folder, name):
    return next(case for case in CASES if case.name == name).prepare(folder)


def foreign_logits(folder, metadata, tensors):
    """Those of a file without our graph."""
    kept = {key: value for key, value in metadata.items() if key != ir.GRAPH_KEY}
    save_model(folder / "foreign.gguf", ModelSource(kept, tensors), {})
    with nspeed.load(folder / "foreign.gguf", threads=1) as model:
        return model.logits(TOKENS)


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("mixtral", "model.layers.1.block_sparse_moe.experts.2.w3.weight"),
        ("deepseek_v3-fp8", "model.layers.1.mlp.experts.0.up_proj.weight_scale_inv"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, name, missing):
    prepare(tmp_path, name)
    with edited_tensors(tmp_path) as tensors:
        del tensors[missing]
    with pytest.raises(nspeed.Error, match=missing):
        open_checkpoint(tmp_path)


def test_fp8_codes_are_not_read_without_their_scales(tmp_path):
    prepare(tmp_path, "deepseek_v3-fp8")
    edit_config(tmp_path, without=["quantization_config"])
    with pytest.raises(nspeed.Error, match="has type F8_E4M3"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe-fp8"])
def test_a_stack_is_read_in_any_runs_of_rows(tmp_path, name):
    prepare(tmp_path, name)
    stack = open_checkpoint(tmp_path).tensors["blk.1.ffn_up_exps.weight"]
    whole = stack.read().reshape(-1, stack.shape[-1])
    for start, stop in ((0, 1), (17, 39), (35, 200), (len(whole) - 3, len(whole))):
        np.testing.assert_array_equal(stack.matrix().rows(start, stop), whole[start:stop])


def test_an_older_deepseek_file_with_one_matrix_for_keys_and_values(tmp_path):
    expected = prepare(tmp_path, "deepseek_v2").logits(TOKENS)
    source = open_checkpoint(tmp_path)
    tensors = dict(source.tensors)
    for block in range(2):
        keys, values = (tensors.pop(f"blk.{block}.attn_{part}_b.weight").read() for part in "kv")
        joint = np.concatenate([keys.swapaxes(1, 2), values], axis=1)
        tensors[f"blk.{block}.attn_kv_b.weight"] = constant(joint.reshape(-1, joint.shape[2]))
    metadata = {key: value for key, value in source.metadata.items() if not key.endswith(("_mla", "magnitude"))}
    sizes = {"head_count_kv": 4, "key_length": 40, "value_length": 24}
    metadata |= {f"deepseek2.attention.{key}": value for key, value in sizes.items()}
    np.testing.assert_allclose(foreign_logits(tmp_path, metadata, tensors), expected, rtol=0, atol=1e-4)


def test_a_file_with_joint_gate_and_up_and_a_block_for_later_tokens(tmp_path):
    expected = prepare(tmp_path, "deepseek_v3").logits(TOKENS)
    source = open_checkpoint(tmp_path)
    tensors = {**source.tensors, "blk.2.nextn.enorm.weight": constant(np.ones(64))}
    halves = [tensors.pop(f"blk.1.ffn_{role}_exps.weight").read() for role in ("gate", "up")]
    tensors["blk.1.ffn_gate_up_exps.weight"] = constant(np.concatenate(halves, axis=1))
    metadata = {**source.metadata, "deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
    np.testing.assert_allclose(foreign_logits(tmp_path, metadata, tensors), expected, rtol=0, atol=1e-4)
    with pytest.raises(nspeed.ModelFileError, match="nextn_predict_layers is 3, and it has 3 blocks"):
        foreign_logits(tmp_path, metadata | {"deepseek2.nextn_predict_layers": 3}, tensors)
