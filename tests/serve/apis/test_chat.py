"""Thoughts and calls in chat completions, and what real clients send."""

import json

import jsonschema
import pytest

from support.serving import ENDLESS, HELLO, serving
from support.tool_use import CALLS, FULL_REPLY, SECOND_PROMPT, WEATHER, call_text

CHAT = "/v1/chat/completions"
TOOL = {"type": "function", "function": {"name": "weather", "description": "Tells it", "parameters": WEATHER}}
CLOCK = {"type": "function", "function": {"name": "clock", "parameters": {"properties": {"utc": {"type": "boolean"}}}}}


def called(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_is_split_and_goes_back_as_history(chatting, script, stream):
    script(FULL_REPLY, "Done.")
    if stream:
        with chatting.client.chat.completions.stream(model="tiny", messages=HELLO, tools=[TOOL]) as chunks:
            (choice,) = chunks.get_final_completion().choices
    else:
        (choice,) = chatting.chat(tools=[TOOL]).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Two cities.", "Let me look.")
    assert called(message) == [("weather", {"city": "Oslo"}), ("weather", {"city": "Köln"})]
    assert (choice.finish_reason, len({call.id for call in message.tool_calls})) == ("tool_calls", 2)
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ("Rain", "Sun"), strict=True)
    ]
    (choice,) = chatting.chat([*HELLO, message.model_dump(), *results], tools=[TOOL]).choices
    assert (choice.message.content, choice.finish_reason, script.prompts[-1]) == ("Done.", "stop", SECOND_PROMPT)


def test_a_call_that_is_cut_short_says_so_and_goes_back(chatting, script):
    script(CALLS)
    count = len(chatting.model.tokenizer.encode(CALLS[: CALLS.index("slo")]))
    (choice,) = chatting.chat(tools=[TOOL], max_tokens=count).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("length", '{"city": "O')
    assert chatting.chat([*HELLO, choice.message.model_dump(), *HELLO], tools=[TOOL], max_tokens=1).choices


def test_tool_choice(chatting, script):
    script(CALLS)
    assert chatting.chat(tools=[TOOL], tool_choice="none").choices[0].message.tool_calls is None
    assert len(chatting.chat(tools=[TOOL], parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    only_clock = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    for choice in (only_clock, {"type": "function", "function": {"name": "clock"}}):
        message = chatting.chat(tools=[TOOL, CLOCK], tool_choice=choice, max_tokens=150).choices[0].message
        assert {call.function.name for call in message.tool_calls} == {"clock"}
        assert "[tool]weather" in script.prompts[-1]


def test_a_random_model_is_held_to_the_schema(chatting):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 1, "seed": 0, "n": 3}
    for choice in chatting.chat(tools=[CLOCK], reasoning_effort="none", **options).choices:
        ((name, arguments),) = called(choice.message)
        assert (name, choice.finish_reason, choice.message.content) == ("clock", "tool_calls", None)
        jsonschema.validate(arguments, CLOCK["function"]["parameters"])


def test_the_options_of_thinking_reach_the_template(chatting, script):
    chatting.chat(reasoning_effort="none")
    chatting.chat(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert script.prompts == ["[user]Hello|[assistant]<think></think>"] * 2
    script("<think>1 2 3 4 5 6 7 8 9</think>So.")
    for name in ("thinking_budget", "thinking_token_budget"):
        reply = chatting.chat(max_tokens=40, extra_body={name: 6})
        assert "1 2 3 4 5".startswith(reply.choices[0].message.reasoning_content)
        assert reply.usage.completion_tokens_details.reasoning_tokens >= 6


def test_the_servers_defaults_yield_to_a_requests_own(chatting, f32_file):
    def prompt_tokens(**options):
        return served.chat(max_tokens=0, **options).usage.prompt_tokens

    defaults = {"chat_template": "{{ 'x' * (a + b) }}", "chat_template_kwargs": {"a": 3, "b": 4}}
    with serving(f32_file, chat_defaults=defaults) as served:
        assert (prompt_tokens(), prompt_tokens(extra_body={"chat_template_kwargs": {"b": 10}})) == (7, 13)


def test_json_begins_after_the_thought_and_may_yield_to_a_call(chatting, script):
    script('<think>Six sevens.</think>{"answer": 42}', call_text(city="Oslo"))
    message = chatting.chat(response_format={"type": "json_object"}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Six sevens.", '{"answer": 42}')
    message = chatting.chat(response_format={"type": "json_object"}, tools=[TOOL]).choices[0].message
    assert called(message) == [("weather", {"city": "Oslo"})]


def test_only_a_strict_format_must_be_enforced_in_full(served):
    def status(**strict):
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"uniqueItems": True}, **strict}}
        return served.http.post(CHAT, json={"messages": HELLO, "max_tokens": 1, "response_format": form}).status_code

    assert (status(), status(strict=True)) == (200, 400)


def test_the_last_message_is_continued_on_request(chatting, script):
    begun = [*HELLO, {"role": "assistant", "content": "It is"}]
    chatting.chat(begun)
    chatting.chat(begun, extra_body={"continue_final_message": True, "add_generation_prompt": False})
    assert script.prompts == ["[user]Hello|[assistant]It is|[assistant]", "[user]Hello|[assistant]It is"]


def test_special_tokens_are_kept_on_request(chatting, script):
    script("a<|im_start|>b")
    replies = [chatting.chat(extra_body={"skip_special_tokens": skip}) for skip in (None, False)]
    assert [reply.choices[0].message.content for reply in replies] == ["ab", "a<|im_start|>b"]


def test_half_an_emoji_becomes_a_replacement_character(chatting, script):
    body = json.dumps({"messages": [{"role": "user", "content": "\ud83d, \\ud83d, 🙂 and \ude42"}]})
    assert chatting.http.post(CHAT, content=body).status_code == 200
    assert script.prompts == ["[user]\ufffd, \\ud83d, 🙂 and \ufffd|[assistant]"]


def test_hints_and_unknown_fields_change_nothing_and_are_logged_once(served, caplog):
    hints = {"store": True, "verbosity": "low", "service_tier": "flex", "stream_options": {"a\nb": 1}}
    nothing = {"stop": [""], "functions": [], "tools": [], "audio": None, "best_of": 1}
    body = {"messages": HELLO, "temperature": 0, "max_tokens": 9}
    replies = [served.http.post(CHAT, json=body | more).json()["choices"] for more in ({}, hints | nothing, hints)]
    assert replies[0] == replies[1] == replies[2]
    assert caplog.messages == ["Ignored in this and later requests: 'a\\nb', 'service_tier', 'store', 'verbosity'."]


@pytest.mark.parametrize(
    ("limits", "tokens"),
    [
        ({"max_tokens": 32_000}, 1024),
        ({"max_completion_tokens": 10**30}, 1024),
        ({"max_tokens": -1}, 1024),
        ({"max_tokens": 3, "max_completion_tokens": 32_000}, None),
    ],
)
def test_a_limit_of_tokens_is_a_ceiling(served, limits, tokens):
    reply = served.chat([{"role": "user", "content": "x" * 980}], **limits, **ENDLESS)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (
        tokens or reply.usage.prompt_tokens + 3,
        "length",
    )
