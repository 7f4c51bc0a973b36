"""A model with experts whose matrices have the ggml types that we only read, against one of their values."""

import numpy as np
import pytest

import nspeed
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import save_model
from nspeed.formats.source import ModelSource, Tensor
from nspeed.formats.weights.sharding import Rows, load_shards
from nspeed.runtime.lowering import NativeWeights
from support.kernels import ISAS, run_op
from support.models.checkpoints import tiny_checkpoint
from support.models.family_cases import TOKENS
from support.weights.ggml_data import LOW_BIT, NEWEST, with_random_blocks

TYPES = [*LOW_BIT, *NEWEST]


@pytest.fixture(scope="module")
def f32_file(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 2, "num_experts_per_tok": 2}
    folder = tiny_checkpoint(tmp_path_factory.mktemp("experts"), "mixtral", **sizes, num_hidden_layers=1)
    return nspeed.convert_model(folder, folder / "f32.gguf")


def both_files(f32_file, folder, names):
    values = with_random_blocks(f32_file, folder / "blocks.gguf", names)
    tensors = {name: Tensor(one.shape, lambda start, stop, one=one: one[start:stop]) for name, one in values.items()}
    with ModelFile(f32_file) as file:
        save_model(folder / "floats.gguf", ModelSource(file.metadata, tensors), {})
    return folder / "blocks.gguf", folder / "floats.gguf", values


def logits(path, **options):
    with nspeed.load(path, **{"threads": 1} | options) as model:
        return model.logits(TOKENS)


@pytest.mark.parametrize("name", TYPES)
def test_it_runs_as_its_values_do_with_the_same_bits_in_any_chunks(f32_file, tmp_path, name):
    blocks, floats, _ = both_files(f32_file, tmp_path, [name])
    found, expected = logits(blocks), logits(floats)
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
    for options in ({"prompt_chunk": 1}, {"prompt_chunk": 5, "threads": 2}):
        np.testing.assert_array_equal(logits(blocks, **options), found)


@pytest.mark.parametrize("name", TYPES)
def test_a_rank_s_shard_of_a_stack_has_its_rows(f32_file, tmp_path, name):
    stack, runs = "blk.0.ffn_up_exps.weight", (range(8, 29), range(264, 285))
    values = with_random_blocks(f32_file, tmp_path / "blocks.gguf", [name])[stack].reshape(-1, 256)
    with ModelFile(tmp_path / "blocks.gguf") as file:
        shard = NativeWeights(load_shards(file.weights, {"w": Rows(stack, runs, (2, 21, 256))}, 1)).matrix("w")
    rows = run_op(ISAS[0], lambda program, _, out: program.embed(shard, True, out), [np.zeros((42, 1))], 256)
    np.testing.assert_allclose(rows, values[np.concatenate(runs)], rtol=3e-7)


@pytest.mark.parametrize("name", TYPES)
def test_an_onnx_export_has_the_same_values(f32_file, tmp_path, name):
    blocks, floats, _ = both_files(f32_file, tmp_path, [name])
    exported = nspeed.export_onnx(blocks, tmp_path / "onnx", compute_dtype="fp32")
    np.testing.assert_allclose(logits(exported), logits(floats, memory_dtype="f32"), rtol=0, atol=2e-4)
