"""Batches and threads share steps, and no call can tell."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nspeed
from nspeed.runtime import scheduler
from support.generation import assert_no_page_is_held

PROMPTS = [np.random.default_rng(length).integers(3, 320, length).tolist() for length in (1, 70, 9, 33, 120, 32)]
MODES = [
    {},
    {"do_sample": True, "seed": 1},
    {"do_sample": True, "seed": 1, "num_return_sequences": 3},
    {"num_beams": 3, "num_return_sequences": 2},
    {"penalty_alpha": 0.5},
    {"draft": "lookup", "repetition_penalty": 0.3, "prompt_logprobs": True},
]


@pytest.fixture
def model(int4_file):
    with nspeed.load(int4_file, threads=1, prompt_chunk=16) as loaded:
        yield loaded


def outcome(model, prompt, **options):
    results = model.generate(prompt, max_new_tokens=12, logprobs=True, **options)
    fields = lambda result: [(one.token_ids, one.logprobs, one.prompt_logprobs) for one in result.sequences]  # noqa: E731
    return [fields(result) for result in results] if isinstance(results, list) else fields(results)


def before_each_step(model, monkeypatch, function):
    step = model.engine.step
    monkeypatch.setattr(model.engine, "step", lambda inputs, **rest: function(inputs) or step(inputs, **rest))


@pytest.mark.parametrize("mode", MODES)
def test_a_batch_changes_no_bit(model, mode):
    batched = outcome(model, PROMPTS, **mode)
    assert_no_page_is_held(model)
    assert batched == [outcome(model, prompt, **mode) for prompt in PROMPTS]


@pytest.mark.parametrize("size", [1, 3, 20])
def test_batch_size_is_the_most_prompts_at_once(model, monkeypatch, size):
    widths = []
    before_each_step(model, monkeypatch, lambda inputs: widths.append(len(inputs)))
    model.generate([[token] for token in range(25)], batch_size=size, max_new_tokens=4, eos_token_id=[])
    assert max(widths) == size


def test_a_prompt_of_a_batch_waits_for_the_prefill_that_it_can_reuse(model):
    results = model.generate([[7] * 100 + [last] for last in (8, 9, 10)], max_new_tokens=1)
    assert [result.timings.reused_tokens for result in results] == [0, 96, 96]


def test_threads_in_different_modes_change_no_bit(model):
    calls = list(zip(PROMPTS * 3, MODES + MODES[::-1] + MODES, strict=True))
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda call: outcome(model, call[0], **call[1]), calls))
    assert_no_page_is_held(model)
    assert found == [outcome(model, prompt, **mode) for prompt, mode in calls]


def in_step_with_each_other(model, monkeypatch, count, call):
    """The batching delay is long and the threads meet at their first token, so a busy machine changes nothing."""
    monkeypatch.setattr(scheduler, "_BATCHING_DELAY_S", 0.25)
    barrier = threading.Barrier(count)

    def meet(ids, logits):
        if len(ids) == 1:
            barrier.wait(60)

    with ThreadPoolExecutor(count) as pool:
        return [pool.submit(call, number, meet) for number in range(count)]


def test_threads_share_steps(model, monkeypatch):
    widths = []
    before_each_step(model, monkeypatch, lambda inputs: widths.append(len(inputs)))
    options = {"max_new_tokens": 30, "eos_token_id": []}
    call = lambda number, meet: list(model.stream([5 + number], logits_processor=meet, **options))  # noqa: E731
    assert all(future.result() for future in in_step_with_each_other(model, monkeypatch, 3, call))
    assert widths.count(3) > 20


def test_an_interrupt_during_a_shared_step_ends_only_its_own_call(model, monkeypatch):
    expected, step, interrupted = outcome(model, [5]), model.engine.step, []

    def step_then_interrupt(inputs):
        logits = step(inputs)
        if len(inputs) == 2 and inputs[0].sequence.length > 3 and not interrupted:
            interrupted.append(True)
            raise KeyboardInterrupt
        return logits

    monkeypatch.setattr(model.engine, "step", step_then_interrupt)
    futures = in_step_with_each_other(model, monkeypatch, 2, lambda _, meet: outcome(model, [5], logits_processor=meet))
    assert [future.result() for future in futures if not future.exception()] == [expected]
    assert_no_page_is_held(model)


def test_a_lack_of_memory_in_a_shared_step_ends_only_the_call_that_asks_too_much(model, monkeypatch):
    expected, step, refused = outcome(model, [5]), model.engine.step, []

    def refuse_the_other_call(inputs):
        # It is the one that does not run the step, whose thread the error would not reach by itself.
        if len(inputs) == 2 and inputs[0].sequence.length > 3 and not refused:
            refused.extend(one.request.inputs[0].sequence for one in shared._running if one is not shared._leader)
        if any(one.sequence in refused for one in inputs):
            raise nspeed.OutOfMemoryError("No room.")
        return step(inputs)

    shared = model.generator.scheduler
    monkeypatch.setattr(model.engine, "step", refuse_the_other_call)
    futures = in_step_with_each_other(model, monkeypatch, 2, lambda _, meet: outcome(model, [5], logits_processor=meet))
    assert [future.result() for future in futures if not future.exception()] == [expected]
    assert [str(future.exception()) for future in futures if future.exception()] == ["No room."]
    assert_no_page_is_held(model)


@pytest.mark.parametrize("mode", MODES)
def test_an_error_in_a_callback_frees_every_page(model, mode):
    with pytest.raises(ZeroDivisionError):
        model.generate(PROMPTS, stopping_criteria=lambda ids, logits: 1 / (len(ids) - 40) > 9, **mode)
    assert_no_page_is_held(model)


def test_streams_take_turns_and_a_callback_may_call_the_model(model):
    expected = [model.generate(prompt, max_new_tokens=20).text for prompt in PROMPTS[:2]]

    def nested(ids, logits):
        assert model.generate(ids, max_new_tokens=1).token_ids == [logits.argmax()]

    first, second = (model.stream(prompt, max_new_tokens=20, logits_processor=nested) for prompt in PROMPTS[:2])
    starts = next(first), next(second)
    model.reset_cache()
    assert [starts[0] + "".join(first), starts[1] + "".join(second)] == expected


def test_another_thread_can_close_a_stream_in_the_middle_of_a_step(model, monkeypatch):
    stream, steps = model.stream(PROMPTS[4]), []
    with ThreadPoolExecutor(1) as pool:
        before_each_step(model, monkeypatch, lambda inputs: steps.append(pool.submit(stream.close).result()))
        assert list(stream) == []
    assert (len(steps), stream.result) == (1, None)
    assert_no_page_is_held(model)


def test_closing_the_model_ends_the_calls_under_way(model):
    started = threading.Barrier(4)

    def meet(ids, logits):
        if len(ids) == 3:
            started.wait(60)

    endless = {"max_new_tokens": -1, "keep": 0, "eos_token_id": [], "logits_processor": meet}
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(model.generate, [5], **endless) for _ in range(3)]
        started.wait(60)
        model.close()
    for future in futures:
        with pytest.raises(nspeed.Error, match="closed"):
            future.result()
