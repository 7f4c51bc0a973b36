"""The tools that a chat offers, and which of them its reply may call."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from nspeed.errors import OptionError
from nspeed.runtime.chat.function_schema import function_schema

_NAME = re.compile(r"[\w.-]{1,128}")
_EXAMPLE = '{"type": "function", "function": {"name": "look", "description": "...", "parameters": {...}}}'
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


class ToolError(OptionError):
    """The fault is in `tools`, `tool_choice` or `allowed_tools`."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]  # A JSON schema of the type "object".
    strict: bool = False  # Whether a part of that schema which cannot be enforced is an error.

    def definition(self) -> dict[str, Any]:
        """As chat templates take it. Many fail without a description or properties."""
        parameters = self.parameters | {"properties": self.properties}
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description, "parameters": parameters},
        }

    def without_schema(self) -> "Tool":
        return Tool(self.name, self.description, {"type": "object"})

    @cached_property
    def properties(self) -> dict[str, Any]:
        listed = self.parameters.get("properties")
        return listed if isinstance(listed, dict) else {}

    def types(self, key: str) -> set[str]:
        """The JSON types that an argument may have. None are known if its schema does not say."""
        found: set[str] = set()
        pending, seen = [self.properties.get(key, self.parameters.get("additionalProperties"))], set()
        while pending:
            if isinstance(schema := pending.pop(), dict) and id(schema) not in seen:
                seen.add(id(schema))
                found |= own_types(schema)
                pending.append(self.referred(schema.get("$ref")))
                pending += [one for name in ("anyOf", "oneOf", "allOf") for one in _listed(schema.get(name))]
        return found

    def referred(self, target: object) -> Any:
        """The schema that a $ref names, or None."""
        if not isinstance(target, str):
            return None
        found: Any = self.parameters
        for part in target.split("/")[1:]:
            found = found.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found


def json_type(value: object) -> str:
    return _TYPES.get(type(value), "null")


def own_types(schema: Mapping[str, Any]) -> set[str]:
    """The types that a schema names itself, or that its listed values have. "nullable" is OpenAPI's word."""
    named = {name for name in _listed(schema.get("type")) if isinstance(name, str)}
    values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
    types = named or set(map(json_type, values))
    return types | {"null"} if types and schema.get("nullable") is True else types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


class ToolChoice(NamedTuple):
    mode: str  # "auto", "none" or "required"
    name: str | None = None  # Of the one tool to call.


def checked_tools(name: str, value: Any) -> tuple[Tool, ...]:
    if not isinstance(value, list | tuple):
        raise ToolError(f"{name} must be a list of functions, or of definitions such as {_EXAMPLE}.")
    tools = tuple(one if isinstance(one, Tool) else _tool(one, number) for number, one in enumerate(value, 1))
    if len({tool.name for tool in tools}) < len(tools):
        raise ToolError("Two of the tools have the same name.")
    return tools


def _tool(given: Any, number: int) -> Tool:
    try:
        definition = json.loads(json.dumps(function_schema(given) if callable(given) else given))
    except (TypeError, ValueError, NameError, RecursionError) as error:
        raise ToolError(f"Entry {number} of tools cannot be described in JSON: {error}.") from None
    function = definition.get("function", definition) if isinstance(definition, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ToolError(f"Entry {number} of tools has no name. A tool is a function, or looks like {_EXAMPLE}.")
    if not _NAME.fullmatch(name):
        raise ToolError(f"The name {name!r:.60}, in tools, must be 1 to 128 letters, digits, dots, _ or -.")
    parameters = function.get("parameters") or function.get("input_schema") or {"properties": {}}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise ToolError(f'The parameters of {name}, in tools, must be a schema of the type "object".')
    if any(not target.startswith("#") for target in _references(parameters)):
        raise ToolError(
            f"A $ref of {name}, in tools, points outside its schema, and no URL or file is opened for it. "
            "Put the definition under $defs."
        )
    parameters = parameters if "type" in parameters else {"type": "object"} | parameters
    return Tool(name, str(function.get("description") or ""), parameters, function.get("strict") is True)


def _references(schema: Any) -> Iterator[str]:
    pending = [schema]
    while pending:
        if isinstance(value := pending.pop(), dict):
            if isinstance(target := value.get("$ref"), str):
                yield target
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def checked_choice(name: str, value: Any) -> ToolChoice:
    if isinstance(value, ToolChoice):
        return value
    if isinstance(value, str):
        return ToolChoice(value) if value in ("auto", "none", "required") else ToolChoice("required", value)
    function = value.get("function", value) if isinstance(value, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ToolError(f'{name} cannot be {value!r:.60}. Use "auto", "none", "required" or the name of a tool.')
    return ToolChoice("required", function["name"])


def callable_tools(tools: Sequence[Tool], choice: ToolChoice, allowed: Sequence[str] | None) -> dict[str, Tool]:
    """Those that the reply may call, by name."""
    by_name = {tool.name: tool for tool in tools}
    for name in allowed or ():
        if name not in by_name:
            raise ToolError(f"allowed_tools names {name!r:.60}, which is not among the tools.")
    names = () if choice.mode == "none" else by_name if allowed is None else allowed
    chosen = {name: by_name[name] for name in names if choice.name in (None, name)}
    if choice.mode == "required" and not chosen:
        raise ToolError("tool_choice asks for a call, and tools has no function that fits it.")
    return chosen
