import itertools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import nspeed
from nspeed.runtime.decoding import sampling
from nspeed.runtime.decoding.sampling import ranked
from nspeed.runtime.options import Options
from support.generation import assert_no_page_is_held

PROMPT = "Once upon a time"


def filtered_by_transformers(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    filters = [transformers.TemperatureLogitsWarper(temperature)]
    filters += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    filters += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    filters += [transformers.MinPLogitsWarper(min_p)] if min_p else []
    return transformers.LogitsProcessorList(filters)(None, torch.tensor(logits).double()[None])[0].softmax(0).numpy()


def assert_drawn_from(tokens, probabilities):
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), len(tokens) * probabilities
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize(("size", "masked"), [(320, 0), (5003, 0), (5003, 0.5), (5003, 0.998)])
def test_each_filter_gives_the_distribution_of_transformers(size, masked):
    random = np.random.default_rng(size)
    for values in itertools.product([0.3, 1.0, 1.7], [0, 1, 40, 300, 9000], [0.0, 0.5, 0.95, 1.0], [0.0, 0.05, 1.0]):
        settings = dict(zip(["temperature", "top_k", "top_p", "min_p"], values, strict=True))
        logits = random.normal(0, 3, size).astype(np.float32)
        logits[random.permutation(size)[: int(masked * size)]] = -np.inf
        ids, weights = sampling.survivors(logits, Options(**settings))
        found = np.zeros(size)
        found[slice(None) if ids is None else ids] = weights / weights.sum()
        np.testing.assert_allclose(
            found, filtered_by_transformers(logits, **settings), 1e-4, 1e-12, err_msg=str(settings)
        )


@pytest.mark.parametrize("count", [1, 8, 256, 257, 6000])
def test_the_highest_scores_are_those_of_a_full_sort(count):
    random = np.random.default_rng(count)
    for scores in (random.normal(size=5003), np.arange(5003), random.integers(0, 3, 5003)):
        scores = scores.astype(np.float32)
        np.testing.assert_array_equal(ranked(scores, count), np.argsort(-scores, kind="stable")[:count])


@pytest.mark.parametrize("settings", [{"top_k": 0, "temperature": 0.7}, {"top_k": 6}, {"top_k": 0, "top_p": 0.4}])
def test_tokens_are_drawn_from_that_distribution(model, settings):
    result = model.generate(PROMPT, do_sample=True, seed=1, num_return_sequences=1000, max_new_tokens=1, **settings)
    expected = filtered_by_transformers(model.logits(result.prompt_token_ids)[-1], **settings)
    assert_drawn_from([one.token_ids[0] for one in result.sequences], expected)


def test_sampled_beams_are_drawn_without_replacement(model):
    """Two beams draw four tokens and keep the two best, as in transformers."""
    options = {"do_sample": True, "num_beams": 2, "top_k": 12, "temperature": 2.0, "max_new_tokens": 1}
    found = [model.generate([5, 6], seed=seed, **options).token_ids[0] for seed in range(400)]
    chances = torch.tensor(filtered_by_transformers(model.logits([5, 6])[-1], 2.0, 12))
    drawn = torch.multinomial(chances.expand(20000, -1), 4, generator=torch.Generator().manual_seed(0))
    best = drawn.gather(1, chances[drawn].argmax(1, keepdim=True))[:, 0]
    assert_drawn_from(found, np.bincount(best, minlength=len(chances)) / len(best))


def test_a_seed_fixes_the_text(model):
    texts = [
        model.generate(PROMPT, do_sample=True, seed=seed, max_new_tokens=20).text for seed in (1, 1, 2, None, None)
    ]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


def test_several_samples_come_best_first(model):
    options = {"do_sample": True, "seed": 3, "max_new_tokens": 12, "logprobs": True}
    result = model.generate(PROMPT, num_return_sequences=20, **options)
    assert result.sequences[0] is result
    assert len({one.text for one in result.sequences}) == 20
    assert model.generate(PROMPT, **options).token_ids in [one.token_ids for one in result.sequences]
    means = [np.mean(one.logprobs) for one in result.sequences]
    assert [one.score for one in result.sequences] == pytest.approx(sorted(means, reverse=True))
    assert_no_page_is_held(model)


def test_the_coldest_temperature_is_greedy(model):
    cold = model.generate(PROMPT, do_sample=True, temperature=1e-300, top_k=0, max_new_tokens=9)
    assert cold.token_ids == model.generate(PROMPT, temperature=0, max_new_tokens=9).token_ids


def test_the_generation_config_supplies_what_is_left_out(checkpoint, model, tmp_path):
    settings = {"temperature": 0.6, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3}
    folder = shutil.copytree(checkpoint, tmp_path / "tuned")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "eos_token_id": 0, **settings}))
    tuned = nspeed.load(nspeed.convert_model(folder, tmp_path / "tuned.gguf"))
    options = {"do_sample": True, "seed": 0, "max_new_tokens": 30}
    for given in ({}, {"temperature": 1.5}, {"top_k": 0}):
        assert (
            tuned.generate(PROMPT, **options | given).text == model.generate(PROMPT, **options | settings | given).text
        )
    assert tuned.generate(PROMPT, **options).text != model.generate(PROMPT, **options).text
    greedy = model.generate(PROMPT, max_new_tokens=30, repetition_penalty=1.3)
    assert tuned.generate(PROMPT, max_new_tokens=30).text == greedy.text


@pytest.mark.filterwarnings("error")
def test_the_coldest_sampled_beams_are_plain_beams(model):
    def mask(ids, logits):
        logits[::2] = np.finfo(np.float32).min

    options = {"num_beams": 2, "max_new_tokens": 6, "logits_processor": mask}
    cold = model.generate(PROMPT, do_sample=True, temperature=1e-300, top_k=0, **options)
    assert cold.token_ids == model.generate(PROMPT, **options).token_ids
