"""A model with experts whose matrices have the ggml types that we only read, against one of their values."""

import numpy as np
import pytest

import nspeed
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import save_model
from nspeed.formats.source import ModelSource, Tensor
from nspeed.formats.weights.sharding import Rows, load_shards
from nspeed.runtime.lowering import NativeWeights
from support import rank_jobs
from support.commands import ns_ok
from support.kernels import ISAS, run_op
from support.models.checkpoints import tiny_checkpoint
from support.models.family_cases import TOKENS
from support.ranks import job_on_ranks
from support.weights.ggml_data import LOW_BIT, NEWEST, with_random_blocks

TYPES = [*LOW_BIT, *NEWEST, "MXFP4"]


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


def test_ranks_give_the_bits_of_one_process(f32_file, tmp_path):
    files = {first: tmp_path / f"{first}.gguf" for first in (0, 7)}
    for first, path in files.items():
        with_random_blocks(f32_file, path, TYPES[first:])
    split, alone = job_on_ranks(2, tmp_path, rank_jobs.observe, files, TOKENS)[0], rank_jobs.observe(files, TOKENS)[0]
    for first in files:
        assert split[first][0] == 2
        np.testing.assert_array_equal(split[first][1], alone[first][1])


def test_inspection_names_the_types(f32_file, tmp_path):
    with_random_blocks(f32_file, tmp_path / "blocks.gguf", TYPES[6:])
    printed = ns_ok("inspect", tmp_path / "blocks.gguf").stdout
    assert [name for name in TYPES if name.lower() in printed] == TYPES[6:]


@pytest.mark.parametrize("name", TYPES)
def test_an_onnx_export_has_the_same_values(f32_file, tmp_path, name):
    blocks, floats, _ = both_files(f32_file, tmp_path, [name])
    exported = nspeed.export_onnx(blocks, tmp_path / "onnx", compute_dtype="fp32")
    np.testing.assert_allclose(logits(exported), logits(floats, memory_dtype="f32"), rtol=0, atol=2e-4)
