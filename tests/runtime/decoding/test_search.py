"""Greedy and beam search against transformers, and contrastive search against its paper's formula."""

import itertools

import numpy as np
import pytest
import torch

import nspeed
from support.generation import assert_beams_match, assert_no_page_is_held, reference_tokens

PROMPT = np.random.default_rng(0).integers(3, 320, 27).tolist()


@pytest.fixture(scope="module")
def likely_ends(f32_file):
    """Ids that come up soon in the best beams, so that beams end at different lengths."""
    beams = nspeed.load(f32_file).generate(PROMPT, num_beams=4, num_return_sequences=4, max_new_tokens=10).sequences
    return [beams[0].token_ids[2], beams[1].token_ids[6], beams[3].token_ids[9]]


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.6},
        {"repetition_penalty": 0.4, "no_repeat_ngram_size": 1},
        {"repetition_penalty": 0.4, "no_repeat_ngram_size": 2},
        {"repetition_penalty": 0.4, "no_repeat_ngram_size": 3},
    ],
)
def test_greedy_penalties(model, reference, options):
    found = model.generate(PROMPT, max_new_tokens=40, **options).token_ids
    assert found == reference_tokens(reference, PROMPT, max_new_tokens=40, **options)
    assert found != model.generate(PROMPT, max_new_tokens=40).token_ids


@pytest.mark.parametrize(
    "options", [{"min_new_tokens": 3}, {"min_new_tokens": 4}, {"min_length": 30}, {"min_length": 31}]
)
def test_a_minimum_length_holds_back_the_eos(model, reference, options):
    options = {"eos_token_id": model.generate(PROMPT, max_new_tokens=4).token_ids[3], "max_length": 40, **options}
    assert model.generate(PROMPT, **options).token_ids == reference_tokens(reference, PROMPT, **options)


@pytest.mark.parametrize(
    ("beams", "length_penalty", "early_stopping"),
    list(itertools.product([2, 5], [-1.0, 0.0, 1.0, 2.0], [False, True, "never"])),
)
def test_beams_and_their_scores(model, reference, likely_ends, beams, length_penalty, early_stopping):
    options = {
        "num_beams": beams,
        "num_return_sequences": beams,
        "length_penalty": length_penalty,
        "early_stopping": early_stopping,
        "eos_token_id": likely_ends + list(range(100, 130)),
        "max_new_tokens": 24,
    }
    assert_beams_match(reference, model.generate(PROMPT, **options), **options)
    assert_no_page_is_held(model)


@pytest.mark.parametrize(
    "extra",
    [{}, {"repetition_penalty": 1.4}, {"no_repeat_ngram_size": 1}, {"min_new_tokens": 8}, {"max_new_tokens": 1}],
)
def test_beams_with_penalties(model, reference, likely_ends, extra):
    options = {"num_beams": 4, "num_return_sequences": 3, "eos_token_id": likely_ends, "max_new_tokens": 16, **extra}
    assert_beams_match(reference, model.generate(PROMPT, **options), **options)


def test_an_eos_outside_the_best_candidates_ends_no_beam(model, reference):
    options = {"num_beams": 3, "num_return_sequences": 3, "eos_token_id": list(range(130)), "max_new_tokens": 10}
    for length in range(1, 9):
        assert_beams_match(reference, model.generate(PROMPT[:length], **options), **options)
        early = options | {"early_stopping": True}
        assert_beams_match(reference, model.generate(PROMPT[:length], **early), **early)


def test_beams_share_the_pages_of_their_prompt(f32_file):
    model, pages = nspeed.load(f32_file, prefix_cache=False), []
    count = lambda ids, logits: pages.append(model.engine.pages.pages_in_use)  # noqa: E731
    model.generate([5] * 320, num_beams=4, max_new_tokens=20, logits_processor=count)
    assert 10 < max(pages) <= 10 + 4


def test_a_beam_ends_at_a_stop_string(model):
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 12, "length_penalty": 0.0}
    text = model.generate(PROMPT, **options).text
    stop = next(character for character in text[2:] if character.isascii())
    result = model.generate(PROMPT, stop_strings=stop, **options)
    assert result.finish_reason == "stop"
    for one in result.sequences:
        assert one.text == model.tokenizer.decode(one.token_ids, skip_special_tokens=True).split(stop)[0]


@torch.no_grad()
def contrastive_by_the_formula(reference, ids, alpha, count, steps):
    ids = list(ids)
    for _ in range(steps):
        likeliest = reference(torch.tensor([ids])).logits[0, -1].softmax(0).topk(count)
        states = reference.model(torch.tensor([[*ids, token] for token in likeliest.indices])).last_hidden_state
        likeness = torch.cosine_similarity(states[:, -1:], states[:, :-1], dim=2).amax(1)
        ids.append(int(likeliest.indices[((1 - alpha) * likeliest.values - alpha * likeness).argmax()]))
    return ids[-steps:]


@pytest.mark.parametrize(("alpha", "count", "length"), [(0.6, 4, 27), (0.1, 8, 27), (1.0, 2, 1)])
def test_contrastive_search(f32_file, reference, alpha, count, length):
    model, prompt = nspeed.load(f32_file, prompt_chunk=10), PROMPT[:length]
    greedy = model.generate(prompt, max_new_tokens=20, eos_token_id=[])
    found = model.generate(prompt, penalty_alpha=alpha, top_k=count, max_new_tokens=20, eos_token_id=[]).token_ids
    assert found == contrastive_by_the_formula(reference, prompt, alpha, count, 20) != greedy.token_ids
    assert_no_page_is_held(model)


@pytest.mark.parametrize(
    "mode", [{}, {"num_beams": 3}, {"do_sample": True, "temperature": 0.5}, {"penalty_alpha": 0.5}]
)
def test_log_probabilities_are_the_models_own(f32_file, reference, mode):
    model = nspeed.load(f32_file, prompt_chunk=10)
    model.generate(PROMPT, max_new_tokens=1)
    result = model.generate(PROMPT, max_new_tokens=9, logprobs=True, prompt_logprobs=True, repetition_penalty=2, **mode)
    ids = torch.tensor(PROMPT + result.token_ids)
    with torch.no_grad():
        expected = reference(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    assert result.prompt_logprobs[0] is None
    np.testing.assert_allclose(result.prompt_logprobs[1:] + result.logprobs, expected, atol=2e-4)
    assert model.generate(PROMPT, max_new_tokens=0, prompt_logprobs=True).prompt_logprobs == result.prompt_logprobs
