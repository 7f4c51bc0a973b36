"""A token's logits depend on its own sequence alone, bit for bit."""

import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nspeed
from nspeed.formats.model_file import ModelFile
from nspeed.runtime.cache.cache_type import CACHE_TYPES
from nspeed.runtime.engine import Engine
from nspeed.runtime.runner import SequenceInput
from nspeed.utils.system import pinning_order
from support.kernels import ISAS
from support.models.checkpoints import reference_logits

TOKENS = np.random.default_rng(0).integers(0, 320, 300).tolist()


@pytest.mark.parametrize("isa", ISAS)
def test_every_instruction_set_matches_transformers(checkpoint, f32_file, monkeypatch, isa):
    monkeypatch.setenv("NSPEED_ISA", isa)
    with nspeed.load(f32_file) as model:
        assert model.engine.isa == isa
        np.testing.assert_allclose(model.logits(TOKENS), reference_logits(checkpoint, TOKENS), atol=2e-4)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("file", ["f32_file", "int4_file"])
def test_threads_and_prompt_chunks_change_no_bit(request, monkeypatch, isa, file):
    monkeypatch.setenv("NSPEED_ISA", isa)
    path = request.getfixturevalue(file)
    expected = nspeed.load(path, threads=1).logits(TOKENS)
    for threads, chunk in [(2, 512), (1, 1), (2, 1), (3, 7), (2, 32), (16, 100)]:
        np.testing.assert_array_equal(nspeed.load(path, threads=threads, prompt_chunk=chunk).logits(TOKENS), expected)


def test_other_sequences_in_a_ragged_step_change_no_bit(int4_file):
    model = nspeed.load(int4_file)
    engine, rng = model.engine, np.random.default_rng(1)
    prompts = [TOKENS[start:] for start in (0, 20, 150, 297)]
    alone = [model.logits(prompt) for prompt in prompts]
    sequences = [engine.new_sequence() for _ in prompts]
    while busy := [i for i, prompt in enumerate(prompts) if sequences[i].length < len(prompt)]:
        inputs, expected = [], []
        for i in busy:
            start = sequences[i].length
            stop = min(start + int(rng.choice([1, 1, 5, 40])), len(prompts[i]))
            wanted = int(rng.integers(0, stop - start + 1))
            inputs.append(SequenceInput(sequences[i], prompts[i][start:stop], wanted))
            expected.append(alone[i][stop - wanted : stop])
        np.testing.assert_array_equal(engine.step(inputs), np.concatenate(expected))


@pytest.mark.parametrize("shared", [5, 32, 70])
def test_forks_share_pages_and_then_go_their_own_ways(model, shared):
    engine = model.engine
    parent = engine.new_sequence()
    engine.extend(parent, TOKENS[:shared])
    before = engine.pages.pages_in_use
    children = [parent.fork(), parent.fork()]
    assert engine.pages.pages_in_use == before
    endings = [[1, 2], [3, 4], [5, 6]]
    found = engine.step([SequenceInput(one, ending) for one, ending in zip([parent, *children], endings, strict=True)])
    np.testing.assert_array_equal(found, [model.logits(TOKENS[:shared] + ending)[-1] for ending in endings])
    for sequence in (parent, *children):
        sequence.release()
    assert engine.pages.pages_in_use == 0


def test_a_truncated_fork_forgets_its_tail_and_spares_its_parent(model):
    engine = model.engine
    parent = engine.new_sequence()
    engine.extend(parent, TOKENS[:100])
    child = parent.fork()
    child.truncate(40)
    np.testing.assert_array_equal(engine.extend(child, [7]), model.logits([*TOKENS[:40], 7])[-1:])
    np.testing.assert_array_equal(engine.extend(parent, [8]), model.logits([*TOKENS[:100], 8])[-1:])


def test_the_cache_is_f32_for_f32_models_and_f16_for_small_heads(f32_file, int4_file):
    full, half = nspeed.load(f32_file), nspeed.load(f32_file, memory_dtype="F16")
    exponents = 32 * 2 * 2 * 2  # A byte for each token, layer, KV head, and key or value.
    assert (half.engine.pages.program.page_bytes - exponents) * 2 == full.engine.pages.program.page_bytes
    assert 0 < np.abs(half.logits(TOKENS) - full.logits(TOKENS)).max() < 0.05
    assert nspeed.load(int4_file).engine.memory_dtype == "f16"


def test_calls_from_several_threads(model):
    prompts = [TOKENS[start : start + 60] for start in range(8)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(model.logits, prompts)), [model.logits(one) for one in prompts])


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_process_runs_without_its_parents_threads(f32_file):
    model = nspeed.load(f32_file, threads=3)
    expected = model.logits(TOKENS[:20])

    def child():
        assert np.array_equal(model.logits(TOKENS[:20]), expected)
        model.close()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 320], "320 is outside the model's vocabulary"),
        ([-1], "-1 is outside"),
        ([2**70], "is outside"),
        ([1.5], "whole numbers"),
        ([[1, 2]], "flat list"),
        ("text", "list of token ids"),
        ([], "empty"),
        ([1] * 513, "513 tokens, and the context holds 512"),
    ],
)
def test_bad_token_ids(model, ids, message):
    with pytest.raises(nspeed.InputError, match=message):
        model.logits(ids)
    assert model.engine.pages.pages_in_use == 0


@pytest.mark.parametrize(
    "options", [{"threads": 0}, {"threads": 1.5}, {"prompt_chunk": 0}, {"context_length": 0}, {"context_length": 513}]
)
def test_bad_options(f32_file, options):
    with pytest.raises(nspeed.OptionError):
        nspeed.load(f32_file, **options)


def test_a_sequence_takes_part_in_a_step_once(model):
    sequence = model.engine.new_sequence()
    with pytest.raises(nspeed.InputError, match="only once"):
        model.engine.step([SequenceInput(sequence, [1]), SequenceInput(sequence, [2])])


def test_a_closed_model_says_so(model):
    model.close()
    with pytest.raises(nspeed.Error, match="closed"):
        model.logits([1])


def test_hidden_states_and_given_embeddings_match_transformers(checkpoint, model):
    import torch
    from transformers import AutoModelForCausalLM

    engine = model.engine
    rows = np.random.default_rng(3).normal(size=(9, engine.embedding_size)).astype(np.float32)
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(checkpoint)
        expected = reference(inputs_embeds=torch.tensor(rows)[None], output_hidden_states=True)
    hidden = np.empty((3, engine.hidden_size), np.float32)
    inputs = [
        SequenceInput(engine.new_sequence(), TOKENS[:4]),
        SequenceInput(engine.new_sequence(), [0] * 9, 2, embeddings=rows),
    ]
    logits = engine.step(inputs, hidden=hidden)
    np.testing.assert_array_equal(logits[0], model.logits(TOKENS[:4])[-1])
    np.testing.assert_allclose(logits[1:], expected.logits[0, -2:], atol=2e-4)
    np.testing.assert_allclose(hidden[1:], expected.hidden_states[-1][0, -2:], atol=2e-4)


@pytest.mark.parametrize("memory_dtype", CACHE_TYPES)
@pytest.mark.parametrize("tokens", [1, 16, 17, 31])
def test_copying_part_of_a_page_keeps_its_first_tokens(f32_file, memory_dtype, tokens):
    with ModelFile(f32_file) as file:
        engine = Engine(file, memory_dtype=memory_dtype)
    source, target = engine.new_sequence(), engine.new_sequence()
    engine.extend(source, TOKENS[:tokens])
    engine.extend(target, TOKENS[100 : 100 + tokens])
    engine.pages.program.copy_page(source.block_table[0], target.block_table[0], tokens)
    np.testing.assert_array_equal(engine.extend(target, [5]), engine.extend(source, [5]))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins threads and places memory")
def test_pinned_threads_and_interleaved_weights(int4_file):
    def affinities():
        return {int(task.name): os.sched_getaffinity(int(task.name)) for task in Path("/proc/self/task").iterdir()}

    expected = nspeed.load(int4_file).logits(TOKENS[:9])
    before = affinities()
    with ModelFile(int4_file) as file:
        engine = Engine(file, threads=3, pin_threads=True, numa="interleave")
    np.testing.assert_array_equal(engine.extend(engine.new_sequence(), TOKENS[:9], 9), expected)
    order, after = pinning_order(), affinities()
    assert [cpus for task, cpus in sorted(after.items()) if task not in before] == [
        {order[i % len(order)]} for i in (1, 2)
    ]
    assert after[os.getpid()] == before[os.getpid()]
    if (numa_maps := Path("/proc/self/numa_maps")).exists():
        assert "interleave" in numa_maps.read_text()
