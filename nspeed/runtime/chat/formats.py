"""How models write thoughts and tool calls. `probe.py` learns most of it, and here is what no template shows."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from nspeed.runtime.chat.markers import NAME, atoms, is_tag


class Thought(NamedTuple):
    opening: str
    closing: str


@dataclass(frozen=True)
class ReplyFormat:
    """The texts keep the template's blanks, so that they can also be dictated to the model."""

    thoughts: tuple[Thought, ...] = ()  # The model's own way comes first.
    restart: str = ""  # After a thought, where each part of a reply is a message with a header.
    answer_opening: str = ""
    ending: str = ""  # After the answer, and before any EOS.

    def framing(self) -> list[str]:
        """Markers that are no part of the text."""
        framing = [self.restart, self.answer_opening, self.ending]
        if _HARMONY in self.answer_opening:
            channels = ("commentary", "final <|constrain|>0", "final json")
            framing += [f"{_HARMONY}{channel}<|message|>" for channel in channels]
            framing.append("<|end|>")
        return [text for text in framing if any(map(is_tag, atoms(text)))]


class Tags(NamedTuple):
    """Each argument is `opening`, its key, `middle`, its value and `closing`. `end` follows the last."""

    opening: str
    middle: str
    closing: str
    end: str
    string_type: str = ""  # If `middle` gives the value's type, its word for a string.
    has_cdata: bool = False
    nests: bool = False  # Whether the members of an object, and the items of a list, are in such tags too.


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening`, a body, then `between` and a body for each further one, and `closing`.

    With a `head`, a body is a JSON object that begins so, and holds the name and the arguments. Otherwise it is only
    the arguments, and the name stands in the marker before it.
    """

    opening: str
    between: str | None  # None if the template writes one call to a message.
    closing: str
    head: str = ""
    syntax: Literal["json", "python"] | Tags = "json"
    quote: str = ""  # Around strings in which nothing is escaped, if the format has such.
    stop: str = ""  # A tag with which the model hands over to the tools, in place of its usual ending.
    is_usual: bool = False  # Of another spelling: whether the model prefers it to its template's.

    def argument_endings(self) -> list[str]:
        """Of arguments in tags. Models may leave out their own ending, and go straight to that of the call."""
        outer = [atom for atom in atoms(self.closing.strip())[:1] if is_tag(atom)]
        return [self.syntax.end.strip(), *outer] if isinstance(self.syntax, Tags) else []

    def lead(self, name: str) -> str:
        """All that comes before the first call's arguments."""
        return (self.opening + self.head).replace(NAME, name).rstrip()

    def written(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """For the formats in this file, whose templates cannot write calls themselves."""
        parts: list[str] = []
        for name, arguments in calls:
            if self.syntax == "python":
                body = f"({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
            else:
                body = json.dumps(arguments, ensure_ascii=False) + "}" * bool(self.head)
            parts.append(((self.between or "" if parts else self.opening) + self.head).replace(NAME, name) + body)
        return "".join(parts) + self.closing


_HARMONY = "<|channel|>"
_HEAD = f'{{"name": "{NAME}", "arguments": '
THINK = Thought("<think>", "</think>")
# Most open models have met this format in training, so it serves those that have none of their own.
HERMES = CallFormat("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", _HEAD)

_KIMI_CALL = f"<|tool_call_begin|>functions.{NAME}:0<|tool_call_argument_begin|>"
# Of models whose templates list tools, and cannot write calls. Each is known by its first tag.
_UNWRITTEN_CALLS = (
    CallFormat(f"<|tool_call_start|>[{NAME}", f", {NAME}", "]<|tool_call_end|>", syntax="python"),
    CallFormat("<|tool_call|>[", ", ", "]", _HEAD),
    CallFormat(
        f"<|tool_calls_section_begin|>{_KIMI_CALL}",
        f"<|tool_call_end|>{_KIMI_CALL}",
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
)
# Some templates write these thoughts only beside a call.
_UNWRITTEN_THOUGHTS = (
    Thought("<|channel>thought\n", "<channel|>"),
    Thought("<|START_THINKING|>", "<|END_THINKING|>"),
)
_CLOSES_THOUGHT = re.compile(r"</[\w:|]{0,20}think(?:ing|_fast\w*|:\w+)?>|\[/THINK\]")


def mentioned_thoughts(template: str, tokens: Sequence[str]) -> list[Thought]:
    """Those whose tags the template or the vocabulary has."""
    closings = dict.fromkeys(_CLOSES_THOUGHT.findall(template) + [THINK.closing] * (THINK.closing in tokens))
    paired = [Thought(closing.replace("/", ""), closing) for closing in closings]
    return [*(one for one in _UNWRITTEN_THOUGHTS if one.closing in template), *paired[:8]]


def unwritten_format(template: str, tokens: Sequence[str]) -> CallFormat:
    """For a template that lists tools. What it tells the model to write counts before the vocabulary."""
    formats = [(atoms(form.opening)[0], form) for form in _UNWRITTEN_CALLS]
    told = [form for tag, form in [("<tool_call>", HERMES), *formats] if tag in template]
    return next(iter(told + [form for tag, form in formats if tag in tokens]), HERMES)


def other_spellings(form: CallFormat) -> Iterator[CallFormat]:
    """What models write beside the format of their template."""
    first, *rest = atoms(form.opening.strip()) or [""]
    if not first and form.head:
        yield replace(form, opening="<|python_tag|>", between=None)
        yield CallFormat(f"<function={NAME}>", None, "</function>")
        yield CallFormat(f"[{NAME}", f", {NAME}", "]", syntax="python")
    has_inner_tag = isinstance(form.syntax, Tags) and "".join(rest).lstrip().startswith("<")
    if is_tag(first) and (has_inner_tag or rest[:2] == ["call", ":"]):
        yield replace(form, opening="".join(rest))  # The outer tag is forgotten.
    if first == "<tool_call>" and not form.head:
        yield HERMES
    if first == "[TOOL_CALLS]":
        for rest_of_it in (f"{NAME}[ARGS]", f"{NAME}[CALL_ID]0[ARGS]", NAME):
            yield CallFormat(first + rest_of_it, None, "")
        yield CallFormat(first, None, "", _HEAD)
    if _HARMONY in form.opening:
        recipient = f" to=functions.{NAME}"
        commentary, analysis = f"{_HARMONY}commentary", f"{_HARMONY}analysis"
        yield replace(form, opening=f"{commentary}{recipient} <|constrain|>json<|message|>", is_usual=True)
        headers = [commentary + recipient, analysis + recipient, recipient + commentary, recipient + analysis]
        headers += [commentary + recipient + commentary, analysis + recipient + commentary, f"{commentary} to={NAME}"]
        for header in headers:
            for kind in (" <|constrain|>0", " 0", ""):
                yield replace(form, opening=f"{header}{kind}<|message|>")
