"""Tool calls: the format that the chat template shows, the grammar that holds a reply to it, and the parser."""

import codecs
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from llguidance import LLTokenizer

from nspeed.errors import InputError, OptionError
from nspeed.formats.source import Floats
from nspeed.runtime.decoding.constraints import JSON_LAYOUT, Constraint, Grammars
from nspeed.runtime.tokenizer.detokenizer import TextStream
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.serve.options import self_contained
from nspeed.serve.protocol import ApiError, ChatBody, Function

# A made-up chat, which is rendered to find out how a template writes tools, calls and results.
_WORDS, _OUTCOME, _PURPOSE = "Words of a reply", "Outcome of a call", "Purpose of a tool"
_NAMES = ("first_probe", "second_probe")
_ARGUMENTS = {"probe_key": "probe value"}
_QUESTION = {"role": "user", "content": "A question"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key"}}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": _PURPOSE, "parameters": _PARAMETERS}}
    for name in _NAMES
]

_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_MAYBE_SPECIAL = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")
_MORE_PROPERTIES = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


@dataclass(frozen=True)
class ToolCallFormat:
    """A call is `opening`, its name, `middle`, its arguments as JSON, and `closing`. `between` leads to a next name."""

    opening: str
    middle: str
    between: str | None  # None if a reply can hold only one call.
    closing: str

    @property
    def trigger(self) -> str:
        """The start of the opening that tells a call from text."""
        tag = _TAG.search(self.opening)
        return self.opening[: tag.end()] if tag else self.opening

    @property
    def is_bare(self) -> bool:
        """Whether a call has no tag before it, and so begins as any JSON might."""
        return self.opening.startswith(("{", "[{"))

    def text(self, calls: list[tuple[str, Any]]) -> str:
        written = (name + self.middle + json.dumps(arguments, ensure_ascii=False) for name, arguments in calls)
        return self.opening + (self.between or "").join(written) + self.closing


# The Hermes format, for templates that have none of their own. Most open models have met it in training.
HERMES_FORMAT = ToolCallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)


def native_format(tokenizer: Tokenizer, with_tools: bool) -> ToolCallFormat | None:
    """None unless the template shows the tools, calls with their arguments as JSON, and results.

    A chat that offers no tools can still hold earlier calls, and may go through another template.
    """

    def rendered(*messages: dict[str, Any]) -> str:
        try:
            return tokenizer.chat_text([_QUESTION, *messages], False, _TOOLS if with_tools else None)
        except InputError:
            return ""

    result = {"role": "tool", "tool_call_id": "000000000", "name": _NAMES[0], "content": _OUTCOME}
    before, found, after = rendered({"role": "assistant", "content": _WORDS}).partition(_WORDS)
    if not found or (with_tools and _PURPOSE not in before) or _OUTCOME not in rendered(_calling(1), result):
        return None

    def parts(count: int) -> tuple[str, ...] | None:
        text = rendered(_calling(count))
        calls = "".join(f"(.+?){name}(.+?){re.escape(json.dumps(_ARGUMENTS))}" for name in _NAMES[:count])
        match = re.fullmatch(rf"{re.escape(before.rstrip())}\s*{calls}(.*)", text, re.DOTALL)
        return match.groups() if match else None

    if (one := parts(1)) is None:
        return None
    opening, middle, closing = one[0], one[1], one[2].removesuffix(after)
    for token in tokenizer.eos_token_ids:
        closing = closing.partition(tokenizer.decode([token]) or "\0")[0]
    two = parts(2)
    between = two[2] if two and two[:2] == (opening, middle) and two[3] == middle else None
    return ToolCallFormat(opening, middle, between, closing.rstrip())


def takes_system(tokenizer: Tokenizer) -> bool:
    try:
        return _WORDS in tokenizer.chat_text([{"role": "system", "content": _WORDS}, _QUESTION])
    except InputError:
        return False


def _calling(count: int) -> dict[str, Any]:
    calls = [
        {"id": f"{number:09}", "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
        for number, name in enumerate(_NAMES[:count])
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


@dataclass(frozen=True)
class ToolCallGrammar:
    form: ToolCallFormat
    constraint: Constraint
    free: bool  # Any text may come first, and the constraint begins after the format's trigger.


def offered(body: ChatBody) -> list[Function]:
    """The functions that the reply may call."""
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise ApiError("Two of the tools have the same name.", "tools")
    chosen = [function for function in functions if choice.mode != "none" and choice.name in (None, function.name)]
    if choice.mode == "required" and not chosen:
        raise ApiError("tool_choice asks for a call, and tools has no function that fits it.", "tool_choice")
    return chosen


def call_grammar(
    body: ChatBody, form: ToolCallFormat, reply_schema: dict[str, Any] | None, grammars: Grammars, eos: tuple[int, ...]
) -> ToolCallGrammar:
    tokens, optional = grammars.indexed(), body.tool_choice.mode == "auto"
    free = optional and reply_schema is None
    several = form.between is not None and body.parallel_tool_calls and body.tool_choice.name is None
    opening = form.opening.removeprefix(form.trigger) if free else form.opening
    others = f"({_literal(form.between or '', tokens)} call)*" if several else ""
    answer = f"| {_json(reply_schema)}" if optional and reply_schema is not None else ""
    calls = [f"{_literal(one.name + form.middle, tokens)} {_json(*_arguments(one))}" for one in offered(body)]
    grammar = (
        f"start: {_literal(opening, tokens)} call {others} {_literal(form.closing, tokens)} {answer}\n"
        f"call: {' | '.join(calls)}\n"
    )
    in_string = free and form.trigger.count('"') % 2 == 1
    try:
        return ToolCallGrammar(form, grammars.constraint(grammar, "schema of one of the tools", eos, in_string), free)
    except OptionError as error:
        raise ApiError(str(error), "tools") from None


def _arguments(function: Function) -> tuple[dict[str, Any], bool]:
    """The schema, closed to further properties: JSON Schema's default lets a small model invent them without end."""
    schema = self_contained(function.parameters, "tools")
    if schema.setdefault("type", "object") != "object":
        raise ApiError(f'The parameters of {function.name}, in tools, must have the type "object".', "tools")
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if isinstance(listed, dict) and isinstance(required, list) and not schema.keys() & _MORE_PROPERTIES:
        schema["additionalProperties"] = not all(str(name) in listed for name in required)
    return schema, function.strict


def _json(schema: dict[str, Any], strict: bool = True) -> str:
    settings = {**JSON_LAYOUT, "lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps(schema | {'x-guidance': settings})}"


def _literal(text: str, tokens: LLTokenizer) -> str:
    """A string in the grammar never matches a special token, so those are named by id."""
    terms, plain = [], ""
    for part in _MAYBE_SPECIAL.split(text):
        special = [token for token in tokens.tokenize_str(part, parse_special=True) if tokens.is_special_token(token)]
        if len(special) == 1 and tokens.decode_bytes(special) == part.encode():
            terms += [json.dumps(plain, ensure_ascii=False), f"<[{special[0]}]>"]
            plain = ""
        else:
            plain += part
    return " ".join(term for term in [*terms, json.dumps(plain, ensure_ascii=False)] if term != '""')


@dataclass
class ParsedCall:
    name: str
    pieces: list[str] = field(default_factory=list)  # Of its arguments.


class ToolCallParser:
    """`restrict` is a logits processor and `after_token` a stopping criterion. `pieces` and `calls` only grow.

    It reads the tokens' bytes, because a format's special tokens add nothing to the text. Stop strings end only text.
    """

    def __init__(
        self,
        grammar: ToolCallGrammar,
        tokens: LLTokenizer,
        tokenizer: Tokenizer,
        prompt: list[int],
        stop: Sequence[str],
    ) -> None:
        self.pieces: list[str] = []
        self.calls: list[ParsedCall] = []
        self._form, self._free, self._tokens = grammar.form, grammar.free, tokens
        self._constraint = grammar.constraint.fork()
        # A bare call must begin the reply, or any JSON in the text would be taken for one.
        self._after_text = grammar.free and not grammar.form.is_bare
        stops = [*stop, self._form.trigger] if self._after_text else stop
        self._text = TextStream(tokenizer, prompt, stops, verbatim=not grammar.free)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unread = ""
        self._held = ""  # Text that may yet turn out to be part of an opening, or the blank before one.
        self._calling = False
        self._lead = self._form.opening.removeprefix(self._form.trigger)  # What comes before the next name.
        self._depth, self._in_string, self._escaped = 0, False, False
        self._in_arguments = False

    def restrict(self, ids: list[int], logits: Floats) -> None:
        if self._calling or not self._free:
            self._constraint.restrict(logits)

    def after_token(self, ids: list[int], logits: Floats) -> bool:
        token = ids[-1]
        complete = (self._calling or not self._free) and self._constraint.completed_by(token)
        if token < self._tokens.eos_token:
            self._unread += self._decoder.decode(self._tokens.decode_bytes([token]))
        if not self._calling and self._read_text(token):
            return True
        while self._calling and (self._read_arguments() if self._in_arguments else self._read_name()):
            pass
        return complete

    def finish(self) -> None:
        """Give out the text that was held back."""
        if not self._calling and (self._free or not self._form.trigger.startswith(self._unread)):
            self.pieces.append(self._held + self._text.flush())

    def _read_text(self, token: int) -> bool:
        """Whether a stop string has ended the reply."""
        trigger = self._form.trigger
        self._held += self._text.push(token)
        before, found, after = self._unread.partition(trigger)
        if found and (self._after_text or not before.strip()):
            self._calling, self._unread = True, after
            if self._after_text:
                self.pieces.append((self._held + self._text.flush()).rstrip())
            if self._free:
                # The token that completed the trigger was chosen freely. Whatever of its rest does not fit is dropped.
                self._decoder.reset()
                rest = self._tokens.greedy_tokenize(after)
                self._unread = self._tokens.decode_str(rest[: self._constraint.take(rest)])
            return False
        if self._after_text:
            self._unread = self._unread[-len(trigger) :]
        elif trigger.startswith(self._unread.lstrip()):
            return self._text.stopped and not self._unread.strip()
        if certain := self._held.rstrip():
            self.pieces.append(certain)
            self._held = self._held[len(certain) :]
        return self._text.stopped

    def _read_name(self) -> bool:
        if not self._unread.startswith(self._lead):
            return False
        name, found, after = self._unread[len(self._lead) :].partition(self._form.middle)
        if found:
            self.calls.append(ParsedCall(name))
            self._unread, self._lead, self._in_arguments = after, self._form.between or "", True
        return bool(found)

    def _read_arguments(self) -> bool:
        """The grammar has made them a JSON object, so it is enough to find where that ends."""
        length = 0
        while self._in_arguments and length < len(self._unread):
            character = self._unread[length]
            length += 1
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                self._in_arguments = self._depth > 0
        self.calls[-1].pieces.append(self._unread[:length])
        self._unread = self._unread[length:]
        return not self._in_arguments
