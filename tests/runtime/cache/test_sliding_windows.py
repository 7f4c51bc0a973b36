"""Pages that a window has passed are freed, and no way of going back in a sequence then reads one."""

import numpy as np
import pytest
import torch

import nspeed
from nspeed.runtime.cache import prefix_cache
from support.generation import assert_beams_match, assert_no_page_is_held, reference_tokens
from support.models.checkpoints import SIZES, reference_model, tiny_checkpoint

TOKENS = np.random.default_rng(0).integers(8, 256, 300).tolist()
ENDLESS = {"eos_token_id": []}


@pytest.fixture(scope="module", params=["sliding_attention", "full_attention"])
def windowed(request, tmp_path_factory):
    """A model file and its oracle. The first block has a window of 8, and the second has one too or sees everything."""
    config = {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["sliding_attention", request.param]}
    folder = tiny_checkpoint(tmp_path_factory.mktemp("window"), "qwen2", **SIZES["llama"], **config)
    reference = reference_model(folder)
    reference.generation_config.eos_token_id = None
    return nspeed.convert_model(folder, folder / "f32.gguf"), reference


@pytest.mark.parametrize("length", [3, 90])
def test_tokens_and_beams_go_on_past_the_window(windowed, length):
    path, reference = windowed
    with nspeed.load(path, threads=1, prompt_chunk=20) as model:
        found = model.generate(TOKENS[:length], max_new_tokens=40, **ENDLESS)
        assert found.token_ids == reference_tokens(reference, TOKENS[:length], max_new_tokens=40)
        options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 40}
        assert_beams_match(reference, model.generate(TOKENS[:length], **options, **ENDLESS), **options)
        assert_no_page_is_held(model)


def test_a_sequence_holds_a_bounded_number_of_window_pages(windowed):
    with nspeed.load(windowed[0], threads=1, prefix_cache=False) as model:
        pool, held = model.engine.pages, []

        def count(_ids, scores):
            held.append(pool.pages_in_use)
            return scores

        model.generate(TOKENS[:3], max_new_tokens=317, logits_processor=count, **ENDLESS)
        # The other ten are for the blocks without a window. They take no memory if there is no such block.
        assert max(held) <= 10 + 3


def test_a_prefix_is_reused_only_where_its_window_is_kept(windowed):
    with nspeed.load(windowed[0], threads=1) as model, nspeed.load(windowed[0], threads=1, prefix_cache=False) as fresh:
        chat = TOKENS[:70] + model.generate(TOKENS[:70], max_new_tokens=150, **ENDLESS).token_ids
        # The first goes on from the end. The others branch off where only the first prompt's pages are left.
        for shared, reused in ((219, 219), (130, 64), (20, 20)):
            prompt = [*chat[:shared], 1, 2]
            found, expected = (
                one.generate(prompt, max_new_tokens=5, logprobs=True, **ENDLESS) for one in (model, fresh)
            )
            assert (found.token_ids, found.logprobs) == (expected.token_ids, expected.logprobs)
            assert found.timings.reused_tokens == reused
        assert_no_page_is_held(model)


def test_speculation_takes_tokens_back_across_pages(windowed, f32_file, eager_guesses):
    with nspeed.load(windowed[0], threads=1) as model, nspeed.load(f32_file, threads=1) as stranger:
        options = {"max_new_tokens": 130, **ENDLESS}
        expected = model.generate(TOKENS[:5], **options).token_ids
        assert model.generate(TOKENS[:5], draft=stranger, **options).token_ids == expected
        assert (
            stranger.generate(TOKENS[:5], draft=model, **options).token_ids
            == stranger.generate(TOKENS[:5], **options).token_ids
        )
        assert_no_page_is_held(model)


@torch.no_grad()
def test_a_shift_runs_the_kept_tokens_again(windowed):
    path, reference = windowed
    window, expected = TOKENS[:125], []
    for _ in range(10):
        expected.append(int(reference(torch.tensor([window])).logits[0, -1].argmax()))
        window = [*window, expected[-1]]
        if len(window) > 128:
            window = window[:10] + window[10 + 59 :]
    with nspeed.load(path, threads=1, context_length=128) as model:
        assert model.generate(TOKENS[:125], keep=10, max_new_tokens=10, **ENDLESS).token_ids == expected
        assert_no_page_is_held(model)


def test_the_next_turn_can_drop_the_reply_however_small_the_budget(windowed, monkeypatch):
    monkeypatch.setattr(prefix_cache, "_DEFAULT_BYTES", 0)
    with nspeed.load(windowed[0], threads=1, prompt_chunk=32) as model:
        for length, reused in ((100, 0), (200, 96), (300, 192)):
            assert model.generate(TOKENS[:length], max_new_tokens=100, **ENDLESS).timings.reused_tokens == reused
        # The pages of the blocks without a window, and a window each for the prompt and the reply.
        assert model.engine.pages.pages_in_use <= 13 + 2 * 3


def test_a_long_text_counts_only_its_window(windowed):
    with nspeed.load(windowed[0], threads=1, prompt_chunk=40, prefix_cache=False) as model:
        engine, step, used = model.engine, model.engine.step, []
        engine.step = lambda inputs: (step(inputs), used.append(engine.pages_in_use))[0]
        model.generate(TOKENS, max_new_tokens=180, **ENDLESS)
        assert max(used) <= engine.pages_for(480) < max(used) + 2.5
        assert engine.pages_for(480) <= (15 + 4) / 2
