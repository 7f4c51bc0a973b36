"""The grammar of a tool's arguments in a model's own format, which may spell values otherwise than JSON does."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from nspeed.runtime.chat.arguments import padding
from nspeed.runtime.chat.formats import CallFormat, Tags
from nspeed.runtime.chat.json_grammar import OTHER_RULES, JsonCompiler, compiles, quoted
from nspeed.runtime.chat.markers import KEY, TYPE
from nspeed.runtime.chat.schemas import own_types
from nspeed.runtime.chat.tools import Tool

_PRELUDE = r"""%llguidance {"no_forcing": true}
ANY: /(?s:.*)/
BLANK: /[ ]?\r?\n{1,2}[ \t]{0,40}| /
"""
# Models put real line breaks into strings, and backslashes that begin no escape. The parser knows what they mean.
_LOOSE_STRING = r'/"([^"\\]|\\(?s:.))*"/'
_NULL = '("null" | "None")'


def arguments_grammar(tool: Tool, form: CallFormat, special_tokens: Mapping[str, int], is_exact: bool) -> str:
    """Any text may follow the arguments, since their last token may hold more than their end.

    Unless it `is_exact`, JSON arguments may also come inside a string, where nothing checks them. For a strict tool,
    it raises ValueError where the format keeps a keyword from being enforced.
    """
    return _Compiler(tool, form, special_tokens).grammar(is_exact)


class _Compiler(JsonCompiler):
    def __init__(self, tool: Tool, form: CallFormat, special_tokens: Mapping[str, int]) -> None:
        super().__init__(tool.parameters, tool.strict, is_spaced=True)
        self._tool, self._form, self._special_tokens = tool, form, special_tokens
        self._enforces_all = tool.strict
        self._is_json = form.syntax == "json" and not form.quote

    def grammar(self, is_exact: bool) -> str:
        schema, syntax = dict(self._root), self._form.syntax
        if "properties" in schema and not schema.keys() & OTHER_RULES:
            # JSON Schema's default would let a small model invent arguments without end.
            schema.setdefault("additionalProperties", False)
        if self._strict and (others := schema.keys() & OTHER_RULES) and syntax != "json":
            raise ValueError(f"{min(others)} cannot be enforced in this model's format")
        if isinstance(syntax, Tags):
            members = self._members(schema, lambda key, value: self._tagged(syntax, key, value), "BLANK?")
            body = f"{members} ({' | '.join(map(self._after_blank, self._form.argument_endings()))})"
        elif syntax == "python":
            body = f'"(" BLANK? {self._members(schema, self._argument(self._keyword), self._comma)} ")"'
        elif self._is_left("object", schema):
            body = self._leaf(schema)
        else:
            body = f'"{{" BLANK? {self._members(schema, self._argument(self._json_key), self._comma)} "}}"'
        if syntax == "json" and self._form.head and not is_exact:
            body = f"({body} | {self._leaf({'type': 'string', 'pattern': '^[{]'})})"
        return _PRELUDE + "\n".join([f"start: BLANK? {body} ANY", *self.lines])

    def _split(self, text: str) -> list[str]:
        """Plain text and special tokens, in turns."""
        spelled = sorted((token for token in self._special_tokens if token in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, spelled))})", text) if spelled else [text]

    def _literal(self, text: str) -> str:
        """No string in a grammar matches a special token, so those are named by id."""
        terms = []
        for index, part in enumerate(self._split(text)):
            if index % 2:
                terms.append(f"<[{self._special_tokens[part]}]>")
            else:
                words = filter(None, re.split(f"({TYPE})", part))
                terms += ["/[a-z]{1,16}/" if word == TYPE else quoted(word) for word in words]
        return " ".join(terms)

    def _after_blank(self, text: str) -> str:
        """The lexer never goes back, so where a value might go on after some blanks, they are part of the tag."""
        return self._rule(f"BLANK? {quoted(text)}", "TAG") if len(self._split(text)) == 1 else self._literal(text)

    def _one_of_listed(self, schema: Mapping[str, Any]) -> str:
        spellings = [self._spelled(value) for value in self._listed(schema) if not self._is_json]
        return self._rule(" | ".join([self._leaf(schema), *filter(None, spellings)]))

    def _spelled(self, value: Any) -> str:
        """A value as a format other than JSON has it."""
        if isinstance(value, str) and self._form.syntax == "json":
            return f"{self._literal(self._form.quote)} {self._text_until(self._form.quote, quoted(value))}"
        return quoted(repr(value)) if self._form.syntax != "json" else ""

    def _is_left(self, kind: str, schema: Mapping[str, Any]) -> bool:
        return (self._strict or (self._is_json and kind != "object")) and super()._is_left(kind, schema)

    def _scalar(self, kind: str, rules: dict[str, Any]) -> str:
        if kind in ("boolean", "null"):
            return _NULL if kind == "null" else '("true" | "false" | "True" | "False")'
        is_loose = kind == "string" and not rules and not self._strict
        leaf = self._rule(_LOOSE_STRING, "STRING") if is_loose else super()._scalar(kind, rules)
        if kind != "string" or self._is_json or (rules and self._strict and self._form.syntax != "json"):
            return leaf
        if self._form.syntax == "json":
            other = f"{self._literal(self._form.quote)} {self._text_until(self._form.quote, self._content(rules))}"
        else:
            least, most = (rules.get(key) if type(rules.get(key)) is int else "" for key in ("minLength", "maxLength"))
            other = rf"/'([^'\\\n]|\\['\x22\\nrt]|\\x[0-9a-f]{{2}}|\\u[0-9a-f]{{4}}){{{least or 0},{most}}}'/"
        return self._rule(f"{leaf} | {other}")

    def _key_spellings(self, key: str | list[str]) -> list[str]:
        spellings = super()._key_spellings(key)
        if isinstance(key, str) and not key.isascii():
            spellings.append(quoted(json.dumps(key)))
        if self._form.syntax != "json":
            spellings.append(self._key(key, repr, r"/'[^'\\\n]*'/"))
        elif self._form.quote:
            spellings.append(self._key(key, str, r"""/[^\s"'<:=,(){}\[\]][^<:=,(){}\[\]\n]{0,127}/"""))
        return spellings

    def _json_key(self, key: str | list[str]) -> str:
        return f"({' | '.join(self._key_spellings(key))}) {self._colon}"

    def _keyword(self, key: str | list[str]) -> str:
        return self._key(key, str, r"/[\w.-]{1,128}/") + ' " "? "=" " "?'

    def _argument(self, spelled: Callable[[Any], str]) -> Callable[[Any, Any], str]:
        return lambda key, schema: self._rule(f"{spelled(key)} ({self.value(schema)}{self._or_null(key)})")

    def _or_null(self, key: str | list[str]) -> str:
        return f" | {_NULL}" if isinstance(key, str) and self._tool.null_omits(key) else ""

    def _tagged(self, tags: Tags, key: str | list[str], schema: Any) -> str:
        opening = self._after_blank(tags.opening) + " " + self._key(key, str, r'/[^<>"\n]{1,128}/')
        if isinstance(key, str):
            tags = tags._replace(closing=tags.closing.replace(KEY, key))
        elif KEY in tags.closing:
            tags = tags._replace(closing=tags.closing.partition(KEY)[2])
        values = list(self._bare_values(tags, schema, set()))
        if isinstance(key, str) and self._tool.null_omits(key) and "string" not in self._tool.types(key):
            values += self._bare_values(tags, {"type": "null"}, set())
        return self._rule(f"{opening} ({' | '.join(values)})")

    def _bare_values(self, tags: Tags, schema: Any, seen: set[int]) -> Iterator[str]:
        """All that may follow an argument's key. Strings have no quotes there."""
        schema = schema if isinstance(schema, dict) else {}
        if (options := self._options(schema)) is not None and id(schema) not in seen:
            for option in options:
                yield from self._bare_values(tags, option, seen | {id(schema)})
            return
        types, (before, after) = own_types(schema), padding(tags)
        middle, closing = tags.middle.rstrip(), tags.closing.lstrip()
        if self._strict and (others := schema.keys() & OTHER_RULES) and (not types or "string" in types):
            raise ValueError(f"{min(others)} cannot be enforced in this model's format")
        as_string = self._literal(middle.replace(TYPE, tags.string_type) if types else middle)
        if schema.keys() & {"enum", "const"}:
            values = self._listed(schema)
            if strings := [quoted(value) for value in values if isinstance(value, str)]:
                first, last = (blank and f"{quoted(blank)}?" for blank in (before, after))
                body = f"{first} ({' | '.join(strings)}) {last}"
                yield f"{as_string} {self._text_until(closing, body)}"
            schema = {"enum": [value for value in values if not isinstance(value, str)]}
            types = own_types(schema)
        elif not types or "string" in types:
            if content := self._content(schema):
                body = " ".join(filter(None, [before and quoted(before), f"({content})", after and quoted(after)]))
                yield f"{as_string} {self._text_until(closing, body)}"
            else:
                yield f"{as_string} {self._text_until(closing, '') if self._strict else self._any_text(tags)}"
            schema = {key: value for key, value in schema.items() if key != "nullable"}
        if types := types - {"string"}:
            value = self.value(schema | {"type": sorted(types)})
            yield f"{self._literal(middle)} BLANK? {value} BLANK? {self._literal(closing)}"

    def _any_text(self, tags: Tags) -> str:
        """It goes on after its closing tag, unless what follows may be another tag of the format."""
        first = self._text_until(tags.closing, "")  # With its blank, the tag is less often part of a value.
        if len(self._split(tags.closing + tags.opening + tags.end)) > 1:
            return first
        starts = "".join(f"\\x{{{ord(tag.lstrip()[0]):x}}}" for tag in (tags.opening, *self._form.argument_endings()))
        return f"{first} " + self._text_until(tags.closing, rf"/\s*[^\s{starts}]/ ANY") + "*"

    def _content(self, schema: Mapping[str, Any]) -> str:
        """An expression for a string that has no escapes, or "" if it may be any."""
        terms = []
        if schema.keys() & {"minLength", "maxLength"}:
            terms.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if isinstance(pattern := schema.get("pattern"), str):
            inner = re.sub(r"\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern)
            start, end = ("" if anchored else "(?s:.*)" for anchored in (inner[:1] == "^", inner[-1:] == "$"))
            terms.append(f"/{start}(?:{inner.removeprefix('^').removesuffix('$' * (not end))}){end}/")
        if not self._strict:
            terms = [term for term in terms if compiles(f"start: {term}")]
        elif "format" in schema:
            raise ValueError("format cannot be enforced in this model's format")
        return " & ".join(terms)

    def _text_until(self, closing: str, content: str) -> str:
        """Text that fits `content`, and then the closing. The lexer never goes back, so they are one terminal."""
        plain = self._split(closing)[0]
        if plain != closing:  # A special token ends the text.
            text = f"({content}) {plain and quoted(plain)}" if content else "ANY"
            return f"{self._rule(text, 'TEXT')} {self._literal(closing.removeprefix(plain))}"
        without = f"~(ANY {quoted(closing)} ANY)"
        terminal = self._rule(f"(({content or 'ANY'}) & {without}) {quoted(closing)}", "TEXT")
        return self._rule(terminal, "text", "[lazy]")
