"""Speculation changes the number of steps, and nothing else."""

import numpy as np
import pytest

import nspeed
from nspeed.runtime.decoding.drafters import DraftModel
from nspeed.runtime.decoding.ngram_lookup import NgramLookup
from nspeed.runtime.step_costs import StepCosts
from support.generation import assert_no_page_is_held, set_on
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
def test_the_output_is_that_without_a_draft(f32_file, int4_file, stranger, options, eager_guesses):
    model = nspeed.load(f32_file, context_length=128, threads=1)
    outcome = lambda result: [(one.token_ids, one.text, one.logprobs, one.finish_reason) for one in result.sequences]  # noqa: E731
    expected = outcome(model.generate(PROMPT, draft="off", **options))
    others = [nspeed.load(path, threads=1) for path in (int4_file, stranger)]
    for draft in ("auto", "lookup", model, *others):
        result = model.generate(PROMPT, draft=draft, **options)
        assert outcome(result) == expected
        assert result.timings.drafted_tokens or draft in ("auto", "lookup")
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


def test_a_draft_model_that_agrees_is_always_accepted(model, f32_file, monkeypatch):
    # Where the lookup is sure enough, its guess saves running the model, and may be wrong.
    monkeypatch.setattr(NgramLookup, "guess", lambda self, logits: (0, 0.0))
    timings = model.generate(PROMPT, draft=nspeed.load(f32_file), max_new_tokens=41, eos_token_id=[]).timings
    assert timings.accepted_tokens == timings.drafted_tokens >= 20


def test_the_default_file_can_draft_and_be_drafted_for(f32_file, tmp_path):
    path = nspeed.quantize_model(f32_file, tmp_path / "default.gguf", calib_iters=2, calib_len=32, threads=1)
    with nspeed.load(f32_file, threads=1) as exact, nspeed.load(path, threads=1) as default:
        for model, draft in ((exact, default), (default, exact)):
            result = model.generate(PROMPT, draft=draft, **LOOPS)
            assert result.token_ids == model.generate(PROMPT, draft="off", **LOOPS).token_ids
            assert result.timings.accepted_tokens > 0


def test_a_draft_model_with_another_tokenizer_is_refused(model, f32_file, monkeypatch):
    draft = nspeed.load(f32_file)
    monkeypatch.setattr(draft.tokenizer, "encode", lambda text, special: list(text.encode()))
    with pytest.raises(nspeed.OptionError, match="another tokenizer"):
        model.generate(PROMPT, draft=draft)


ORIGINAL = list(range(10, 70))


def copying(**options):
    return {"logits_processor": set_on(ORIGINAL, len(ORIGINAL)), "max_new_tokens": len(ORIGINAL), **options}


def test_it_is_on_by_default_and_can_be_turned_off(model, monkeypatch):
    assert model.generate(ORIGINAL, **copying()).timings.accepted_tokens > 40
    steps = count_steps(model, monkeypatch)
    assert model.generate(ORIGINAL, **copying(draft="off")).timings.drafted_tokens == 0
    assert len(steps) == len(ORIGINAL)


@pytest.mark.parametrize("search", [{"num_beams": 2}, {"penalty_alpha": 0.5}])
def test_auto_steps_aside_for_a_search_that_refuses_a_named_draft(model, search):
    auto, off = (model.generate(PROMPT, draft=draft, max_new_tokens=8, **search) for draft in ("auto", "off"))
    assert (auto.token_ids, auto.timings.drafted_tokens) == (off.token_ids, 0)
    with pytest.raises(nspeed.OptionError, match="draft cannot be combined"):
        model.generate(PROMPT, draft="lookup", **search)


def test_auto_steps_aside_where_a_steps_tokens_share_activation_scales(f32_file, tmp_path):
    path = nspeed.quantize_model(
        f32_file, tmp_path / "a.gguf", weight_dtype="int8", method="rtn", act_quant_mode="per_tensor"
    )
    with nspeed.load(path, threads=1) as model:
        assert model.engine.shares_scales
        assert model.generate(ORIGINAL, **copying()).timings.drafted_tokens == 0


def test_a_full_batch_guesses_nothing(model):
    for size, guesses in ((2, True), (8, False)):
        results = model.generate([ORIGINAL] * size, **copying())
        assert [(one.token_ids, one.timings.drafted_tokens > 0) for one in results] == [(ORIGINAL, guesses)] * size


def test_a_stream_chooses_no_token_ahead_of_its_reader(model):
    def read(draft):
        pieces = []
        options = copying(draft=draft, stopping_criteria=lambda ids, logits: len(pieces) >= 29)
        with model.stream(ORIGINAL, **options) as stream:
            pieces.extend(stream)
        return pieces, stream.result

    (pieces, result), (expected_pieces, expected) = read("auto"), read("off")
    assert (pieces, result.token_ids, result.finish_reason) == (expected_pieces, expected.token_ids, "stop")
    assert result.timings.accepted_tokens > 15


def test_a_step_without_memory_for_its_guesses_runs_without_them(model, monkeypatch):
    prompts, options = [ORIGINAL, ORIGINAL[::-1]], copying(logprobs=True)
    expected, step, refused = model.generate(prompts, draft="off", **options), model.engine.step, []

    def short_of_memory(inputs):
        if any(one.guesses for one in inputs):
            refused.append(len(inputs))
            raise nspeed.OutOfMemoryError("No room.")
        return step(inputs)

    monkeypatch.setattr(model.engine, "step", short_of_memory)
    for result, plain in zip(model.generate(prompts, **options), expected, strict=True):
        assert (result.token_ids, result.logprobs, result.timings.drafted_tokens) == (ORIGINAL, plain.logprobs, 0)
    assert 2 in refused


def test_a_draft_model_that_keeps_failing_is_seldom_run(model, stranger, monkeypatch):
    calls, run = [], DraftModel.logits
    monkeypatch.setattr(DraftModel, "logits", lambda *arguments: calls.append(1) or run(*arguments))
    model.generate(
        [5], draft=nspeed.load(stranger), do_sample=True, top_k=0, seed=0, max_new_tokens=60, eos_token_id=[]
    )
    assert 0 < len(calls) < 60 / 4


def test_a_draft_model_catches_up_with_a_long_prompt_a_chunk_at_a_time(model, f32_file, monkeypatch):
    draft, sizes = nspeed.load(f32_file, prompt_chunk=64), []
    step = draft.engine.step
    monkeypatch.setattr(draft.engine, "step", lambda inputs: sizes.append(len(inputs[0].token_ids)) or step(inputs))
    monkeypatch.setattr(model.engine, "step", lambda inputs, own=model.engine.step: sizes.append(0) or own(inputs))
    timings = model.generate(list(range(10, 210)), draft=draft, max_new_tokens=20, eos_token_id=[]).timings
    assert sizes[:7] == [0, 64, 0, 64, 0, 64, 0]
    assert timings.accepted_tokens > 0


@pytest.mark.parametrize(("second", "later"), [(0.02, 0.1), (0.3, 0.3), (0.9, 0.7)])
def test_the_cost_of_further_tokens_is_found_despite_noise_and_drift(second, later):
    costs, random = StepCosts(has_experts=False), np.random.default_rng(0)
    for step in range(600):
        tokens = int(random.choice([1, 1, 2, 2, 3, 6]))
        cost = 1 + (second + later * (tokens - 2) if tokens > 1 else 0)
        disturbed = random.lognormal(0, 0.05) * (5 if step % 37 == 0 else 1)
        costs.record(1, tokens, 0.01 * (1 + step / 200) * cost * disturbed)
    assert costs.of(2) == pytest.approx(1 + second, rel=0.06)
    assert costs.of(8) == pytest.approx(1 + second + 6 * later, rel=0.1)


def test_guessing_stops_where_a_further_token_costs_more_than_a_step(model, monkeypatch):
    now, step = [0.0], model.engine.step

    def slow(inputs):
        now[0] += 2 * len(inputs[0].token_ids) - 1
        return step(inputs)

    monkeypatch.setattr(model.engine, "step", slow)
    monkeypatch.setattr(StepCosts, "clock", staticmethod(lambda: now[0]))
    edited = [token if token % 6 else token + 100 for token in ORIGINAL]
    options = copying(logits_processor=set_on(edited, len(ORIGINAL)))
    drafted = [model.generate(ORIGINAL, **options).timings.drafted_tokens for _ in range(6)]
    assert drafted[0] > 20
    assert drafted[-1] < drafted[0] / 4
