import itertools
import json
import sys

import jsonschema
import pytest

import nspeed
from nspeed.runtime.decoding import reply_constraint
from support.models.tokenizer_folders import tokenizer_folder
from support.scripted import (
    JSON_CALL,
    QUESTION,
    XML_CALL,
    babbling,
    called,
    chat_template,
    prompt_of,
    say,
    saying,
    tool,
)

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
NAME, PAIRS = "{{ c.function.name }}", "{% for key, value in c.function.arguments | items %}"
QUOTED = (
    "{% macro q(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}{% for k in v %}{{ k }}:"
    "{{ q(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ q(x) }}"
    "{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
BARE = '{"name": "' + NAME + '", "parameters": {{ c.function.arguments | tojson }}}'
TEMPLATES = {
    "json": chat_template(JSON_CALL),
    "bare json": chat_template(BARE),
    "json after a name": chat_template("[TOOL_CALLS]" + NAME + "[ARGS]{{ c.function.arguments | tojson }}"),
    "xml": chat_template(XML_CALL),
    "special tags": chat_template(
        "<|call|>" + NAME + PAIRS + "<|key|>{{ key }}<|is|>{{ value if value is string else value | tojson }}<|done|>"
        "{% endfor %}<|over|>"
    ),
    "python": chat_template(
        "{{ '<|calls|>[' if loop.first else ', ' }}" + NAME + "(" + PAIRS + "{{ key }}={{ ([value] | string)[1:-1] }}"
        "{{ ', ' if not loop.last }}{% endfor %}){{ ']<|over|>' if loop.last }}"
    ),
    "own quotes": QUOTED + chat_template("<|call|>" + NAME + "{{ q(c.function.arguments) }}<|over|>"),
}
TOOLS = [tool(city=STRING, limit=INTEGER), tool("look_up", required=["word"], word=STRING)]
TWO = [("look", {"limit": 20, "city": "Köln"}), ("look_up", {"word": '}"\\ {é\n'})]


def written(model, calls):
    listed = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    text = model.tokenizer.chat_text([{"role": "assistant", "content": "", "tool_calls": listed}], False)
    return text.removeprefix("<|turn|>assistant:").removesuffix("<|eos|>")


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request, scripted):
    return scripted(TEMPLATES[request.param])


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, {"num_beams": 2}, {"json_schema": {}}])
def test_calls_come_back(model, options):
    result = say(model, written(model, TWO), tools=TOOLS, stop_strings="Köln", **options)
    assert (called(result), result.text, result.cut_short) == (TWO, "", False)
    assert len({call.id for call in result.tool_calls}) == 2


def test_they_are_read_without_llguidance_too(model, monkeypatch):
    monkeypatch.setattr(reply_constraint, "find_spec", lambda name: None)
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert called(say(model, written(model, TWO), tools=TOOLS)) == TWO
    with pytest.raises(nspeed.OptionError, match="need llguidance"):
        say(model, "", tools=TOOLS, tool_choice="required")


def test_arguments_stream_as_json(model):
    script = saying(model.tokenizer, written(model, [("look", {"city": "A long name of a city"})]))
    first, *pieces = model.stream(QUESTION, tools=TOOLS, logits_processor=script).events()
    assert first == ("call", "look")
    assert "".join(text for _, text in pieces) == '{"city": "A long name of a city"}'
    assert not any("long name" in text for _, text in pieces)


@pytest.mark.parametrize("strict", [False, True])
def test_arguments_come_in_any_order_at_any_depth(model, strict):
    inner = {"type": "object", "properties": {"x": INTEGER, "y": INTEGER}}
    tools = [tool(required=["b"], strict=strict, a=INTEGER, b=STRING, c={"anyOf": [{"$ref": "#/$defs/in"}, INTEGER]})]
    tools[0]["function"]["parameters"]["$defs"] = {"in": inner}
    for pairs in itertools.permutations({"a": 1, "b": "2", "c": {"y": 3, "x": 4}}.items()):
        calls = [("look", dict(pairs))]
        assert called(say(model, written(model, calls), tools=tools, tool_choice="look")) == calls


@pytest.mark.parametrize("strict", [False, True])
def test_values_keep_their_types(model, strict):
    optional = {"anyOf": [STRING, {"type": "null"}]}
    properties = {"text": STRING, "either": {"type": ["string", "integer"]}, "none": optional, "some": optional}
    properties |= {"flag": {"type": "boolean"}, "small": {"type": "number"}, "free": {}, "map": {"type": "object"}}
    properties |= {"pick": {"enum": ["a b", 2, None]}, "rows": {"type": "array", "items": {"enum": ["é", True]}}}
    values = {"text": "[1]", "either": 7, "none": None, "some": "1.0", "flag": True, "small": 1e-07, "free": [1, "a"]}
    values |= {"map": {"any key": [None]}, "pick": "a b", "rows": ["é", True]}
    result = say(model, written(model, [("look", values)]), tools=[tool(strict=strict, **properties)])
    assert json.dumps(called(result)) == json.dumps([("look", values)])


@pytest.mark.parametrize("seed", range(3))
def test_a_model_that_babbles_is_held_to_the_schema(model, seed):
    short = {"type": "string", "maxLength": 4}
    rows = {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2}
    digits = {"type": "string", "pattern": r"^[0-9]{2}/[ab]$"}
    tools = [tool(required=["a", "b", "c"], strict=True, a=short, b=rows, c=digits, d={"enum": [1, "x"]}), tool("no")]
    options = {"tool_choice": "required", "allowed_tools": ["look"], "logits_processor": babbling(seed)}
    result = model.generate(QUESTION, tools=tools, max_new_tokens=900, **options)
    ((name, arguments),) = called(result)
    assert (name, result.text, result.cut_short) == ("look", "", False)
    jsonschema.validate(arguments, tools[0]["function"]["parameters"] | {"additionalProperties": False})


def test_a_call_that_the_model_chose_is_held_to_the_schema_too(model):
    tools = [tool(required=["unit"], unit={"enum": ["C"]})]
    result = say(model, written(model, [("look", {"unit": "K"})]), tools=tools, max_new_tokens=400)
    assert called(result) == [("look", {"unit": "C"})]


def test_what_resembles_a_call_stays_text(model):
    texts = [written(model, [("other", {"city": "Oslo"})]), '{"name": "look", "age": 3}', "[look at this]"]
    texts += ["Write <tool_call> or <function=look> there. ", written(model, TWO).partition("look")[0] + "look."]
    for text in texts:
        result = say(model, text, tools=TOOLS, skip_special_tokens=False)
        assert (result.text, result.tool_calls) == (text, [])


def test_the_choice_of_tools(model):
    text = written(model, TWO)
    assert called(say(model, text, tools=TOOLS, parallel_tool_calls=False)) == TWO[:1]
    assert called(say(model, text, tools=TOOLS, allowed_tools=["look"])) == TWO[:1]
    assert called(say(model, text, tools=TOOLS, tool_choice="none")) == []
    named = {"type": "function", "function": {"name": "look_up"}}
    assert called(say(model, written(model, TWO[::-1]), tools=TOOLS, tool_choice=named)) == TWO[1:]
    assert "look_up" in prompt_of(model, tools=TOOLS, allowed_tools=["look"])


def test_a_call_that_is_cut_short_is_not_given(model):
    text = written(model, TWO)
    result = say(model, text, tools=TOOLS, max_new_tokens=len(model.tokenizer.encode(text[: text.index("é")])))
    assert (called(result), result.finish_reason, result.cut_short) == (TWO[:1], "length", True)


def test_no_part_of_the_arguments_that_a_limit_cuts_is_text(model):
    text = written(model, TWO[:1])
    start, stop = (len(model.tokenizer.encode(text[: text.index(word)], False)) for word in ("20", "ln"))
    assert {say(model, text, tools=TOOLS, max_new_tokens=limit).text for limit in range(start, stop)} == {""}


def test_beside_a_schema_the_text_is_json(model):
    for text in ('{"name": "<tool_call>"}', '{"name": "look", "age": 3}'):
        result = say(model, text, tools=TOOLS, json_schema={"type": "object"})
        assert (result.text, result.tool_calls, result.cut_short) == (text, [], False)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": r"^(?!\.)[a-z.]+$"},
        {"type": "string", "pattern": r"\bid\b", "format": "made-up"},
        {"type": ["number", "string"], "maximum": sys.float_info.max},
        {"type": "string", "not": {"const": "a"}},
    ],
)
def test_what_cannot_be_enforced_is_skipped_unless_strict(model, schema):
    calls, tools = [("look", {"value": "id", "unit": "C"})], [tool(value=schema, unit={"enum": ["C"]})]
    assert called(say(model, written(model, calls).replace("C", "K").replace("_K", "_C"), tools=tools)) == calls
    with pytest.raises(nspeed.OptionError, match="look, in tools, is strict"):
        say(model, "", tools=[tool(strict=True, value=schema)])
    whole = tools[0]["function"]["parameters"]
    text = '{"value": "id", "unit": "K"}'
    assert json.loads(say(model, text, json_schema=whole, strict=False).text) == calls[0][1]
    with pytest.raises(nspeed.OptionError, match="json_schema"):
        say(model, text, json_schema=whole)


HARMONY = (
    "{{ tools }}{% for m in messages %}{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>"
    "{{ m.thinking }}<|end|>{% endif %}<|start|>{{ m.role }}{% for c in (m.tool_calls or [])[:1] %} to=functions."
    + NAME
    + "<|channel|>commentary json<|message|>{{ c.function.arguments | tojson }}<|call|>{% else %}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|eos|>{% endfor %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}{# <|constrain|> #}"
)
LISTS_ONLY = "{{ tools }}{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}{% endfor %}"
AFTER_A_WORD = "<|call|>call:" + NAME + "{{ q(c.function.arguments) }}<|over|>"
OSLO = '{"city": "Oslo"}'
ON_CHANNEL = "<|channel|>commentary to=functions.look <|constrain|>json<|message|>" + OSLO + "<|call|>"


@pytest.mark.parametrize(
    ("template", "text", "before"),
    [
        ("json", 'So.\n<tool_call>{"name":"look","arguments":{"city":"Oslo"}}</tool_call>\n', "So."),
        ("json", '<tool_call>\n{\n  "name": "look",\n  "arguments": {\n    "city": "\\u004fslo"\n  }\n}', ""),
        ("json", f'<tool_call>{{"arguments": {OSLO}, "name": "look"}}</tool_call>', ""),
        ("json", f'<tool_call>[{{"name": "look", "arguments": {json.dumps(OSLO)}}}]</tool_call>', ""),
        ("bare json", f'<|python_tag|>{{"type": "function", "name": "look", "parameters": {OSLO}}}', ""),
        ("bare json", f' {{"type": "function", "function": {{"name": "look", "arguments": {OSLO}}}}};', ";"),
        ("bare json", f"<function=look>{OSLO}</function>", ""),
        ("bare json", '[look(city="Oslo")]', ""),
        ("json after a name", f'[TOOL_CALLS][{{"name": "look", "arguments": {OSLO}}}]', ""),
        ("json after a name", f"Well[TOOL_CALLS]look[CALL_ID]a1b2c3d4e[ARGS]{OSLO}", "Well"),
        ("xml", "So.\n\n<function=look>\n<parameter=city>Oslo</parameter>\n</function>\n</tool_call>", "So."),
        ("xml", "<tool_call>\n<function=look>\n<parameter=city>\nOslo\n</function>\n</tool_call>\n", ""),
        ("xml", "<tool_call>\n<function=look>\n<parameter=city>\nOslo\n</parameter>\n</tool_call>", ""),
        ("xml", "<function=look>\n<parameter=city>\nOslo\n<parameter=limit>\nnull\n</parameter>\n</function>", ""),
        (QUOTED + chat_template(AFTER_A_WORD), "call:look{city:<|q|>Oslo<|q|>}<|over|>", ""),
        (HARMONY, ON_CHANNEL.replace(" <|constrain|>", "<|channel|>commentary "), ""),
        (HARMONY, ON_CHANNEL.replace("functions.", ""), ""),
        (HARMONY, ON_CHANNEL.replace("commentary", "analysis").replace("<|constrain|>json", "code"), ""),
        ("xml", f'<tool_call>\n{{"name": "look", "arguments": {OSLO}}}\n</tool_call>', ""),
        ("python", '<|calls|>[ look(city = "Oslo") ]<|over|>Done', "Done"),
        (HARMONY, ON_CHANNEL + "And on", ""),
        (HARMONY, "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant" + ON_CHANNEL, "Looking."),
        (LISTS_ONLY + "{# <|tool_call_start|> #}", "<|tool_call_start|>[look(city='Oslo')]<|tool_call_end|>", ""),
        (LISTS_ONLY + "{# <|tool_call|> #}", f'<|tool_call|>[{{"name": "look", "arguments": {OSLO}}}]', ""),
        (LISTS_ONLY, f'<tool_call>\n{{"name": "look", "arguments": {OSLO}}}\n</tool_call>', ""),
    ],
    ids=itertools.count(),
)
def test_spellings_beside_the_templates_own(scripted, template, text, before):
    result = say(scripted(TEMPLATES.get(template, template) + "{# <|python_tag|> #}"), text, tools=TOOLS)
    assert (called(result), result.text) == ([("look", {"city": "Oslo"})], before)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_vocabulary_with_byte_tokens_and_marked_spaces(scripted, tmp_path, template):
    vocabulary = (tokenizer_folder(tmp_path, "byte_fallback") / "tokenizer.json").read_text()
    model = scripted(TEMPLATES[template], vocabulary=vocabulary)
    assert called(say(model, written(model, TWO), tools=TOOLS)) == TWO
    tools = [tool(required=["unit"], unit={"enum": ["é C"]})]
    result = model.generate(QUESTION, tools=tools, tool_choice="look", logits_processor=babbling(0))
    assert called(result) == [("look", {"unit": "é C"})]


def test_a_value_may_hold_the_tags_of_its_format(scripted):
    model = scripted(TEMPLATES["xml"])
    for text in ("a</parameter> <tool_call>\n</function>\n</tool_call><think>", "a\n</parameter>\n\nb\n</parameter>c"):
        calls = [("look", {"city": text, "limit": 1})]
        assert called(say(model, written(model, calls), tools=TOOLS)) == calls


def test_a_files_contents_and_a_large_number_are_unchanged(model):
    for text in ("\n\n  a\r\n\tb \r\n\n", " ", "null", "C:\\new\\table", "\x1b[0m"):
        calls = [("look", {"city": text, "limit": -(10**320) - 1 if text == " " else 2**64 + 1})]
        assert called(say(model, written(model, calls), tools=TOOLS)) == calls


def test_null_for_an_optional_argument_leaves_it_out(model):
    for given in ({"limit": None, "city": "Oslo"}, {"city": "Oslo", "limit": None}):
        assert called(say(model, written(model, [("look", given)]), tools=TOOLS)) == [("look", {"city": "Oslo"})]


def test_a_string_that_json_forbids_means_what_it_shows(scripted):
    text = '<tool_call>{"name": "look", "arguments": {"city": "a\n\tb \\d \\\' C:\\users", "limit": 1}}</tool_call>'
    result = say(scripted(TEMPLATES["json"]), text, tools=TOOLS)
    assert called(result) == [("look", {"city": "a\n\tb \\d ' C:\\users", "limit": 1})]


def test_bare_text_is_a_number_only_if_that_loses_nothing(scripted):
    model, tools = scripted(TEMPLATES["xml"]), [tool(version={"type": ["string", "number"]})]
    for value in ("1.10", "-0", "1e3", 1.5, 12):
        calls = [("look", {"version": value})]
        assert called(say(model, written(model, calls), tools=tools)) == calls


def test_backslashes_where_the_template_escapes_nothing(scripted):
    model = scripted(
        chat_template(
            "<|calls|>["
            + NAME
            + "("
            + PAIRS
            + "{{ key }}='{{ value }}'{{ ',' if not loop.last }}{% endfor %})]<|over|>"
        )
    )
    same = ["C:\\new\\table", 'printf("a\\n");', "a\\n\nb", "\\d+\\n"]
    escaped = {"a\\nb": "a\nb", 'f("a")\\ng("b")': 'f("a")\ng("b")', 'f("a\\\\n")': 'f("a\\n")'}
    for text, value in (dict(zip(same, same, strict=True)) | escaped).items():
        assert called(say(model, written(model, [("look", {"city": text})]), tools=TOOLS)) == [
            ("look", {"city": value})
        ]


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}])
def test_values_in_nested_tags(scripted, options):
    macro = (
        "{% macro x(v) %}{% if v is mapping %}{% for k in v %}<|ns|><{{ k }}>{{ x(v[k]) }}<|ns|></{{ k }}>{% endfor %}"
        "{% elif v is string or v is number %}{{ v }}{% else %}{% for i in v %}<|ns|><item>{{ x(i) }}<|ns|></item>"
        "{% endfor %}{% endif %}{% endmacro %}"
    )
    model = scripted(
        macro + chat_template(f'<|ns|><invoke name="{NAME}">{{{{ x(c.function.arguments) }}}}<|ns|></invoke>')
    )
    row = {"type": "object", "properties": {"item": STRING, "count": INTEGER}}
    tools = [tool(rows={"type": "array", "items": row}, none={"type": "array"}, one=row, limit=INTEGER)]
    calls = [("look", {"rows": [{"count": 1, "item": " <b>"}, {}], "none": [], "one": {"item": "12"}, "limit": 2})]
    assert called(say(model, written(model, calls), tools=tools, **options)) == calls


def test_a_template_that_shows_no_definitions_gets_them_in_place(scripted):
    tools = [tool(start={"$ref": "#/$defs/Point"})]
    tools[0]["function"]["parameters"]["$defs"] = {"Point": {"properties": {"latitude": {"$ref": "#/$defs/Point"}}}}
    for shown in ("tools | tojson", "tools[0].function.description ~ tools[0].function.parameters.properties"):
        model = scripted(chat_template().replace("tools | tojson", shown))
        assert prompt_of(model, tools=tools).count("latitude") == 1


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"draft": "lookup"}])
@pytest.mark.parametrize("call", [JSON_CALL, XML_CALL])
def test_calls_in_a_thought_count_only_if_the_reply_ends_with_them(scripted, call, options):
    model = scripted(chat_template(call, start="<think>{# </think> #}"))
    text = written(model, TWO)

    def parts(reply, **more):
        result = say(model, reply, tools=TOOLS, **options, **more)
        return result.reasoning, result.text, called(result)

    assert parts(f"Use <tool_call>.\n{text}") == ("Use <tool_call>.", "", TWO)
    assert parts(f"So {text}\n</think>\n", parallel_tool_calls=False) == ("So", "", TWO[:1])
    assert parts(f"{text}</think>No") == (text, "No", [])
    assert parts(f"{text} or not") == (f"{text} or not", "", [])
    assert parts(f"{text[:50]}</think>{text}") == (text[:50].strip(), "", TWO)
    assert parts(text, max_new_tokens=len(model.tokenizer.encode(text, False))) == (text, "", [])


def test_beside_a_strict_tool_a_thought_cannot_end_the_reply(scripted):
    model = scripted(chat_template(start="<think>{# </think> #}"))
    result = say(model, written(model, TWO[:1]), tools=[tool(strict=True, city=STRING)])
    assert (result.tool_calls, result.finish_reason) == ([], "length")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [tool(), tool()]}, "same name"),
        ({"tools": [{"type": "web_search"}]}, "Entry 1 of tools has no name"),
        ({"tools": [tool("a b")]}, "letters, digits"),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, 'of the type "object"'),
        ({"tools": [tool(a={"$ref": "other.json"})]}, "points outside"),
        ({"tools": TOOLS, "tool_choice": "other"}, "no function that fits"),
        ({"tool_choice": "required"}, "no function that fits"),
        ({"tools": TOOLS, "allowed_tools": ["other"]}, "not among the tools"),
    ],
)
def test_bad_tools_are_explained(scripted, options, message):
    with pytest.raises(nspeed.OptionError, match=message):
        scripted(chat_template()).generate(QUESTION, **options)


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/properties/city"},
        {"$ref": "#/nowhere"},
        {"type": "text", "enum": 3, "items": 4, "maxLength": "5", "required": True, "anyOf": 6},
        {"type": "array", "minItems": 10**9, "maxItems": -1},
        {"enum": []},
        None,
    ],
)
def test_a_damaged_schema_does_not_fail_the_chat(model, schema):
    calls = [("look", {"limit": 1})]
    assert called(say(model, written(model, calls), tools=[tool(city=schema, limit=INTEGER)])) == calls


def test_a_grammar_that_leads_nowhere_is_given_up_unless_strict(scripted, monkeypatch):
    model, calls = scripted(TEMPLATES["json"]), [("look", {"a": 1})]
    endless = {"required": ["a"], "a": {"$ref": "#/properties/a"}}
    assert called(say(model, written(model, calls), tools=[tool(**endless)])) == calls
    with pytest.raises(nspeed.OptionError, match="back to itself"):
        say(model, "", tools=[tool(strict=True, **endless)])

    def give_up(self, scores):
        raise nspeed.OptionError("Too many items")

    monkeypatch.setattr(reply_constraint.Constraint, "restrict", give_up)
    assert called(say(model, written(model, calls), tools=[tool(a=INTEGER)])) == calls
    with pytest.raises(nspeed.OptionError, match="Too many items"):
        say(model, written(model, calls), tools=[tool(strict=True, a=INTEGER)])
