"""The grammar that holds tool calls to their format, to the tools' names and to their schemas."""

import json
import re
from dataclasses import dataclass
from typing import Any

from llguidance import LLTokenizer

from nspeed.errors import OptionError
from nspeed.runtime.decoding.constraints import JSON_LAYOUT, Constraint, Grammars
from nspeed.serve.errors import ApiError
from nspeed.serve.options import self_contained
from nspeed.serve.protocol import ChatBody, Function
from nspeed.serve.tool_calls.format import ToolCallFormat

_MAYBE_SPECIAL = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")
_MORE_PROPERTIES = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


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
