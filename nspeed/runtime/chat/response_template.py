"""Follows the `response_template` with which a checkpoint declares how its replies are read, as transformers does.

Its fields for reasoning, content and tool calls count. Its patterns come from the model file, so they are timed.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from nspeed.errors import ModelFileError
from nspeed.runtime.chat.arguments import MalformedError, ValueReader, as_arguments, typed, whole_value
from nspeed.runtime.chat.markers import NAME, Pattern, Reading, Scanner, at_once
from nspeed.runtime.chat.parser import DeclaredCalls, Region
from nspeed.runtime.chat.template import REASONING_FIELDS
from nspeed.runtime.chat.tools import Tool

SECONDS = 1.0  # For one search.
_LONGEST_PATTERN = 2000
_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")
_CONTENTS = ("text", "int", "float", "bool", "json", "xml-inline", "kv-lines", "python-call-list")


@contextmanager
def _in_time() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise ModelFileError(
            f"A pattern in the model's response_template ran for more than {SECONDS:.0f} s. Give the model plain text."
        ) from None


def _compiled(source: str) -> Any:
    import regex  # Unlike re, it finds the start of a match that is cut off, and can be stopped.

    # It writes a counted repeat out, so nested ones would take any amount of memory.
    repeats = 1
    for count in re.findall(r"\{(\d+)", source):
        repeats *= max(1, int(count))
    if len(source) > _LONGEST_PATTERN or repeats > 10_000:
        raise ValueError("a pattern is too large")
    try:
        return regex.compile(source, regex.DOTALL | regex.VERSION0)
    except regex.error as error:
        raise ValueError(error) from None


class _Regex:
    """A `Pattern`. One that `may_grow` could match more than it has, if that reaches the end of the text."""

    def __init__(self, source: str, may_grow: bool) -> None:
        self._pattern, self._may_grow = _compiled(source), may_grow

    @_in_time()
    def find(self, text: str, start: int) -> int:
        found = self._pattern.search(text, start, partial=True, timeout=SECONDS)
        return int(found.start()) if found else len(text)

    @_in_time()
    def match(self, text: str, start: int) -> Any:
        return self._pattern.match(text, start, timeout=SECONDS)

    @_in_time()
    def is_undecided(self, text: str, start: int) -> bool:
        found = self._pattern.match(text, start, partial=True, timeout=SECONDS)
        return bool(found and (found.partial or (self._may_grow and found.end() == len(text))))


def _texts(field: Mapping[str, Any], name: str) -> list[str]:
    texts = field.get(name, [])
    texts = [texts] if isinstance(texts, str) else texts
    if not all(isinstance(text, str) and text for text in texts):
        raise ValueError(f"{name} is not text")
    return list(texts)


def _pattern(field: Mapping[str, Any], name: str) -> Pattern | None:
    if texts := sorted(_texts(field, name), key=len, reverse=True):
        may_grow = any(one != other and one.startswith(other) for one in texts for other in texts)
        return _Regex("|".join(map(re.escape, texts)), may_grow)
    source = field.get(f"{name}_pattern")
    return None if source is None else _Regex(source, not source.endswith(">"))


class ResponseTemplate:
    """Raises ValueError, TypeError or AttributeError for a template that is not as transformers defines it."""

    def __init__(self, declared: Mapping[str, Any]) -> None:
        if declared.get("version", 1) != 1:
            raise ValueError(f"its version is {declared['version']!r:.20}")
        fields = declared.get("fields", {})
        thought: Any = next((fields[name] for name in REASONING_FIELDS if name in fields), {})
        self.opening_texts = _texts(thought, "open")
        self.closing_text = next(iter(_texts(thought, "close")), "")
        opening, closing = _pattern(thought, "open"), _pattern(thought, "close")
        self.thoughts = [Region(opening or _Regex("(?!)", False), closing)] if opening or closing else []
        self.first_thought = self.thoughts[0] if closing and not opening else None  # A reply begins inside it.
        self.framing = [one for name in ("open", "close") if (one := _pattern(fields.get("content", {}), name))]
        self.calls = []
        if opening := _pattern(calls := fields.get("tool_calls", {}), "open"):
            if calls.get("content", "text") not in _CONTENTS:
                raise ValueError(f"it has content of the kind {calls['content']!r:.40}")
            self.calls.append(DeclaredCalls(Region(opening, _pattern(calls, "close")), partial(_calls, calls)))


def _calls(
    field: Mapping[str, Any], text: str, groups: dict[str, Any], tools: Mapping[str, Tool]
) -> list[tuple[str, dict[str, Any]]]:
    kind, transform = field.get("content", "text"), field.get("transform")
    try:
        value = _content(text, kind, field.get("content_args", {}))
        if transform is not None and field.get("transform_each"):
            value = [_transformed(transform, groups | item) for item in value]
        elif transform is not None:
            value = _transformed(transform, groups | {"content": value})
        calls = []
        for call in value if isinstance(value, list) else [value]:
            function = call.get("function", call)
            tool, arguments = tools[function["name"]], as_arguments(function.get("arguments"))
            for key, given in arguments.items():
                types = tool.types(key)
                if isinstance(given, str) and types and ("string" not in types or kind in ("xml-inline", "kv-lines")):
                    arguments[key] = typed(given, types)
            calls.append((tool.name, arguments))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise MalformedError from None
    return calls


def _transformed(template: Any, scope: Mapping[str, Any]) -> Any:
    if isinstance(template, dict):
        return {key: _transformed(value, scope) for key, value in template.items()}
    if isinstance(template, list):
        return [_transformed(value, scope) for value in template]
    if not isinstance(template, str) or not (found := _PLACEHOLDER.fullmatch(template)):
        return template
    value: Any = scope
    for key in found[1].split("."):
        value = value[key]
    return value


def _content(text: str, kind: str, settings: Mapping[str, Any]) -> Any:
    def inner(value: str, parser: Mapping[str, Any] | None) -> Any:
        return value if parser is None else _content(value, parser.get("name", "text"), parser.get("args", {}))

    def stripped(value: str) -> str:
        return value.strip() if settings.get("strip", True) else value

    match kind:
        case "json":
            try:
                return whole_value(text, [pair for pair in settings.get("string_delims", ()) if all(pair)])
            except MalformedError:
                if not settings.get("allow_non_json"):
                    raise
        case "python-call-list":
            return at_once(_call_list(Scanner(text, ended=True)))
        case "kv-lines":
            pairs = (line.partition(settings.get("kv_sep", ":")) for line in text.split(settings.get("line_sep", "\n")))
            return {
                stripped(key): inner(stripped(value), settings.get("value_parser"))
                for key, sign, value in pairs
                if sign
            }
        case "xml-inline":
            values: dict[str, list[Any]] = {}
            by_group = settings.get("value_parser_by", {"group": "", "parsers": {}})
            with _in_time():
                for found in _compiled(settings["tag_pattern"]).finditer(text, timeout=SECONDS):
                    groups = found.groupdict()
                    parser = by_group["parsers"].get(groups.get(by_group["group"]), settings.get("value_parser"))
                    values.setdefault(groups["key"], []).append(inner(groups.get("value", ""), parser))
            merges = settings.get("merge_duplicates")
            return {key: given if merges and len(given) > 1 else given[-1] for key, given in values.items()}
        case "int" | "float":
            return int(text) if kind == "int" else float(text)
        case "bool":
            return text.strip().lower() in ("true", "1")
    return stripped(text)


def _call_list(scanner: Scanner) -> Reading[list[dict[str, Any]]]:
    calls, pieces = [], list[str]()
    values = ValueReader(scanner, pieces.append)

    def call() -> Reading[None]:
        if not (found := (yield from scanner.read(NAME))):
            raise MalformedError
        pieces.clear()
        yield from values.members("(", ")", values.pair)
        calls.append({"name": found["name"], "arguments": json.loads("".join(pieces))})

    yield from values.members("[", "]", call)
    return calls
