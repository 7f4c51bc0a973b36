"""A Python function as a tool's definition, from its signature and its docstring."""

import dataclasses
import enum
import inspect
import re
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal

_PLAIN = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_NULL = {"type": "null"}
_SECTION = re.compile(r"^(?:Args|Arguments|Parameters|Returns|Yields|Raises):\s*$|^:(?:param|returns?)\b", re.MULTILINE)


def function_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """Raises TypeError for a type hint that JSON has no counterpart of. A Pydantic class describes itself."""
    documentation = inspect.getdoc(function) or ""
    name, description = getattr(function, "__name__", None), _SECTION.split(documentation)[0].strip()
    if hasattr(function, "model_json_schema"):
        schema = function.model_json_schema()
        return {"name": name, "description": schema.pop("description", ""), "parameters": schema}
    definitions: dict[str, Any] = {}
    properties, required = {}, []
    for key, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        properties[key] = _schema(parameter.annotation, definitions) | _described(key, documentation)
        required += [key] * (parameter.default is parameter.empty)
    parameters: dict[str, Any] = {"type": "object", "properties": properties}
    parameters |= {key: value for key, value in (("required", required), ("$defs", definitions)) if value}
    return {"name": name, "description": description, "parameters": parameters}


def _described(key: str, documentation: str) -> dict[str, str]:
    """In Google's style or Sphinx's. A description goes on over the lines that are indented further."""
    entry = rf"^(?:(?P<indent> +){key}(?: \(.*?\))?|:param {key}):(?P<text>.*(?:\n(?(indent)(?P=indent)) +\S.*)*)"
    found = re.search(entry, documentation, re.MULTILINE)
    return {"description": " ".join(found["text"].split())} if found else {}


def _schema(hint: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint in (Any, inspect.Parameter.empty):
        return {}
    if origin is Annotated:
        words = [one for one in arguments[1:] if isinstance(one, str)]
        return _schema(arguments[0], definitions) | ({"description": words[0]} if words else {})
    if origin in (typing.Union, types.UnionType):
        options = [_schema(one, definitions) for one in arguments]
        # Templates show a type, and few look into anyOf.
        if len(options) == 2 and _NULL in options and "type" in (other := options[options[0] == _NULL]):
            return other | {"nullable": True}
        return {"anyOf": options}
    if origin is Literal or (isinstance(origin, type) and issubclass(origin, enum.Enum)):
        values = list(arguments) or [member.value for member in hint]
        kinds = {_PLAIN.get(type(value)) for value in values}
        return ({"type": kinds.pop()} if len(kinds) == 1 else {}) | {"enum": values}
    if origin in _PLAIN:
        return {"type": _PLAIN[origin]}
    if hasattr(origin, "model_json_schema"):
        schema: dict[str, Any] = origin.model_json_schema()
        definitions |= schema.pop("$defs", {})
        return schema
    if typing.is_typeddict(origin):
        fields = {key: _schema(one, definitions) for key, one in typing.get_type_hints(origin).items()}
        return {
            "type": "object",
            "properties": fields,
            "required": [k for k in fields if k in origin.__required_keys__],
        }
    if dataclasses.is_dataclass(origin) and callable(origin):
        schema = dict(function_schema(origin)["parameters"])
        definitions |= schema.pop("$defs", {})
        return schema
    if isinstance(origin, type) and issubclass(origin, Mapping):
        return {"type": "object"} | ({"additionalProperties": _schema(arguments[1], definitions)} if arguments else {})
    if origin is tuple and arguments and ... not in arguments:
        items = [_schema(one, definitions) for one in arguments]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    if isinstance(origin, type) and issubclass(origin, Collection) and origin is not bytes:
        return {"type": "array"} | ({"items": _schema(arguments[0], definitions)} if arguments else {})
    raise TypeError(f"JSON has no type like {hint!r:.60}. Use one such as str, or give the tool's schema")
