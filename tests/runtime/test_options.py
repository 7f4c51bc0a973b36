import dataclasses

import pytest

import nspeed
from nspeed.runtime.options import DECLARATIONS, GenerationOptions, Options


def test_every_typed_option_is_accepted_and_none_means_its_default(model):
    assert set(GenerationOptions.__annotations__) == {field.name for field in dataclasses.fields(Options)}
    assert GenerationOptions.__annotations__.keys() == DECLARATIONS.keys()
    options = dict.fromkeys(GenerationOptions.__annotations__) | {"max_new_tokens": 5}
    assert model.generate("Hi", **options).token_ids == model.generate("Hi", max_new_tokens=5).token_ids


@pytest.mark.parametrize("name", GenerationOptions.__annotations__)
@pytest.mark.parametrize("value", [object(), -99, float("nan"), b"x"], ids=["object", "negative", "nan", "bytes"])
def test_a_bad_value_names_its_option(model, name, value):
    with pytest.raises(nspeed.OptionError, match=name):
        model.stream("Hi", **{name: value})


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7, "do_sample": False},
        {"top_k": 5, "do_sample": False},
        {"top_p": 0.9, "num_beams": 2, "do_sample": False},
        {"min_p": 0.1, "penalty_alpha": 0.5},
        {"seed": 0},
        {"length_penalty": 2},
        {"early_stopping": True, "do_sample": True},
        {"num_return_sequences": 2},
        {"num_return_sequences": 3, "num_beams": 2},
        {"num_return_sequences": 2, "temperature": 0, "do_sample": True},
        {"penalty_alpha": 0.5, "do_sample": True},
        {"penalty_alpha": 0.5, "num_beams": 2},
        {"penalty_alpha": 0.5, "top_k": 1},
        {"keep": 0, "penalty_alpha": 0.5},
        {"draft": "lookup", "num_beams": 2},
        {"draft": "lookup", "penalty_alpha": 0.5},
        {"draft": "small.gguf"},
        {"max_length": 9, "max_new_tokens": 3},
        {"min_length": 9, "min_new_tokens": 3},
        {"min_new_tokens": 4, "max_new_tokens": 3},
        {"regex": "a", "json_schema": {}},
        {"stop_token_ids": [1, 2]},
        {"stop_token_ids": [[]]},
        {"eos_token_id": 320},
        {"stop_token_ids": [[1, 320]]},
    ],
)
def test_an_option_that_cannot_take_effect_is_an_error(model, options):
    with pytest.raises(nspeed.OptionError, match=next(iter(options))):
        model.stream("Hi", **options)


def test_values_that_turn_an_option_off_fit_every_mode(model):
    off = {"top_k": 0, "top_p": 1, "num_beams": 1, "length_penalty": 1, "early_stopping": False}
    assert model.generate("Hi", max_new_tokens=5, **off).text == model.generate("Hi", max_new_tokens=5).text


@pytest.mark.parametrize(
    "given", [{"temperature": 1}, {"temperature": 2}, {"top_p": 0.99}, {"min_p": 1e-4}, {"top_k": 9}]
)
def test_a_temperature_or_a_filter_turns_sampling_on_and_zero_turns_it_off(model, given):
    def ids(**options):
        return model.generate("Hi", max_new_tokens=20, eos_token_id=[], **options).token_ids

    assert ids(seed=3, **given) == ids(seed=3, do_sample=True, **given) != ids()
    assert ids(seed=3, do_sample=True, **given | {"temperature": 0}) == ids()


def test_a_misspelt_option_gets_a_hint(model):
    with pytest.raises(nspeed.OptionError, match="Did you mean num_beams"):
        model.generate("Hi", num_beam=2)


def test_a_prompt_as_long_as_max_length_is_named(model):
    with pytest.raises(nspeed.InputError, match="Prompt 2 of 2: The prompt has 3 tokens"):
        model.generate([[5], [5, 6, 7]], max_length=3)
