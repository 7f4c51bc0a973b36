import json

import pytest

from nspeed.serve import transport
from support.serving import HELLO, watched_steps
from support.tool_use import call_text


@pytest.mark.parametrize(
    ("path", "body", "sign", "end"),
    [
        ("/v1/completions", {"prompt": "Hi"}, ": keep-alive", "data: [DONE]"),
        ("/v1/chat/completions", {"messages": HELLO}, ": keep-alive", "data: [DONE]"),
        ("/v1/responses", {"input": "Hi"}, "event: response.in_progress", "event: response.completed"),
        ("/v1/messages", {"messages": HELLO}, "event: ping", "event: message_stop"),
    ],
)
def test_keep_alives_flow_while_the_prompt_is_read(chatting, script, monkeypatch, path, body, sign, end):
    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0.01)
    with (
        watched_steps(chatting.model, held=True) as (steps, permits),
        chatting.http.stream("POST", path, json=body | {"stream": True}) as response,
    ):
        lines = response.iter_lines()
        for _ in range(3):
            assert sign in lines
        assert not steps
        permits.release(100)
        assert end in list(lines)


def test_events_flow_while_a_custom_tools_input_is_written(chatting, script, monkeypatch):
    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0.01)
    script(said := "So." + call_text("patch", input="1 2 3 4 5 6"))
    body = {"input": "Hi", "tools": [{"type": "custom", "name": "patch"}], "stream": True}
    with (
        watched_steps(chatting.model, held=True) as (_, permits),
        chatting.http.stream("POST", "/v1/responses", json=body) as response,
    ):
        permits.release(len(chatting.model.tokenizer.encode(said[: said.index("5")])))
        lines = response.iter_lines()
        next(line for line in lines if "custom_tool_call" in line)
        after = [line for line, _ in zip(lines, range(20), strict=False) if "response.in_progress" in line]
        permits.release(100)
    message, call = json.loads(after[1].removeprefix("data: "))["response"]["output"]
    assert (message["content"][0]["text"], call["status"]) == ("So.", "in_progress")


def test_the_clients_read_past_them(chatting, claude, script, monkeypatch):
    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chatting.chat(stream=True)) == "Fine."
    with chatting.client.responses.stream(model="tiny", input="Hi") as stream:
        assert stream.get_final_response().output_text == "Fine."
    with claude.messages.stream(model="tiny", messages=HELLO, max_tokens=99) as stream:
        assert stream.get_final_text() == "Fine."
