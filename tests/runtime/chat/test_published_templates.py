"""What a published template writes for a reply, a scripted model says, and the same reply must come back."""

import json
import os
import random
import re
from itertools import takewhile
from pathlib import Path

import pytest

from nspeed.errors import Error
from nspeed.runtime.chat.parser import ReplyParser
from nspeed.runtime.chat.reasoning import effort_variables
from support.scripted import EOS, QUESTION, babbling, say

PLACE = {"type": "object", "properties": {"x": {"type": "number"}, "label": {"type": "string"}}}
PROPERTIES = {
    "city": {"type": "string"},
    "code": {"type": "string"},
    "limit": {"type": "integer"},
    "ratio": {"type": "number"},
    "exact": {"type": "boolean"},
    "unit": {"type": "string", "enum": ["C", "F"]},
    "tags": {"type": "array", "items": {"type": "string"}},
    "places": {"type": "array", "items": PLACE},
    "place": PLACE,
}


def tool(name, properties, required=()):
    described = {key: schema | {"description": "A value"} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "Does it", "parameters": parameters}}


TOOLS = [tool("look", PROPERTIES, ["city"]), tool("look_again", {})]
TYPED = {"unit": "F", "ratio": -0.25, "limit": 20, "code": "007", "exact": False, "city": "true"}
NESTED = {"tags": ["a, b", "it's"], "city": "Oslo", "place": {"label": "}]", "x": 1.5}, "places": [{"x": 2}, {}]}
AWKWARD = {"city": '  Köln 🙂 "q" it\'s <b>&amp; C:\\dir\\n', "code": "\ndef f(a, b='c'):\n\treturn {'x': [1]}\n\n"}
REPLIES = [
    [("look", TYPED)],
    [("look", NESTED)],
    [("look", AWKWARD)],
    [("look_again", {})],
    [("look", {"city": ""}), ("look_again", {}), ("look", {"limit": 3, "city": '{"a": 1}'})],
]
# Some templates close a turn with plain text, which their models have as an EOS token.
ENDINGS = re.compile(
    r"<\|(?:im_end|eot_id|eom_id|eot|end_of_text|return|call|calls|END_OF_TURN_TOKEN|role_end|end_of_msg|ifm\|im_end"
    r"|content_model_end_sampling)\|>|<turn\|>|<seed:eos>|<end_of_sentence>|\[e~\[|<SPECIAL_12>|<sep>|</assistant>"
    r"|<\uff5c(?:end▁of▁sentence|hy_eos:opensource)\uff5c>"
)


class Published:
    def __init__(self, scripted, path):
        self.source = path.read_text()
        self.model = scripted(self.source, eos=list(dict.fromkeys(ENDINGS.findall(self.source))))

    def rendered(self, messages, prompted):
        tokenizer = self.model.tokenizer
        return tokenizer.rendered(self.source, messages, prompted, TOOLS, effort_variables("auto", self.source))

    def written(self, calls=(), content="", reasoning="Ah, so."):
        """What the model would write after the prompt, or None if the template cannot write this reply."""
        for spell in (dict, json.dumps):
            functions = [{"name": name, "arguments": spell(arguments)} for name, arguments in calls]
            listed = [{"id": f"abcDEF12{n}", "type": "function", "function": one} for n, one in enumerate(functions)]
            reply = {"role": "assistant", "content": content, "reasoning_content": reasoning}
            try:
                prompt = self.rendered(QUESTION, True).rpartition("What now?")[2]
                whole = self.rendered([*QUESTION, reply | ({"tool_calls": listed} if calls else {})], False)
            except Error:
                continue
            whole = whole.rpartition("What now?")[2]
            shared = "".join(
                one for one, _ in takewhile(lambda two: two[0] == two[1], zip(prompt, whole, strict=False))
            )
            shared = shared if shared == prompt else re.sub(r"<[^<>]*$", "", shared)
            text = ENDINGS.split(whole[len(shared) :])[0].partition(EOS)[0]
            # The history may lack a thought that the prompt has opened, and the model would close it.
            if (opened := re.search(r"<think>\s*$|steps:\n$", prompt)) and not re.search(r"</think>|\[BEGIN F", text):
                text = ("</think>" if "think" in opened[0] else "[BEGIN FINAL RESPONSE]") + text
            if all(text.count(name) >= [one for one, _ in calls].count(name) for name, _ in calls):
                return text
        return None

    def check_calls(self, **options):
        for calls in REPLIES:
            if (text := self.written(calls)) is not None:
                result = say(self.model, text, tools=TOOLS, reasoning_effort="auto", **options)
                assert [(call.name, call.arguments) for call in result.tool_calls] == calls, text
                assert (result.text, result.cut_short) == ("", False), text
                assert result.reasoning == ("Ah, so." if "Ah, so." in text else None), text


@pytest.fixture(scope="module")
def current(scripted, shared_data):
    paths = sorted((shared_data / "current" / "templates").glob("*.jinja"))
    assert paths
    return {path.stem: Published(scripted, path) for path in paths}


def test_calls_come_back(current):
    for published in current.values():
        assert published.written(REPLIES[0])
        published.check_calls()


def test_thoughts_and_answers_come_back(current):
    for name, published in current.items():
        text = published.written(content="It is <b>so</b>.", reasoning="Ah,\n\nso.")
        for tools in (None, TOOLS):
            result = say(published.model, text, tools=tools, reasoning_effort="auto")
            assert result.text == "It is <b>so</b>.", name
            assert result.reasoning == ("Ah,\n\nso." if "Ah," in text else None), name


def test_a_demanded_call_or_schema_leaves_the_reply_as_it_was(current):
    strict = [{"type": "function", "function": one["function"] | {"strict": True}} for one in TOOLS]
    for name, published in current.items():
        for calls in (REPLIES[0], REPLIES[1], REPLIES[3]):
            text = published.written(calls)
            result = say(published.model, text, tools=strict, tool_choice="required", reasoning_effort="auto")
            assert [(call.name, call.arguments) for call in result.tool_calls] == calls, name
        text = published.written(content='{"answer": 42}')
        result = say(published.model, text, json_schema={"type": "object"}, reasoning_effort="auto")
        assert (result.text, result.reasoning) == ('{"answer": 42}', "Ah, so." if "Ah," in text else None), name


def test_a_model_that_babbles_is_held_to_its_format(current):
    properties = {"unit": PROPERTIES["unit"], "limit": {"type": "integer", "minimum": 1, "maximum": 9}}
    tools = [tool("look", properties | {"city": {"type": "string", "maxLength": 5}}, ["unit", "limit"])]
    for seed, (name, published) in enumerate(current.items()):
        options = {"tool_choice": "required", "thinking_budget": 3, "max_new_tokens": 600}
        result = published.model.generate(QUESTION, tools=tools, logits_processor=babbling(seed), **options)
        arguments = result.tool_calls[0].arguments
        assert (arguments["unit"] in "CF", arguments["limit"] in range(1, 10)) == (True, True), name
        assert len(arguments.get("city", "")) <= 5, name
        assert result.text == "", name


def test_whatever_came_back_is_taken_as_history(current):
    calls = [
        {"id": "call_1", "function": {"name": "look", "arguments": '{"city": "Bergen"}'}},
        {"id": "toolu_" + "2" * 30, "function": {"name": "look", "arguments": '{"city": "Tromsø", "lim'}},
    ]
    chat = [
        {"role": "developer", "content": "Be brief."},
        *QUESTION,
        {"role": "assistant", "content": None, "reasoning_content": "Cut sh"},
        {"role": "user", "content": "Go on."},
        {"role": "assistant", "content": "Looking.", "reasoning_content": "Two places.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "Rain"}]},
        {"role": "tool", "tool_call_id": calls[1]["id"], "content": "Snow"},
        {"role": "system", "content": "Mind the date."},
        {"role": "user", "content": "And then?"},
    ]
    for name, published in current.items():
        for tools in (TOOLS, None):
            result = published.model.generate(chat, tools=tools, max_new_tokens=0)
            prompt = published.model.tokenizer.decode(result.prompt_token_ids)
            wanted = ("Be brief.", "Go on.", "Bergen", "Tromsø", "Rain", "Snow", "Mind the date.", "And then?")
            assert [words for words in wanted if words not in prompt] == [], name


def read(syntax, parts, forks=False):
    parser, pieces = ReplyParser(syntax), []
    for part in parts:
        parser = parser.fork() if forks else parser
        pieces += parser.feed(part)
    joined = []
    for kind, text in pieces + parser.finish():
        is_same = joined and joined[-1][0] == kind != "call"
        joined[len(joined) - bool(is_same) :] = [(kind, joined[-1][1] + text if is_same else text)]
    return joined


def test_a_reply_reads_the_same_wherever_it_is_cut(current):
    generator = random.Random(0)
    for name, published in current.items():
        own = published.model.generator
        syntax = own.chat(own.prepare({"tools": TOOLS, "reasoning_effort": "auto"}), QUESTION).reply.plan.syntax
        whole = published.written([("look", AWKWARD | {"place": {"x": 1}})])
        texts = [whole, published.written(content=" So <tool {[ \n"), published.written(REPLIES[4]) or whole]
        texts += [re.sub(r"</think>|<channel\|>|\[/THINK\]|</parameter>|</arg_value>", "", whole)]
        for text in list(texts):  # Damaged replies too.
            start, stop = sorted(generator.sample(range(len(text)), 2))
            texts += [text[:stop], text[:start] + text[stop:], text[:stop] + text[start:]]
        for number, text in enumerate(texts):
            expected = read(syntax, [text])
            assert read(syntax, text) == expected, (name, text)
            for cut in range(len(text)) if number < 2 else generator.sample(range(len(text) + 3), 3):
                assert read(syntax, [text[:cut], text[cut:]], forks=cut % 2) == expected, (name, text, cut)


@pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="LLAMA_CPP_SOURCE does not name llama.cpp's source")
def test_nine_in_ten_of_llama_cpps_templates_read_back(scripted):
    writing, failures = 0, {}
    for path in sorted(Path(os.environ["LLAMA_CPP_SOURCE"], "models", "templates").glob("*.jinja")):
        published = Published(scripted, path)
        if published.written(REPLIES[0]):
            writing += 1
            try:
                published.check_calls()
            except (AssertionError, Error) as error:
                failures[path.stem] = str(error)[:300]
    print(f"{writing - len(failures)} of {writing} read back", *failures.items(), sep="\n")
    assert writing > 50
    assert len(failures) <= writing // 10
