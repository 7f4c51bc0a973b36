"""The grammar of JSON that fits a schema, in the Lark dialect of llguidance.

llguidance's own JSON grammars fix the order of an object's members, so a model that has another order loses some. So
objects and arrays are rules of ours, and only single values are left to it.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from nspeed.runtime.chat.schemas import objects_in, own_types, referred

JSON_LAYOUT: dict[str, Any] = {
    "whitespace_flexible": False,  # With that, a small model can write blank lines until its tokens run out.
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}

_ALL_TYPES = ("object", "array", "string", "number", "boolean", "null")
_OF_THE_ROOT = ("$id", "$schema", "$defs", "definitions", "x-guidance")
_TRACKED_KEYS = 64  # A rule's parameter has a bit for each key that has been written.
STRING_RULES = {"minLength", "maxLength", "pattern", "format"}
_NUMBER_RULES = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# Our rules for objects and arrays lack these. llguidance's own have the first kind.
_LEFT_TO_LLGUIDANCE = {
    *("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties", "maxProperties", "prefixItems"),
    "additionalItems",
}
OTHER_RULES = {
    *_LEFT_TO_LLGUIDANCE,
    *("not", "if", "propertyNames", "dependentRequired", "dependentSchemas", "unevaluatedProperties", "contains"),
    *("uniqueItems", "unevaluatedItems"),
}
_RULES = {*STRING_RULES, *_NUMBER_RULES, *OTHER_RULES, "properties", "required", "items", "enum", "const"}
_RULES |= {"additionalProperties", "minItems", "maxItems"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: Mapping[str, Any], strict: bool) -> str:
    settings = JSON_LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps({**schema, 'x-guidance': settings})}"


def compiles(grammar: str) -> bool:
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar_with_warnings(grammar)[0]


def enforceable(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema, less each keyword that llguidance cannot enforce."""

    def fits(candidate: Mapping[str, Any]) -> bool:
        return compiles(f"start: {_json(candidate, False)}")

    def pruned(value: Any) -> Any:
        if not isinstance(value, dict):
            return [*map(pruned, value)] if isinstance(value, list) else value
        kept = {key: inner if key in ("enum", "const") else pruned(inner) for key, inner in value.items()}
        for key in sorted(kept.keys() & (STRING_RULES | _NUMBER_RULES)):
            kind = "string" if key in STRING_RULES else "integer" if kept.get("type") == "integer" else "number"
            # Among "properties", such a key is a name, and has a schema.
            if not isinstance(kept[key], dict) and not fits({"type": kind, key: kept[key]}):
                del kept[key]
        return kept

    def candidates() -> Iterator[dict[str, Any]]:
        yield dict(schema)
        yield (kept := pruned(dict(schema)))
        yield {key: value for key, value in kept.items() if key not in OTHER_RULES}
        yield {key: value for key, value in kept.items() if key in ("type", "required")}

    return next(filter(fits, candidates()), {})


def any_order_grammar(schema: dict[str, Any], strict: bool) -> str | None:
    """For a schema that llguidance takes. None if it has no order to free, or needs llguidance's own reading."""
    settings, parts = schema.get("x-guidance") or {}, list(objects_in(schema))
    has_own_base = any("$id" in part for part in parts[1:]) and any("$ref" in part for part in parts)
    if has_own_base or settings.keys() - {"whitespace_flexible"}:
        return None
    if not any("properties" in part or "required" in part for part in parts):
        return None
    compiler = JsonCompiler(schema, strict, is_spaced=bool(settings.get("whitespace_flexible")))
    start = compiler.value(schema)
    return "\n".join([f"start: {start}", r"BLANK: /[ \t\r\n]+/", *compiler.lines])


class JsonCompiler:
    """Each method gives a term of the grammar, and adds the rules for it to `lines`."""

    def __init__(self, root: dict[str, Any], strict: bool, is_spaced: bool) -> None:
        """If it `is_spaced`, the grammar's BLANK may stand between the parts. Otherwise they are as in `json.dumps`."""
        self.lines: list[str] = []
        self._root, self._strict = root, strict
        self._enforces_all = True  # Whether all that llguidance can enforce counts for more than a free order.
        self._blank, self._comma, self._colon = (
            ("BLANK?", '"," BLANK?', '":" BLANK?') if is_spaced else ("", '", "', '": "')
        )
        self._names: dict[str, str] = {}
        self._kept: list[Any] = []  # Schemas whose ids name rules, so that no other gets the same.
        self._count = 0

    def _new_name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def _rule(self, body: str, stem: str = "rule", attributes: str = "") -> str:
        """With a stem in capitals it is a terminal, which the lexer matches in one piece."""
        if (key := stem + body) not in self._names:
            self._names[key] = self._new_name(stem)
            self.lines.append(f"{self._names[key]}{attributes}: {body}")
        return self._names[key]

    def _recursive(self, key: str, body: Callable[[], str]) -> str:
        if key not in self._names:
            self._names[key] = self._new_name("rule")
            self.lines.append(f"{self._names[key]}: {body()}")
        return self._names[key]

    def value(self, schema: Any) -> str:
        if schema is False:
            raise ValueError("A part of the schema allows no value")
        if not isinstance(schema, dict) or not (rules := schema.keys() & _RULES) | own_types(schema):
            return self._recursive("any", lambda: " | ".join(self._of_type(kind, {}) for kind in _ALL_TYPES))
        if (options := self._options(schema)) is not None:
            if not self._leads_to_a_value(schema, set()):
                raise ValueError("A $ref leads only back to itself")
            self._kept.append(schema)
            return self._recursive(f"{id(schema)}", lambda: " | ".join(map(self.value, options)))
        if rules & {"enum", "const"}:
            return self._one_of_listed(schema)
        if self._enforces_all and self._is_left("object", schema):
            return self._leaf(schema)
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
        if self._enforces_all and (len(rules) > 1 or "type" in schema):
            return None
        # llguidance takes a oneOf only if no value fits two of its schemas.
        if self._strict and "oneOf" in rules and not compiles(f"start: {_json(self._standalone(schema), True)}"):
            return None
        if "$ref" in rules and not (self._enforces_all and referred(self._root, schema["$ref"]) is None):
            return [referred(self._root, schema["$ref"])]
        for name in ("anyOf", "oneOf", "allOf"):
            options = schema.get(name)
            if isinstance(options, list) and options and len(rules) == 1 and (name != "allOf" or len(options) == 1):
                return options
        return None

    @staticmethod
    def _listed(schema: Mapping[str, Any]) -> list[Any]:
        values = [schema["const"]] if "const" in schema else schema["enum"] if isinstance(schema["enum"], list) else []
        return values + [None] * (schema.get("nullable") is True)

    def _one_of_listed(self, schema: Mapping[str, Any]) -> str:
        return self._leaf(schema)

    def _standalone(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        """A part of the schema, with only what it refers to under $defs."""

        def copied(part: Any) -> Any:
            own = {key: one for key, one in part.items() if key not in _OF_THE_ROOT} if isinstance(part, dict) else part
            return json.loads(json.dumps(own))

        own, names = copied({key: one for key, one in schema.items() if key != "nullable"}), dict[str, str]()
        definitions, pending = {}, [own]
        while pending:
            for part in objects_in(pending.pop()):
                if (found := referred(self._root, target := part.get("$ref", ""))) is None:
                    continue
                if target not in names:
                    names[target] = f"part{len(names)}"
                    definitions[names[target]] = copied(found)
                    pending.append(definitions[names[target]])
                part["$ref"] = f"#/$defs/{names[target]}"
        return dict(own, **{"$defs": definitions} if definitions else {})

    def _leaf(self, schema: Mapping[str, Any]) -> str:
        """A value that llguidance sees to."""
        own = self._standalone(schema)
        if not self._strict and own.keys() & _RULES:
            own = enforceable(own)
        leaf = self._rule(_json(own, self._strict))
        return f'({leaf} | "null")' if schema.get("nullable") is True else leaf

    def _is_left(self, kind: str, schema: Mapping[str, Any]) -> bool:
        """Whether only llguidance can enforce the schema, which then fixes the order of its members."""
        is_old_tuple = isinstance(schema.get("items"), list)
        return is_old_tuple or bool(schema.keys() & (OTHER_RULES if self._strict else _LEFT_TO_LLGUIDANCE))

    def _of_type(self, kind: str, schema: Mapping[str, Any]) -> str:
        if self._is_left(kind, schema):
            return self._leaf({**schema, "type": kind})
        if kind == "object":
            return self._object(schema)
        if kind == "array":
            return self._array(schema)
        rules = STRING_RULES if kind == "string" else _NUMBER_RULES if kind in ("number", "integer") else ()
        return self._scalar(kind, {key: value for key, value in schema.items() if key in rules})

    def _scalar(self, kind: str, rules: dict[str, Any]) -> str:
        return self._leaf({"type": kind} | rules)

    def _object(self, schema: Mapping[str, Any]) -> str:
        return self._rule(f'"{{" {self._blank} {self._members(schema, self._pair, self._comma)} "}}"')

    def _array(self, schema: Mapping[str, Any]) -> str:
        each = None if "prefixItems" in schema else schema.get("items")
        least, most = (schema.get(key) if type(schema.get(key)) is int else None for key in ("minItems", "maxItems"))
        if each is False or (most is not None and most < 1):
            return '"[" "]"'
        item = self.value(each)
        further = f"{{{max(0, (least or 0) - 1)},{'' if most is None else most - 1}}}"
        more = self._rule(f"{self._comma} {item}")
        items = f"{item} {'' if most == 1 else more + further} {self._blank}"
        return self._rule(f'"[" {self._blank} ({items}){"" if least else "?"} "]"')

    def _members(self, schema: Mapping[str, Any], member: Callable[[Any, Any], str], separator: str) -> str:
        """Each key at most once, in any order, and all that are required. `member` gets a key, or those it is not."""
        listed, required = schema.get("properties"), schema.get("required")
        required = [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
        others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
        properties = dict.fromkeys(required, others or True) | (listed if isinstance(listed, dict) else {})
        named, properties = list(properties), {key: value for key, value in properties.items() if value is not False}
        needed = len(properties.keys() & required)
        if needed > _TRACKED_KEYS and self._strict:
            raise ValueError(f"More than {_TRACKED_KEYS} keys of one object are required")
        first, rest = self._new_name("members"), self._new_name("members")
        choices = [
            f"{member(key, value)} {rest}::" + (f"set_bit({bit}) %if bit_clear({bit})" if bit < _TRACKED_KEYS else "_")
            for bit, (key, value) in enumerate(properties.items())
        ]
        is_whole = f" %if is_ones([0:{min(needed, _TRACKED_KEYS)}])" if needed else ""
        if others is not False:
            # A model may not know the keys. Unless the schema invites others, those wait for the required ones.
            is_invited = schema.keys() & {"additionalProperties", "patternProperties"} or not listed
            choices.append(f"{member(named, others)} {rest}::_{'' if is_invited else is_whole}")
        if not choices:
            return ""
        is_bounded = others is False and len(properties) <= _TRACKED_KEYS
        has_room = f" %if not(is_ones([0:{len(properties)}]))" if is_bounded else ""
        ending = self._blank or '""'
        self.lines.append(f"{first}::_ : " + "\n  | ".join(choices))
        self.lines.append(f"{rest}::_ : {separator} {first}::_{has_room}\n  | {ending}{is_whole}")
        return self._rule(f"{first}::0x0") + ("" if needed else "?")

    def _key(self, key: str | list[str], spell: Callable[[str], str], anything: str) -> str:
        if isinstance(key, str):
            return quoted(spell(key))
        return self._rule(anything + (f" & ~({' | '.join(quoted(spell(one)) for one in key)})" if key else ""), "KEY")

    def _key_spellings(self, key: str | list[str]) -> list[str]:
        return [self._key(key, quoted, r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/')]

    def _pair(self, key: str | list[str], schema: Any) -> str:
        return self._rule(f"({' | '.join(self._key_spellings(key))}) {self._colon} {self.value(schema)}")
