"""The grammar of a tool's arguments in a model's own format, in the Lark dialect of llguidance.

llguidance's own JSON grammars fix the order of an object's members, so a model that has another order loses some. So
objects and arrays are rules of ours, and only single values are left to it.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from nspeed.runtime.chat.arguments import padding
from nspeed.runtime.chat.formats import CallFormat, Tags
from nspeed.runtime.chat.markers import KEY, TYPE
from nspeed.runtime.chat.tools import Tool, own_types

JSON_LAYOUT: dict[str, Any] = {
    "whitespace_flexible": False,  # With that, a small model can write blank lines until its tokens run out.
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}

_ALL_TYPES = ("object", "array", "string", "number", "boolean", "null")
_TRACKED_KEYS = 64  # A rule's parameter has a bit for each key that has been written.
_STRING_RULES = {"minLength", "maxLength", "pattern", "format"}
_NUMBER_RULES = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# Our rules for objects and arrays lack these.
_OTHER_RULES = {
    *("allOf", "anyOf", "oneOf", "$ref", "not", "if", "patternProperties", "propertyNames", "minProperties"),
    *("maxProperties", "dependentRequired", "dependentSchemas", "unevaluatedProperties", "prefixItems", "contains"),
    *("uniqueItems", "unevaluatedItems"),
}
_RULES = {*_STRING_RULES, *_NUMBER_RULES, *_OTHER_RULES, "properties", "required", "items", "enum", "const"}
_PRELUDE = r"""%llguidance {"no_forcing": true}
ANY: /(?s:.*)/
BLANK: /[ ]?\r?\n{1,2}[ \t]{0,40}| /
"""


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: Mapping[str, Any], strict: bool) -> str:
    settings = JSON_LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps({**schema, 'x-guidance': settings})}"


def _compiles(grammar: str) -> bool:
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar_with_warnings(grammar)[0]


def enforceable(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema, less each keyword that llguidance cannot enforce."""

    def fits(candidate: Mapping[str, Any]) -> bool:
        return _compiles(f"start: {_json(candidate, False)}")

    def pruned(value: Any) -> Any:
        if not isinstance(value, dict):
            return [*map(pruned, value)] if isinstance(value, list) else value
        kept = {key: inner if key in ("enum", "const") else pruned(inner) for key, inner in value.items()}
        for key in sorted(kept.keys() & (_STRING_RULES | _NUMBER_RULES)):
            kind = "string" if key in _STRING_RULES else "integer" if kept.get("type") == "integer" else "number"
            # Among "properties", such a key is a name, and has a schema.
            if not isinstance(kept[key], dict) and not fits({"type": kind, key: kept[key]}):
                del kept[key]
        return kept

    def candidates() -> Iterator[dict[str, Any]]:
        yield dict(schema)
        yield (kept := pruned(dict(schema)))
        yield {key: value for key, value in kept.items() if key not in _OTHER_RULES}
        yield {key: value for key, value in kept.items() if key in ("type", "required")}

    return next(filter(fits, candidates()), {})


def arguments_grammar(tool: Tool, form: CallFormat, special_tokens: Mapping[str, int], is_exact: bool) -> str:
    """Any text may follow the arguments, since their last token may hold more than their end.

    Unless it `is_exact`, JSON arguments may also come inside a string, where nothing checks them. For a strict tool,
    it raises ValueError where the format keeps a keyword from being enforced.
    """
    return _Compiler(tool, form, special_tokens).grammar(is_exact)


class _Compiler:
    def __init__(self, tool: Tool, form: CallFormat, special_tokens: Mapping[str, int]) -> None:
        self._tool, self._form, self._special_tokens = tool, form, special_tokens
        self._is_json = form.syntax == "json" and not form.quote
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._count = 0

    def grammar(self, is_exact: bool) -> str:
        schema, syntax = dict(self._tool.parameters), self._form.syntax
        # Pydantic puts a class that refers to itself under $defs.
        if schema.keys() & _RULES == {"$ref"} and isinstance(target := self._tool.referred(schema["$ref"]), dict):
            schema = dict(target)
        if "properties" in schema and not schema.keys() & _OTHER_RULES:
            # JSON Schema's default would let a small model invent arguments without end.
            schema.setdefault("additionalProperties", False)
        if self._tool.strict and (others := schema.keys() & _OTHER_RULES) and syntax != "json":
            raise ValueError(f"{min(others)} cannot be enforced in this model's format")
        if isinstance(syntax, Tags):
            members = self._members(schema, lambda key, value: self._tagged(syntax, key, value), "")
            body = f"{members} {self._literal(syntax.end.strip())}"
        elif syntax == "python":
            members = self._members(schema, self._keyword, '"," BLANK?')
            body = f'"(" BLANK? {members} ")"'
        else:
            body = self._of_type("object", schema)
            if self._form.head and not is_exact:
                body = f"({body} | {self._rule(_json({'type': 'string', 'pattern': '^[{]'}, False))})"
        return _PRELUDE + "\n".join([f"start: BLANK? {body} ANY", *self._lines])

    def _new_name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def _rule(self, body: str, stem: str = "rule", attributes: str = "") -> str:
        """With a stem in capitals it is a terminal, which the lexer matches in one piece."""
        if (key := stem + body) not in self._names:
            self._names[key] = self._new_name(stem)
            self._lines.append(f"{self._names[key]}{attributes}: {body}")
        return self._names[key]

    def _recursive(self, key: str, body: Callable[[], str]) -> str:
        if key not in self._names:
            self._names[key] = self._new_name("rule")
            self._lines.append(f"{self._names[key]}: {body()}")
        return self._names[key]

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
                terms += ["/[a-z]{1,16}/" if word == TYPE else _text(word) for word in words]
        return " ".join(terms)

    def _value(self, schema: Any) -> str:
        if not isinstance(schema, dict) or not (rules := schema.keys() & _RULES) | own_types(schema):
            return self._recursive("any", lambda: " | ".join(self._of_type(kind, {}) for kind in _ALL_TYPES))
        if (options := self._options(schema)) is not None:
            if not self._leads_to_a_value(schema, set()):
                raise ValueError("A $ref leads only back to itself")
            return self._recursive(f"{id(schema)}", lambda: " | ".join(map(self._value, options)))
        if rules & {"enum", "const"}:
            values = self._listed(schema)
            spellings = [self._spelled(value) for value in values if not self._is_json]
            return self._rule(" | ".join([self._leaf(schema), *filter(None, spellings)]))
        kinds = sorted(own_types(schema) & {*_ALL_TYPES, "integer"}) or _ALL_TYPES
        return self._rule(" | ".join(self._of_type(kind, schema) for kind in kinds))

    def _leads_to_a_value(self, schema: Any, seen: set[int]) -> bool:
        if not isinstance(schema, dict) or (options := self._options(schema)) is None:
            return True
        if id(schema) in seen:
            return False
        seen.add(id(schema))
        return any(self._leads_to_a_value(option, seen) for option in options)

    def _options(self, schema: dict[str, Any]) -> list[Any] | None:
        """The schemas of which one must hold, if the schema says no more than that."""
        rules = schema.keys() & _RULES
        if self._tool.strict and (len(rules) > 1 or "type" in schema or "oneOf" in rules):
            return None
        if "$ref" in rules and not (self._tool.strict and self._tool.referred(schema["$ref"]) is None):
            return [self._tool.referred(schema["$ref"])]
        for name in ("anyOf", "oneOf", "allOf"):
            options = schema.get(name)
            if isinstance(options, list) and options and len(rules) == 1 and (name != "allOf" or len(options) == 1):
                return options
        return None

    @staticmethod
    def _listed(schema: Mapping[str, Any]) -> list[Any]:
        values = [schema["const"]] if "const" in schema else schema["enum"] if isinstance(schema["enum"], list) else []
        return values + [None] * (schema.get("nullable") is True)

    def _spelled(self, value: Any) -> str:
        """A value as a format other than JSON has it."""
        if isinstance(value, str) and self._form.syntax == "json":
            return f"{self._literal(self._form.quote)} {self._text_until(self._form.quote, _text(value))}"
        return _text(repr(value)) if self._form.syntax != "json" else ""

    def _leaf(self, schema: Mapping[str, Any]) -> str:
        """A value that llguidance sees to."""
        own = {key: value for key, value in schema.items() if key != "nullable"}
        if '"$ref"' in json.dumps(own):
            own |= {key: self._tool.parameters[key] for key in ("$defs", "definitions") if key in self._tool.parameters}
        if not self._tool.strict and own.keys() & _RULES:
            own = enforceable(own)
        leaf = self._rule(_json(own, self._tool.strict))
        return f'({leaf} | "null")' if schema.get("nullable") is True else leaf

    def _of_type(self, kind: str, schema: Mapping[str, Any]) -> str:
        if schema.keys() & _OTHER_RULES and (self._tool.strict or (self._is_json and kind != "object")):
            return self._leaf({**schema, "type": kind})
        if kind == "object":
            members = self._members(schema, self._pair, '"," BLANK?')
            return self._rule(f'"{{" BLANK? {members} "}}"')
        if kind == "array":
            return self._array(schema)
        if kind in ("boolean", "null"):
            words = ["true", "false", "True", "False"] if kind == "boolean" else ["null", "None"]
            return self._rule(" | ".join(map(_text, words)))
        rules = _STRING_RULES if kind == "string" else _NUMBER_RULES
        own = {key: value for key, value in schema.items() if key in rules}
        leaf = self._leaf({"type": kind} | own)
        if kind != "string" or self._is_json or (own and self._tool.strict and self._form.syntax != "json"):
            return leaf
        if self._form.syntax == "json":
            other = f"{self._literal(self._form.quote)} {self._text_until(self._form.quote, self._content(own))}"
        else:
            least, most = (own.get(key) if type(own.get(key)) is int else "" for key in ("minLength", "maxLength"))
            other = rf"/'([^'\\\n]|\\['\x22\\nrt]|\\x[0-9a-f]{{2}}|\\u[0-9a-f]{{4}}){{{least or 0},{most}}}'/"
        return self._rule(f"{leaf} | {other}")

    def _array(self, schema: Mapping[str, Any]) -> str:
        item = self._value(None if "prefixItems" in schema else schema.get("items"))
        least, most = (schema.get(key) if type(schema.get(key)) is int else None for key in ("minItems", "maxItems"))
        if most is not None and most < 1:
            return '"[" "]"'
        further = f"{{{max(0, (least or 0) - 1)},{'' if most is None else most - 1}}}"
        more = self._rule(f'"," BLANK? {item}')
        items = f"{item} {'' if most == 1 else more + further} BLANK?"
        return self._rule(f'"[" BLANK? ({items}){"" if least else "?"} "]"')

    def _members(self, schema: Mapping[str, Any], member: Callable[[Any, Any], str], separator: str) -> str:
        """Each key at most once, in any order, and all that are required. `member` gets a key, or those it is not."""
        listed, required = schema.get("properties"), schema.get("required")
        required = [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
        others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
        properties = dict.fromkeys(required, others or True) | (listed if isinstance(listed, dict) else {})
        properties = {key: value for key, value in properties.items() if value is not False}
        needed = len(properties.keys() & required)
        if needed > _TRACKED_KEYS and self._tool.strict:
            raise ValueError(f"More than {_TRACKED_KEYS} keys of one object are required")
        first, rest = self._new_name("members"), self._new_name("members")
        choices = [
            f"{member(key, value)} {rest}::" + (f"set_bit({bit}) %if bit_clear({bit})" if bit < _TRACKED_KEYS else "_")
            for bit, (key, value) in enumerate(properties.items())
        ]
        if others is not False:
            choices.append(f"{member(list(properties), others)} {rest}::_")
        if not choices:
            return ""
        is_bounded = others is False and len(properties) <= _TRACKED_KEYS
        has_room = f" %if not(is_ones([0:{len(properties)}]))" if is_bounded else ""
        is_whole = f" %if is_ones([0:{min(needed, _TRACKED_KEYS)}])" if needed else ""
        self._lines.append(f"{first}::_ : " + "\n  | ".join(choices))
        self._lines.append(f"{rest}::_ : {separator or 'BLANK?'} {first}::_{has_room}\n  | BLANK?{is_whole}")
        return self._rule(f"{first}::0x0") + ("" if needed else "?")

    def _key(self, key: str | list[str], spell: Callable[[str], str], anything: str) -> str:
        if isinstance(key, str):
            return _text(spell(key))
        return self._rule(anything + (f" & ~({' | '.join(_text(spell(one)) for one in key)})" if key else ""), "KEY")

    def _pair(self, key: str | list[str], schema: Any) -> str:
        spellings = [self._key(key, _text, r'/"([^"\\\n]|\\["\\\/nrt]|\\u[0-9a-fA-F]{4})*"/')]
        if isinstance(key, str) and not key.isascii():
            spellings.append(_text(json.dumps(key)))
        if self._form.syntax != "json":
            spellings.append(self._key(key, repr, r"/'[^'\\\n]*'/"))
        elif self._form.quote:
            spellings.append(self._key(key, str, r"""/[^\s"'<:=,(){}\[\]][^<:=,(){}\[\]\n]{0,127}/"""))
        return self._rule(f'({" | ".join(spellings)}) ":" BLANK? {self._value(schema)}')

    def _keyword(self, key: str | list[str], schema: Any) -> str:
        name = self._key(key, str, r"/[\w.-]{1,128}/")
        return self._rule(f'{name} " "? "=" " "? {self._value(schema)}')

    def _tagged(self, tags: Tags, key: str | list[str], schema: Any) -> str:
        opening = self._literal(tags.opening) + " " + self._key(key, str, r'/[^<>"\n]{1,128}/')
        if isinstance(key, str):
            tags = tags._replace(closing=tags.closing.replace(KEY, key))
        elif KEY in tags.closing:
            tags = tags._replace(closing=tags.closing.partition(KEY)[2])
        return self._rule(f"{opening} ({' | '.join(self._bare_values(tags, schema, set()))})")

    def _bare_values(self, tags: Tags, schema: Any, seen: set[int]) -> Iterator[str]:
        """All that may follow an argument's key. Strings have no quotes there."""
        schema = schema if isinstance(schema, dict) else {}
        if (options := self._options(schema)) is not None and id(schema) not in seen:
            for option in options:
                yield from self._bare_values(tags, option, seen | {id(schema)})
            return
        types, (before, after) = own_types(schema), padding(tags)
        middle, closing = tags.middle.rstrip(), tags.closing.lstrip()
        if self._tool.strict and (others := schema.keys() & _OTHER_RULES) and (not types or "string" in types):
            raise ValueError(f"{min(others)} cannot be enforced in this model's format")
        as_string = self._literal(middle.replace(TYPE, tags.string_type) if types else middle)
        if schema.keys() & {"enum", "const"}:
            values = self._listed(schema)
            if strings := [_text(value) for value in values if isinstance(value, str)]:
                first, last = (blank and f"{_text(blank)}?" for blank in (before, after))
                body = f"{first} ({' | '.join(strings)}) {last}"
                yield f"{as_string} {self._text_until(closing, body)}"
            schema = {"enum": [value for value in values if not isinstance(value, str)]}
            types = own_types(schema)
        elif not types or "string" in types:
            if content := self._content(schema):
                body = " ".join(filter(None, [before and _text(before), f"({content})", after and _text(after)]))
                yield f"{as_string} {self._text_until(closing, body)}"
            else:  # With its blank, the tag is less often part of a value.
                yield f"{as_string} {self._text_until(closing if self._tool.strict else tags.closing, '')}"
            schema = {key: value for key, value in schema.items() if key != "nullable"}
        if types := types - {"string"}:
            value = self._value(schema | {"type": sorted(types)})
            yield f"{self._literal(middle)} BLANK? {value} BLANK? {self._literal(closing)}"

    def _content(self, schema: Mapping[str, Any]) -> str:
        """An expression for a string that has no escapes, or "" if it may be any."""
        terms = []
        if schema.keys() & {"minLength", "maxLength"}:
            terms.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if isinstance(pattern := schema.get("pattern"), str):
            inner = re.sub(r"\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern)
            start, end = ("" if anchored else "(?s:.*)" for anchored in (inner[:1] == "^", inner[-1:] == "$"))
            terms.append(f"/{start}(?:{inner.removeprefix('^').removesuffix('$' * (not end))}){end}/")
        if not self._tool.strict:
            terms = [term for term in terms if _compiles(f"start: {term}")]
        elif "format" in schema:
            raise ValueError("format cannot be enforced in this model's format")
        return " & ".join(terms)

    def _text_until(self, closing: str, content: str) -> str:
        """Text that fits `content`, and then the closing. The lexer never goes back, so they are one terminal."""
        plain = self._split(closing)[0]
        if plain != closing:  # A special token ends the text.
            text = f"({content}) {plain and _text(plain)}" if content else "ANY"
            return f"{self._rule(text, 'TEXT')} {self._literal(closing.removeprefix(plain))}"
        without = f"~(ANY {_text(closing)} ANY)"
        terminal = self._rule(f"(({content or 'ANY'}) & {without}) {_text(closing)}", "TEXT")
        return self._rule(terminal, "text", "[lazy]")
