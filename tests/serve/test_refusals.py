import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import openai
import pytest

from nspeed.serve import transport
from support.serving import HELLO, USES_COMPLETIONS, serving, wait_until, watched_steps

pytestmark = USES_COMPLETIONS

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


def assert_error(response, status, param=None):
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"}), error
    assert error["param"] == param, error
    return error["message"]


def tool(parameters, name="f", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def schema(definition):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": definition, "strict": True}}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {"reasoning_effort": "huge"}, "reasoning_effort"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools"),
        (CHAT, {"grammar": "root ::= 'a'"}, "grammar"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"messages": [{"role": "user", "content": "What?", "images": ["AAAA"]}]}, "messages[0].images"),
        (CHAT, {"temperature": "0"}, "temperature"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"max_tokens": 1, "min_tokens": 2}, "min_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logit_bias": {"320": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"²": 1}}, "logit_bias"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": "x" * 2000}]}, "messages"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"response_format": schema({"type": "nothing"})}, "response_format"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tool_choice": ["auto"]}, "tool_choice"),
        (CHAT, {"tools": [tool({})], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        (CHAT, {"tools": [tool({}), tool({})]}, "tools"),
        (CHAT, {"tools": [tool({}, name='f" | "g')]}, "tools[0].function.name"),
        (CHAT, {"tools": [tool({"type": "string"})]}, "tools"),
        (CHAT, {"tools": [tool({"properties": {"a": {"uniqueItems": True}}}, strict=True)]}, "tools"),
        (COMPLETE, {"prompt": []}, "prompt"),
        (COMPLETE, {"prompt": [320]}, "prompt"),
        (COMPLETE, {"prompt": [1.5]}, "prompt"),
        (COMPLETE, {"prompt": [5] * 1024}, "prompt"),
        (COMPLETE, {"prompt": ["a", "b"], "n": 100}, "n"),
        (COMPLETE, {"suffix": "end"}, "suffix"),
        (COMPLETE, {"best_of": 2}, "best_of"),
    ],
)
def test_a_parameter_that_cannot_be_honoured_is_named(served, path, body, param):
    least = {"messages": HELLO} if path == CHAT else {"prompt": "Hi"}
    message = assert_error(served.http.post(path, json=least | {"stream": True} | body), 400, param)
    assert param in message


def test_a_tool_that_is_not_strict_may_have_keywords_that_cannot_be_enforced(served):
    assert served.chat(tools=[tool({"properties": {"a": {"uniqueItems": True}}})], max_tokens=1).choices


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"prompt": NaN}', b'{"a": "\\ud800", "b": NaN}', b"[" * 9999]
)
def test_bad_json(served, body):
    assert "JSON" in assert_error(served.http.post(COMPLETE, content=body), 400)


def test_unknown_paths_methods_and_models(served, f32_file):
    for path in ("/v1/images/generations", "/docs", "/openapi.json"):
        assert_error(served.http.get(path), 404)
    assert_error(response := served.http.get(CHAT), 405)
    assert response.headers["allow"] == "POST"
    assert_error(served.http.get("/v1/models/other"), 404, "model")
    assert served.complete(model="other").model == "tiny"
    with serving(f32_file, any_name=False) as named, pytest.raises(openai.NotFoundError, match="'tiny'"):
        named.complete(model="other")


def test_no_url_or_path_in_a_request_is_opened(served, tmp_path):
    pipe = tmp_path / "schema.json"
    os.mkfifo(pipe)  # Opening it would block, and the request would time out.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in (f"http://127.0.0.1:{listener.getsockname()[1]}/a.json", pipe.as_uri(), str(pipe)):
            image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": target}}]}]
            nested = {"properties": {"a": {"anyOf": [{"$ref": target}]}}}
            for body, param in [
                ({"messages": image}, "messages[0].content"),
                ({"response_format": schema(nested)}, "response_format"),
                ({"tools": [tool(nested)]}, "tools"),
                *(({name: target}, name) for name in ("images", "audio", "json_schema", "chat_template")),
            ]:
                assert_error(served.http.post(CHAT, json={"messages": HELLO} | body), 400, param)
            for path, body in [
                (
                    "/v1/responses",
                    {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": target}]}]},
                ),
                ("/v1/responses", {"input": "Hi", "text": {"format": {"type": "json_schema", "schema": nested}}}),
                (
                    "/v1/messages",
                    {
                        "messages": [
                            {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": target}}]}
                        ]
                    },
                ),
                ("/v1/messages", {"messages": HELLO, "tools": [{"name": "f", "input_schema": nested}]}),
            ]:
                assert served.http.post(path, json=body).status_code == 400
            assert_error(served.http.post("/v1/audio/transcriptions", files={"file": (None, target)}), 400, "file")
            based = {"$id": target, "$schema": target, "$ref": "#/$defs/missing"}
            for body in ({"model": target, "draft": target, "tokenizer": target}, {"response_format": schema(based)}):
                assert served.http.post(CHAT, json={"messages": HELLO, "max_tokens": 1} | body).status_code in (
                    200,
                    400,
                )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_api_key(f32_file):
    with serving(f32_file, api_key="sesame") as served:
        assert served.chat(max_tokens=1).choices
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="sesam").models.list()
        for header in (b"", b"sesame", b"Basic sesame", b"Bearer sesame2", b"Bearer s\xe9same"):
            for path in (CHAT, "/metrics", "/nothing", "/health/"):
                assert_error(served.http.post(path, headers={b"Authorization": header}), 401)
        for key, status in (("sesame", 200), ("sesame2", 401), ("", 401)):
            headers = {"Authorization": "Bearer stand-in", "x-api-key": key}
            assert served.http.get("/v1/models", headers=headers).status_code == status
        assert served.http.get("/health", headers={"Authorization": ""}).status_code == 200


def test_a_large_or_slow_body_is_refused_before_it_has_all_come(f32_file, monkeypatch):
    def status(header, data):
        connection = HTTPConnection("127.0.0.1", served.http.base_url.port, timeout=120)
        connection.putrequest("POST", COMPLETE)
        connection.putheader(*header)
        connection.endheaders(data)
        with connection.getresponse() as response:
            assert "message" in json.load(response)["error"]
        connection.close()
        return response.status

    with serving(f32_file, max_body_mb=0.001) as served:
        assert status(("Content-Length", "1001"), b"{") == 413
        assert status(("Transfer-Encoding", "chunked"), (b"200\r\n" + b" " * 512 + b"\r\n") * 2) == 413
        assert_error(served.http.post(COMPLETE, content=b" " * 5_000_000), 413)
        assert served.http.post(COMPLETE, content=iter([b'{"prompt": "Hi"}'.ljust(1000)])).status_code == 200
        monkeypatch.setattr(transport, "BODY_SECONDS", 0.01)
        assert status(("Content-Length", "10"), b"{") == 408


def test_a_full_queue_answers_while_the_model_is_busy(f32_file):
    with serving(f32_file, batch_size=1, max_queue=2) as served, ThreadPoolExecutor() as pool:
        with watched_steps(served.model, held=True):
            waiting = [pool.submit(served.complete) for _ in range(3)]
            wait_until(lambda: served.sequences() == 3)
            with pytest.raises(openai.RateLimitError) as refusal:
                served.complete()
            assert (refusal.value.code, refusal.value.response.headers["retry-after"]) == ("queue_full", "1")
        assert {one.result().choices[0].text for one in waiting} == {served.complete().choices[0].text}


def test_a_failed_step_ends_its_requests_and_no_others(served, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(served.model.engine, "step", lambda feeds: 1 / 0)
        assert "division" not in assert_error(served.http.post(COMPLETE, json={"prompt": "Hi"}), 500)
        with pytest.raises(openai.APIError, match="failed"):
            list(served.complete(stream=True))
    assert "division" in caplog.text
    assert served.complete().choices
    served.assert_no_page_is_held()


def test_metrics_count_and_their_labels_stay_text(f32_file):
    name = 'a"} 1\nforged{b="\\'
    with serving(f32_file, name=name) as served:
        usage = served.complete(n=2).usage
        served.http.get('/a"%0Aforged 1')
        assert served.metric("nspeed_info", model=name) == 1
        assert served.metric("nspeed_requests_total", path=COMPLETE, status="200") == 1
        assert served.metric("nspeed_requests_total", path="other", status="404") == 1
        assert served.metric("nspeed_generated_tokens_total") == usage.completion_tokens
        assert served.metric("nspeed_first_token_seconds_count") == 2
        assert not any("forged" in sample.name for sample in served.samples())
