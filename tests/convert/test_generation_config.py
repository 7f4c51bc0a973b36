"""The generation settings and EOS ids that conversion stores, for nspeed and for llama.cpp."""

import json
import logging

import gguf
import pytest
import transformers

from nspeed.convert.tokenizer.to_gguf import tokenizer_metadata
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.writer import write_gguf
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from support.models.tokenizer_folders import tokenizer_folder


def metadata_of(folder, config, generation_config=None, **settings):
    tokenizer_folder(folder, **settings)
    (folder / "config.json").write_text(json.dumps(config))
    if generation_config is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return tokenizer_metadata(folder, 500)


def as_llama_cpp_reads(metadata, folder, prefix):
    write_gguf(folder / "m.gguf", metadata, [])
    fields = gguf.GGUFReader(folder / "m.gguf").fields
    return {key.removeprefix(prefix): field.contents() for key, field in fields.items() if key.startswith(prefix)}


@pytest.mark.parametrize(
    "config",
    [
        {"hidden_size": 8, "repetition_penalty": 1.3, "bad_words_ids": [[5]], "top_k": None},
        {"min_length": 3, "no_repeat_ngram_size": None, "text_config": {"min_length": 7, "no_repeat_ngram_size": 2}},
        {"encoder": {"min_length": 9}, "decoder": {"suppress_tokens": [4], "forced_eos_token_id": 2}},
        {"task_specific_params": {"summarization": {"min_length": 30}}, "decoder_start_token_id": 0},
    ],
)
def test_without_a_generation_config_the_settings_are_those_that_transformers_takes_from_the_config(tmp_path, config):
    expected = transformers.GenerationConfig.from_model_config(dict(config)).to_diff_dict()
    expected = {name: value for name, value in expected.items() if not name.startswith(("_", "transformers"))}
    assert json.loads(metadata_of(tmp_path, config)[keys.GENERATION_CONFIG]) == expected


def test_a_key_that_is_only_named_like_a_nested_config_is_passed_over(tmp_path):
    metadata = metadata_of(tmp_path, {"decoder": True, "generator": "a tool", "text_config": {"min_length": 7}})
    assert json.loads(metadata[keys.GENERATION_CONFIG]) == {"min_length": 7}


@pytest.mark.parametrize("generation_config", [{"top_k": 3}, {}])
def test_a_generation_config_replaces_the_configs_settings(tmp_path, generation_config):
    metadata = metadata_of(tmp_path, {"repetition_penalty": 1.3}, generation_config)
    assert json.loads(metadata.get(keys.GENERATION_CONFIG, "{}")) == generation_config


@pytest.mark.parametrize(
    ("generation_config", "config", "expected"),
    [
        ({"eos_token_id": [7, 5, 7]}, {"eos_token_id": 9}, (7, 5, 9, 2)),
        ({"top_k": 3}, {"eos_token_id": [9, 0]}, (9, 0, 2)),
        (
            None,
            {"eos_token_id": 9, "text_config": {"eos_token_id": 8}, "vision_config": {"eos_token_id": 7}},
            (9, 8, 2),
        ),
        (None, {"eos_token_id": None}, (2,)),
        (None, {"eos_token_id": [4, 50256, -1]}, (4, 2)),
    ],
)
def test_a_reply_ends_at_every_eos_that_a_config_or_the_tokenizer_names(tmp_path, generation_config, config, expected):
    assert Tokenizer(metadata_of(tmp_path, config, generation_config)).eos_token_ids == expected


def test_llama_cpp_gets_the_eos_ids_that_it_cannot_know_by_their_text(tmp_path, caplog):
    added = {"extra_special_tokens": ["<|endoftext|>", "<|user|>", "<|observation|>"]}
    original = transformers.AutoTokenizer.from_pretrained(tokenizer_folder(tmp_path, **added))
    known, user, observation = original.convert_tokens_to_ids(added["extra_special_tokens"])
    caplog.set_level(logging.INFO, "nspeed")
    metadata = metadata_of(tmp_path, {}, {"eos_token_id": [known, user, observation]}, **added)
    stored = as_llama_cpp_reads(metadata, tmp_path, "tokenizer.ggml.")
    assert [stored[f"{role}_token_id"] for role in ("eos", "eot", "eom")] == [2, user, observation]
    assert "will not stop" not in caplog.text
    metadata_of(tmp_path, {}, {"eos_token_id": [user, observation, 1]}, **added)
    assert "llama.cpp will not stop at ['<s>']" in caplog.text


def test_llama_cpp_gets_an_eos_that_only_a_list_names(tmp_path):
    metadata = metadata_of(tmp_path, {"eos_token_id": [7, 5]}, eos_token=None)
    assert (metadata[keys.EOS_ID], metadata[keys.EOT_ID]) == (7, 5)


def test_llama_cpp_gets_the_sampling_settings(tmp_path):
    settings = {"temperature": 1, "top_k": 20, "top_p": 0.75, "min_p": "low", "repetition_penalty": 1.25}
    metadata = metadata_of(tmp_path, {}, settings | {"suppress_tokens": [4, 9000]})
    expected = {"temp": 1.0, "top_k": 20, "top_p": 0.75, "penalty_repeat": 1.25}
    assert as_llama_cpp_reads(metadata, tmp_path, "general.sampling.") == expected
    assert as_llama_cpp_reads(metadata, tmp_path, "tokenizer.ggml.")["suppress_tokens"] == [4]
