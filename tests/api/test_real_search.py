"""Search on published models, from the hub, against transformers."""

import itertools
import json

import jsonschema
import pytest

import nspeed
from support.generation import assert_beams_match, reference_tokens
from support.models.checkpoints import reference_model

pytestmark = pytest.mark.slow

PROMPT = "The best thing about the sea is"


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def models(request, tmp_path_factory):
    path = nspeed.convert_model(request.param, tmp_path_factory.mktemp("real") / "f32.gguf")
    with nspeed.load(path) as model:
        yield model, reference_model(request.param)
    path.unlink()


def test_greedy_search_with_penalties(models):
    model, reference = models
    full_stop = model.tokenizer.encode(".", add_special_tokens=False)
    for extra in ({"repetition_penalty": 1.3}, {"no_repeat_ngram_size": 2, "min_new_tokens": 12}):
        options = {"max_new_tokens": 16, "eos_token_id": full_stop, **extra}
        result = model.generate(PROMPT, **options)
        assert result.token_ids == reference_tokens(reference, result.prompt_token_ids, **options)


def test_beam_search(models):
    model, reference = models
    ends = model.tokenizer.encode(".", add_special_tokens=False) + model.tokenizer.encode(",", add_special_tokens=False)
    grid = itertools.product(
        [{"length_penalty": 0.0}, {"length_penalty": 2.0, "repetition_penalty": 1.2}],
        [{"num_beams": 2, "early_stopping": "never"}, {"num_beams": 3, "early_stopping": True}],
    )
    for scoring, search in grid:
        options = {"max_new_tokens": 10, "eos_token_id": ends, "num_return_sequences": 2, **scoring, **search}
        assert_beams_match(reference, model.generate(PROMPT, **options), **options)


def test_a_schema_holds_with_a_real_vocabulary(models):
    schema = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 2, "maxItems": 2}
    result = models[0].generate("Two animals, as JSON: ", json_schema=schema, draft="lookup")
    jsonschema.validate(json.loads(result.text), schema)
