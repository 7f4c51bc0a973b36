"""Work and memory grow no faster than the job. Work is counted in lines of Python, which no other load changes."""

import sys
import tracemalloc

import numpy as np
import pytest

import nspeed
from support.models.checkpoints import tiny_checkpoint

TOKENS = np.random.default_rng(0).integers(3, 320, 2000).tolist()
ENDLESS = {"eos_token_id": []}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    sizes = {"vocab_size": 4000, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    folder = tiny_checkpoint(tmp_path_factory.mktemp("long"), **sizes)
    return nspeed.convert_model(folder, folder / "f32.gguf")


@pytest.fixture
def model(path):
    with nspeed.load(path, threads=1, prefix_cache=False) as loaded:
        yield loaded


def lines_run(function, *args, **options):
    count, before = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function(*args, **options)
    finally:
        sys.settrace(before)
    return count


def peak_bytes(function, *args, **options):
    tracemalloc.start()
    try:
        function(*args, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


JOBS = {
    "new tokens": lambda n: (TOKENS[:5], {"max_new_tokens": 20 * n, "stop_strings": "zzz", "repetition_penalty": 1.1}),
    "prompts": lambda n: ([[token] for token in TOKENS[: 20 * n]], {"max_new_tokens": 2}),
    "batch size": lambda n: ([[token] for token in TOKENS[: 40 * n]], {"max_new_tokens": 1, "batch_size": 40 * n}),
    "beams": lambda n: (TOKENS[:5], {"max_new_tokens": 6, "num_beams": 8 * n}),
}


@pytest.mark.parametrize("name", JOBS)
def test_ten_times_the_job_is_ten_times_the_work(model, name):
    usual, large = (
        lines_run(model.generate, prompt, **ENDLESS, **options) for prompt, options in map(JOBS[name], (1, 10))
    )
    assert large < 11 * usual


@pytest.mark.parametrize(
    "mode",
    [
        {"repetition_penalty": 1.1, "no_repeat_ngram_size": 3, "stop_strings": "zzz"},
        {"num_beams": 2},
        {"penalty_alpha": 0.5, "top_k": 2},
        {"draft": "lookup"},
        {"draft": "model"},
    ],
    ids=str,
)
def test_a_new_token_takes_no_more_work_after_a_long_prompt(model, mode):
    mode = {"draft": model} if mode.get("draft") == "model" else mode

    def for_more_tokens(prompt):
        few, many = (lines_run(model.generate, prompt, max_new_tokens=count, **ENDLESS, **mode) for count in (4, 24))
        return many - few

    assert for_more_tokens(TOKENS[:1000]) < 1.5 * for_more_tokens(TOKENS[:100])


@pytest.mark.parametrize("mode", [{}, {"prompt_logprobs": True}], ids=str)
def test_a_long_prompt_never_has_all_its_logits(model, mode):
    assert peak_bytes(model.generate, TOKENS, max_new_tokens=1, **mode) < 0.2 * len(TOKENS) * 4000 * 4


def test_logits_take_little_more_than_their_own_bytes(model):
    assert peak_bytes(model.logits, TOKENS) < 1.05 * len(TOKENS) * 4000 * 4


def test_prompts_that_wait_hold_no_pages(model):
    held = []

    def count_pages(ids, scores):
        held.append(model.engine.pages.pages_in_use)

    model.generate(
        [TOKENS[at : at + 40] for at in range(40)], max_new_tokens=2, batch_size=4, logits_processor=count_pages
    )
    assert max(held) == 4 * 2
