"""Speculation changes the number of steps, and nothing else."""

import pytest

import nspeed
from support.generation import assert_no_page_is_held
from support.models.checkpoints import tiny_checkpoint

PROMPT = "The quick brown fox jumps over the lazy dog, " * 2
LOOPS = {"repetition_penalty": 0.3, "eos_token_id": [], "max_new_tokens": 90}  # A random model then repeats itself.


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """It has spare rows and a short context, and its guesses are wrong."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("draft"), seed=1, vocab_size=400, max_position_embeddings=64)
    return nspeed.convert_model(folder, folder / "draft.gguf")


@pytest.mark.parametrize(
    "options",
    [
        LOOPS,
        {"max_new_tokens": 70, "logprobs": True},
        {**LOOPS, "no_repeat_ngram_size": 5},
        {**LOOPS, "do_sample": True, "seed": 4, "top_k": 3},
        {**LOOPS, "do_sample": True, "seed": 4, "top_k": 2, "num_return_sequences": 3, "max_new_tokens": 30},
        {**LOOPS, "keep": 4, "max_new_tokens": 150},
        {**LOOPS, "max_new_tokens": -1},
        {**LOOPS, "stopping_criteria": lambda ids, logits: len(ids) == 77},
    ],
)
def test_the_output_is_that_without_a_draft(f32_file, int4_file, stranger, options):
    model = nspeed.load(f32_file, context_length=128, threads=1)
    outcome = lambda result: [(one.token_ids, one.text, one.logprobs, one.finish_reason) for one in result.sequences]  # noqa: E731
    expected = outcome(model.generate(PROMPT, **options))
    others = [nspeed.load(path, threads=1) for path in (int4_file, stranger)]
    for draft in ("lookup", model, *others):
        result = model.generate(PROMPT, draft=draft, **options)
        assert outcome(result) == expected
        assert result.timings.drafted_tokens or draft == "lookup"
    for one in (model, *others):
        assert_no_page_is_held(one)


def count_steps(model, monkeypatch):
    steps, step = [], model.engine.step
    monkeypatch.setattr(model.engine, "step", lambda feeds: steps.append(len(feeds)) or step(feeds))
    return steps


def test_lookup_copies_an_edited_text_in_few_steps(model, monkeypatch):
    original = list(range(10, 110))
    edited = [*original[:40], 200, 201, *original[41:]]

    def write(ids, logits):
        logits[edited[len(ids) - len(original)]] = 1e4

    steps = count_steps(model, monkeypatch)
    result = model.generate(original, draft="lookup", logits_processor=write, max_new_tokens=len(edited))
    assert result.token_ids == edited
    assert len(steps) == len(edited) - result.timings.accepted_tokens < len(edited) / 4


def test_lookup_guesses_little_in_text_that_does_not_repeat(model):
    result = model.generate(PROMPT, draft="lookup", do_sample=True, seed=0, top_k=0, min_new_tokens=200)
    assert result.timings.drafted_tokens < len(result.token_ids) / 10


def test_a_draft_model_that_agrees_is_always_accepted(model, f32_file):
    timings = model.generate(PROMPT, draft=nspeed.load(f32_file), max_new_tokens=41, eos_token_id=[]).timings
    assert timings.accepted_tokens == timings.drafted_tokens >= 20


def test_the_default_file_can_draft_and_be_drafted_for(f32_file, tmp_path):
    path = nspeed.quantize_model(f32_file, tmp_path / "default.gguf", calib_iters=2, calib_len=32, threads=1)
    with nspeed.load(f32_file, threads=1) as exact, nspeed.load(path, threads=1) as default:
        for model, draft in ((exact, default), (default, exact)):
            result = model.generate(PROMPT, draft=draft, **LOOPS)
            assert result.token_ids == model.generate(PROMPT, **LOOPS).token_ids
            assert result.timings.accepted_tokens > 0


def test_a_draft_model_with_another_tokenizer_is_refused(model, f32_file, monkeypatch):
    draft = nspeed.load(f32_file)
    monkeypatch.setattr(draft.tokenizer, "encode", lambda text, special: list(text.encode()))
    with pytest.raises(nspeed.OptionError, match="another tokenizer"):
        model.generate(PROMPT, draft=draft)
