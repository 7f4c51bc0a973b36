"""The settings in a model's generation_config.json, with transformers as the oracle."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
import transformers

import nspeed
from nspeed import compat
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.runtime.generation_config import read_generation_config
from support.commands import ns_json
from support.generation import assert_beams_match, reference_tokens, set_on
from support.models.checkpoints import VOCAB_SIZE, reference_model
from support.models.encoder_decoders import write_t5
from support.serving import USES_COMPLETIONS, serving

PROMPT = [40, 41, 42, 40, 43]
LENGTH = 16


def with_settings(model, settings):
    """The same as a file with these settings gives, without a conversion for each."""
    metadata = {keys.GENERATION_CONFIG: json.dumps(settings)}
    model.generator.settings = read_generation_config(metadata, VOCAB_SIZE, has_encoder=bool(model.engine.encoder))
    return model


def converted(checkpoint, folder, **settings):
    shutil.copytree(checkpoint, folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 0, **settings}))
    return nspeed.convert_model(folder, folder / "tuned.gguf")


@pytest.fixture(scope="module", params=["decoder", "encoder-decoder"])
def pair(request, f32_file, reference, tmp_path_factory):
    if request.param == "encoder-decoder":
        folder = write_t5(tmp_path_factory.mktemp("t5"))
        f32_file = nspeed.convert_model(folder, folder / "t5.gguf")
        reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    with nspeed.load(f32_file, threads=1) as model:
        yield model, reference


def their_tokens(reference, prompt, **options):
    (ids,) = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=LENGTH, **options).tolist()
    return ids[1 if reference.config.is_encoder_decoder else len(prompt) :]


# Each makes the settings from the tokens that come without any.
SETTINGS = {
    "bad words": lambda plain: {"bad_words_ids": [plain[1:3], plain[5:6], [0]]},
    "suppressed": lambda plain: {"suppress_tokens": [plain[1], VOCAB_SIZE + 5]},
    "suppressed first": lambda plain: {"begin_suppress_tokens": plain[:2]},
    "bias": lambda plain: {"sequence_bias": [[plain[:2], -9.0], [[7], 1.5], [[plain[0], 7], 30.0]]},
    "repetition": lambda plain: {"repetition_penalty": 0.3},
    "n-grams": lambda plain: {"no_repeat_ngram_size": 2, "sequence_bias": [[[7], 30.0], [[8], 29.0]]},
    "source repetition": lambda plain: {"encoder_repetition_penalty": 20.0, "no_repeat_ngram_size": 1},
    "source n-grams": lambda plain: {"encoder_no_repeat_ngram_size": 2, "sequence_bias": [[[40], 40.0], [[41], 20.0]]},
    "forced end": lambda plain: {"forced_eos_token_id": 0},
    "min_new_tokens": lambda plain: {"min_new_tokens": 4, "min_length": 15, "sequence_bias": [[[0], 50.0]]},
    "min_length": lambda plain: {"min_length": 8, "sequence_bias": [[[0], 50.0]]},
    "decay": lambda plain: {"exponential_decay_length_penalty": [2, 1.9], "min_new_tokens": 4},
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_greedy_search_and_speculation_obey_each_setting(pair, kind):
    model, reference = pair
    plain = with_settings(model, {}).generate(PROMPT, max_new_tokens=LENGTH).token_ids
    settings = SETTINGS[kind](plain)
    expected = their_tokens(reference, PROMPT, **settings)
    assert expected != plain
    with_settings(model, settings)
    for mode in ({}, {"draft": "lookup"}, {"do_sample": True, "top_k": 1}):
        assert model.generate(PROMPT, max_new_tokens=LENGTH, **mode).token_ids == expected
    for off in (True, list(settings)):
        assert model.generate(PROMPT, max_new_tokens=LENGTH, ignore_generation_config=off).token_ids == plain


def test_a_forced_bos_comes_before_the_beginning(pair):
    model, reference = pair
    second = their_tokens(reference, [40], forced_bos_token_id=9)[1]
    settings = {"forced_bos_token_id": 9, "begin_suppress_tokens": [9, second]}
    for prompt in ([40], PROMPT):
        found = with_settings(model, settings).generate(prompt, max_new_tokens=LENGTH).token_ids
        assert found == their_tokens(reference, prompt, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"length_penalty": 0.2, "early_stopping": True, "sequence_bias": [[[0], 4.0]]},
        {"encoder_repetition_penalty": 3.0, "encoder_no_repeat_ngram_size": 2, "forced_eos_token_id": 0},
        {"renormalize_logits": True, "repetition_penalty": 1.5, "suppress_tokens": list(range(100, 200))},
        {"exponential_decay_length_penalty": [3, 1.2], "bad_words_ids": [[token] for token in range(100)]},
    ],
)
def test_beams_obey_the_settings(model, reference, settings):
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 8}
    result = with_settings(model, settings).generate(PROMPT, **options)
    assert_beams_match(reference, result, **options, **settings)
    assert with_settings(model, {}).generate(PROMPT, **options | settings).score == result.score


def test_they_choose_no_mode_and_change_no_score(model):
    options = {"max_new_tokens": 6, "prompt_logprobs": True, "logprobs": True}
    plain = model.generate(PROMPT, **options)
    modes = {"do_sample": True, "temperature": 9.0, "top_k": 99, "num_beams": 4, "length_penalty": 3.0}
    found = with_settings(model, modes | {"suppress_tokens": PROMPT}).generate(PROMPT, **options)
    assert (found.token_ids, found.logprobs) == (plain.token_ids, plain.logprobs)
    assert found.prompt_logprobs == plain.prompt_logprobs


def test_a_callers_value_replaces_the_models(model):
    plain = model.generate(PROMPT, max_new_tokens=LENGTH).token_ids
    with_settings(model, {"suppress_tokens": plain, "repetition_penalty": 0.1, "forced_eos_token_id": 0})
    off = {"suppress_tokens": [], "repetition_penalty": 1, "forced_eos_token_id": []}
    assert model.generate(PROMPT, max_new_tokens=LENGTH, **off).token_ids == plain
    with_settings(model, {"min_new_tokens": 9, "max_new_tokens": 12, "sequence_bias": [[[0], 99.0]]})
    lengths = [({}, 10), ({"min_length": 0}, 1), ({"max_new_tokens": 3}, 3), ({"min_new_tokens": 20}, 21)]
    assert [(given, len(model.generate(PROMPT, **given).token_ids)) for given, _ in lengths] == lengths


def test_the_models_limit_is_the_default_where_it_counts_only_the_reply(pair):
    model, _ = pair

    def length(**settings):
        return len(with_settings(model, settings).generate(PROMPT, eos_token_id=[]).token_ids)

    assert length(max_new_tokens=3, max_length=9) == 3
    assert length(max_length=9) == (8 if model.engine.encoder else 256)
    assert length(max_length=20) == 256


def test_an_end_that_the_limit_forces_is_reported_as_the_limit(model):
    result = with_settings(model, {"forced_eos_token_id": 0}).generate(PROMPT, max_new_tokens=3, regex="[a-z]+")
    assert (result.token_ids[2:], result.finish_reason, result.cut_short) == ([0], "length", True)


def test_the_models_stop_strings_end_the_text(model):
    script = set_on(model.tokenizer.encode("aXYZ"), len(PROMPT))
    with_settings(model, {"stop_strings": ["Y"]})
    assert "".join(model.stream(PROMPT, logits_processor=script)) == "aX"
    assert model.generate(PROMPT, logits_processor=script, stop_strings=[], max_new_tokens=4).text == "aXYZ"


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}, {"do_sample": True, "seed": 0}])
def test_they_give_way_to_a_grammar(model, mode):
    (x,), (y,) = model.tokenizer.encode("X"), model.tokenizer.encode("Y")
    settings = {"forced_bos_token_id": 1, "suppress_tokens": [x], "no_repeat_ngram_size": 1, "stop_strings": ["Y"]}
    with_settings(model, settings | {"min_new_tokens": 50, "bad_words_ids": [[y, y]]})
    result = model.generate([5], regex="XYY[XZ]{4}", **mode)
    assert (result.text, result.cut_short) == ("XYYZZZZ", False)
    with pytest.raises(nspeed.OptionError, match="No token is left"):
        model.generate([5], regex="X", suppress_tokens=[x], **mode)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "settings",
    [
        {"suppress_tokens": list(range(VOCAB_SIZE))},
        {"exponential_decay_length_penalty": [0, 1e6], "min_new_tokens": 90},
        {"sequence_bias": [[[7], 1e30], [[7, 7], 1e30], [[8], -math.inf]], "repetition_penalty": 1e-6},
        {"sequence_bias": [[[7], 1e30]], "repetition_penalty": 1e-6, "encoder_repetition_penalty": 1e6},
        {"no_repeat_ngram_size": 10**30, "encoder_no_repeat_ngram_size": 10**30, "min_length": 10**400},
    ],
)
def test_extreme_settings_still_generate(model, settings):
    for mode in ({}, {"num_beams": 2}, {"do_sample": True, "seed": 0}):
        assert with_settings(model, settings).generate([7, 7], max_new_tokens=99, **mode).token_ids


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_p", 7),
        ("forced_bos_token_id", VOCAB_SIZE),
        ("bad_words_ids", [[1, VOCAB_SIZE]]),
        ("bad_words_ids", [[1] * 257]),
        ("bad_words_ids", [[1]] * 20_000),
        ("sequence_bias", [[[1], math.nan]]),
        ("sequence_bias", [[[1], math.inf]]),
        ("sequence_bias", {"1": 2.0}),
        ("suppress_tokens", ["a"]),
        ("stop_strings", ["a"] * 65),
        ("exponential_decay_length_penalty", [1, -2]),
        ("max_new_tokens", -1),
    ],
    ids=lambda value: re.sub(r"\W+", " ", str(value))[:20],
)
def test_a_setting_that_cannot_be_used_is_skipped_by_name(caplog, name, value):
    metadata = {keys.GENERATION_CONFIG: json.dumps({name: value, "min_p": 0.1, "temperature": 0})}
    assert read_generation_config(metadata, VOCAB_SIZE) == {"min_p": 0.1}
    assert [name in record.getMessage() for record in caplog.records] == [True]


def test_a_setting_that_nspeed_lacks_is_refused_until_it_is_ignored(checkpoint, reference, tmp_path):
    with nspeed.load(converted(checkpoint, tmp_path / "model", guidance_scale=3.0), threads=1) as model:
        with pytest.raises(nspeed.OptionError, match=r"guidance_scale.*ignore_generation_config"):
            model.generate(PROMPT)
        result = model.generate(PROMPT, max_new_tokens=4, ignore_generation_config=["guidance_scale"])
    assert result.token_ids == reference_tokens(reference, PROMPT, max_new_tokens=4)


def test_llama_cpps_keys_are_read_beside_a_damaged_config(caplog):
    metadata = {"general.sampling.temp": np.float32(0.5), "general.sampling.top_k": np.int32(-1)}
    assert read_generation_config(metadata | {keys.GENERATION_CONFIG: "[1"}, 9) == {"temperature": 0.5, "top_k": 0}
    assert len(caplog.records) == 1


@pytest.fixture(scope="module")
def tuned(checkpoint, reference, tmp_path_factory):
    """A file with settings, and transformers' tokens with and without them."""
    plain, folder = reference_tokens(reference, PROMPT, max_new_tokens=8), tmp_path_factory.mktemp("tuned") / "model"
    path = converted(checkpoint, folder, suppress_tokens=plain[1:2], repetition_penalty=1.2, no_repeat_ngram_size=1)
    return path, reference_tokens(reference_model(folder), PROMPT, max_new_tokens=8), plain


def test_the_command_obeys_them_unless_told_not_to(tuned, tmp_path):
    path, expected, plain = tuned
    np.save(tmp_path / "ids.npy", [PROMPT])
    args = ("run", "-m", path, "-f", tmp_path / "ids.npy", "-n", 8)
    assert ns_json(*args)["results"][0]["token_ids"] == expected != plain
    assert ns_json(*args, "--ignore_generation_config", "all")["results"][0]["token_ids"] == plain


@USES_COMPLETIONS
def test_the_server_obeys_them_unless_told_not_to(tuned):
    path, expected, plain = tuned
    with serving(path) as served:
        for off, ids in ((False, expected), (["top_k"], expected), (True, plain)):
            reply = served.complete(PROMPT, max_tokens=8, extra_body={"ignore_generation_config": off})
            assert reply.choices[0].text == served.model.tokenizer.decode(ids, skip_special_tokens=True)
        refusal = served.http.post("/v1/completions", json={"prompt": "a", "ignore_generation_config": ["nothing"]})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "ignore_generation_config")
        # The model's ban on repeats would choose the other value.
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["XX", "XZ"]}}}
        bias = {str(served.model.tokenizer.encode("X")[0]): 100}
        assert served.chat(response_format=form, logit_bias=bias).choices[0].message.content == '"XX"'


def test_neural_speeds_api_does_not_read_them(tuned):
    path, _, plain = tuned
    model = compat.Model()
    model.init_from_bin("llama", path, threads=1)
    assert model.generate([PROMPT], max_new_tokens=8) == [PROMPT + plain]
