"""A recurrent state follows its sequence through forks, cuts and reuse, and changes no bit of the output."""

from contextlib import closing

import numpy as np
import pytest
from scipy.special import log_softmax

import nspeed
from nspeed.runtime import memory
from nspeed.runtime.cache import prefix_cache
from nspeed.runtime.runner import SequenceInput
from nspeed.runtime.scheduler import StepRequest, _Ticket
from support.models.gated_delta import write_text
from support.models.hybrids import write_jamba
from support.models.mamba2 import write_nemotron
from support.models.published_passes import write_yuan

TEXT = np.random.default_rng(0).integers(8, 256, 300).tolist()
PROMPT = TEXT[:45]
THIRTY = {"max_new_tokens": 30, "min_new_tokens": 30, "logprobs": True}


@pytest.fixture(scope="module", params=[write_jamba, write_yuan, write_text, write_nemotron])
def path(request, tmp_path_factory):
    folder = request.param(tmp_path_factory.mktemp("recurrent"))
    return nspeed.convert_model(folder, folder / "f32.gguf")


@pytest.fixture
def model(path):
    with nspeed.load(path, threads=1) as model:
        yield model
        model.reset_cache()
        assert model.engine.pages.pages_in_use == model.engine.decoder.states.states_in_use == 0


@pytest.fixture(scope="module")
def fresh(path):
    with nspeed.load(path, threads=3, prompt_chunk=7, prefix_cache=False) as model:
        yield model


def test_threads_chunks_and_batches_change_nothing(model, fresh):
    np.testing.assert_array_equal(model.logits(TEXT), fresh.logits(TEXT))
    prompts = [TEXT[:1], TEXT[5:7], PROMPT, TEXT[100:]]
    alone = [model.generate(prompt, **THIRTY).logprobs for prompt in prompts]
    assert [one.logprobs for one in fresh.generate(prompts, **THIRTY)] == alone


def test_any_mix_of_steps_forks_and_cuts_gives_the_same_logits(model, fresh):
    engine, expected, random = model.engine, fresh.logits(TEXT), np.random.default_rng(1)
    sequences = [engine.new_sequence() for _ in range(3)]
    for _ in range(150):
        one, other = random.integers(3, size=2)
        length = max(0, sequences[one].length - int(random.choice([0, 0, 1, 3, 50])))
        fork = sequences[one].fork(length if length < len(TEXT) - 40 else 20)
        assert fork.length <= length
        sequences[other].release()
        sequences[other] = fork
        counts = [int(random.choice([1, 2, 8, 40])) for _ in sequences]
        inputs = [
            SequenceInput(sequence, ids, int(random.integers(len(ids) + 1)))
            for sequence, count in zip(sequences, counts, strict=True)
            if (ids := TEXT[sequence.length : sequence.length + count])
        ]
        found = engine.step(inputs)
        rows = [expected[one.sequence.length - one.logits : one.sequence.length] for one in inputs]
        np.testing.assert_array_equal(found, np.concatenate(rows))
    for sequence in sequences:
        sequence.release()


def test_each_guess_can_be_taken_back_and_none_needs_a_state_of_its_own(model, fresh):
    engine, sequence, expected = model.engine, model.engine.new_sequence(), fresh.logits(TEXT[:31])
    engine.extend(sequence, TEXT[:1])
    for right in (0, 7, 3, 1, 6):
        past = sequence.length
        found = engine.extend(sequence, TEXT[past : past + right + 1] + [7] * (7 - right), logits=8)
        np.testing.assert_array_equal(found[: right + 1], expected[past : past + right + 1])
        sequence.truncate(past + right + 1)
        assert sequence.length == past + right + 1
    assert (engine.states.states_in_use, engine.states.spare_states) == (1, 0)
    sequence.release()


def test_a_state_that_an_interrupted_step_has_changed_is_not_used(model, fresh):
    class Interrupted:
        """Ctrl-C takes effect as the native call returns."""

        def __getattr__(self, name):
            return getattr(program, name)

        def run(self, *arguments):
            program.run(*arguments)
            raise KeyboardInterrupt

    engine, program, sequence = model.engine, model.engine.pages.program, model.engine.new_sequence()
    engine.extend(sequence, TEXT[:20])
    stream = model.stream(PROMPT, **THIRTY)
    next(stream), next(stream), next(stream)
    engine.pages._program = Interrupted()
    for call in (lambda: engine.extend(sequence, TEXT[20:21]), lambda: list(stream)):
        with pytest.raises(KeyboardInterrupt):
            call()
    engine.pages._program = program
    with pytest.raises(nspeed.InputError, match="interrupted"):
        engine.extend(sequence, TEXT[20:21])
    assert sequence.reach(20) == 0
    sequence.release()
    longer = PROMPT + fresh.generate(PROMPT, **THIRTY).token_ids
    result = model.generate(longer, **THIRTY)
    assert result.timings.reused_tokens >= len(PROMPT)
    assert result.logprobs == fresh.generate(longer, **THIRTY).logprobs


def test_a_step_for_several_callers_can_be_run_again_after_ctrl_c(model, fresh, monkeypatch):
    engine, scheduler, step = model.engine, model.generator.scheduler, model.engine.step
    sequences = [engine.new_sequence() for _ in range(2)]
    tickets = [_Ticket(StepRequest([SequenceInput(sequence, TEXT[20:21])])) for sequence in sequences]
    for sequence in sequences:
        engine.extend(sequence, TEXT[:20])

    def interrupted(inputs):
        step(inputs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine, "step", interrupted)
        scheduler._serve(tickets)
    scheduler._serve(tickets[1:])
    np.testing.assert_array_equal(tickets[1].output.logits, fresh.logits(TEXT[:21])[-1:])
    for sequence in sequences:
        sequence.release()


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "seed": 0, "num_return_sequences": 3}])
def test_sequences_that_share_a_state_leave_it_as_it_is(model, fresh, options):
    for one in model.generate(PROMPT, **THIRTY | options).sequences:
        logits = fresh.logits(PROMPT + one.token_ids)[len(PROMPT) - 1 : -1]
        np.testing.assert_allclose(one.logprobs, log_softmax(logits, axis=1)[range(30), one.token_ids], atol=1e-5)


def test_speculation_is_lossless(model, fresh, tmp_path, eager_guesses):
    expected = fresh.generate(PROMPT * 2, draft="off", **THIRTY)
    with nspeed.load(nspeed.convert_model(write_jamba(tmp_path, seed=1), tmp_path / "other.gguf"), threads=1) as other:
        results = [model.generate(PROMPT * 2, draft=draft, **THIRTY) for draft in ("lookup", fresh, other)]
    assert all((one.token_ids, one.logprobs) == (expected.token_ids, expected.logprobs) for one in results)
    _, good, bad = (one.timings for one in results)
    assert good.accepted_tokens > 10
    assert bad.drafted_tokens - bad.accepted_tokens > 10


def test_a_prefix_is_reused_up_to_its_latest_state(model, fresh):
    first = model.generate(TEXT[:200], **THIRTY)
    spacing = model.engine.decoder.states.spacing
    for prompt, reused in [
        (TEXT[:197] + TEXT[:5], 197),
        (TEXT[:200] + first.token_ids + TEXT[:5], 229),
        (TEXT[:150] + TEXT[:5], 150 // spacing * spacing),
        (TEXT[:150] + TEXT[:5], 154),
    ]:
        result = model.generate(prompt, **THIRTY)
        assert (result.timings.reused_tokens, result.logprobs) == (reused, fresh.generate(prompt, **THIRTY).logprobs)


@pytest.mark.parametrize("options", [{}, {"draft": "lookup"}])
def test_a_shifted_context_is_read_anew(path, fresh, options):
    with nspeed.load(path, threads=1, context_length=60) as model:
        new = model.generate(PROMPT, keep=40, **THIRTY | {"max_new_tokens": 20, "min_new_tokens": 20}, **options)
    tokens = PROMPT + new.token_ids[:16]
    expected = fresh.generate(tokens[:40] + tokens[50:], max_new_tokens=4, min_new_tokens=4, logprobs=True)
    assert new.logprobs[16:] == expected.logprobs


def test_states_take_no_more_memory_than_the_pages_between_them(model):
    engine, sequence = model.engine, model.engine.new_sequence()
    engine.extend(sequence, TEXT[:200])
    for token in TEXT[200:]:
        engine.extend(sequence, [token])
    kept_for_good, program = engine.decoder.states.states_in_use - 1, engine.pages.program
    assert kept_for_good * program.state_bytes <= engine.pages.pages_in_use * program.page_bytes
    sequence.release()


def test_a_long_sequence_keeps_at_most_eight_evenly_spaced_states(model):
    engine, sequence = model.engine, model.engine.new_sequence()
    engine.states.spacing = 4
    for start in range(0, 200, 25):
        engine.extend(sequence, TEXT[start : start + 25])
    assert sorted({sequence.reach(length) for length in range(200)}) == list(range(0, 200, 32))
    sequence.release()


def test_decoding_needs_one_state(model):
    engine, sequence = model.engine, model.engine.new_sequence()
    for token in TEXT[:20]:
        engine.extend(sequence, [token])
    assert (engine.states.states_in_use, engine.states.spare_states) == (1, 0)
    sequence.release()


@pytest.mark.parametrize(("logits", "is_shared"), [(8, False), (1, True)])
def test_the_memory_guard_counts_new_states_and_logs(model, fresh, monkeypatch, logits, is_shared):
    engine, sequence, expected = model.engine, model.engine.new_sequence(), fresh.logits(TEXT[:16])
    engine.extend(sequence, TEXT[:8])
    if is_shared:
        sequence.fork().release()
    with monkeypatch.context() as patch:
        # The step needs no new page and no wider buffer.
        patch.setattr(memory, "free_memory", lambda _: memory.MemoryBudget(100, "it"))
        patch.setattr(engine.guard, "_unchecked", 0)
        with pytest.raises(nspeed.OutOfMemoryError, match="context of 16 tokens is too large"):
            engine.step([SequenceInput(sequence, TEXT[8:16], logits)])
    np.testing.assert_array_equal(engine.extend(sequence, TEXT[8:16], 8), expected[8:])
    sequence.release()


def test_a_long_prompt_stays_within_what_the_server_sets_aside_for_it(path):
    with nspeed.load(path, threads=1, prompt_chunk=20) as model:
        engine, step, used = model.engine, model.engine.step, []
        engine.step = lambda inputs: (step(inputs), used.append(engine.states.bytes_in_use))[0]
        model.generate(TEXT[:100] * 3, draft="lookup", **THIRTY)
        assert 0 < max(used) <= engine.states.bytes_for(330)


def test_any_history_of_calls_leaves_the_next_reply_as_it_is(path, fresh):
    random, texts = np.random.default_rng(2), [TEXT[:100]]
    with nspeed.load(path, threads=1, prompt_chunk=24) as model:
        for _ in range(30):
            text = texts[random.integers(len(texts))]
            prompt = text[: len(text) - random.choice([0, 1, 3, 12, 45])][:250] + TEXT[: random.choice([1, 2, 9, 40])]
            options = {"max_new_tokens": 10, "min_new_tokens": 10, "logprobs": True}
            if random.integers(4) == 0:
                with closing(model.stream(prompt, draft=fresh, **options)) as stream:
                    next(stream, None)
            result = model.generate(prompt, draft=[None, "lookup", fresh][random.integers(3)], **options)
            assert result.logprobs == fresh.generate(prompt, **options).logprobs
            texts.append(prompt + result.token_ids)


@pytest.mark.parametrize("budget", [True, 320])
def test_the_states_of_many_short_prompts_are_bounded_in_bytes(path, fresh, monkeypatch, budget):
    most = 10 * fresh.engine.pages.page_bytes
    monkeypatch.setattr(prefix_cache, "_DEFAULT_BYTES", most)
    with nspeed.load(path, threads=1, prefix_cache=budget) as model:
        for start in range(12):
            model.generate(TEXT[start : start + 12], max_new_tokens=3)
        assert 0 < model.engine.states.bytes_in_use <= max(most, model.engine.states.bytes_for(15))
