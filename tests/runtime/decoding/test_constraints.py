"""A random model writes nonsense, so whatever form its output has comes from the constraint."""

import json
import re
import sys

import jsonschema
import pytest

import nspeed
from support.models.checkpoints import tiny_checkpoint
from support.models.tokenizer_folders import tokenizer_folder

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "pets": {"type": "array", "items": {"enum": ["cat", "狗"]}, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}
MODES = [
    {},
    {"do_sample": True, "seed": 0, "num_return_sequences": 8},
    {"num_beams": 3, "num_return_sequences": 3},
    {"num_beams": 3, "do_sample": True, "seed": 0},
    {"penalty_alpha": 0.5},
    {"draft": "lookup"},
    {"eos_token_id": []},
]


@pytest.mark.parametrize("mode", MODES)
def test_the_output_fits_the_schema(model, mode, capfd):
    for result in model.generate(["Hi", "Once upon a time"], json_schema=SCHEMA, **mode):
        for one in result.sequences:
            jsonschema.validate(json.loads(one.text), SCHEMA)
            assert one.finish_reason == "stop"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("mode", MODES)
def test_the_output_fits_the_regex(model, mode):
    pattern = r"(the|fox) [0-9]{2,4}/🙂"
    assert all(re.fullmatch(pattern, one.text) for one in model.generate("Hi", regex=pattern, **mode).sequences)


def test_the_eos_is_allowed_only_where_the_text_is_complete(model):
    def eager_to_end(ids, logits):
        logits[2] = 1e4

    result = model.generate("Hi", regex="[A-Z]{5,}", eos_token_id=2, logits_processor=eager_to_end)
    assert re.fullmatch("[A-Z]{5}", result.text)
    assert result.finish_reason == "eos"


def test_a_vocabulary_that_spells_with_byte_tokens(tmp_path):
    folder = tiny_checkpoint(tmp_path, vocab_size=700, eos_token_id=2)
    (folder / "chat_template.jinja").unlink()
    model, pattern = nspeed.load(tokenizer_folder(folder, "byte_fallback")), " ?the (fox|dog)s 🙂[a-z]{3}"
    for mode in MODES:
        assert all(re.fullmatch(pattern, one.text) for one in model.generate("Hi", regex=pattern, **mode).sequences)
    jsonschema.validate(json.loads(model.generate("Hi", json_schema=SCHEMA).text), SCHEMA)


def test_a_schema_can_ask_for_free_white_space(model):
    def eager_for_lines(ids, logits):
        logits[model.tokenizer.encode("\n")] += 1e4 * (len(ids) == 2)

    texts = [
        model.generate([5], json_schema=SCHEMA | extra, logits_processor=eager_for_lines, max_new_tokens=3).text
        for extra in ({}, {"x-guidance": {"whitespace_flexible": True}})
    ]
    assert ["\n" in text for text in texts] == [False, True]


def test_spare_rows_of_the_head_are_never_chosen(tmp_path):
    model = nspeed.load(tiny_checkpoint(tmp_path, vocab_size=448))
    result = model.generate("Hi", regex=".{60}", do_sample=True, seed=0, top_k=0)
    assert len(result.text) == 60
    assert max(result.token_ids) < 320


@pytest.mark.parametrize(
    "options",
    [
        {"regex": "(a"},
        {"regex": "(?<=a)b"},
        {"json_schema": "{"},
        {"json_schema": [1]},
        {"json_schema": {"type": "nothing"}},
        {"json_schema": {"$ref": "#/$defs/missing"}},
        {"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}},
    ],
)
def test_a_bad_constraint_is_an_error_at_once(model, options, capfd):
    with pytest.raises(nspeed.OptionError, match=next(iter(options))):
        model.stream("Hi", **options)
    assert capfd.readouterr() == ("", "")


def test_without_llguidance_the_error_names_the_extra(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert model.generate("Hi", max_new_tokens=1).token_ids
    with pytest.raises(nspeed.OptionError, match=r"nspeed\[constraints\]"):
        model.generate("Hi", regex="a")
