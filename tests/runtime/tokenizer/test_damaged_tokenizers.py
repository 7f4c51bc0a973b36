"""Whatever a file says about its tokenizer and its sampling, it works or is refused."""

import base64
import json
import random

import numpy as np
import pytest

from nspeed.errors import InputError, ModelFileError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.runtime.generation_config import read_generation_config
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from support import mutations
from support.models.own_tokenizers import sentencepiece_model
from support.models.tokenizer_folders import KINDS, _trained
from support.mutations import ROUNDS, assert_some_work_and_the_rest_are_refused, model_with, mutated_json

STORED = mutations.stored_metadata()
DOCUMENT = json.loads(STORED[keys.TOKENIZER_JSON])
TEXT = "The fox didn't  jump <s> Würde 人 12"


def with_parts(**parts):
    return {keys.TOKENIZER_JSON: json.dumps(DOCUMENT | parts)}


def replacing(old, new, kind="String"):
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def chain(step, count=40, name="normalizers"):
    return {"type": "Sequence", name: [step] * count}


def use_tokenizer(metadata):
    tokenizer = Tokenizer(metadata)
    tokenizer.decode([*tokenizer.encode(TEXT), 5, 70])


def use_model(changes):
    with model_with(changes) as model:
        model.generate([{"role": "user", "content": TEXT}], max_new_tokens=2, do_sample=True, seed=0)
        model.generate("", max_new_tokens=2, min_new_tokens=1, num_beams=2)
        model.generate(TEXT, max_new_tokens=2, regex="[a-z]+")


@pytest.mark.parametrize("kind", KINDS)
def test_mutated_tokenizers(kind):
    seeded = random.Random(0)
    cases = ({keys.TOKENIZER_JSON: mutated_json(_trained(kind), seeded)} for _ in range(ROUNDS))
    assert_some_work_and_the_rest_are_refused(use_tokenizer, cases)


def test_mutated_keys():
    seeded = random.Random(0)
    sampling = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}
    documents = {key: STORED[key] for key in (keys.TOKENIZER_JSON, keys.SPECIAL_TOKENS)}
    documents[keys.GENERATION_CONFIG] = json.dumps(sampling | {"no_repeat_ngram_size": 2})
    names = [value for name, value in vars(keys).items() if name.isupper()]
    names += ["tokenizer.ggml.padding_token_id", "general.sampling.temp", "general.sampling.top_k"]
    cases = [{name: seeded.choice(mutations.ODD_METADATA)} for name in names * -(-ROUNDS // len(names))]
    cases += [{key: mutated_json(text, seeded)} for key, text in documents.items() for _ in range(ROUNDS // 4)]
    assert_some_work_and_the_rest_are_refused(use_model, cases)


def test_mutated_sentencepiece_models():
    seeded, model = np.random.default_rng(0), np.frombuffer(sentencepiece_model(), np.uint8)

    def mutated():
        data = model.copy()
        data[seeded.integers(len(data), size=2)] = seeded.integers(256, size=2)
        return {keys.TOKENIZER_JSON: _trained("byte_fallback"), keys.SENTENCEPIECE: data}

    assert_some_work_and_the_rest_are_refused(use_tokenizer, (mutated() for _ in range(ROUNDS)))


DOUBLING = chain(replacing("a", "aa"))
ADDED = DOCUMENT["added_tokens"][0]
CHARACTER_MAP = base64.b64encode(bytes([4, 0, 0, 0, 0, 0, 0, 0]) + b"x" * 10**5).decode()
PAST_THE_LIMITS = {
    "doubling": (with_parts(normalizer=DOUBLING), "make of one"),
    "in turns": (with_parts(normalizer=chain({"normalizers": [replacing("a", "bb"), replacing("b", "a")]})), "of one"),
    "no type": (with_parts(normalizer=chain({"pattern": {"Regex": ""}, "content": "a"})), "make of one"),
    "bytes of bytes": (with_parts(pre_tokenizer=chain(DOCUMENT["pre_tokenizer"], name="pretokenizers")), "of one"),
    "decoder": (with_parts(decoder=chain(replacing("a", "aa"), name="decoders")), "make of one"),
    "table": (with_parts(normalizer={"type": "Precompiled", "precompiled_charsmap": CHARACTER_MAP}), "make of one"),
    "a step as a list": (with_parts(normalizer=chain([{"String": "a"}, "aa"])), "not an object"),
    "escaped name": (
        {
            keys.TOKENIZER_JSON: json.dumps(DOCUMENT | {"normalizer": DOUBLING}).replace(
                '"normalizer"', '"\\u006eormalizer"'
            )
        },
        "make of one",
    ),
    "doubling an added token": (
        with_parts(normalizer=DOUBLING, added_tokens=[ADDED | {"content": "a", "normalized": True}]),
        "make of one",
    ),
    "steps": (with_parts(normalizer=chain({"type": "StripAccents"}, 2000)), "1,024 steps"),
    "pattern": (with_parts(normalizer=replacing(r"\p{L}" * 20000, "", "Regex")), "characters of patterns"),
    "frame": (with_parts(post_processor={"single": [{"Sequence": {"id": "A"}}] * 99}), "around a text"),
    "piece": (with_parts(model={"type": "Unigram", "unk_id": 0, "vocab": [["a" * 300_000, 0]]}), "in a token"),
    "added token": (with_parts(added_tokens=[ADDED | {"content": "a" * 5000}]), "in a token"),
    "values": (with_parts(model=[0] * 2**22), "JSON values"),
    "EOS ids": ({keys.EOS_IDS: np.arange(2000)}, "EOS ids"),
    "negative EOS": ({keys.EOS_IDS: np.array([-2])}, keys.EOS_IDS),
    "negative BOS": ({keys.BOS_ID: np.int32(-2)}, keys.BOS_ID),
    "special tokens": ({keys.SPECIAL_TOKENS: json.dumps({"bos_token": "a" * 2**20})}, "the limit is"),
}


@pytest.mark.parametrize("name", PAST_THE_LIMITS)
def test_a_tokenizer_past_the_limits_is_refused(name):
    changes, message = PAST_THE_LIMITS[name]
    with pytest.raises(ModelFileError, match=message):
        Tokenizer(STORED | changes)


def test_replacements_before_sentencepiece_cannot_multiply():
    model = np.frombuffer(sentencepiece_model(), np.uint8)
    with pytest.raises(ModelFileError, match="make of one"):
        Tokenizer(STORED | {keys.SENTENCEPIECE: model, keys.REPLACEMENTS: json.dumps([["a", "aa"]] * 40)})


def test_many_replacements_that_do_not_feed_each_other_pass():
    steps = [replacing(f"<{count}>", " " * count) for count in range(2, 81)]
    tokenizer = Tokenizer(STORED | with_parts(normalizer={"type": "Sequence", "normalizers": steps}))
    assert tokenizer.decode(tokenizer.encode("a<3>b")) == "a   b"


def test_a_huge_id_is_refused_before_a_table_of_all_ids_is_made():
    vocabulary = DOCUMENT["model"]["vocab"] | {"zzz": 2**32 - 2}
    model = model_with(with_parts(model=DOCUMENT["model"] | {"vocab": vocabulary}))
    with model, pytest.raises(ModelFileError, match="token ids"):
        model.generate("fox", regex="a+")


def test_a_huge_token_is_refused_before_a_grammar_indexes_it():
    tokenizer = Tokenizer(STORED | with_parts(model=DOCUMENT["model"] | {"vocab": {'a"' * 4000: 0}, "merges": []}))
    with pytest.raises(ModelFileError, match="in a token"):
        tokenizer.to_json()


def test_a_panic_in_the_library_is_an_error():
    tokenizer = Tokenizer(STORED | with_parts(pre_tokenizer={"type": "FixedLength", "length": 0}))
    with pytest.raises(InputError, match="cannot encode"):
        tokenizer.encode("fox")


def test_minus_one_is_no_token():
    tokenizer = Tokenizer({keys.TOKENIZER_JSON: _trained("byte_bpe"), keys.BOS_ID: -1, keys.EOS_ID: 2**32 - 1})
    assert (tokenizer.bos_token_id, tokenizer.eos_token_ids) == (None, ())


def test_a_sampling_setting_too_large_for_a_float_is_skipped(caplog):
    metadata = {keys.GENERATION_CONFIG: json.dumps({"top_p": 10**400, "top_k": 3})}
    assert read_generation_config(metadata, 320) == {"top_k": 3}
    assert "top_p" in caplog.text
