import json

import jsonschema
import pytest

from nspeed.serve import preprocess
from nspeed.serve.tool_calls import HERMES_FORMAT, native_format
from support.serving import HELLO, serving

WEATHER = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Köln"]}}, "required": ["city"]}
NOTE = {"type": "object", "properties": {"text": {"type": "string", "maxLength": 9}}, "required": ["text"]}
TOOLS = [
    {"type": "function", "function": {"name": "get", "description": "Gets", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get_note", "description": "Notes", "parameters": NOTE}},
]


def template(calls):
    return (
        "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}\n{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


EACH, NAME, ARGUMENTS = "{% for c in m.tool_calls %}", "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
# Each template, and how it writes a call of `get` and then one of `get_note`.
FORMATS = {
    "none": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endfor %}",
        '<tool_call>\n{"name": "get", "arguments": %s}\n</tool_call>\n'
        '<tool_call>\n{"name": "get_note", "arguments": %s}\n</tool_call>',
    ),
    "list after a special token": (
        template(
            "<|im_end|>[" + EACH + '{"name": "' + NAME + '", "arguments": ' + ARGUMENTS + "}{{ ', ' if not loop.last }}"
            "{{ raise_exception('Bad id') if c.id | length != 9 }}{% endfor %}]"
        ),
        '<|im_end|>[{"name": "get", "arguments": %s}, {"name": "get_note", "arguments": %s}]',
    ),
    "name in a tag": (
        template(EACH + "<call>" + NAME + "<|im_end|>" + ARGUMENTS + "</call>{% endfor %}"),
        "<call>get<|im_end|>%s</call><call>get_note<|im_end|>%s</call>",
    ),
    "one bare object": (
        template(
            "{{ raise_exception('One call') if m.tool_calls | length > 1 }}"
            + (EACH + '{"name": "' + NAME + '", "parameters": ' + ARGUMENTS + "}{% endfor %}")
        ),
        '{"name": "get", "parameters": %s}%.0s',
    ),
}
CITY, TEXT = {"city": "Köln"}, {"text": '}"\\ {é'}


@pytest.fixture(scope="module", params=FORMATS)
def calling(request, f32_file):
    """A server, the text of two calls in its format, and what they mean."""
    source, written = FORMATS[request.param]
    with serving(f32_file, source) as served:
        text = written % tuple(json.dumps(one, ensure_ascii=False) for one in (CITY, TEXT))
        yield served, text, [("get", CITY), ("get_note", TEXT)][: 1 + ("get_note" in text)]


@pytest.fixture
def wish(calling, monkeypatch):
    """Makes the model, which is random, want to write a text and then end."""

    def wish(text):
        tokens = [*calling[0].model.tokenizer.encode(text), 0]

        def biases(body, vocab_size):
            left = list(tokens)

            def favour(ids, scores):
                scores[left.pop(0) if left else 0] += 1000

            return [favour]

        monkeypatch.setattr(preprocess, "biases", biases)

    return wish


def called(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def test_text_and_then_calls_unless_they_are_bare_json(calling, wish):
    served, text, meant = calling
    wish("A <t {fox\n" + text)
    if text.startswith("{"):
        assert served.chat(tools=TOOLS).choices[0].message.content == "A <t {fox\n" + text
        return
    choice = served.chat(tools=TOOLS, stop="Köln").choices[0]
    assert (choice.message.content, called(choice.message), choice.finish_reason) == ("A <t {fox", meant, "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == len(meant)


def test_arguments_keep_their_values_in_any_spelling(calling, wish):
    served, text, meant = calling
    escaped = text.replace("ö", r"\u00f6").replace("é", r"\ud83d\ude42\/")
    wish(escaped)
    expected = [("get", CITY), ("get_note", {"text": TEXT["text"].replace("é", "🙂/")})][: len(meant)]
    for choice in ("auto", "required"):
        assert called(served.chat(tools=TOOLS, tool_choice=choice).choices[0].message) == expected
    wish(answer := r'{"city": "K\u00f6ln", "path": "a\/b"}')
    form = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}
    assert served.chat(response_format=form).choices[0].message.content == answer


def test_a_stop_string_matches_a_special_token(calling, wish):
    wish("A fox\n<|im_start|>user")
    for tools in ({}, {"tools": TOOLS}):
        choice = calling[0].chat(stop="x\n<|im_start|>u", **tools).choices[0]
        assert (choice.message.content, choice.finish_reason) == ("A fo", "stop")


def test_calls_stream(calling, wish):
    served, text, meant = calling
    wish(text)
    with served.client.chat.completions.stream(model="tiny", messages=HELLO, tools=TOOLS, temperature=0) as stream:
        choice = stream.get_final_completion().choices[0]
    assert (choice.message.content or None, called(choice.message), choice.finish_reason) == (None, meant, "tool_calls")


def test_the_model_may_decline(calling, wish):
    served, text, _ = calling
    wish("No need, <tool {\n")
    choice = served.chat(tools=TOOLS).choices[0]
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
        "No need, <tool {\n",
        None,
        "stop",
    )
    assert served.chat(tools=TOOLS, stop=",").choices[0].message.content == "No need"
    wish(text)
    assert served.chat(tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None


def test_one_call_at_most(calling, wish):
    served, text, meant = calling
    wish(text)
    assert called(served.chat(tools=TOOLS, parallel_tool_calls=False).choices[0].message) == meant[:1]


def test_a_call_that_is_cut_short_says_so(calling, wish):
    served, text, _ = calling
    wish(text)
    count = len(served.model.tokenizer.encode(text[: text.index("ln")]))
    choice = served.chat(tools=TOOLS, max_tokens=count).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("length", '{"city": "Kö')


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "get_note"}}])
def test_a_random_model_is_held_to_the_schemas(calling, choice):
    reply = calling[0].chat(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, temperature=1, seed=0, n=3)
    for one in reply.choices:
        ((name, arguments),) = called(one.message)
        assert (one.finish_reason, one.message.content) == ("tool_calls", None)
        assert name == "get_note" or choice == "required"
        jsonschema.validate(arguments, {"get": WEATHER, "get_note": NOTE}[name])


def test_a_reply_is_a_call_or_fits_the_response_format(calling, wish):
    served, text, meant = calling
    options = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    wish('{"name": "<tool_call>"}')
    assert served.chat(**options).choices[0].message.content == '{"name": "<tool_call>"}'
    wish(HERMES_FORMAT.text(meant) if text.startswith("{") else text)
    assert called(served.chat(**options).choices[0].message) == meant


@pytest.mark.parametrize("tools", [TOOLS[:1], []])
def test_calls_and_results_go_back_into_the_prompt(calling, wish, monkeypatch, tools):
    served, text, _ = calling
    wish(text)
    message = served.chat(tools=TOOLS).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"R{call.function.name}!"} for call in message.tool_calls
    ]
    tokenizer, prompts = served.model.tokenizer, []
    monkeypatch.setattr(tokenizer, "encode", lambda text, special: prompts.append(text) or [5])
    served.chat([*HELLO, message.model_dump(), *results], tools=tools, max_tokens=1)
    assert text in prompts[0]
    assert all(result["content"] in prompts[0] for result in results)
    assert ("Gets" in prompts[0]) == bool(tools)


def test_arguments_that_are_not_json_make_no_format(alone, monkeypatch):
    calls = EACH + NAME + "{% for k, v in c.function.arguments.items() %}<{{ k }}>{{ v }}{% endfor %}{% endfor %}"
    monkeypatch.setattr(alone.tokenizer, "chat_template", template(calls))
    assert native_format(alone.tokenizer, with_tools=True) is None
