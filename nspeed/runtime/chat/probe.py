"""Learns how a model writes its replies, by rendering made-up chats with its template and reading the result.

Each question is asked once, and only by a chat that needs the answer. A template that fails on a made-up chat merely
lacks that feature.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, TypeAlias

from nspeed.errors import InputError, ModelFileError
from nspeed.runtime.chat.formats import (
    HERMES,
    CallFormat,
    ReplyFormat,
    Tags,
    Thought,
    mentioned_thoughts,
    unwritten_format,
)
from nspeed.runtime.chat.markers import KEY, NAME, TYPE, atoms, is_tag
from nspeed.runtime.chat.parser import ReplyParser, ReplySyntax
from nspeed.runtime.chat.reasoning import effort_variables
from nspeed.runtime.chat.tools import Tool

Message: TypeAlias = dict[str, Any]
# It takes the messages, whether to add the generation prompt, the tools and further variables.
Render: TypeAlias = Callable[[list[Message], bool, list[dict[str, Any]] | None, dict[str, Any]], str]

_QUESTION, _WORDS, _THOUGHT = "A question of a probe", "Words of a reply", "Thought of a reply"
_OUTCOME, _PURPOSE = "Outcome of a call", "Purpose of a tool"
_NAMES, _KEYS, _VALUES = ("probe_one", "probe_two"), ("key_one", "key_two"), ("value_one", "value_two")
_ARGUMENTS = dict(zip(_KEYS, _VALUES, strict=True))
_PROPERTIES = {key: {"type": "string", "description": "A key"} for key in _KEYS}
_TOOLS = {name: Tool(name, _PURPOSE, {"type": "object", "properties": _PROPERTIES, "required": []}) for name in _NAMES}
_USER = {"role": "user", "content": _QUESTION}
_MAY_THINK = re.compile("think|reason|thought", re.IGNORECASE)
_LONGEST_MARKER = 400


@dataclass(frozen=True)
class ToolUse:
    """What a template does with tools. Whatever it lacks is written into the text of messages."""

    form: CallFormat
    example: str  # Of a call.
    lists_tools: bool
    shows_results: bool
    writes_calls: bool = False
    takes_json_text: bool = False  # As a call's arguments.
    after_thought: str = ""  # What leads from there to the format's opening.


class TemplateProbe:
    def __init__(self, source: str, render: Render, tokens: Sequence[str], eos_tokens: Sequence[str]) -> None:
        """`tokens` are the vocabulary's added tokens."""
        self._source, self._render, self._tokens, self._eos_tokens = source, render, tokens, eos_tokens

    @cached_property
    def takes_system(self) -> bool:
        return _WORDS in self._text([{"role": "system", "content": _WORDS}, _USER], True)

    @cached_property
    def takes_late_system(self) -> bool:
        reply = {"role": "assistant", "content": _OUTCOME, "reasoning_content": ""}
        text = self._text([_USER, reply, {"role": "system", "content": _WORDS}, _USER], True)
        return _WORDS in text.partition(_OUTCOME)[2]

    @cached_property
    def shows_reasoning(self) -> bool:
        return _THOUGHT in self._text([_USER, _reply(_WORDS, _THOUGHT)])

    @cached_property
    def shows_definitions(self) -> bool:
        """Whether the model gets to see what a $ref in a tool's schema names."""
        parameters = {"type": "object", "properties": _PROPERTIES, "$defs": {"one": {"description": _WORDS}}}
        with suppress(InputError, ModelFileError):
            return _WORDS in self._render([_USER], True, [Tool(_NAMES[0], _PURPOSE, parameters).definition()], {})
        return False

    @cached_property
    def replies(self) -> ReplyFormat:
        mentioned = mentioned_thoughts(self._source, self._tokens)
        if not _MAY_THINK.search(self._source):
            return ReplyFormat(tuple(mentioned))
        prompt = self._after_question([], True)
        shown = self._after_question([_reply(_WORDS, _THOUGHT)])
        before, _, rest = shown.partition(_THOUGHT)
        between, has_both, _ = rest.partition(_WORDS)
        closing, onward = _through_first_tag(between)
        # The prompt may open the thought itself: with a tag as the history has it, or with words that it lacks.
        opening = _beyond(before, prompt).strip() and _beyond(before, prompt)
        opening = opening or _beyond(prompt, before).strip() or "".join(filter(is_tag, atoms(before.strip())[-1:]))
        is_shown = has_both and closing.strip() not in opening and opening and len(opening + between) < _LONGEST_MARKER
        thoughts = (*[Thought(opening, closing)] * bool(is_shown), *mentioned)
        plain = self._after_question([_reply(_WORDS)]) or shown.replace(_THOUGHT, "")
        lead, has_words, ending = plain.partition(_WORDS)
        if not has_words or len(lead := _beyond(lead, prompt)) > _LONGEST_MARKER:
            return ReplyFormat(thoughts)
        lead = _without_markers(lead, [*(text for one in thoughts for text in one), *atoms(prompt.strip())[-1:]])
        restart = onward.rstrip().removesuffix(lead.rstrip()) if is_shown else ""
        return ReplyFormat(thoughts, restart, lead, self._before_eos(ending)[:_LONGEST_MARKER])

    @cached_property
    def tool_use(self) -> ToolUse:
        lists_tools = _PURPOSE in self._text([_USER], True, with_tools=True)
        for as_text in (False, True):
            if found := self._call_format(as_text):
                form, example, after_thought = found
                result = {"role": "tool", "tool_call_id": "000000000", "name": _NAMES[0], "content": _OUTCOME}
                shown = _OUTCOME in self._text([_USER, _calling([_ARGUMENTS], as_text), result], True, with_tools=True)
                return ToolUse(form, example, lists_tools, shown, True, as_text, after_thought)
        form = unwritten_format(self._source, self._tokens) if lists_tools else HERMES
        result = {"role": "tool", "content": _OUTCOME}
        shown = lists_tools and _OUTCOME in self._text([_USER, _reply(_WORDS), result], True, with_tools=True)
        example = form.written([(_NAMES[0], _ARGUMENTS)])
        return ToolUse(form, _generic(example), lists_tools, shown, after_thought=self.replies.restart)

    def _text(self, messages: list[Message], prompted: bool = False, with_tools: bool = False) -> str:
        tools = [tool.definition() for tool in _TOOLS.values()] if with_tools else None
        try:
            return self._render(messages, prompted, tools, effort_variables("auto", self._source))
        except (InputError, ModelFileError):
            return ""

    def _after_question(self, messages: list[Message], prompted: bool = False, with_tools: bool = False) -> str:
        _, found, rest = self._text([_USER, *messages], prompted, with_tools).rpartition(_QUESTION)
        return rest if found else ""

    def _before_eos(self, text: str) -> str:
        for token in filter(None, self._eos_tokens):
            text = text.partition(token)[0]
        return text.rstrip()

    def _call_format(self, as_text: bool) -> tuple[CallFormat, str, str] | None:
        """The format, an example of it, and what leads to it from a thought."""
        prompt, replies = self._after_question([], True, True), self.replies
        known = [*(text for one in replies.thoughts for text in one), replies.restart, replies.answer_opening]

        def rendered(*calls: dict[str, Any]) -> tuple[str, str]:
            """What the template writes before the calls, and then those."""
            text = _beyond(self._after_question([_calling(calls, as_text)], with_tools=True), prompt)
            own = _without_markers(text, [*known, *atoms(prompt.strip())[-1:]])
            return text.removesuffix(own), own

        framing, one = rendered(_ARGUMENTS)
        if len(one) > 4 * _LONGEST_MARKER or not (first := _first_call(one)):
            return None
        form, rest = first
        ending = self._after_question([_reply(_WORDS)], with_tools=True).partition(_WORDS)[2].strip()
        closing, stop = self._before_eos(rest.rstrip().removesuffix(ending)), ""
        if ending and closing == rest.rstrip() and closing and is_tag(last := atoms(closing)[-1]):
            closing, stop = closing.removesuffix(last), last
        form = replace(form, closing=closing, stop=stop)
        if (two := _first_call(rendered(_ARGUMENTS, _ARGUMENTS)[1])) and (second := _first_call(two[1])):
            form = replace(form, between=second[0].opening)
        form = _with_quoting(form, lambda value: rendered(_ARGUMENTS | {_KEYS[0]: value})[1])
        example = one.removesuffix(rest) + closing
        if not _reads_back(form, example):
            return None
        closed = [framing.rpartition(end)[2] for one in replies.thoughts if (end := one.closing.strip()) in framing]
        return form, _generic(example), closed[0] if closed else replies.restart


def _reply(content: str, reasoning: str = "") -> Message:
    thought = {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {}
    return {"role": "assistant", "content": content} | thought


def _calling(calls: Sequence[dict[str, Any]], as_text: bool) -> Message:
    functions = [
        {"name": name, "arguments": json.dumps(arguments) if as_text else arguments}
        for name, arguments in zip(_NAMES, calls, strict=False)
    ]
    listed = [{"id": f"{number:09}", "type": "function", "function": one} for number, one in enumerate(functions)]
    return {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": listed}


def _generic(example: str) -> str:
    words = {_NAMES[0]: "function_name", _KEYS[0]: "parameter_1", _KEYS[1]: "parameter_2"}
    words |= {_VALUES[0]: "value 1", _VALUES[1]: "value 2"}
    return re.sub("|".join(words), lambda found: words[found.group()], example).strip()


def _common_start(one: str, other: str) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(atoms(one), atoms(other), strict=False))
    return "".join(atom for atom, _ in pairs)


def _beyond(text: str, other: str) -> str:
    return text.removeprefix(_common_start(text, other))


def _through_first_tag(text: str) -> tuple[str, str]:
    """The text up to the end of its first tag, or all of it, and the rest."""
    parts = atoms(text)
    count = next((index + 1 for index, atom in enumerate(parts) if is_tag(atom)), len(parts))
    return "".join(parts[:count]), "".join(parts[count:])


def _without_markers(text: str, markers: Sequence[str]) -> str:
    """The text after any of these, such as the tags of an empty thought, at its start."""
    tagged = sorted((one.strip() for one in markers if any(map(is_tag, atoms(one)))), key=len, reverse=True)
    while found := next((one for one in tagged if text.lstrip().startswith(one)), None):
        text = text.lstrip().removeprefix(found)
    return text


def _with_holes(text: str) -> str:
    return re.sub("|".join(_KEYS), KEY, re.sub("|".join(_NAMES), NAME, text))


def _first_call(text: str) -> tuple[CallFormat, str] | None:
    """The format of the first call as far as its body, and the text after that."""
    found = re.search(f"{_KEYS[0]}(.*?){_VALUES[0]}(.*?){_KEYS[1]}.*?{_VALUES[1]}", text, re.DOTALL)
    if not found or not re.search("|".join(_NAMES), before := text[: found.start()]):
        return None
    middle, onward, after = found[1], found[2], text[found.end() :]
    if brace := re.search(r"""\{\s*["']?$""", before):
        for start in (index for index in range(brace.start()) if text[index] == "{"):
            with suppress(ValueError, RecursionError):
                stop, head = json.JSONDecoder().raw_decode(text, start)[1], _with_holes(text[start : brace.start()])
                if stop > found.end() and NAME in head:
                    return CallFormat(_with_holes(text[:start]), None, "", head), text[stop:]
        quote = middle.partition(":")[2].strip()
        form = CallFormat(_with_holes(text[: brace.start()]), None, "", quote=quote * (len(quote) > 1))
        return form, after.partition("}")[2]
    if parenthesis := re.search(r"\(\s*$", before):
        return CallFormat(_with_holes(text[: parenthesis.start()]), None, "", syntax="python"), after.partition(")")[2]
    closing = _common_start(_with_holes(onward), _with_holes(after)).rstrip()
    opening = _with_holes(onward).removeprefix(closing).strip()
    end, rest = _through_first_tag(after[len(closing.replace(KEY, _KEYS[1])) :])
    if not (closing.strip() and opening and middle.strip() and end.strip() and before.endswith(opening)):
        return None
    # What follows a closing tag that names its key is a prefix of the next tag, such as a namespace.
    if (prefix := closing.partition(f"{KEY}>")[2]) and before.endswith(prefix + opening):
        opening, closing, end = prefix + opening, closing.removesuffix(prefix), prefix + end
    tags = Tags(opening, middle, closing, end)
    return CallFormat(_with_holes(before.removesuffix(opening)), None, "", syntax=tags), rest


def _with_quoting(form: CallFormat, rendered: Callable[[Any], str]) -> CallFormat:
    """Adds how the template tells a string from other values, and whether it escapes anything."""
    if form.syntax == "python":
        found = re.search(r"""=\s*(["'])<a\\b'">\1""", rendered("<a\\b'\">"))
        return replace(form, quote=found[1] if found else "")
    if not isinstance(tags := form.syntax, Tags):
        return form
    tags = tags._replace(has_cdata="<![CDATA[" in rendered("<a\n&>"))
    tags = tags._replace(nests=KEY in tags.closing and f"{tags.opening}inner" in rendered({"inner": 1}))
    for_string, for_number = atoms(tags.middle), atoms(rendered(12345).partition(_KEYS[0])[2].partition("12345")[0])
    differing = [(one, other) for one, other in zip(for_string, for_number, strict=False) if one != other]
    if len(for_string) == len(for_number) and len(differing) == 1:
        middle = "".join(one if one == other else TYPE for one, other in zip(for_string, for_number, strict=True))
        tags = tags._replace(middle=middle, string_type=differing[0][0])
    return replace(form, syntax=tags)


def _reads_back(form: CallFormat, example: str) -> bool:
    parser = ReplyParser(ReplySyntax(calls=[form], tools=_TOOLS))
    pieces = parser.feed(example) + parser.finish()
    return "".join(text for _, text in pieces) == _NAMES[0] + json.dumps(_ARGUMENTS)
