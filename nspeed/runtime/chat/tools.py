"""The tools that a chat offers, and which of them its reply may call."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from nspeed.errors import OptionError
from nspeed.runtime.chat.function_schema import function_schema
from nspeed.runtime.chat.schemas import alternatives, inlined, member_schema, objects_in, own_types, referred

_NAME = re.compile(r"[\w.-]{1,128}")
_EXAMPLE = '{"type": "function", "function": {"name": "look", "description": "...", "parameters": {...}}}'


class ToolError(OptionError):
    """The fault is in `tools`, `tool_choice` or `allowed_tools`."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]  # A JSON schema of the type "object".
    strict: bool = False  # Whether a part of that schema which cannot be enforced is an error.

    def definition(self, with_refs: bool = True) -> dict[str, Any]:
        """As chat templates take it. Many fail without a description or properties."""
        parameters = self.parameters | {"properties": self.properties}
        parameters = parameters if with_refs else inlined(parameters)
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

    @property
    def is_flat(self) -> bool:
        """Whether its arguments are listed, and none may be a list or an object."""
        kinds = [self.types(key) for key in self.properties]
        is_listed = "properties" in self.parameters and not self.parameters.get("additionalProperties")
        return is_listed and all(types and not types & {"array", "object"} for types in kinds)

    def types(self, key: str) -> set[str]:
        return self.types_of(member_schema(self.parameters, key))

    def types_of(self, *schemas: Any) -> set[str]:
        """The JSON types that a value may have. None are known if its schema does not say."""
        return {kind for schema in alternatives(self.parameters, *schemas) for kind in own_types(schema)}

    def null_omits(self, key: str) -> bool:
        """Models write null for an optional argument that they do not use, also where the schema has no null."""
        required, types = self.parameters.get("required"), self.types(key)
        return bool(types) and "null" not in types and not (isinstance(required, list) and key in required)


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
    targets = (part.get("$ref") for part in objects_in(parameters))
    if any(isinstance(target, str) and not target.startswith("#") for target in targets):
        raise ToolError(
            f"A $ref of {name}, in tools, points outside its schema, and no URL or file is opened for it. "
            "Put the definition under $defs."
        )
    # Pydantic puts a class that refers to itself under $defs.
    if "properties" not in parameters and isinstance(found := referred(parameters, parameters.get("$ref")), dict):
        parameters = found | {key: value for key, value in parameters.items() if key != "$ref"}
    parameters = parameters if "type" in parameters else {"type": "object"} | parameters
    return Tool(name, str(function.get("description") or ""), parameters, function.get("strict") is True)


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
