"""What a JSON schema says, read without a validator. A damaged part says nothing."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_MOST_INLINED = 200  # Definitions that use each other twice would grow without bound.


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


def referred(root: Any, target: object) -> Any:
    """The schema that a $ref names by its path, or None."""
    if not isinstance(target, str) or target.partition("/")[0] != "#":
        return None
    for part in unquote(target).split("/")[1:]:
        members = {str(index): one for index, one in enumerate(root)} if isinstance(root, list) else root
        root = members.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
    return root


def alternatives(root: Any, *schemas: Any) -> Iterator[dict[str, Any]]:
    """The schemas, and those that they refer to or combine."""
    pending, seen = list(schemas), set()
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            pending.append(referred(root, schema.get("$ref")))
            pending += [one for name in ("anyOf", "oneOf", "allOf") for one in _listed(schema.get(name))]


def member_schema(schema: Mapping[str, Any], key: str) -> Any:
    listed = schema.get("properties")
    return listed[key] if isinstance(listed, dict) and key in listed else schema.get("additionalProperties")


def objects_in(value: Any) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def inlined(root: dict[str, Any]) -> dict[str, Any]:
    """The schema with its definitions in place of each $ref, but for those within what they name."""
    room = _MOST_INLINED

    def visit(value: Any, within: tuple[str, ...]) -> Any:
        nonlocal room
        if not isinstance(value, dict):
            return [visit(one, within) for one in value] if isinstance(value, list) else value
        target = value.get("$ref", "")
        if room and target not in within and isinstance(found := referred(root, target), dict):
            room -= 1
            return visit(found | {key: one for key, one in value.items() if key != "$ref"}, (*within, target))
        return {key: one if key in ("$defs", "definitions") else visit(one, within) for key, one in value.items()}

    whole: dict[str, Any] = visit(root, ("#",))
    return whole
