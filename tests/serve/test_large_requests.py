"""Large bodies, long queues and bad templates cost the server no more than they need."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from nspeed.serve import service
from support.mutations import TINY_FILE
from support.serving import HELLO, serving, wait_until, watched_steps

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
LONG = "The quick fox. " * 100_000


@pytest.mark.parametrize(
    ("path", "body"), [(COMPLETE, {"prompt": LONG}), (CHAT, {"messages": [{"role": "user", "content": LONG}]})]
)
def test_only_the_start_of_a_far_too_long_text_is_encoded(path, body, monkeypatch):
    with serving(TINY_FILE) as served:
        lengths, encode = [], served.model.tokenizer.encode
        monkeypatch.setattr(
            served.model.tokenizer,
            "encode",
            lambda text, add: lengths.append(len(text)) or encode(text, add),
        )
        assert served.http.post(path, json=body).json()["error"]["code"] == "context_length_exceeded"
    assert 0 < sum(lengths) < len(LONG) / 10


def test_a_waiting_request_does_not_keep_its_body():
    body = b'{"prompt": "fox", "max_tokens": 2, "presence_penalty": 1, "metadata": {"a": [%b[]]}}' % (b"[]," * 10_000)
    with serving(TINY_FILE, batch_size=1) as served, ThreadPoolExecutor(8) as pool:
        served.http.post(COMPLETE, content=body)
        with watched_steps(served.model, held=True) as (_, permits):
            tracemalloc.start()
            try:
                replies = [pool.submit(served.http.post, COMPLETE, content=body) for _ in range(8)]
                wait_until(lambda: served.sequences() == 8)
                gc.collect()
                held = tracemalloc.get_traced_memory()[0]
            finally:
                tracemalloc.stop()
                permits.release(100)
            assert {reply.result().status_code for reply in replies} == {200}
    assert held < 8 * 10_000 * 56 / 4  # An empty list takes 56 bytes.


def test_a_body_of_a_million_values_is_refused_before_it_is_parsed(served):
    response = served.http.post(COMPLETE, content=b'{"prompt": "fox", "metadata": [%b[]]}' % (b"[]," * 500_000))
    assert (response.status_code, response.json()["error"]["code"]) == (413, "too_large")


def test_the_bodies_of_all_requests_have_a_limit_together(monkeypatch):
    monkeypatch.setattr(service, "_LEAST_HELD_BYTES", 0)
    body = b'{"prompt": "fox", "max_tokens": 2}'.ljust(9000)
    with serving(TINY_FILE, max_body_mb=0.01) as served, ThreadPoolExecutor(4) as pool:
        with watched_steps(served.model, held=True):
            replies = [pool.submit(served.http.post, COMPLETE, content=body) for _ in range(4)]
            wait_until(lambda: served.sequences() == 4)
            assert served.http.post(COMPLETE, content=body).status_code == 429
        assert {reply.result().status_code for reply in replies} == {200}
        assert served.http.post(COMPLETE, content=body).status_code == 200


def test_a_schema_that_refers_only_to_itself_is_explained():
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"$ref": "#"}}}
    with serving(TINY_FILE) as served:
        response = served.http.post(CHAT, json={"messages": HELLO, "response_format": form})
    assert response.status_code == 400
    assert "$ref that leads only back to itself" in response.json()["error"]["message"]


def test_a_template_past_its_limits_fails_only_its_request(caplog):
    with serving(TINY_FILE, template="{{ 'x' * 10**10 }}") as served:
        assert served.http.post(CHAT, json={"messages": HELLO}).status_code == 500
        assert served.http.post(COMPLETE, json={"prompt": "fox", "max_tokens": 1}).status_code == 200
    assert "chat template took more than" in caplog.text
    assert "Traceback" not in caplog.text
