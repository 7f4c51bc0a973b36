"""A recurrent state follows its sequence through forks, cuts and reuse, and changes no bit of the output."""

import numpy as np
import pytest

import nspeed
from nspeed.runtime import memory
from nspeed.runtime.runner import SequenceInput
from support.models.gated_delta import write_text
from support.models.hybrids import write_jamba
from support.models.published_passes import write_yuan

TEXT = np.random.default_rng(0).integers(8, 256, 300).tolist()
PROMPT = TEXT[:45]
THIRTY = {"max_new_tokens": 30, "min_new_tokens": 30, "logprobs": True}


@pytest.fixture(scope="module", params=[write_jamba, write_yuan, write_text])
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


def test_a_step_and_each_guess_in_it_can_be_taken_back_without_a_replay(model):
    sequence = model.engine.new_sequence()
    model.engine.extend(sequence, PROMPT)
    model.engine.extend(sequence, TEXT[45:53], logits=8)
    assert [sequence.reach(length) for length in range(45, 54)] == list(range(45, 54))
    sequence.release()


def test_speculation_is_lossless(model, fresh, tmp_path):
    expected = fresh.generate(PROMPT * 2, **THIRTY)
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
    kept_for_good, program = engine.decoder.states.states_in_use - 3, engine.pages.program
    assert kept_for_good * program.state_bytes <= engine.pages.pages_in_use * program.page_bytes
    sequence.release()


def test_decoding_takes_turns_between_two_states(model):
    engine, sequence = model.engine, model.engine.new_sequence()
    for token in TEXT[:20]:
        engine.extend(sequence, [token])
    assert (engine.states.states_in_use, engine.states.spare_states) == (2, 0)
    sequence.release()


def test_the_memory_guard_counts_new_states(model, fresh, monkeypatch):
    engine, sequence, expected = model.engine, model.engine.new_sequence(), fresh.logits(TEXT[:16])
    engine.extend(sequence, TEXT[:8])
    with monkeypatch.context() as patch:
        # The step needs no new page and no wider buffer, but a state after each of its guesses.
        patch.setattr(memory, "free_memory", lambda _: memory.MemoryBudget(3 * engine.pages.program.state_bytes, "it"))
        patch.setattr(engine.guard, "_unchecked", 0)
        with pytest.raises(nspeed.OutOfMemoryError, match="context of 16 tokens is too large"):
            engine.step([SequenceInput(sequence, TEXT[8:16], 8)])
    np.testing.assert_array_equal(engine.extend(sequence, TEXT[8:16], 8), expected[8:])
    sequence.release()
