"""A Python function as a tool's definition, from its signature and its docstring."""

import dataclasses
import enum
import functools
import inspect
import os
import re
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal

_PLAIN = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_NULL = {"type": "null"}
# Of classes that JSON has as strings. They are known by name, so that their modules need not be imported.
_FORMATS = {"datetime.datetime": "date-time", "datetime.date": "date", "datetime.time": "time", "uuid.UUID": "uuid"}
_KEYWORDS = {"description": "description", "pattern": "pattern", "min_length": "minLength", "max_length": "maxLength"}
_KEYWORDS |= {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
_HEADING = "(?:Args|Arguments|Parameters|Returns|Yields|Raises)"
_SECTION = re.compile(rf"^{_HEADING}(?::\s*|\n-+)$|^:(?:param|returns?)\b", re.MULTILINE)


def function_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """Raises TypeError for a type hint that JSON has no counterpart of. A Pydantic class describes itself."""
    own, bound = (function.func, function.keywords) if isinstance(function, functools.partial) else (function, {})
    documentation = inspect.getdoc(own) or ""
    name, description = getattr(own, "__name__", type(own).__name__), _SECTION.split(documentation)[0].strip()
    if hasattr(function, "model_json_schema"):
        schema = function.model_json_schema()
        return {"name": name, "description": schema.pop("description", ""), "parameters": schema}
    definitions: dict[str, Any] = {}
    properties, required = {}, []
    for key, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or key in bound:
            continue
        hint, default = parameter.annotation, parameter.default
        is_field = hasattr(default, "is_required")  # Pydantic's Field.
        properties[key] = _schema(Annotated[hint, default] if is_field else hint, definitions)
        properties[key] |= _described(key, documentation)
        required += [key] * (default.is_required() if is_field else default is parameter.empty)
    parameters: dict[str, Any] = {"type": "object", "properties": properties}
    parameters |= {key: value for key, value in (("required", required), ("$defs", definitions)) if value}
    return {"name": name, "description": description, "parameters": parameters}


def _described(key: str, documentation: str) -> dict[str, str]:
    """In Google's style, Sphinx's or NumPy's. A description goes on over the lines that are indented further."""
    start = rf"(?P<indent> +){key}(?: \(.*?\))?:|:param (?:[^:\n]* )?{key}:|{key}(?: :.*)?$"
    entry = rf"^(?:{start})(?P<text>.*(?:\n(?(indent)(?P=indent)) +\S.*)*)"
    found = re.search(entry, documentation, re.MULTILINE)
    return {"description": " ".join(found["text"].split())} if found else {}


def _annotations(extras: Collection[Any]) -> dict[str, Any]:
    """What some words, a Pydantic Field or the bounds of annotated-types say."""
    schema: dict[str, Any] = {}
    for extra in extras:
        schema |= {"description": extra} if isinstance(extra, str) else _annotations(getattr(extra, "metadata", ()))
        schema |= {word: value for name, word in _KEYWORDS.items() if (value := getattr(extra, name, None)) is not None}
    return schema


def _schema(hint: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint in (Any, inspect.Parameter.empty):
        return {}
    if origin is Annotated:
        plain, extras = _schema(arguments[0], definitions), _annotations(arguments[1:])
        is_list = plain.get("type") == "array"
        return plain | {key.replace("Length", "Items") if is_list else key: value for key, value in extras.items()}
    if origin in (typing.Required, typing.NotRequired):
        return _schema(arguments[0], definitions)
    if inner := getattr(hint, "__supertype__", None) or getattr(hint, "__value__", None):  # NewType, or an alias.
        return _schema(inner, definitions)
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
    if isinstance(origin, type) and (text_format := _FORMATS.get(f"{origin.__module__}.{origin.__name__}")):
        return {"type": "string", "format": text_format}
    if isinstance(origin, type) and issubclass(origin, os.PathLike):
        return {"type": "string"}
    if hasattr(origin, "model_json_schema"):
        schema: dict[str, Any] = origin.model_json_schema()
        definitions |= schema.pop("$defs", {})
        return schema
    if hasattr(origin, "__required_keys__"):  # A TypedDict, also from typing_extensions.
        hints = typing.get_type_hints(origin, include_extras=True)
        fields = {key: _schema(one, definitions) for key, one in hints.items()}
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
