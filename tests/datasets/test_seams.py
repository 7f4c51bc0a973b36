"""A text that is tokenized in parts gets the ids that it gets whole."""

import random

import pytest

from nspeed.convert.tokenizer.from_gguf import tokenizer_from_vocabulary
from nspeed.convert.tokenizer.to_gguf import tokenizer_metadata
from nspeed.datasets import Corpus, Dataset
from nspeed.datasets import corpus as seams
from nspeed.formats.gguf.reader import GgufFile
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.tools.perplexity import tokenize
from support.models.tokenizer_folders import KINDS, TEXT, tokenizer_folder

AWKWARD = ["<tool>", "[gap]", "</s>", " ", "\n", ".\n\n", "'s", "🙂", "नमस्ते"]
RUNS = [" " * 300, "7" * 401, "ab" * 150, "-" * 300, "人" * 300]  # Longer than what a seam looks at.


def awkward_text():
    words = [f" {word}" for word in " ".join(TEXT).split()]
    return "".join(random.Random(0).choices(words + AWKWARD * 8 + RUNS, k=3000))


def assert_same_ids(tokenizer, text, path):
    path.write_text(text + "\n", encoding="utf-8")
    with Corpus(Dataset(path), ()) as corpus:
        assert list(tokenize(corpus, tokenizer, 1, None).ids) == tokenizer.encode(text)


@pytest.fixture
def short_parts(monkeypatch):
    monkeypatch.setattr(seams, "PART", 1000)
    monkeypatch.setattr(seams, "_SEARCHED", 600)


@pytest.mark.parametrize("kind", KINDS)
def test_runs_and_added_tokens_at_a_seam(tmp_path, short_parts, kind):
    tokenizer = Tokenizer(tokenizer_metadata(tokenizer_folder(tmp_path, kind), 1000))
    assert_same_ids(tokenizer, awkward_text(), tmp_path / "a.txt")


@pytest.mark.parametrize("name", ["falcon", "llama-spm"])
def test_published_vocabularies_in_many_scripts(tmp_path, shared_data, short_parts, name):
    metadata = GgufFile(shared_data / "vocab" / f"ggml-vocab-{name}.gguf").metadata
    texts = [path.read_text(encoding="utf-8")[:2500] for path in sorted((shared_data / "text" / "udhr").iterdir())]
    tokenizer = Tokenizer({**metadata, **tokenizer_from_vocabulary(metadata)})
    assert_same_ids(tokenizer, "".join(texts) + awkward_text()[:10_000], tmp_path / "a.txt")


@pytest.mark.parametrize("piece", ["Some words, and more.\n", "人人生而自由。", "word "])
def test_a_tokenizer_gets_little_at_a_time_and_little_twice(tmp_path, piece):
    text, given = piece * (500_000 // len(piece)), []
    (tmp_path / "a.jsonl").write_text(f'"{text}"'.replace("\n", "\\n"), encoding="utf-8")
    with Corpus(Dataset(tmp_path / "a.jsonl"), ()) as corpus:
        assert corpus.tokens(lambda part: given.append(len(part)) or list(part)) == list(text)
    assert max(given) < 70_000
    assert sum(given) < 1.1 * len(text)


def test_a_text_with_no_seam_is_tokenized_whole():
    assert list(seams.encoded_parts(["a" * 1000] * 100, lambda text: [len(text)])) == [[100_000]]
