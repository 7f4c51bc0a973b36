import json
import logging

import numpy as np
import pytest
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from nspeed.convert.tokenizer.to_gguf import tokenizer_metadata
from nspeed.errors import CheckpointError
from nspeed.formats.gguf.reader import GgufFile
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from support.models.tokenizer_folders import TEXT, both_tokenizers, tokenizer_folder


def write_json(path, document):
    path.write_text(json.dumps(document))


def assert_matches_llama_cpp(folder, vocabulary_file, names):
    """Our keys equal those in the file that llama.cpp's converter wrote, and our ids equal its test vectors."""
    theirs = GgufFile(vocabulary_file).metadata
    ours = tokenizer_metadata(folder, len(theirs["tokenizer.ggml.tokens"]))
    for name in names:
        assert np.array_equal(ours[f"tokenizer.ggml.{name}"], theirs[f"tokenizer.ggml.{name}"]), name
    texts = vocabulary_file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = vocabulary_file.with_suffix(".gguf.out").read_text().splitlines()
    return Tokenizer(ours), list(zip(texts, ([int(word) for word in line.split()] for line in lines), strict=True))


def test_vocab_and_merges_alone_give_llama_cpps_keys_and_ids(tmp_path, shared_data):
    path = shared_data / "vocab" / "ggml-vocab-gpt-2.gguf"
    source = GgufFile(path).metadata
    write_json(tmp_path / "vocab.json", {text: index for index, text in enumerate(source["tokenizer.ggml.tokens"])})
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", *source["tokenizer.ggml.merges"]]), "utf-8")
    write_json(tmp_path / "config.json", {"model_type": "gpt2"})
    names = ("model", "pre", "tokens", "token_type", "merges", "bos_token_id", "eos_token_id")
    tokenizer, vectors = assert_matches_llama_cpp(tmp_path, path, names)
    for text, ids in vectors:
        assert tokenizer.encode(text) == ids


def test_a_sentencepiece_model_alone_gives_llama_cpps_keys_and_ids(tmp_path, shared_data):
    path = shared_data / "vocab" / "ggml-vocab-llama-spm.gguf"
    source = GgufFile(path).metadata
    model = sentencepiece_model_pb2.ModelProto()
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.remove_extra_whitespaces = False
    columns = (source[f"tokenizer.ggml.{name}"] for name in ("tokens", "scores", "token_type"))
    for text, score, kind in zip(*columns, strict=True):
        model.pieces.add(piece=text, score=score, type=kind)
    (tmp_path / "tokenizer.model").write_bytes(model.SerializeToString())
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    names = ("model", "pre", "tokens", "scores", "token_type", "bos_token_id", "unknown_token_id", "add_bos_token")
    tokenizer, vectors = assert_matches_llama_cpp(tmp_path, path, names)
    original = both_tokenizers(tmp_path)[1]
    for text, ids in vectors:
        assert tokenizer.encode(text) == original.encode(text)
        if not text.startswith(" "):  # transformers and SentencePiece disagree on whether to add another space.
            assert tokenizer.encode(text) == [1, *ids]


def test_without_published_scores_they_follow_the_merges(tmp_path):
    metadata = tokenizer_metadata(tokenizer_folder(tmp_path, "byte_fallback"), 700)
    scores = dict(zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.scores"], strict=True))
    merges = json.loads((tmp_path / "tokenizer.json").read_bytes())["model"]["merges"]
    assert np.all(np.diff([scores[piece] for piece in dict.fromkeys(map("".join, merges))]) < 0)
    assert np.count_nonzero(metadata["tokenizer.ggml.token_type"] == 6) == 256
    assert metadata["tokenizer.ggml.add_space_prefix"] is True


WORDS = pre_tokenizers.ByteLevel(add_prefix_space=False)
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
LLAMA3 = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")


@pytest.mark.parametrize(
    ("steps", "normalizer", "ignore_merges", "name"),
    [
        ([WORDS], None, False, "gpt-2"),
        ([WORDS], normalizers.NFC(), False, "olmo"),
        ([pre_tokenizers.Digits(individual_digits=True), WORDS], None, False, "smollm"),
        ([LLAMA3, BYTES], None, True, "llama-bpe"),
        ([Qwen2Tokenizer().backend_tokenizer.pre_tokenizer], normalizers.NFC(), False, "qwen2"),
        ([pre_tokenizers.Digits(individual_digits=False), WORDS], None, False, "default"),
        ([pre_tokenizers.ByteLevel(add_prefix_space=True)], None, False, "default"),
        ([WORDS], normalizers.Lowercase(), False, "default"),
    ],
)
def test_the_pre_tokenizer_is_recognised_or_noted(tmp_path, caplog, steps, normalizer, ignore_merges, name):
    def change(backend):
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        backend.normalizer = normalizer
        backend.model.ignore_merges = ignore_merges

    with caplog.at_level(logging.INFO, "nspeed"):
        assert tokenizer_metadata(tokenizer_folder(tmp_path, change=change), 500)["tokenizer.ggml.pre"] == name
    assert ("llama.cpp may split text differently" in caplog.text) == (name == "default")


def test_there_is_one_token_for_each_row_of_the_embedding(tmp_path, caplog):
    size = len(both_tokenizers(tokenizer_folder(tmp_path))[1])
    padded = tokenizer_metadata(tmp_path, size + 1)
    assert padded["tokenizer.ggml.tokens"][-3:] == ["<tool>", "[gap]", f"[PAD{size}]"]
    assert padded["tokenizer.ggml.token_type"][[1, 3, -2, -1]].tolist() == [3, 1, 4, 5]
    assert not caplog.text
    assert tokenizer_metadata(tmp_path, size - 2)["tokenizer.ggml.tokens"] == padded["tokenizer.ggml.tokens"][:-3]
    assert "2 of the tokenizer's ids lie beyond" in caplog.text


def test_tokens_that_only_the_config_adds_are_embedded(tmp_path):
    ours, original = both_tokenizers(tokenizer_folder(tmp_path, pad_token="<|new|>"))
    assert ours.encode("<|new|>") == original.encode("<|new|>") == [1, len(original) - 1]


def test_the_checkpoints_own_code_never_runs(tmp_path):
    tokenizer_folder(tmp_path, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(CheckpointError, match="own code, which nspeed never runs"):
        tokenizer_metadata(tmp_path, 500)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", '{"version": "1', r"tokenizer\.json is not valid JSON"),
        ("tokenizer.json", "{}", "Cannot load the tokenizer"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", r"tokenizer\.json is a Git LFS pointer"),
        ("config.json", '{"text_config": "llama"}', "text_config.*must be an object"),
        ("tokenizer_config.json", "[]", r"tokenizer_config\.json does not hold a JSON object"),
        ("generation_config.json", TEXT[0], r"generation_config\.json is not valid JSON"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "eos_token_id"),
    ],
)
def test_missing_or_damaged_files_are_named(tmp_path, capfd, name, content, message):
    path = tokenizer_folder(tmp_path) / name
    if content is None:
        path.unlink()
    else:
        path.write_text(content)
    with pytest.raises(CheckpointError, match=message):
        tokenizer_metadata(tmp_path, 500)
    assert capfd.readouterr() == ("", "")
