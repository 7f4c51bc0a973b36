import threading

import numpy as np
import pytest

import nspeed
from nspeed.compat import ModelServer
from support.generation import reference_tokens
from support.models.checkpoints import reference_model, tiny_checkpoint
from support.serving import wait_until

PROMPTS = [[40 + number] * (1 + 3 * number) + [7] for number in range(5)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("server") / "tiny")


@pytest.fixture(scope="module")
def f32_file(checkpoint):
    return nspeed.convert_model(checkpoint, checkpoint.parent / "ne-f32.bin")


@pytest.mark.parametrize(("beams", "return_prompt"), [(1, False), (3, True)])
def test_replies_match_transformers(checkpoint, f32_file, beams, return_prompt):
    replies, counts, started = {}, [], []

    def respond(responses, working):
        replies.update({response.id: response.token_ids for response in responses})
        counts.append(working)

    options = {"max_new_tokens": 8, "num_beams": beams}
    needless = {"seed": -1, "top_k": 40, "temperature": 0.8, "scratch_size_ratio": 1.0, "continuous_batching": True}
    own = {"max_request_num": 2, "return_prompt": return_prompt, "init_cb": lambda: started.append(True), "threads": 1}
    with ModelServer("llama", respond, str(f32_file), **options, **needless, **own) as server:
        assert server.Empty()
        for index, prompt in enumerate(PROMPTS):
            server.issueQuery(10 + index, [prompt, [prompt], np.array([prompt])][index % 3])
        wait_until(server.Empty)
    reference = reference_model(checkpoint)
    expected = [prompt * return_prompt + reference_tokens(reference, prompt, **options) for prompt in PROMPTS]
    assert (replies, counts[-1], started) == (dict(enumerate(expected, 10)), 0, [True])


def test_it_is_not_empty_until_the_callback_is_done_and_stops_when_deleted(f32_file):
    threads, may_return = [], threading.Event()

    def respond(responses, working):
        threads.append(threading.current_thread())
        may_return.wait(120)

    server = ModelServer("llama", respond, f32_file, max_new_tokens=2, threads=1)
    server.issueQuery(0, [5])
    wait_until(lambda: threads)
    assert not server.Empty()
    may_return.set()
    del server
    assert not threads[0].is_alive()


def test_errors_reach_the_caller(f32_file):
    with pytest.raises(nspeed.Error, match="max_new_token"):
        ModelServer("llama", print, f32_file, max_new_token=2)
    with ModelServer("llama", lambda *_: 1 / 0, f32_file, max_new_tokens=2, ctx_size=8, threads=1) as server:
        for ids, words in (([320], "vocabulary"), ([5] * 9, "context"), ([[5], [6]], "one prompt")):
            with pytest.raises(nspeed.Error, match=words):
                server.issueQuery(0, ids)
        server.issueQuery(0, [5])
        with pytest.raises(ZeroDivisionError):
            wait_until(server.Empty)
        assert server.Empty()
    with pytest.raises(nspeed.Error, match="stopped"):
        server.issueQuery(0, [5])
