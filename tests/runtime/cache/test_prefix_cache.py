import numpy as np
import pytest

import nspeed
from nspeed.runtime.cache import prefix_cache
from support.generation import assert_no_page_is_held

TOKENS = np.random.default_rng(0).integers(3, 320, 400).tolist()


def reused(model, prompt):
    return model.generate(prompt, max_new_tokens=1).timings.reused_tokens


@pytest.mark.parametrize("memory_dtype", ["f32", "f16", "bf16", "int8", "int8_rotated", "fp8_e5m2"])
def test_a_kept_prefix_changes_no_bit(int4_file, memory_dtype):
    warm, cold = (nspeed.load(int4_file, memory_dtype=memory_dtype, prefix_cache=keeps) for keeps in (True, False))
    random, history, total = np.random.default_rng(1), [TOKENS[:100]], 0
    for mode in [{}, {"num_beams": 2}, {"draft": "lookup", "repetition_penalty": 0.3}] * 8:
        earlier = history[random.integers(len(history))]
        prompt = earlier[: random.integers(1, len(earlier) + 9)] + random.integers(0, 320, random.integers(3)).tolist()
        found, expected = (one.generate(prompt, max_new_tokens=10, logprobs=True, **mode) for one in (warm, cold))
        assert (found.token_ids, found.logprobs) == (expected.token_ids, expected.logprobs)
        assert expected.timings.reused_tokens == 0
        history.append(prompt + found.token_ids)
        total += found.timings.reused_tokens
    assert total > 300
    assert_no_page_is_held(warm)


def test_the_longest_shared_start_is_reused_to_the_token(model):
    assert reused(model, TOKENS[:100]) == 0
    assert reused(model, [*TOKENS[:45], 1, 1, 1]) == 45
    assert reused(model, TOKENS[:100]) == 99
    assert reused(model, [*TOKENS[:45], 1, 1, 2]) == 47
    model.reset_cache()
    assert reused(model, TOKENS[:100]) == 0


def test_a_chat_reuses_its_prompt_and_its_reply(model):
    chat = [{"role": "user", "content": "Hello"}]
    first = model.generate(chat, regex="[A-Z]{20}")
    chat += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And then?"}]
    assert reused(model, chat) == len(first.prompt_token_ids + first.token_ids) - 1


def test_the_prompts_of_one_batch_share_their_start(f32_file):
    model = nspeed.load(f32_file, prompt_chunk=64)
    results = model.generate([[*TOKENS[:330], last] for last in range(4)], max_new_tokens=9)
    assert [result.timings.reused_tokens for result in results] == [0, 320, 320, 320]


def test_a_budget_drops_what_was_used_longest_ago(f32_file):
    model = nspeed.load(f32_file, prefix_cache=128)
    first, second, third = TOKENS[:64], TOKENS[64:128], TOKENS[128:192]
    assert [reused(model, one) for one in (first, second, first, third, first, second)] == [0, 0, 63, 0, 63, 0]
    assert [reused(model, TOKENS[200:]) for _ in range(2)] == [0, 128]
    assert model.engine.pages.pages_in_use == 4


def test_by_default_memory_is_bounded_but_the_latest_sequence_stays_whole(f32_file, model, monkeypatch):
    monkeypatch.setattr(prefix_cache, "_DEFAULT_BYTES", 5 * model.engine.pages.program.page_bytes)
    bounded = nspeed.load(f32_file)
    bounded.generate([TOKENS[start : start + 40] for start in range(30)], max_new_tokens=2)
    assert bounded.engine.pages.pages_in_use <= 5
    assert [reused(bounded, TOKENS[100:]) for _ in range(2)] == [0, 299]


@pytest.mark.parametrize("budget", [-1, 1.5, "big", None])
def test_a_bad_budget(f32_file, budget):
    with pytest.raises(nspeed.OptionError, match="prefix_cache"):
        nspeed.load(f32_file, prefix_cache=budget)


@pytest.mark.parametrize("comparison", [1, 2])
def test_a_dropped_stream_may_be_collected_inside_a_lookup_or_an_update(model, monkeypatch, comparison):
    expected = model.generate(TOKENS[:40], max_new_tokens=1).token_ids
    garbage = [model.stream(TOKENS[:50], eos_token_id=[])]
    next(garbage[0])
    compare, calls = prefix_cache.shared_length, []

    def compare_and_collect(*tokens):
        calls.append(tokens)
        if len(calls) == comparison:
            garbage.clear()
        return compare(*tokens)

    monkeypatch.setattr(prefix_cache, "shared_length", compare_and_collect)
    assert model.generate(TOKENS[:40], max_new_tokens=1).token_ids == expected
    assert not garbage
    assert_no_page_is_held(model)
