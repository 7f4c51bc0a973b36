"""Reads a call's arguments, in JSON, Python's syntax or tags, and writes them as JSON while they come."""

import json
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from nspeed.runtime.chat.formats import CallFormat, Tags
from nspeed.runtime.chat.markers import KEY, Reading, Scanner, at_once, marker
from nspeed.runtime.chat.schemas import alternatives, json_type, member_schema
from nspeed.runtime.chat.tools import Tool

_DEEPEST = 64
_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,4000})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:=,(){}\[\]\n]{0,128}")
_PLAIN_TEXT = {quote: re.compile(rf"[^\\{quote}]*") for quote in "\"'"}
_LITERAL = {q: re.compile(rf"""(?:[^\\\n{q}]|\\["'\\nrt]|\\u[0-9a-fA-F]{{4}})*+""") for q in "\"'"}

# A Windows path, or a string in some code. A model that escapes would have doubled the backslashes in these.
_VERBATIM = re.compile(r"""^[A-Za-z]:(?:\\[\w .-]+)+$|(?<!["\\])"(?:[^"\\]|\\[nrt])+"(?!")""")


class MalformedError(Exception):
    """The text is not what its format has there, or it ends too soon."""


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class ValueReader:
    """It takes JSON, Python's literals, keys without quotes, and strings between the `quotes` of some format."""

    def __init__(self, scanner: Scanner, write: Callable[[str], object], quotes: Sequence[Sequence[str]] = ()) -> None:
        self._scanner, self._write, self._quotes = scanner, write, quotes

    def value(self, depth: int = 0) -> Reading[None]:
        scanner = self._scanner
        first = yield from scanner.peek()
        if depth > _DEEPEST:
            raise MalformedError
        if (yield from self._string()):
            return
        if first == "{":
            yield from self.members("{", "}", lambda: self.pair(depth + 1))
        elif first == "[":
            yield from self.members("[", "]", lambda: self.value(depth + 1))
        elif (word := (yield from scanner.run(_WORD))) in _CONSTANTS:
            self._write(_CONSTANTS[word])
        elif _NUMBER.fullmatch(word) and (word.lstrip("-").isdigit() or math.isfinite(float(word))):
            self._write(word)
        elif word and depth and self._quotes:  # Where keys have no quotes, a model may leave them off a word too.
            self._write(f'"{word}"')
        else:
            raise MalformedError

    def members(self, opening: str, closing: str, member: Callable[[], Reading[None]]) -> Reading[None]:
        """Parentheses hold keyword arguments, and so become an object."""
        scanner, is_first = self._scanner, True
        if not (yield from scanner.read(opening)):
            raise MalformedError
        self._write("[" if opening == "[" else "{")
        while not (yield from scanner.read(closing)):
            if not is_first:
                if not (yield from scanner.read(",")):
                    raise MalformedError
                if (yield from scanner.read(closing)):
                    break
                self._write(", ")
            is_first = False
            yield from member()
        self._write("]" if opening == "[" else "}")

    def key(self) -> Reading[str]:
        """It is read with the sign after it, and not written."""
        scanner, pieces = self._scanner, list[str]()
        yield from scanner.peek()
        if (yield from ValueReader(scanner, pieces.append, self._quotes)._string()):
            key: str = json.loads("".join(pieces))
        elif not (key := (yield from scanner.run(_BARE_KEY)).strip()):
            raise MalformedError
        if not ((yield from scanner.read(":")) or (yield from scanner.read("="))):
            raise MalformedError
        return key

    def pair(self, depth: int = 0) -> Reading[None]:
        self._write(f'"{_escaped((yield from self.key()))}": ')
        yield from self.value(depth)

    def _string(self) -> Reading[bool]:
        scanner = self._scanner
        for opening, closing in self._quotes:
            if (yield from scanner.take(opening)):
                self._write('"')
                if not (end := (yield from scanner.until([marker(closing)], self._write_span))):
                    raise MalformedError
                scanner.at = end.end()
                self._write('"')
                return True
        if (quote := (yield from scanner.wait_for(1))) not in _PLAIN_TEXT:
            return False
        scanner.at += 1
        self._write('"')
        while (character := (yield from scanner.wait_for(1))) != quote:
            if not character:
                raise MalformedError
            if character == "\\":
                self._write(_escaped((yield from self._escape())))
            elif text := _PLAIN_TEXT[quote].match(scanner.text, scanner.at):
                self._write_span(*text.span())
                scanner.at = text.end()
        scanner.at += 1
        self._write('"')
        return True

    def _write_span(self, start: int, stop: int) -> None:
        self._write(_escaped(self._scanner.text[start:stop]))

    def _escape(self) -> Reading[str]:
        """A backslash that begins no escape stands for itself, as in Python."""
        scanner = self._scanner
        if (letter := (yield from scanner.wait_for(2))[1:]) in _ESCAPES:
            scanner.at += 2
            return _ESCAPES[letter]
        if (code := (yield from self._code(letter))) is None:
            scanner.at += 1
            return "\\"
        if 0xD800 <= code < 0xDC00 and (yield from scanner.wait_for(1)) == "\\":
            start = scanner.at
            if 0xDC00 <= (low := (yield from self._code((yield from scanner.wait_for(2))[1:])) or 0) < 0xE000:
                return chr(0x10000 + ((code - 0xD800) << 10) + low - 0xDC00)
            scanner.at = start
        return "\ufffd" if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)

    def _code(self, letter: str) -> Reading[int | None]:
        count = _HEX_DIGITS.get(letter, 0)
        digits = (yield from self._scanner.wait_for(2 + count))[2:]
        if not count or not re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits):
            return None
        self._scanner.at += 2 + count
        return int(digits, 16)


def read_value(scanner: Scanner, quotes: Sequence[Sequence[str]] = ()) -> Reading[Any]:
    pieces: list[str] = []
    yield from ValueReader(scanner, pieces.append, quotes).value()
    return json.loads("".join(pieces))


def whole_value(text: str, quotes: Sequence[Sequence[str]] = ()) -> Any:
    scanner = Scanner(text, ended=True)
    value = at_once(read_value(scanner, quotes))
    if text[scanner.at :].strip():
        raise MalformedError
    return value


def typed(text: str, types: Collection[str]) -> Any:
    """The value that bare text means, for an argument of these `types`. With none, it may be of any."""
    try:
        value = whole_value(text)
    except MalformedError:
        return text
    kind = json_type(value)
    if kind == "string":
        return text
    if "string" not in types:
        return value
    # A template would not have written a number so, and as one the version 1.10 would be 1.1.
    if kind in ("integer", "number") and repr(value) != text.strip():
        return text
    return value if kind in types or (kind == "integer" and "number" in types) else text


class ArgumentReader:
    """For one call of `tool`. If it is `exact`, a grammar has seen to it that quotes within strings are escaped."""

    def __init__(
        self,
        scanner: Scanner,
        write: Callable[[str], object],
        form: CallFormat,
        tool: Tool,
        names: Collection[str] = (),
        exact: bool = True,
    ) -> None:
        self._scanner, self._write, self._form, self._tool, self._names = scanner, write, form, tool, names
        self._loose_quote = "" if exact or form.syntax != "python" else form.quote
        self._values = ValueReader(scanner, write, [[form.quote] * 2] if form.quote and form.syntax == "json" else ())
        self._unused, self._separator = dict.fromkeys(tool.properties), ""

    def are_next(self) -> Reading[bool]:
        """Whether what follows begins as arguments do. It stays unread."""
        if isinstance(syntax := self._form.syntax, Tags):
            return self._is_next((syntax.opening, syntax.end))
        return self._is_next("(" if syntax == "python" else "{")

    def _is_next(self, markers: Sequence[str]) -> Reading[bool]:
        start = self._scanner.at
        for text in markers:
            if (yield from self._scanner.read(text)):
                self._scanner.at = start
                return True
        return False

    def read(self) -> Reading[None]:
        syntax, scanner = self._form.syntax, self._scanner
        if syntax == "json" and (yield from scanner.peek()) != "{":
            self._write(json.dumps(as_arguments((yield from read_value(scanner))), ensure_ascii=False))
            return
        self._write("{")
        if isinstance(syntax, Tags):
            yield from self._tagged(syntax)
        else:
            opening, closing = "()" if syntax == "python" else "{}"
            yield from ValueReader(scanner, lambda text: None).members(opening, closing, self._argument)
        self._write("}")

    def _write_key(self, key: str) -> None:
        self._write(f'{self._separator}"{_escaped(key)}": ')
        self._separator = ", "

    def _argument(self) -> Reading[None]:
        key = yield from self._values.key()
        self._unused.pop(key, None)
        for word in ("null", "None") if self._tool.null_omits(key) else ():
            if (yield from self._scanner.read(word)):
                return
        self._write_key(key)
        if not self._loose_quote or (yield from self._scanner.peek()) != self._loose_quote:
            yield from self._values.value()
            return
        # The template escapes nothing, so only what follows a quote tells whether that ends the string.
        scanner, quote, form = self._scanner, self._loose_quote, self._form
        followers = [f", {key}=" for key in self._unused] + [f"), {name}(" for name in self._names]
        followers.append(f"){form.closing}")
        start = scanner.at = scanner.at + 1
        end = yield from scanner.until([marker(quote + text) for text in followers], lambda *span: None)
        stop = scanner.at if end else scanner.text.rfind(quote + ")", start)
        if stop < 0:
            raise MalformedError
        text, scanner.at = scanner.text[start:stop], stop + 1
        # A model may escape all the same. Then its string is a sound literal.
        is_escaped = _LITERAL[quote].fullmatch(text) and "\\" in _VERBATIM.sub("", text)
        self._write(f'"{_escaped(whole_value(quote + text + quote) if is_escaped else text)}"')

    def _tagged(self, tags: Tags) -> Reading[None]:
        scanner = self._scanner
        while not (yield from scanner.read(tags.end)):
            if not (found := (yield from scanner.read(tags.opening + KEY + tags.middle))):
                if (yield from self._is_next(self._form.argument_endings())):
                    return
                raise MalformedError
            key = found["key"].strip()
            self._unused.pop(key, None)
            types = self._tool.types(key)
            if tags.string_type:
                types = {"string"} if found["type"] == tags.string_type else set()
            if types == {"string"}:
                self._write_key(key)
                self._write('"')
                yield from self._bare_text(tags, lambda text: self._write(_escaped(text)))
                self._write('"')
                continue
            if tags.nests:
                value = yield from self._nested(tags, key, [member_schema(self._tool.parameters, key)])
            else:
                pieces: list[str] = []
                yield from self._bare_text(tags, pieces.append)
                value = typed("".join(pieces), types)
            if value is not None or not self._tool.null_omits(key):
                self._write_key(key)
                self._write(json.dumps(value, ensure_ascii=False))

    def _nested(self, tags: Tags, key: str, schemas: list[Any], depth: int = 0) -> Reading[Any]:
        """The value after a key's tag. Only the schema tells an empty string, list and object apart."""
        scanner, closing, members = self._scanner, tags.closing.replace(KEY, key), list[tuple[str, Any]]()
        schemas, types = list(alternatives(self._tool.parameters, *schemas)), self._tool.types_of(*schemas)
        while not (members and (yield from scanner.read(closing))):
            start = scanner.at
            found = yield from scanner.read(tags.opening + KEY + tags.middle)
            if not found or found["key"].startswith("/"):
                scanner.at = start
                break
            if depth > _DEEPEST:
                raise MalformedError
            name = found["key"]
            inner = [one.get("items") or member_schema(one, name) for one in schemas]
            members.append((name, (yield from self._nested(tags, name, inner, depth + 1))))
        else:
            is_list = {name for name, _ in members} == {"item"} and ("array" in types or "object" not in types)
            return [value for _, value in members] if is_list else dict(members)
        start = scanner.at
        if members or not (end := (yield from scanner.until([marker(closing)], lambda *span: None))):
            raise MalformedError
        text, scanner.at = scanner.text[start : scanner.at], end.end()
        if not text and "string" not in types and types & {"array", "object"}:
            return [] if "array" in types else {}
        return typed(text, types)

    def _bare_text(self, tags: Tags, write: Callable[[str], object]) -> Reading[None]:
        """A value loses only the blanks that the template puts around it. It may hold its own closing tag."""
        scanner, held = self._scanner, ""
        before, after = padding(tags)
        yield from scanner.take(before)
        closing = tags.closing
        if tags.has_cdata and (yield from scanner.take("<![CDATA[")):
            closing = "]]>" + closing

        def give(start: int, stop: int) -> None:
            nonlocal held
            text = held + scanner.text[start:stop]
            certain = max(len(text.rstrip()), len(text) - len(after))
            write(text[:certain])
            held = text[certain:]

        closed = [marker(closing + text) for text in (tags.opening, *self._form.argument_endings())]
        # Where a model forgets the closing tag, the line of another argument ends the value, or the reply's end.
        further = [marker(tags.opening + key + tags.middle) for key in self._unused if after and not self._tool.strict]
        last = [marker(tags.end + self._form.closing)] * (not self._tool.strict)
        while found := (yield from scanner.until([*closed, *further, *last], give)):
            start = scanner.at
            is_over = any(one.match(scanner.text, start) for one in (*closed, *further * (held == after)))
            if not is_over and last and last[0].match(scanner.text, start):
                scanner.at = found.end()
                is_over, scanner.at = not (yield from scanner.peek()) and not scanner.is_cut, start
            if is_over:
                write(held.removesuffix(after))
                yield from scanner.read(closing)
                return
            scanner.at += 1
            give(start, scanner.at)
        raise MalformedError


def padding(tags: Tags) -> tuple[str, str]:
    """The blanks before a value, and after it."""
    return tags.middle[len(tags.middle.rstrip()) :], tags.closing.removesuffix(tags.closing.lstrip())


def as_arguments(value: Any) -> dict[str, Any]:
    """Models that have seen OpenAI's API may write the object inside a string."""
    value = whole_value(value or "{}") if isinstance(value, str) else {} if value is None else value
    if not isinstance(value, dict):
        raise MalformedError
    return value
