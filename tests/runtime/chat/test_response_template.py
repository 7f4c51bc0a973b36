"""A checkpoint's response_template is read as transformers reads it."""

import pytest
from transformers.utils.chat_parsing import parse_response

import nspeed
from nspeed.runtime.chat import response_template
from support.models.tokenizer_folders import both_tokenizers, tokenizer_folder
from support.scripted import called, say, tool

TEMPLATE = "{{ tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}assistant:{{ opened }}"
TOOLS = [tool(city={"type": "string"}, limit={"type": "integer"}, tags={"type": "array"})]
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
BY_NAME = {"open_pattern": r"\s*@(?P<name>\w+)", "close": "@@", "repeats": True, "transform": NAMED}
CALLS = [
    (
        {"open": "((", "close": "))", "repeats": True, "content": "json", "transform": {"function": "{content}"}},
        '(({"name": "look", "arguments": {"city": "Oslo", "limit": "3"}}))(({"name": "look", "arguments": {}}))',
    ),
    (
        BY_NAME | {"content": "json", "content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]}},
        '@look{city:«a "b"\n»,tags:[1,«c»]}@@',
    ),
    (
        BY_NAME | {"content": "xml-inline", "content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</>"}},
        "@look <city>7</><limit>7</><tags>[1]</>@@ @look <city>B</>@@",
    ),
    (BY_NAME | {"content": "kv-lines"}, "@look\ncity: Oslo\nlimit: 2\n@@"),
    (
        {
            "open": ["CALLS", "CALLS:"],
            "content": "python-call-list",
            "transform_each": True,
            "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}},
        },
        "CALLS:[look(city='a\\nb', tags=[True, None]), look()]",
    ),
]


def declared(**fields):
    thought = {"open": "~mull~", "close": "~done~"}
    return {"start_anchor": "assistant:", "fields": {"thinking": thought, "content": {"close": "~end~"}} | fields}


@pytest.mark.parametrize(("field", "text"), CALLS)
@pytest.mark.parametrize("opened", ["", "~mull~"])
def test_replies_read_as_in_transformers(scripted, field, text, opened):
    template, text = declared(tool_calls=field), "~mull~ Hm ~done~\nOne moment.".removeprefix(opened) + text
    expected = parse_response(text, template, prefix=f"assistant:{opened}", tools=TOOLS)
    model = scripted(TEMPLATE, response_template=template)
    result = say(model, text, tools=TOOLS, chat_template_kwargs={"opened": opened})
    assert called(result) == [tuple(call["function"].values()) for call in expected["tool_calls"]] != []
    assert (result.reasoning, result.text) == (expected["thinking"], expected["content"]) == ("Hm", "One moment.")


def test_a_region_that_holds_no_call_stays_text(scripted):
    model = scripted(TEMPLATE, response_template=declared(tool_calls=CALLS[0][0]))
    assert say(model, "So ((1 + 2)) * 3~end~", tools=TOOLS).text == "So ((1 + 2)) * 3"


def test_a_schema_begins_after_a_declared_thought(scripted):
    result = say(scripted(TEMPLATE, response_template=declared()), "~mull~Hm~done~[1]", json_schema={"type": "array"})
    assert (result.reasoning, result.text) == ("Hm", "[1]")


def test_it_gets_from_the_checkpoint_into_the_file(tmp_path):
    ours, _ = both_tokenizers(tokenizer_folder(tmp_path, response_template=declared()))
    assert ours.response_template.opening_texts == ["~mull~"]


@pytest.mark.parametrize(
    "template",
    [
        {"version": 2},
        {"fields": []},
        declared(content={"close": [3]}),
        declared(content={"close_pattern": "("}),
        declared(content={"close_pattern": "((a{999}){999}){999}"}),
    ],
)
def test_a_damaged_one_is_passed_over_with_a_warning(scripted, template, caplog):
    assert say(scripted(TEMPLATE, response_template=template), "Fine.").text == "Fine."
    assert "response_template cannot be used" in caplog.text


def test_a_pattern_that_never_ends_is_stopped(scripted, monkeypatch):
    monkeypatch.setattr(response_template, "SECONDS", 0.01)
    model = scripted(TEMPLATE, response_template=declared(content={"close_pattern": r"(Z|Z|ZZ)+\1Y\d"}))
    with pytest.raises(nspeed.ModelFileError, match="response_template ran for more than"):
        say(model, "Z" * 60 + "YY")
