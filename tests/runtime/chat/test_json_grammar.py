"""A model that is set on some JSON gets to write it, in any order, exactly if `jsonschema` says that it is valid."""

import json
import random
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from support.scripted import QUESTION, babbling, chat_template, say

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": STRING}, "required": ["b"]}
CLOSED = PAIR | {"additionalProperties": False}


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = []


class Home(BaseModel):
    größe: float | None = None
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


def shuffled(value, generator):
    if isinstance(value, dict):
        return {key: shuffled(value[key], generator) for key in generator.sample(list(value), len(value))}
    return [shuffled(one, generator) for one in value] if isinstance(value, list) else value


@pytest.fixture(scope="module")
def model(scripted):
    return scripted(chat_template())


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (CLOSED, [{"a": 1, "b": "x"}, {"a": 1}, {"b": "x", "c": 1}, {"b": None}, {"a": None, "b": ""}, []]),
        (PAIR | {"additionalProperties": INTEGER}, [{"a": 1, "b": "x", "c": 2}, {"b": "x", "c": "y"}]),
        ({"type": "array", "items": CLOSED, "maxItems": 1}, [[{"a": 1, "b": "x"}], [{"b": ""}] * 2, []]),
        ({"anyOf": [CLOSED, {"const": "no"}, STRING | {"minLength": 3}]}, [{"a": 1, "b": "x"}, "no", "not", "n"]),
        (
            Home.model_json_schema(),
            [
                {"größe": 1.5, "pet": {"kind": "cat", "lives": 3}},
                {"größe": None, "pet": {"kind": "dog", "friends": [{"kind": "dog", "friends": []}]}},
                {"pet": {"kind": "cat", "lives": 10}},
            ],
        ),
        (
            {"type": "object", "properties": {"a": INTEGER, "b": {"prefixItems": [{"$ref": "#"}]}, "c": False}},
            [{"a": 1, "b": [{"a": 2}]}, {"b": [{"a": "x"}]}, {"c": 1}],
        ),
        (
            {"properties": {"a": {"additionalProperties": INTEGER}, "b": {"maxItems": 1}, "c": {"items": False}}},
            [{"a": {"x": 1}, "b": [1], "c": []}, {"a": {"x": "y"}}, {"b": [1, 2]}, {"c": [1]}],
        ),
        ({"allOf": [PAIR, {"required": ["a"]}]}, [{"b": "x"}, {"a": 1}]),
        ({"properties": {"b": STRING}, "required": ["b"], "maxProperties": 1}, [{"b": "x"}, {"a": 1, "b": "x"}]),
        ({"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}, {}, "a"]),
        (
            {"properties": {"a": {"allOf": [{"$ref": "#/properties/b"}, {"maximum": 5}]}, "b": INTEGER}},
            [{"a": 1, "b": 7}, {"a": 7}, {"a": "x"}],
        ),
        ({"anyOf": [False, CLOSED]}, [{"b": "x"}, 1]),
    ],
)
def test_what_is_valid_comes_back_and_nothing_else(model, schema, values, strict):
    generator = random.Random(0)
    for value in values:
        for text in {json.dumps(shuffled(value, generator), ensure_ascii=False) for _ in range(5)}:
            result = say(model, text, json_schema=schema, strict=strict)
            is_valid = jsonschema.Draft202012Validator(schema).is_valid(value)
            assert (result.text == text and not result.cut_short) == is_valid, text
            if not result.cut_short:
                jsonschema.validate(json.loads(result.text), schema)


def test_a_model_that_does_not_know_the_keys_is_led_to_them(model):
    assert say(model, '{"result": "x"}', json_schema=PAIR).text[:4] in ('{"a"', '{"b"')
    assert say(model, '{"b": "x", "result": 1}', json_schema=PAIR).text == '{"b": "x", "result": 1}'


def test_free_white_space_has_any_order_too(model):
    text = json.dumps({"b": "x", "a": 1}, indent=2)
    assert say(model, text, json_schema=PAIR | {"x-guidance": {"whitespace_flexible": True}}).text == text


def test_many_kinds_of_large_objects(model):
    kinds = [
        {"properties": {f"k{n}_{m}": INTEGER for m in range(12)}, "additionalProperties": False} for n in range(99)
    ]
    assert say(model, '{"k7_3": 1, "k7_0": 2}', json_schema={"anyOf": kinds}).text == '{"k7_3": 1, "k7_0": 2}'


@pytest.mark.parametrize("seed", range(3))
def test_a_model_that_babbles_writes_each_key_once(model, seed):
    schema = {
        "type": "object",
        "properties": {key: {"type": "boolean"} for key in "abc"},
        "additionalProperties": False,
    }
    text = model.generate(QUESTION, json_schema=schema | {"required": ["c"]}, logits_processor=babbling(seed)).text
    assert json.dumps(json.loads(text)) == text
    assert "c" in json.loads(text)
