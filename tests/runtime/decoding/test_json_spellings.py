"""A model that is set on writing valid JSON gets to write it, and `json` and `jsonschema` say what is valid."""

import json
import random

import jsonschema
import numpy as np
import pytest
import transformers

import nspeed
from support.generation import set_on
from support.models.checkpoints import tiny_checkpoint

STRING, NUMBER = {"type": "string"}, {"type": "number"}
SHARE = NUMBER | {"minimum": 0, "maximum": 1}
CITIES = {"enum": ["Malmö", "Malmo", "a/b", "a-b", "🙂", "🙃", "<i>"]}


def holding(schema, key="v"):
    return {"type": "object", "properties": {key: schema}, "required": [key], "additionalProperties": False}


def written(model, schema, text, **options):
    script = set_on(model.tokenizer.encode(text, False), 1)
    return model.generate([5], json_schema=schema, logits_processor=script, max_new_tokens=99, **options)


VALID = [
    *((STRING, text) for text in (r'"Malm\u00f6"', r'"\u00D6\u0041"', r'"\ud83d\ude42!"', r'"a\/b"', r'"\\/\\u0"')),
    *((STRING, text) for text in ('"a\x7fb"', r'"\u007f\u000A\n\u0022\u005c"', '"1e3 1.50"')),
    (STRING | {"minLength": 3, "maxLength": 3}, r'"\ud83d\ude42\/\u00f6"'),
    *((CITIES, text) for text in (r'"Malm\u00f6"', r'"a\/b"', r'"\ud83d\ude43"', r'"\u003ci\u003e"')),
    (STRING | {"pattern": "^[a-zö]+/$"}, r'"sn\u00f6\/"'),
    (STRING | {"format": "uri"}, r'"https:\/\/example.org\/a"'),
    *((NUMBER, text) for text in ("1E+3", "-0.0", "1.50", "1e999")),
    *((SHARE, text) for text in ("1e-5", "1e-05", "0.5E0", "1.0", "0.050", "1.0e-12")),
    (NUMBER | {"exclusiveMinimum": 0}, "6.02e23"),
    (NUMBER | {"maximum": 0}, "-2.5e-3"),
    (NUMBER | {"multipleOf": 0.5}, "1.5e3"),
    ({"enum": [1, 1.5]}, "1.0"),
    ({"type": "integer", "minimum": 1}, "1e6"),
    ({"type": "array", "items": SHARE}, "[1e-2, 0.5, 1E-3]"),
    ({}, r'{"\u00f6\/": [true, "\/", -1e2]}'),
    (holding(STRING, "år/ort"), r'{"\u00e5r\/ort": ""}'),
]


@pytest.mark.parametrize(("schema", "text"), VALID)
def test_a_valid_value_comes_out_as_the_model_spells_it(model, schema, text):
    jsonschema.validate(json.loads(text), schema)
    result = written(model, holding(schema), f'{{"v": {text}}}')
    assert (result.text, result.finish_reason, result.cut_short) == (f'{{"v": {text}}}', "stop", False)


@pytest.mark.parametrize("mode", [{"num_beams": 2}, {"do_sample": True, "seed": 0}, {"draft": "lookup"}])
def test_in_every_mode(model, mode):
    text = r'["Malm\u00f6", 1e-2, "Malm\u00f6"]'
    schema = {"type": "array", "items": {"anyOf": [CITIES, SHARE]}, "minItems": 3}
    assert written(model, schema, text, **mode).text == text


@pytest.mark.parametrize(("text", "eos"), [("1e-3", [0]), ("1e-003", [])])
def test_a_number_that_is_the_whole_output_can_end(model, text, eos):
    script = set_on([*model.tokenizer.encode(text, False), 0], 1)
    result = model.generate([5], json_schema=SHARE, logits_processor=script, eos_token_id=eos)
    assert (result.text, result.cut_short) == (text, False)


def test_no_spelling_gets_an_invalid_value_through_or_leads_to_a_dead_end(model):
    """The model is set on text that is invalid, and then on any of the bytes that escapes and numbers are made of."""
    schemas = [CITIES, SHARE | {"minimum": 0.25}, STRING | {"maxLength": 2}, STRING | {"pattern": "^[à-ü🙂/]{1,3}$"}]
    schemas += [{"type": "integer", "minimum": 10, "maximum": 5000}, {"enum": [1, 1.5, 250]}]
    starts = [r'"Malm\u00e4', r'"\ud83d"', r'"\ude42', r'"\ud83d\u0041', r'"\/\/\/', "1e1", "1e-9", r"\u0031", "2e"]
    generator, ended = random.Random(0), 0
    for schema in schemas:
        for start in starts:
            text = '{"v": ' + start + "".join(generator.choices(r'\\uu00dDe83fF15-+."}', k=30))
            script = [model.tokenizer.encode(letter, False)[0] for letter in text]
            options = {"logits_processor": set_on(script, 1), "max_new_tokens": 50}
            if not (result := model.generate([5], json_schema=holding(schema), **options)).cut_short:
                jsonschema.validate(value := json.loads(result.text), holding(schema))
                json.dumps(value, ensure_ascii=False).encode()  # It has no lone surrogate.
                ended += 1
    assert ended > 40


@pytest.mark.parametrize(
    ("schema", "wanted"),
    [(NUMBER | {"minimum": 0, "maximum": 5}, "70"), ({"type": "integer"}, "5.5"), ({"enum": ["yes", "no"]}, r'"\n')],
)
def test_an_invalid_value_is_not_bent_into_a_strange_spelling(model, schema, wanted):
    def shunning(ids, logits):
        logits[model.tokenizer.encode("e", False) + model.tokenizer.encode("E", False)] -= 100

    script = set_on(model.tokenizer.encode('{"v": ' + wanted, False), 1)
    text = model.generate([5], json_schema=holding(schema), logits_processor=[script, shunning], max_new_tokens=20).text
    assert not text.startswith('{"v": ' + wanted[: 1 if wanted == "70" else 2])


def test_a_schema_can_forbid_escapes(model):
    schema = STRING | {"maxLength": 3, "x-guidance": {"json_allowed_escapes": 'n"\\'}}
    assert r"\u" not in written(model, schema, r'"\u00f6"').text


def test_an_added_word_that_looks_like_a_tag_is_text(tmp_path):
    folder = tiny_checkpoint(tmp_path, vocab_size=324)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<b>"])
    tokenizer.save_pretrained(folder)
    with nspeed.load(nspeed.convert_model(folder, tmp_path / "model.gguf")) as model:
        assert np.isin(tokenizer.convert_tokens_to_ids("<b>"), model.tokenizer.encode('"a<b>c"'))
        assert written(model, STRING, '"a<b>c"').text == '"a<b>c"'
        script = set_on(model.tokenizer.encode("a<b>c", False), 1)
        assert model.generate([5], regex=".{5}", logits_processor=script).text == "a<b>c"
        assert model.generate([5], regex="a[a-z]{4}", logits_processor=script).text.isalpha()
