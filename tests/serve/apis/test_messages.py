import anthropic
import pydantic
import pytest

from support.serving import HELLO
from support.tool_use import CALLS, FULL_REPLY, SECOND_PROMPT, WEATHER, call_text

TOOL = {"name": "weather", "description": "Tells it", "input_schema": WEATHER}
ASK = {"model": "claude", "max_tokens": 1000, "messages": HELLO}


@pytest.fixture(params=["whole", "streamed"])
def create(request, claude):
    def create(**options):
        if request.param == "whole":
            return claude.messages.create(**ASK | options)
        with claude.messages.stream(**ASK | options) as stream:
            return stream.get_final_message()

    return create


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_reply_is_split_and_goes_back_as_history(create, script, display):
    script(FULL_REPLY, "Done.")
    options = {"tools": [TOOL], "thinking": {"type": "adaptive", "display": display}}
    reply = create(**options)
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text) == ("Two cities." * (display != "omitted"), "Let me look.")
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": "Oslo"}), ("weather", {"city": "Köln"})]
    assert (reply.stop_reason, reply.role, reply.model) == ("tool_use", "assistant", "tiny")
    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "Rain"},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": [{"type": "text", "text": "Sun"}]},
    ]
    history = [*HELLO, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    reply = create(messages=history, **options)
    assert (reply.content[0].text, reply.stop_reason, script.prompts[-1]) == ("Done.", "end_turn", SECOND_PROMPT)


def test_the_events_of_a_stream_nest(claude, script):
    script(FULL_REPLY)
    events = [
        (one.type, getattr(one, "index", None)) for one in claude.messages.create(**ASK, tools=[TOOL], stream=True)
    ]
    blocks = [(f"content_block_{stage}", index) for index in range(4) for stage in ("start", "delta", "stop")]
    expected = [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert [one for one, before in zip(events, [None, *events], strict=False) if one != before] == expected


def test_how_a_reply_ends(create, chatting, script):
    script("One. Two. Three.")
    reply = create(stop_sequences=["never", " Two"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("One.", "stop_sequence", " Two")
    script(CALLS)
    reply = create(tools=[TOOL], max_tokens=len(chatting.model.tokenizer.encode(CALLS[: CALLS.index("slo")])))
    assert (reply.content[0].input, reply.stop_reason) == ({}, "max_tokens")
    script("")
    assert create().content == []
    assert create(messages=[*HELLO, {"role": "assistant", "content": []}, *HELLO]).stop_reason == "end_turn"


def test_a_last_message_of_the_assistant_is_continued(create, script):
    script(" so.")
    reply = create(messages=[*HELLO, {"role": "assistant", "content": "It is"}])
    assert (script.prompts, reply.content[0].text) == (["[user]Hello|[assistant]It is"], " so.")


def test_thinking_is_turned_off_or_given_a_budget(create, script):
    create(thinking={"type": "disabled"})
    assert script.prompts == ["[user]Hello|[assistant]<think></think>"]
    script("<think>1 2 3 4 5 6 7 8 9</think>So.")
    reply = create(thinking={"type": "enabled", "budget_tokens": 6}, max_tokens=40)
    assert "1 2 3 4 5".startswith(reply.content[0].thinking)


def test_tool_choice(create, script):
    tools = [TOOL, {"name": "clock", "input_schema": {"type": "object"}}]
    script(CALLS)
    for choice, names in [
        ({"type": "any"}, ["weather"] * 2),
        ({"type": "auto", "disable_parallel_tool_use": True}, ["weather"]),
        ({"type": "tool", "name": "clock"}, ["clock"]),
        ({"type": "none"}, []),
    ]:
        blocks = create(tools=tools, tool_choice=choice, max_tokens=200).content
        assert [block.name for block in blocks if block.type == "tool_use"] == names


def test_a_format_holds_the_reply(claude):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    reply = claude.messages.parse(**ASK, output_format=Verdict, thinking={"type": "disabled"}, extra_body={"seed": 0})
    assert isinstance(reply.parsed_output, Verdict)


def test_tokens_are_counted_as_they_are_used(create, claude, chatting, script):
    chat = {"messages": HELLO, "system": "Be brief", "tools": [TOOL]}
    counted = claude.messages.count_tokens(model="claude", **chat).input_tokens
    chatting.model.reset_cache()
    usages = [create(**chat, metadata={"user_id": user}).usage for user in "aba"]
    assert counted == len(chatting.model.tokenizer.encode(script.prompts[0].replace("|", "<|endoftext|>")))
    assert [(one.input_tokens, one.cache_read_input_tokens) for one in usages] == [(counted, 0)] * 2 + [
        (1, counted - 1)
    ]
    assert usages[0].output_tokens == len(chatting.model.tokenizer.encode("Fine.")) + 1
    long = [{"role": "user", "content": "x" * 70_000}]
    assert claude.messages.count_tokens(model="claude", messages=long).input_tokens > 70_000


@pytest.mark.parametrize(
    ("form", "shares"),
    [
        ('{"device_id":"DEVICE","account_uuid":"","session_id":"SESSION"}', True),
        ("user_DEVICE_account__session_SESSION", True),
        ('{"app":"DEVICE","session_id":"SESSION"}', False),
        ("user_1_account__session_DEVICE-SESSION", False),
    ],
)
def test_claude_codes_sessions_share_prefixes_and_its_users_do_not(claude, script, form, shares):
    def is_reused(device, session):
        user = form.replace("DEVICE", device * 64).replace("SESSION", f"{session}-4e")
        return claude.messages.create(**ASK, metadata={"user_id": user}).usage.cache_read_input_tokens > 0

    assert [is_reused("a", 1), is_reused("a", 2), is_reused("b", 1)] == [False, shares, False]


def test_a_full_context_is_told_from_max_tokens(create, script):
    script("1 2 3 4 5 6 7 8 9 " * 9)
    long = [{"role": "user", "content": "x" * 980}]
    reasons = [create(messages=long, max_tokens=most).stop_reason for most in (3, 1000)]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]


def test_a_call_that_cannot_be_read_to_its_end_is_not_given_as_whole(chatting, create, script):
    script(CALLS.replace('"Oslo"', "1e999"))
    schema = {"type": "object", "properties": {"city": {"type": "number"}}}
    assert create(tools=[{"name": "weather", "input_schema": schema}], max_tokens=300).stop_reason == "max_tokens"
    tool = {"type": "function", "function": {"name": "weather", "parameters": schema}}
    assert chatting.chat(tools=[tool], max_tokens=300).choices[0].finish_reason == "length"


def test_what_a_coding_agent_sends(chatting, script):
    cached = {"cache_control": {"type": "ephemeral"}}
    stamp = "x-anthropic-billing-header: cc_version=2.1.9.e5; cc_entrypoint=cli; cch=a5145;"
    note = {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "Tea"}}
    call = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Mu"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "No such city", "is_error": True}
    body = {
        "system": [{"type": "text", "text": stamp}, {"type": "text", "text": "Be brief", **cached}],
        "messages": [
            {"role": "user", "content": [note]},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "AAAA"}, call]},
            {"role": "user", "content": [result, {"type": "text", "text": "Go on", **cached}]},
            {"role": "system", "content": "It is late"},
        ],
        "tools": [TOOL | cached, {"type": "web_search_20250305", "name": "web_search"}],
        "max_tokens": 32_000,
        "context_management": {"edits": []},
    }
    assert chatting.http.post("/v1/messages?beta=true", json=body).json()["stop_reason"] == "end_turn"
    assert script.prompts == [
        f"[tool]weather: Tells it\n[system]Be brief|[user]Notes\nTea|[assistant]{call_text(city='Mu')}|"
        "[tool]Error:\nNo such city|[user]Go on|[system]It is late|[assistant]"
    ]


def test_models_are_listed_in_anthropics_shape(claude):
    assert [(one.id, one.type, one.max_input_tokens) for one in claude.models.list()] == [("tiny", "model", 1024)]
    assert claude.models.retrieve("tiny").display_name == "tiny"


def test_errors_have_anthropics_shape(create, claude, chatting, monkeypatch):
    def error_of(call, **options):
        with pytest.raises(anthropic.APIStatusError) as caught:
            call(**options)
        body = caught.value.body
        assert (body["type"], set(body), set(body["error"])) == ("error", {"type", "error"}, {"type", "message"})
        return body["error"]["type"], body["error"]["message"]

    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
    for options, words in [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 2000}]}, "prompt is too long"),
        ({"messages": [{"role": "user", "content": [pdf]}]}, "messages[0].content"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"container": "a"}, "container"),
    ]:
        kind, message = error_of(create, **options)
        assert (kind, words in message) == ("invalid_request_error", True), message
    assert error_of(claude.with_options(api_key="wrong").models.list)[0] == "authentication_error"
    assert error_of(claude.models.retrieve, model_id="other")[0] == "not_found_error"
    assert error_of(create, extra_headers={"Origin": "https://other.test"})[0] == "permission_error"
    monkeypatch.setattr(chatting.model.engine, "step", lambda feeds: 1 / 0)
    assert error_of(create)[0] == "api_error"
