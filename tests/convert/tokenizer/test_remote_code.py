"""Ids from sentencepiece and tiktoken, put together as each publisher's Python does, against ours."""

import unicodedata

import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

import nspeed
from nspeed.convert.tokenizer.to_gguf import tokenizer_metadata
from nspeed.errors import CheckpointError, InputError, ModelFileError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from support.commands import ns
from support.models.family_cases import all_cases
from support.models.own_tokenizers import (
    CORPUS,
    sentencepiece_model,
    tiktoken_encoding,
    tiktoken_file,
    tiktoken_ranks,
    write_files,
)

ROWS = 1024
_random = np.random.default_rng(0)
TEXTS = [
    *dict.fromkeys(CORPUS),
    *("", " ", "1 apple", "a zebra", "\n\nx\r\n\ty" + " " * 83 + "z ", "cafe\u0301 \U0001f642 \uff21<br>\uff0c"),
    *("".join(_random.choice(list(" ".join(CORPUS)), 40)) for _ in range(20)),
]
CHAT = [{"role": role, "content": text} for role, text in (("user", "Hi"), ("assistant", "Yes?"), ("user", "2 dogs"))]
SYSTEM = {"role": "system", "content": "Be brief."}
ASK, ANSWER = "\u95ee\uff1a", "\u7b54\uff1a"


def load(folder, name, vocabulary, model_type, **documents):
    write_files(folder, name, vocabulary, config={"model_type": model_type}, **documents)
    return Tokenizer(tokenizer_metadata(folder, ROWS))


def assert_same_ids(ours, encode, decode):
    for text in TEXTS:
        assert ours.encode(text) == encode(text), text
        assert ours.decode(encode(text), skip_special_tokens=True) == decode(text), text


def test_chatglm2_frames_its_text_and_numbers_its_rounds(tmp_path):
    pieces = SentencePieceProcessor(model_proto=(model := sentencepiece_model()))
    ours = load(tmp_path, "tokenizer.model", model, "chatglm", tokenizer_config={"name_or_path": "THUDM/chatglm2-6b"})
    start = [len(pieces) + 1, len(pieces) + 3]
    assert_same_ids(ours, lambda text: start + pieces.encode(text), str)
    prompt = f"[Round 1]\n\n{ASK}Hi\n\n{ANSWER}Yes?\n\n[Round 2]\n\n{ASK}2 dogs\n\n{ANSWER}"
    assert ours.encode_chat(CHAT) == start + pieces.encode(prompt)
    assert ours.eos_token_ids == (pieces.eos_id(),)
    with pytest.raises(InputError, match="the roles are"):
        ours.encode_chat([{"role": "tool", "content": "4"}])


def test_a_chat_is_refused_if_nothing_tells_chatglm2_from_3(tmp_path):
    pieces = SentencePieceProcessor(model_proto=(model := sentencepiece_model()))
    ours = load(tmp_path, "tokenizer.model", model, "chatglm")
    assert ours.encode("1 apple", add_special_tokens=False) == pieces.encode("1 apple")
    with pytest.raises(InputError, match=r"ChatGLM 2 or 3.*Set name_or_path.*convert it again"):
        ours.encode_chat(CHAT)


@pytest.mark.parametrize("gap", [None, "\n ", " \n "])
def test_chatglm3_encodes_each_role_and_message_by_itself(tmp_path, gap):
    pieces = SentencePieceProcessor(model_proto=(model := sentencepiece_model()))
    (tmp_path / "tokenization_chatglm.py").write_text("raise SystemExit('<|user|>')")
    template = f"[gMASK]sop{{% for m in messages %}}<|{{{{ m.role }}}}|>{gap}{{{{ m.content }}}}{{% endfor %}}"
    settings = {"chat_template": template + "<|assistant|>"} if gap else {}
    ours = load(tmp_path, "tokenizer.model", model, "chatglm", tokenizer_config=settings)
    roles = {role: len(pieces) + 5 + index for index, role in enumerate(("system", "user", "assistant", "observation"))}
    expected = [len(pieces) + 1, len(pieces) + 3]
    for message in (SYSTEM, *CHAT):
        expected += [roles[message["role"]], *pieces.encode("\n"), *pieces.encode(message["content"])]
    assert ours.encode_chat([SYSTEM, *CHAT]) == [*expected, roles["assistant"]]
    assert ours.eos_token_ids == (pieces.eos_id(), roles["user"], roles["observation"])


@pytest.mark.parametrize("images", [0, 20])
def test_chatglm1_spells_out_white_space_and_ends_with_its_frame(tmp_path, images):
    symbols = ("<n>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>", "<|tab|>")
    model = sentencepiece_model(*symbols, *(f"<|blank_{n}|>" for n in range(2, 81)), model_type="unigram")
    pieces = SentencePieceProcessor(model_proto=model)
    ours = load(tmp_path, "ice_text.model", model, "chatglm", tokenizer_config={"num_image_tokens": images})

    def encode(text):
        text = text.replace("\n", "<n>").replace("\t", "<|tab|>")
        for length in range(80, 1, -1):
            text = text.replace(" " * length, f"<|blank_{length}|>")
        return [images + one for one in (*pieces.encode(text), pieces["[gMASK]"], pieces["<sop>"])]

    assert_same_ids(ours, encode, str)
    assert ours.encode_chat(CHAT[:1]) == encode("Hi")
    assert ours.encode_chat(CHAT) == encode(f"[Round 0]\n{ASK}Hi\n{ANSWER}Yes?\n[Round 1]\n{ASK}2 dogs\n{ANSWER}")
    assert ours.eos_token_ids == (images + pieces["<eop>"],)


@pytest.mark.parametrize("options", [{"normalization_rule_name": "nmt_nfkc"}, {"add_dummy_prefix": False}], ids=str)
def test_baichuan_keeps_its_own_symbols_and_marks_turns_by_id(tmp_path, options):
    model = sentencepiece_model("<reserved_1>", "<reserved_2>", "\n", "1", "\uff0c", "<br>", **options)
    pieces = SentencePieceProcessor(model_proto=model)
    assert load(tmp_path, "tokenizer.model", model, "baichuan").chat_template is None
    markers = {"user_token_id": 3, "assistant_token_id": 4}
    ours = load(tmp_path, "tokenizer.model", model, "baichuan", generation_config=markers)
    assert_same_ids(ours, pieces.encode, lambda text: pieces.decode(pieces.encode(text)))
    system, first, reply, second = (pieces.encode(message["content"]) for message in (SYSTEM, *CHAT))
    assert ours.encode_chat([SYSTEM, *CHAT]) == [*system, 3, *first, 4, *reply, 3, *second, 4]


def test_yuan_merges_equal_scores_from_the_left_and_adds_no_frame(tmp_path):
    proto = sentencepiece_model_pb2.ModelProto.FromString(sentencepiece_model())
    for piece in proto.pieces:
        piece.score = 0
    for text in ("<eod>", "<sep>", "<pad>"):
        proto.pieces.add(piece=text)
    pieces = SentencePieceProcessor(model_proto=(model := proto.SerializeToString()))
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": True}
    ours = load(tmp_path, "tokenizer.model", model, "yuan", tokenizer_config=settings)
    assert_same_ids(ours, pieces.encode, str)
    assert ours.encode("<mask><predict>") == [len(pieces), len(pieces) + 1]
    assert ours.encode_chat(CHAT) == [*pieces.encode("Hi<n>Yes?<n>2 dogs"), pieces["<sep>"]]
    assert ours.eos_token_ids == (pieces["<eod>"],)


def test_glm4_reads_a_tiktoken_file_and_the_tokens_added_to_it(tmp_path):
    encode, size = tiktoken_encoding(r"\p{N}{1,3}").encode, len(tiktoken_ranks())
    settings = {"added_tokens_decoder": {size + 12: {"content": "<|image|>", "special": True}}}
    ours = load(tmp_path, "tokenizer.model", tiktoken_file(), "chatglm", tokenizer_config=settings)
    start, user, assistant = [size + 2, size + 4], size + 7, size + 8
    assert_same_ids(ours, lambda text: start + encode(text), str)
    assert ours.encode("<|image|>") == [*start, size + 12]
    assert ours.encode_chat(CHAT[:1]) == [*start, user, *encode("\n"), *encode("Hi"), assistant]
    assert ours.eos_token_ids == (size, user, size + 9)


def test_qwen_composes_characters_and_speaks_chatml(tmp_path):
    encode, size = tiktoken_encoding(r"\p{N}").encode, len(tiktoken_ranks())
    ours = load(tmp_path, "qwen.tiktoken", tiktoken_file(), "qwen")

    def composed(text):
        return unicodedata.normalize("NFC", text)

    def turn(role, text):
        return [size + 1, *encode(role), *encode("\n"), *encode(text), size + 2, *encode("\n")]

    assert_same_ids(ours, lambda text: encode(composed(text)), composed)
    assert ours.encode("<|extra_204|>") == [size + 207]
    asked = [*turn("user", "Hi"), size + 1, *encode("assistant\n")]
    assert ours.encode_chat(CHAT[:1]) == turn("system", "You are a helpful assistant.") + asked
    assert ours.encode_chat([SYSTEM, CHAT[0]]) == turn("system", "Be brief.") + asked
    assert ours.eos_token_ids == (size, size + 2, size + 1)
    base = load(tmp_path, "qwen.tiktoken", tiktoken_file(), "qwen", generation_config={"chat_format": "raw"})
    assert (base.chat_template, base.eos_token_ids) == (None, (size,))


@pytest.mark.parametrize(
    ("name", "model_type", "content", "message"),
    [
        ("qwen.tiktoken", "qwen", lambda: tiktoken_file()[:900], "Download it again"),
        ("qwen.tiktoken", "qwen", lambda: b"404: Not found", "not a tiktoken vocabulary"),
        ("tokenizer.model", "baichuan", lambda: sentencepiece_model()[:900], "model of SentencePiece"),
        ("tokenizer.model", "yuan", lambda: b"", "model of SentencePiece"),
        ("tokenizer.model", "chatglm", lambda: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("ice_text.model", "chatglm", sentencepiece_model, r"lacks the token \[MASK\]"),
    ],
)
def test_a_damaged_vocabulary_is_named(tmp_path, name, model_type, content, message):
    with pytest.raises(CheckpointError, match=f"{name}.*{message}"):
        load(tmp_path, name, content(), model_type)


@pytest.mark.parametrize(
    ("added", "message"), [({"<s>": 900}, "the ids 1 and 900"), ({"<a>": "b"}, "damaged"), ({"<a>": 10**12}, "damaged")]
)
def test_added_tokens_that_cannot_be_placed_are_refused(tmp_path, added, message):
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path, "tokenizer.model", sentencepiece_model(), "baichuan", added_tokens=added)


def test_a_damaged_model_in_the_file_is_an_error(tmp_path):
    write_files(tmp_path, "tokenizer.model", sentencepiece_model(), config={"model_type": "baichuan"})
    metadata = tokenizer_metadata(tmp_path, ROWS)
    with pytest.raises(ModelFileError, match="SentencePiece"):
        Tokenizer(metadata | {keys.SENTENCEPIECE: metadata[keys.SENTENCEPIECE][:900]})


def test_a_checkpoint_with_its_own_tokenizer_converts_quantizes_and_chats(tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    next(case for case in all_cases() if case.name == "chatglm").prepare(folder)
    (folder / "tokenizer.json").unlink()
    (folder / "chat_template.jinja").unlink()
    proto = sentencepiece_model_pb2.ModelProto.FromString(sentencepiece_model())
    del proto.pieces[300:]
    settings = {"tokenizer_class": "ChatGLMTokenizer", "name_or_path": "THUDM/chatglm3-6b"}
    write_files(folder, "tokenizer.model", proto.SerializeToString(), tokenizer_config=settings)
    with nspeed.load(
        nspeed.quantize_model(folder, tmp_path / "small.gguf", method="rtn", threads=1), threads=1
    ) as model:
        result = model.generate(CHAT[:1], max_new_tokens=4, min_new_tokens=4)
        assert (result.prompt_token_ids[:3], len(result.token_ids)) == ([301, 303, 306], 4)
        expected = model.tokenizer.encode("people")
    with nspeed.load(tmp_path / "small.gguf", tokenizer=folder, threads=1) as model:
        assert model.tokenizer.encode("people") == expected

    result = ns("convert", folder, "--verify", "--outfile", tmp_path / "model.gguf")
    assert (result.exit_code, "which has no chatglm model" in result.stderr) == (1, True)
    assert not (tmp_path / "model.gguf").exists()
