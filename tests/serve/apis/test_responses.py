import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.serving import HELLO
from support.tool_use import CALLS, FULL_REPLY, SECOND_PROMPT, WEATHER, call_text

TOOL = {"type": "function", "name": "weather", "description": "Tells it", "parameters": WEATHER}
CLOCK = {"type": "function", "name": "clock", "parameters": {"type": "object"}}
ASK = {"model": "tiny", "input": "Hello"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(params=["whole", "streamed"])
def create(request, chatting):
    """Also checks all that is sent against the API's definition."""

    def create(**options):
        if request.param == "whole":
            return Response.model_validate(chatting.client.responses.create(**ASK | options).to_dict())
        events = list(chatting.client.responses.create(**ASK | options, stream=True))
        assert [EVENT.validate_python(event.to_dict()).sequence_number for event in events] == [*range(len(events))]
        output = events[-1].response.output
        assert [event.item for event in events if event.type == "response.output_item.done"] == output
        for index, item in enumerate(output):
            deltas = [one for one in events if one.type.endswith(".delta") and one.output_index == index]
            whole = getattr(item, "arguments", None) or getattr(item, "input", None) or item.content[0].text
            assert ("".join(one.delta for one in deltas), {one.item_id for one in deltas}) == (whole, {item.id})
        assert events[-1].type == f"response.{events[-1].response.status}"
        return events[-1].response

    return create


def result(call, output):
    return {"type": f"{call.type}_output", "call_id": call.call_id, "output": output}


def test_a_reply_is_split_and_goes_back_as_history(create, script):
    script(FULL_REPLY, "Done.")
    reply = create(tools=[TOOL])
    thought, _, *calls = reply.output
    assert (thought.content[0].text, reply.output_text, reply.status) == ("Two cities.", "Let me look.", "completed")
    assert [(call.name, json.loads(call.arguments)["city"]) for call in calls] == [
        ("weather", "Oslo"),
        ("weather", "Köln"),
    ]
    results = [result(calls[0], "Rain"), result(calls[1], [{"type": "input_text", "text": "Sun"}])]
    reply = create(input=[*HELLO, *reply.output, *results], tools=[TOOL])
    assert (reply.output_text, script.prompts[-1]) == ("Done.", SECOND_PROMPT)
    assert reply.usage.input_tokens_details.cached_tokens > 100


def test_a_thought_comes_back_from_its_opaque_form_alone(create, script):
    script("<think>Hm.</think>Yes.")
    thought, message = create(include=["reasoning.encrypted_content"], store=False).output
    for packed, shown in ((thought.encrypted_content, "<think>Hm.</think>"), ("gAAAAB", "")):
        create(input=[*HELLO, {"type": "reasoning", "summary": [], "encrypted_content": packed}, message, *HELLO])
        assert script.prompts[-1] == f"[user]Hello|[assistant]{shown}Yes.|[user]Hello|[assistant]"


def test_the_clients_stream_helper_and_parser(chatting, script):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    script('<think>Hm.</think>{"guilty": maybe}')
    with chatting.client.responses.stream(**ASK, text_format=Verdict, temperature=0) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)


def test_a_limit_leaves_the_last_item_incomplete(create, chatting, script):
    script(FULL_REPLY)
    count = len(chatting.model.tokenizer.encode(FULL_REPLY[: FULL_REPLY.index("slo")]))
    reply = create(tools=[TOOL], max_output_tokens=count)
    assert [item.status for item in reply.output] == ["completed", "completed", "incomplete"]
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens == count
    assert create(input=[*HELLO, *reply.output, *HELLO], tools=[TOOL], max_output_tokens=1).usage


def test_tool_choice(create, script):
    script(CALLS)
    only_clock = {"type": "function", "name": "clock"}
    for choice, names in [
        ("required", {"weather"}),
        (only_clock, {"clock"}),
        ({"type": "allowed_tools", "mode": "required", "tools": [only_clock]}, {"clock"}),
        ("none", set()),
    ]:
        output = create(tools=[TOOL, CLOCK], tool_choice=choice, max_output_tokens=200).output
        assert {item.name for item in output if item.type == "function_call"} == names


def test_what_a_coding_agent_sends(create, script):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": ".*"}}
    space = {"type": "namespace", "name": "sky", "description": "The sky", "tools": [TOOL]}
    options = {
        "instructions": "Be brief",
        "tools": [space, patch, {"type": "web_search"}],
        "max_output_tokens": 32_000,
        "reasoning": {"effort": "none", "summary": "auto"},
        "text": {"verbosity": "low"},
        "prompt_cache_key": "a",
        "extra_body": {"client_metadata": {"a": "b"}},
    }
    said = call_text("sky__weather", city="Oslo") + call_text("patch", input='+ "a"\n')
    script(said, "Done.")
    first, second = create(**options).output
    assert (first.type, first.namespace, first.name) == ("function_call", "sky", "weather")
    assert (second.type, second.name, second.input) == ("custom_tool_call", "patch", '+ "a"\n')
    late = {"role": "developer", "content": [{"type": "input_text", "text": "It is late"}]}
    create(input=[*HELLO, first, second, result(first, "Rain"), result(second, "Ok"), late], **options)
    assert script.prompts[-1].startswith("[tool]sky__weather: Tells it\n[tool]patch: ")
    assert script.prompts[-1].endswith(
        f"[system]Be brief|[user]Hello|[assistant]{said}|[tool]Rain|[tool]Ok|[system]It is late|"
        "[assistant]<think></think>"
    )


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"input": [{"id": "msg_1"}]}, "input[0]"),
        ({"input": []}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]}, "input[0].content"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [TOOL], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "nothing"}, "strict": True}}}, "text.format"),
    ],
)
def test_what_cannot_be_honoured_is_named(create, options, param):
    with pytest.raises(openai.BadRequestError) as caught:
        create(**options)
    assert caught.value.param == param


def test_a_failure_ends_a_stream_with_an_error_and_a_failed_response(chatting, monkeypatch):
    monkeypatch.setattr(chatting.model.engine, "step", lambda feeds: 1 / 0)
    with pytest.raises(openai.APIError, match="failed on this request"):
        list(chatting.client.responses.create(**ASK, stream=True))
    lines = chatting.http.post("/v1/responses", json=ASK | {"stream": True}).text.splitlines()
    events = [EVENT.validate_json(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert [event.type for event in events[-2:]] == ["error", "response.failed"]


def test_a_stream_tells_of_a_full_context_in_its_failed_response(chatting):
    long = ASK | {"input": "x" * 2000}
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        chatting.client.responses.create(**long)
    with (
        pytest.raises(openai.APIError, match="maximum context length"),
        chatting.client.responses.stream(**long) as one,
    ):
        one.until_done()
    response = chatting.http.post("/v1/responses", json=long | {"stream": True})
    last = json.loads(response.text.rpartition("data: ")[2])
    assert (response.status_code, last["type"]) == (200, "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_a_number_too_large_for_a_float_is_echoed(chatting, script):
    response = chatting.http.post("/v1/responses", content='{"input": "Hi", "metadata": {"a": -1e999}}')
    assert response.json()["metadata"]["a"] < -1e308
