"""Each kind of tokenizer file and each place for a chat template, against the library that the file belongs to."""

import base64
import io
import json

import pytest
import sentencepiece
import tiktoken
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import TikTokenConverter

from nspeed.convert.tokenizer.chat_templates import processor_templates
from nspeed.convert.tokenizer.hf_tokenizer import TOKENIZER_PATTERNS
from nspeed.convert.tokenizer.to_gguf import tokenizer_metadata
from nspeed.errors import CheckpointError
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from support.models.tokenizer_folders import TEXT, tokenizer_folder

TEXTS = [*TEXT, "  two spaces\n\n1. cafe\u0301 12345", "a</s>b <s> c<tool>d"]
RANKS = {piece: rank for rank, piece in enumerate([*(bytes([byte]) for byte in range(256)), b"ab", b" t", b"he"])}


def converted(folder):
    """It also checks that every file would be fetched from the hub."""
    listed = {path for pattern in (*TOKENIZER_PATTERNS, "config.json") for path in folder.glob(pattern)}
    assert {path for path in folder.rglob("*") if path.is_file()} == listed
    return tokenizer_metadata(folder, 800)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return folder


def write_tiktoken(path, ranks):
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(piece), rank) for piece, rank in ranks.items()))


def split_digits(backend):
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)


def space_after_every_marker(backend):
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])


@pytest.mark.parametrize(
    ("kind", "change", "tokenizer_class"),
    [
        ("byte_bpe", split_digits, "GPT2Tokenizer"),
        ("byte_bpe", None, "Qwen2Tokenizer"),
        ("byte_bpe", None, "GPTNeoXTokenizer"),
        ("byte_bpe", None, "LlamaTokenizerFast"),
        ("byte_fallback", space_after_every_marker, "LlamaTokenizer"),
        ("byte_fallback", None, "GemmaTokenizer"),
        ("unigram", None, "T5Tokenizer"),
        ("unigram", None, "LlamaTokenizer"),
    ],
)
def test_tokenizer_json_is_followed_whatever_class_is_named(tmp_path, kind, change, tokenizer_class):
    metadata = converted(tokenizer_folder(tmp_path, kind, change=change, tokenizer_class=tokenizer_class))
    ours, published = Tokenizer(metadata), tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert json.loads(metadata["tokenizer.huggingface.json"]) == json.loads(published.to_str())
    assert (metadata["tokenizer.ggml.pre"] == "smollm") == (change is split_digits)
    for text in TEXTS:
        ids = published.encode(text).ids
        assert ours.encode(text) == ids
        assert ours.decode(ids) == published.decode(ids, skip_special_tokens=False)


def test_bpe_dropout_from_training_does_not_apply(tmp_path):
    expected = tokenizers.Tokenizer.from_file(str(tokenizer_folder(tmp_path) / "tokenizer.json")).encode(TEXT[0]).ids
    tokenizer_folder(tmp_path, change=lambda backend: setattr(backend.model, "dropout", 1.0))
    assert Tokenizer(converted(tmp_path)).encode(TEXT[0]) == expected


def test_the_class_names_the_eos_that_no_file_does_and_the_config_adds_tokens(tmp_path):
    tokenizer_folder(tmp_path, change=lambda backend: backend.add_special_tokens(["<|endoftext|>"]))
    write(tmp_path, {"tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer", "pad_token": "<|new|>"}})
    ours, original = Tokenizer(converted(tmp_path)), transformers.AutoTokenizer.from_pretrained(tmp_path)
    size = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).get_vocab_size()
    assert ours.decode(ours.eos_token_ids) == original.eos_token == "<|endoftext|>"
    assert ours.encode("<|endoftext|><|new|>", add_special_tokens=False) == [size - 1, size]


@pytest.mark.parametrize(
    ("frame", "settings", "expected"),
    [
        ("$A", {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}, "<s>a"),
        ("$A", {"tokenizer_class": "LlamaTokenizerFast"}, "a"),
        ("$A", {"add_bos_token": True}, "a"),
        ("<s> $A", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "add_eos_token": True}, "<s>a"),
        ("$A </s>", {"tokenizer_class": "GPTNeoXTokenizer", "add_eos_token": False}, "a"),
    ],
)
def test_the_config_gives_the_bos_rule_only_where_publishers_leave_it_there(tmp_path, frame, settings, expected):
    def change(backend):
        backend.post_processor = processors.TemplateProcessing(single=frame, special_tokens=[("<s>", 1), ("</s>", 2)])

    metadata = converted(tokenizer_folder(tmp_path, change=change, **settings))
    ours = Tokenizer(metadata)
    assert ours.decode(ours.encode("a")) == expected
    assert metadata["tokenizer.ggml.add_bos_token"] == expected.startswith("<s>")


def test_a_file_for_this_version_of_transformers_is_preferred(tmp_path):
    versions = {"tokenizer_class": "GPT2Tokenizer", "fast_tokenizer_files": ["tokenizer.4.0.json", "tokenizer.99.json"]}
    tokenizer_folder(tmp_path, change=split_digits).joinpath("tokenizer.json").rename(tmp_path / "tokenizer.4.0.json")
    published = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.4.0.json"))
    assert Tokenizer(converted(tokenizer_folder(tmp_path, **versions))).encode(TEXT[0]) == published.encode(TEXT[0]).ids


@pytest.mark.parametrize("name", ["spiece.model", "sentencepiece.bpe.model"])
def test_a_lone_sentencepiece_model_gives_sentencepieces_ids(tmp_path, name):
    model = io.BytesIO()
    roles = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT), model_writer=model, vocab_size=200, hard_vocab_limit=False, minloglevel=2, **roles
    )
    (tmp_path / name).write_bytes(model.getvalue())
    ours = Tokenizer(converted(write(tmp_path, {"config.json": {"model_type": "t5"}})))
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert [ours.encode(text) for text in TEXT] == [[*original.encode(text), 1] for text in TEXT]


def test_tekken_json_gives_tiktokens_ids_after_its_special_tokens(tmp_path):
    pattern, special = r"\s?\S+|\s+", ["<unk>", "<s>", "</s>"]
    tekken = {
        "config": {"pattern": pattern, "default_vocab_size": len(RANKS) + 5, "default_num_special_tokens": 5},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for piece, rank in RANKS.items()],
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(special)],
    }
    ours = Tokenizer(converted(write(tmp_path, {"tekken.json": tekken, "config.json": {"model_type": "mistral"}})))
    original = tiktoken.Encoding("tekken", pat_str=pattern, mergeable_ranks=RANKS, special_tokens={})
    for text in TEXT:
        assert ours.encode(f"{text}</s>", add_special_tokens=False) == [*(one + 5 for one in original.encode(text)), 2]


@pytest.mark.parametrize("name", ["tiktoken.model", "tokenizer.model"])
def test_a_tiktoken_file_gives_tiktokens_ids_even_after_it_changed(tmp_path, name):
    write(tmp_path, {"tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"}})
    for ranks in (RANKS, RANKS | {b" the": len(RANKS)}):
        write_tiktoken(tmp_path / name, ranks)
        original = tiktoken.Encoding(
            name, pat_str=TikTokenConverter().pattern, mergeable_ranks=ranks, special_tokens={}
        )
        assert Tokenizer(converted(tmp_path)).encode(TEXT[0]) == original.encode(TEXT[0])


def test_a_lone_word_list_gives_its_line_numbers(tmp_path):
    words = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nfox\n##es\n"
    write(tmp_path, {"vocab.txt": words, "tokenizer_config.json": {"tokenizer_class": "BertTokenizer"}})
    assert Tokenizer(converted(tmp_path)).encode("Foxes run") == [2, 5, 6, 1, 3]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tekken.json": {}}, "two vocabularies, tekken.json and tiktoken.model"),
        ({"tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.Own", None]}}}, "own code"),
    ],
)
def test_a_vocabulary_that_leaves_doubt_is_refused(tmp_path, files, message):
    write_tiktoken(tmp_path / "tiktoken.model", RANKS)
    with pytest.raises(CheckpointError, match=message):
        converted(write(tmp_path, files | {"config.json": {"model_type": "deepseek_v3"}}))


NAMED = [{"name": "tool-use", "template": "T"}, {"name": "default", "template": "D"}]
TOOL_FILE = {"additional_chat_templates/tool_use.jinja": "F"}


@pytest.mark.parametrize(
    ("in_config", "files", "default", "for_tools"),
    [
        (NAMED, {}, "D", "T"),
        (NAMED, {"chat_template.jinja": "J"}, "J", None),
        ("D", {"chat_template.jinja": "\ufeffJ", **TOOL_FILE}, "J", "F"),
        ("D", TOOL_FILE, "D", "F"),
        ("D", {"chat_template.json": {"chat_template": "P"}}, "D", None),
        (None, {"chat_template.json": {"chat_template": "P"}}, "P", None),
        (None, {"processor_config.json": {"chat_template": "P"}}, "P", None),
    ],
)
def test_chat_templates_are_found_wherever_they_are_kept(tmp_path, in_config, files, default, for_tools):
    metadata = converted(write(tokenizer_folder(tmp_path, chat_template=in_config), files))
    assert metadata["tokenizer.chat_template"] == default
    assert metadata.get("tokenizer.chat_template.tool_use") == for_tools
    assert metadata.get("tokenizer.chat_templates") == (for_tools and ["tool_use"])


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "J", "chat_template.json": {"chat_template": "O"}},
        {"chat_template.json": {"chat_template": "O"}, "processor_config.json": {"chat_template": "P"}},
        {"chat_template.jinja": "J", **TOOL_FILE},
    ],
)
def test_a_processors_templates_are_those_that_transformers_takes(tmp_path, files):
    theirs = transformers.ProcessorMixin.get_processor_dict(write(tmp_path, files))[0]["chat_template"]
    assert processor_templates(tmp_path) == (theirs if isinstance(theirs, dict) else {"default": theirs})
