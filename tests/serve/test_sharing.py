import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import nspeed
from support.models.checkpoints import SIZES, tiny_checkpoint
from support.models.gated_delta import write_text
from support.serving import ENDLESS, USES_COMPLETIONS, serving, wait_until, watched_steps

pytestmark = USES_COMPLETIONS


def request(number):
    prompt = np.random.default_rng(number).integers(3, 320, 3 + 7 * number).tolist()
    return {"prompt": prompt, "max_tokens": 40, "temperature": number % 2, "seed": number, "logprobs": 0, **ENDLESS}


def all_at_once(served, requests):
    """The choices, and the steps that made them."""
    with ThreadPoolExecutor(len(requests)) as pool, watched_steps(served.model, held=True) as (steps, permits):
        futures = [pool.submit(served.complete, **one) for one in requests]
        wait_until(lambda: served.sequences() == len(requests))
        permits.release(10**4)
        return [future.result().choices for future in futures], steps


@pytest.fixture(scope="module")
def lone_replies(served):
    return [served.complete(**request(number)).choices for number in range(16)]


def test_sixteen_replies_at_once_equal_the_lone_ones(served, lone_replies):
    served.model.reset_cache()
    replies, steps = all_at_once(served, [request(number) for number in range(16)])
    assert replies == lone_replies
    assert max(map(len, steps)) == 16
    assert len(steps) < 50


def test_guesses_save_steps_and_change_no_reply(f32_file, alone):
    looping = {"logprobs": 3, "max_tokens": 60, "extra_body": {"ignore_eos": True, "repetition_penalty": 0.2}}
    requests, found = [request(number) | looping for number in (0, 1)], {}
    for draft in ("off", "auto", alone):
        with serving(f32_file, draft=draft) as served:
            found[draft] = all_at_once(served, requests)
            served.assert_no_page_is_held()
    plain, every_step = found.pop("off")
    for replies, steps in found.values():
        assert replies == plain
        assert len(steps) < len(every_step) - 10
    with pytest.raises(nspeed.OptionError, match="draft cannot be"), serving(f32_file, draft="on"):
        pass


def test_replies_that_outgrow_the_cache_together_take_turns(f32_file, lone_replies):
    page_bytes = 32 * 2 * 2 * 32 * 4  # Tokens, layers, keys and values, their width, f32.
    with serving(f32_file, cache_mb=8.5 * page_bytes / 1e6, prompt_chunk=24) as served:
        replies, _ = all_at_once(served, [request(number) for number in range(16)])
        assert replies == lone_replies
        assert served.metric("nspeed_pauses_total") > 0
        assert served.model.engine.pages.program.add_page(False) <= 8  # Pages are numbered as they are made.
        assert served.chat([{"role": "user", "content": "x" * 200}], **ENDLESS).usage.total_tokens == 256
        with pytest.raises(openai.BadRequestError, match=r"context length is 256 tokens, .* cache"):
            served.complete([5] * 256)
        served.assert_no_page_is_held()


def test_recurrent_states_count_against_the_cache(tmp_path):
    path = nspeed.convert_model(write_text(tmp_path, linear_key_head_dim=64), tmp_path / "f32.gguf")
    with nspeed.load(path, threads=1) as model:
        page, program = model.engine.pages.page_bytes, model.engine.pages.program
        state, log = program.state_bytes, program.log_bytes
    assert page < state < 2 * page  # So a sequence keeps a state for every 64 tokens, and three more.
    with pytest.raises(nspeed.OptionError, match="recurrent states"), serving(path, cache_mb=3 * state / 1e6):
        pass
    with serving(path, cache_mb=(4 * page + 4 * state + 3 * log) / 1e6, prompt_chunk=24) as served:
        with ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(lambda token: served.complete([token] * 50, max_tokens=46, **ENDLESS), (5, 6, 7)))
        assert [reply.usage.total_tokens for reply in replies] == [96] * 3
        states = served.model.engine.states
        assert states.states_in_use + states.spare_states <= 4
        with pytest.raises(openai.BadRequestError, match=r"context length is 96 tokens, .* cache"):
            served.complete([5] * 96)


def test_layers_with_a_sliding_window_count_only_that_against_the_cache(tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    path = nspeed.convert_model(tiny_checkpoint(tmp_path, "qwen2", **SIZES["llama"] | windows), tmp_path / "f32.gguf")
    layer_page = 32 * 2 * 32 * 4  # Tokens, keys and values, their width, f32.
    with serving(path, cache_mb=16.5 * layer_page / 1e6, prompt_chunk=24) as served:
        assert served.complete([5] * 300, max_tokens=200, **ENDLESS).usage.total_tokens == (16 - 3) * 32
        assert served.model.engine.pages.bytes_made <= 16 * layer_page


def test_a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt(f32_file):
    with (
        serving(f32_file, prompt_chunk=16, draft="off") as served,
        ThreadPoolExecutor() as pool,
        watched_steps(served.model, held=True) as (steps, permits),
    ):
        futures = []
        for prompt, count in (([4], 60), ([5] * 480, 1), ([6] * 7, 1)):
            futures.append(pool.submit(served.complete, prompt, max_tokens=count, **ENDLESS))
            wait_until(lambda: served.sequences() == len(futures))
        permits.release(10**4)
        assert all(future.result().choices for future in futures)
    assert len(steps) == 60
    assert max(sum(new for _, new in step) for step in steps) <= 1 + 16 + 7
    assert any((0, 7) in step for step in steps[:4])


def test_the_choices_of_a_request_read_its_prompt_once(served):
    with watched_steps(served.model) as (steps, _):
        served.complete([9] * 129, n=4, max_tokens=2, temperature=1, **ENDLESS)
    assert sum(new for step in steps for _, new in step) == 128 + 4 * 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_ends_the_work_and_frees_the_pages(f32_file, stream):
    body = json.dumps({"prompt": [7] * 70, "max_tokens": 900, "n": 3, "ignore_eos": True, "stream": stream})
    with serving(f32_file, batch_size=2) as served, watched_steps(served.model, held=True) as (steps, permits):
        with socket.create_connection(("127.0.0.1", served.http.base_url.port)) as client:
            client.sendall(
                f"POST /v1/completions HTTP/1.1\r\nHost: [::1]\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            permits.release(5)
            wait_until(lambda: len(steps) == 5)
            assert served.model.engine.pages.pages_in_use > 0
        wait_until(lambda: not served.server.server_state.tasks)
        permits.release(1)
        served.assert_no_page_is_held()
        assert served.metric("nspeed_sequences_total", reason="cancelled") == 3


@pytest.mark.parametrize("seconds", [120, 0])
def test_at_shutdown_a_reply_has_some_time_and_then_gets_an_error(f32_file, seconds):
    with serving(f32_file, shutdown_seconds=seconds) as served, ThreadPoolExecutor() as pool:
        with watched_steps(served.model, held=True) as (_, permits):
            future = pool.submit(served.complete, max_tokens=20 if seconds else 1000, **ENDLESS)
            wait_until(served.sequences)
            served.server.should_exit = True
            wait_until(lambda: not served.server.servers[0].is_serving())
            wait_until(lambda: permits.release() or future.done())
        if seconds:
            assert future.result().usage.completion_tokens == 20
        else:
            assert (future.exception().status_code, future.exception().code) == (503, "shutting_down")


SECRET = np.random.default_rng(99).integers(3, 320, 100).tolist()


def cached(served, prompt=SECRET, **labels):
    return served.complete(prompt, max_tokens=1, extra_body=labels).usage.prompt_tokens_details.cached_tokens


def test_only_requests_with_the_same_labels_share_prefixes(served):
    senders = [{}, *({field: name} for field in ("user", "safety_identifier", "cache_salt") for name in "ab")]
    senders += [{"user": "a", "cache_salt": "b"}, {"user": "ab"}, {"user": "a", "safety_identifier": "b"}]
    served.model.reset_cache()
    assert [cached(served, **labels) for labels in senders] == [0] * len(senders)
    assert [cached(served, **labels) for labels in senders] == [99] * len(senders)
    chats = [served.chat(max_tokens=1, user=name).usage.prompt_tokens_details.cached_tokens for name in "aba"]
    assert chats[0] == chats[1] == 0 < chats[2]


def test_a_users_prefix_neither_replaces_nor_extends_anothers(served):
    served.model.reset_cache()
    assert [cached(served, SECRET[:length], user=name) for name, length in (("a", 40), ("b", 70), ("c", 20))] == [0] * 3
    assert [cached(served, user=name) for name in "abc"] == [40, 70, 20]


@pytest.mark.parametrize("pages", [100, 9])
def test_running_and_paused_requests_of_other_users_save_no_work(f32_file, pages):
    requests = [{"prompt": SECRET, "max_tokens": 40, "user": name, **ENDLESS} for name in "abc"]
    with serving(f32_file, cache_mb=(pages + 0.5) * 32 * 2 * 2 * 32 * 4 / 1e6, prompt_chunk=32) as served:
        _, steps = all_at_once(served, requests)
        assert served.metric("nspeed_cached_tokens_total") == 0
        pauses = served.metric("nspeed_pauses_total")
        assert bool(pauses) == (pages == 9)
        assert sum(start == 0 for step in steps for start, _ in step) == 3 + pauses
