"""Tokenizers rebuilt from llama.cpp's keys, against llama.cpp's own vectors and the original tokenizers."""

import json

import numpy as np
import pytest
import transformers

import nspeed
from nspeed.convert.tokenizer.from_gguf import tokenizer_from_vocabulary
from nspeed.convert.tokenizer.to_gguf import tokenizer_metadata
from nspeed.convert.tokenizer_override import tokenizer_from_source
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.reader import GgufFile
from nspeed.formats.source import ModelSource, Tensor
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from support.models.tokenizer_folders import TEXT, tokenizer_folder

TOKENS = ["<s>", "</s>", "a", "b", "ab", "<|eot_id|>", "[PAD6]"]
TINY = {
    keys.MODEL: "gpt2",
    keys.PRE_TOKENIZER: "gpt-2",
    keys.TOKENS: TOKENS,
    keys.TOKEN_TYPES: np.array([3, 3, 1, 1, 1, 1, 5], np.int32),
    keys.MERGES: ["a b"],
    keys.BOS_ID: 0,
    keys.EOS_ID: 1,
}


def rebuilt(metadata):
    return Tokenizer({**metadata, **tokenizer_from_vocabulary(metadata)})


def borrowed(source, metadata, rows=1000):
    model = ModelSource(metadata, {"token_embd.weight": Tensor((rows, 8), None)})
    return Tokenizer({**metadata, **tokenizer_from_source(source, model)})


def only_llama_cpp_keys(folder):
    """The keys as a file gives them back, and the original tokenizer."""
    original = transformers.AutoTokenizer.from_pretrained(folder)
    metadata = tokenizer_metadata(folder, len(original) + 3)
    return {key: value for key, value in metadata.items() if key.startswith("tokenizer.ggml.")}, original


@pytest.mark.parametrize("name", ["falcon", "gpt-2", "llama-spm", "starcoder"])
def test_ids_are_those_of_llama_cpps_vectors(shared_data, name):
    path = shared_data / "vocab" / f"ggml-vocab-{name}.gguf"
    with GgufFile(path) as file:
        tokenizer = rebuilt(file.metadata)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = [int(word) for word in line.split()]
        assert tokenizer.encode(text, add_special_tokens=False) == ids
        assert tokenizer.decode(ids) == text
    assert tokenizer.encode("") == ([1] if name == "llama-spm" else [])


def test_unigram_takes_the_best_scored_pieces():
    metadata = {
        keys.MODEL: "t5",
        keys.TOKENS: ["<pad>", "</s>", "<unk>", "▁", "▁a", "a", "b", "ab", "▁ab"],
        keys.TOKEN_TYPES: np.array([3, 3, 2, 1, 1, 1, 1, 1, 1], np.int32),
        keys.SCORES: np.array([0, 0, 0, -2, -1, -3, -1, -5, -4], np.float32),
        keys.ADD_SPACE_PREFIX: True,
        keys.REMOVE_EXTRA_SPACES: True,
    }
    tokenizer = rebuilt(metadata)
    assert tokenizer.encode("ab   b?") == [4, 6, 3, 6, 2, 1]
    assert tokenizer.decode([4, 6, 3, 6]) == "ab b"


@pytest.mark.parametrize(
    ("change", "ids"),
    [
        ({}, [4]),
        ({keys.ADD_BOS: True}, [0, 4]),
        ({keys.ADD_EOS: True}, [4, 1]),
        ({keys.PRE_TOKENIZER: "llama-bpe"}, [0, 4]),
        ({keys.PRE_TOKENIZER: "llama-bpe", keys.ADD_BOS: False}, [4]),
    ],
)
def test_bos_and_eos_are_added_as_the_file_says(change, ids):
    assert rebuilt(TINY | change).encode("ab") == ids


def test_a_chat_gets_one_bos_and_ends_at_the_end_of_a_turn():
    template = "{{ bos_token }}{{ messages[0].content }}<|eot_id|>{{ eos_token }}"
    tokenizer = rebuilt(TINY | {keys.ADD_BOS: True, keys.CHAT_TEMPLATE: template})
    assert tokenizer.encode_chat([{"role": "user", "content": "ab"}]) == [0, 4, 5, 1]
    assert tokenizer.eos_token_ids == (1, 5)
    assert tokenizer.decode([0, 4, 5, 6], skip_special_tokens=True) == "ab"


QUESTION = [{"role": "user", "content": "ab"}]
NO_BOS = "{{ messages[0].content }}"


@pytest.mark.parametrize(
    ("change", "ids"),
    [
        ({}, [4]),
        ({keys.ADD_BOS: True}, [0, 4]),
        ({keys.ADD_BOS: True, keys.ADD_EOS: True}, [0, 4]),
        ({keys.PRE_TOKENIZER: "llama-bpe"}, [0, 4]),
        ({keys.PRE_TOKENIZER: "llama-bpe", keys.ADD_BOS: False}, [4]),
        ({keys.MODEL: "llama", keys.SCORES: np.zeros(7, "f4"), keys.ADD_SPACE_PREFIX: False}, [0, 4]),
    ],
)
def test_a_chat_gets_the_bos_that_its_template_leaves_to_the_file(change, ids):
    assert rebuilt(TINY | {keys.CHAT_TEMPLATE: NO_BOS} | change).encode_chat(QUESTION) == ids


@pytest.mark.parametrize("source", ["", "tokenizer.json"])
def test_a_chat_gets_that_bos_with_the_original_tokenizer_too(tmp_path, source):
    metadata, original = only_llama_cpp_keys(tokenizer_folder(tmp_path))
    tokenizer = borrowed(tmp_path / source, metadata | {keys.CHAT_TEMPLATE: NO_BOS})
    assert tokenizer.encode_chat(QUESTION) == original.encode("ab")


def test_the_name_of_a_chat_format_never_becomes_the_prompt():
    chatml = rebuilt(TINY | {keys.CHAT_TEMPLATE: "chatml"})
    assert chatml.chat_text(QUESTION) == "<|im_start|>user\nab<|im_end|>\n<|im_start|>assistant\n"
    assert rebuilt(TINY | {f"{keys.CHAT_TEMPLATE}.tool_use": NO_BOS}).encode_chat(QUESTION) == [4]
    with pytest.raises(nspeed.Error, match="only names its chat format, mistral-v7"):
        rebuilt(TINY | {keys.CHAT_TEMPLATE: "mistral-v7"}).encode_chat(QUESTION)


def with_tokens(*texts):
    """They are of the normal kind, and take the ids from 7 on."""
    kinds = np.append(TINY[keys.TOKEN_TYPES], np.ones(len(texts), np.int32))
    return TINY | {keys.TOKENS: [*TOKENS, *texts], keys.TOKEN_TYPES: kinds}


@pytest.mark.parametrize(
    ("texts", "change", "more"),
    [
        (["<|fim_prefix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], {}, {8, 9, 10}),
        (["<|file_sep|>", "c"], {"tokenizer.ggml.fim_sep_token_id": 8}, {8}),
        (["c", "d"], {keys.EOT_ID: 7, keys.EOM_ID: 8}, {7, 8}),
        (["c", "d"], {keys.OLLAMA_EOS_IDS: np.array([1, 8], np.int32)}, {8}),
        (["<|end|>", "<turn|>", "[EOS]"], {}, {7, 8, 9}),
        (["<|end|>", "<|flush|>", "<|calls|>"], {}, {8, 9}),
    ],
)
def test_generation_ends_where_it_does_in_llama_cpp(texts, change, more):
    assert set(rebuilt(with_tokens(*texts) | change).eos_token_ids) == {1, 5, *more}


def test_llama_3_is_known_by_its_tokens_in_a_file_that_names_no_pre_tokenizer():
    tokens = [*TOKENS[:5], *(f"t{index}" for index in range(5, 128009)), "<|eot_id|>"]
    metadata = {keys.MODEL: "gpt2", keys.TOKENS: tokens, keys.MERGES: ["a b"], keys.BOS_ID: 0}
    assert rebuilt(metadata).encode("ab") == [0, 4]


def test_an_infill_marker_is_one_token_even_if_the_file_does_not_mark_it():
    assert rebuilt(with_tokens("<fim_prefix>")).encode("<fim_prefix>ab") == [7, 4]


def test_absent_ids_take_llama_cpps_defaults_unless_that_is_ordinary_text():
    def without_ids(metadata):
        return {key: value for key, value in metadata.items() if key not in (keys.BOS_ID, keys.EOS_ID)}

    assert rebuilt(without_ids(with_tokens(*"cdef", "<|endoftext|>")) | {keys.ADD_BOS: True}).encode("ab") == [11, 4]
    assert 11 not in rebuilt(without_ids(with_tokens(*"cdef,"))).eos_token_ids
    unknown = {keys.MODEL: "llama", keys.SCORES: np.zeros(7, "f4"), keys.BOS_ID: 2**32 - 1}
    assert rebuilt(TINY | unknown).encode("") == [1]


def test_the_files_suppressed_tokens_become_a_generation_setting():
    found = tokenizer_from_vocabulary(TINY | {keys.SUPPRESSED_IDS: np.array([3, 70], np.int32)})
    assert json.loads(found[keys.GENERATION_CONFIG]) == {"suppress_tokens": [3]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({keys.MODEL: "no_vocab"}, "has no tokenizer.*--tokenizer"),
        ({keys.MODEL: "rwkv"}, "'rwkv', is unknown.*--tokenizer"),
        ({keys.MODEL: "llama"}, "scores is missing"),
        ({keys.MODEL: "llama", keys.SCORES: np.zeros(7, "f4"), keys.TOKENS: ["a" * 17_000, *TOKENS[1:]]}, "squared"),
        ({keys.MERGES: ["b a"]}, "the merge 'b a'"),
        ({keys.MERGES: ["ab"]}, "the merge 'ab'"),
        ({keys.TOKENS: [*TOKENS, "c"]}, "7 entries for 8 tokens"),
        ({keys.TOKENS: ["a", *TOKENS[1:]]}, "'a' is in it 2 times"),
        ({keys.TOKENS: ["\udc80", *TOKENS[1:]]}, "not UTF-8"),
        ({keys.TOKEN_TYPES: np.full(7, 9, np.int32)}, "unknown type 9"),
        ({keys.EOS_ID: 7}, "eos_token_id is 7"),
    ],
)
def test_an_unusable_vocabulary_is_refused(change, message):
    with pytest.raises(nspeed.Error, match=message):
        rebuilt(TINY | change)


@pytest.mark.parametrize("kind", ["byte_bpe", "byte_fallback", "unigram"])
@pytest.mark.parametrize("source", ["", "tokenizer.json"])
def test_the_original_tokenizer_can_be_given(tmp_path, kind, source):
    metadata, original = only_llama_cpp_keys(tokenizer_folder(tmp_path, kind))
    tokenizer = borrowed(tmp_path / source, metadata)
    assert [tokenizer.encode(text) for text in TEXT] == original(TEXT)["input_ids"]
    assert tokenizer.eos_token_ids == (original.eos_token_id,)


def test_a_file_without_a_vocabulary_takes_any_tokenizer(tmp_path):
    original = transformers.AutoTokenizer.from_pretrained(tokenizer_folder(tmp_path))
    assert borrowed(tmp_path, {keys.MODEL: "none"}).encode(TEXT[0]) == original.encode(TEXT[0])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tokenizer.json", "does not match the model file.*id 0 is '<unk>' there and '<s>' in the file"),
        ("tokenizer_config.json", "is not a tokenizer.json"),
        ("absent.json", "does not exist"),
    ],
)
def test_a_wrong_tokenizer_is_refused(tmp_path, name, message):
    with pytest.raises(nspeed.Error, match=message):
        borrowed(tokenizer_folder(tmp_path) / name, TINY)
