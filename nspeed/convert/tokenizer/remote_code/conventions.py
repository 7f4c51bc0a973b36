"""What each publisher's tokenizer class adds to its vocabulary file: special tokens, a frame and a chat format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nspeed.convert.config import Config
from nspeed.convert.readers.files import open_file
from nspeed.convert.tokenizer.files import CHATGLM_CODE
from nspeed.convert.tokenizer.remote_code import chat_formats
from nspeed.convert.tokenizer.remote_code.pieces import Pieces, is_tiktoken, read_sentencepiece, read_tiktoken

_GLM_MASKS = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>")
_GLM_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_GLM_START = ("[gMASK]", "<sop>")
_GLM_TURN_ENDS = ("<|user|>", "<|observation|>")
_QWEN_EXTRAS = 205
_LONGEST_BLANK = 80
_YUAN_TOKENS = (
    *("<eod>", "<sep>", "<pad>", "<mask>", "<predict>", "<FIM_SUFFIX>", "<FIM_PREFIX>", "<FIM_MIDDLE>"),
    *("<commit_before>", "<commit_msg>", "<commit_after>"),
    *("<jupyter_start>", "<jupyter_text>", "<jupyter_code>", "<jupyter_output>", "<empty_output>"),
)


@dataclass(frozen=True)
class Files:
    """A vocabulary file, with the config.json, tokenizer_config.json and generation_config.json beside it."""

    vocabulary: Path
    model: Config
    tokenizer: Config
    generation: Config


@dataclass(frozen=True)
class Conventions:
    """`before` and `after` frame every text. Each of `replacements` is applied in turn, and undone when decoding."""

    pieces: Pieces
    endings: tuple[str, ...]  # The first is the EOS token.
    chat_template: str | None
    bos: str | None = None
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    replacements: tuple[tuple[str, str], ...] = ()


def _chatglm1(files: Files) -> Conventions:
    files.tokenizer.require("remove_space", False)
    files.tokenizer.require("do_lower_case", False)
    images = files.tokenizer.number("num_image_tokens", 0)
    if images > 1e6:
        files.tokenizer.refuse("num_image_tokens", "the published models have 0 or 20000")
    pieces = read_sentencepiece(files.vocabulary, int(images))
    for text in _GLM_MASKS:
        pieces.id_of(text)
    pieces.mark(*_GLM_MASKS)
    blanks = ((" " * length, f"<|blank_{length}|>") for length in range(_LONGEST_BLANK, 1, -1))
    replacements = (("\n", "<n>"), ("\t", "<|tab|>"), *blanks)
    return Conventions(pieces, ("<eop>",), chat_formats.CHATGLM1, "<sop>", after=_GLM_START, replacements=replacements)


def _has_role_tokens(files: Files) -> bool | None:
    """ChatGLM 2 and 3 have the same vocabulary file and config keys, and differ only in their code. None: unknown."""
    if "<|user|>" in str(files.tokenizer.values):
        return True
    if (code := files.vocabulary.with_name(CHATGLM_CODE)).is_file():
        with open_file(code) as file:
            return b"<|user|>" in file.readall()
    names = (files.tokenizer.text("name_or_path", "") + files.model.text("_name_or_path", "")).lower()
    if "chatglm2" in names or "codegeex2" in names:
        return False
    return True if "chatglm3" in names else None


def _chatglm(files: Files) -> Conventions:
    if is_tiktoken(files.vocabulary):
        pieces = read_tiktoken(files.vocabulary, "glm4")
        pieces.mark("<|endoftext|>", *_GLM_MASKS, *_GLM_ROLES)
        return Conventions(pieces, ("<|endoftext|>", *_GLM_TURN_ENDS), chat_formats.GLM4, before=_GLM_START)
    pieces = read_sentencepiece(files.vocabulary)
    pieces.mark(*_GLM_MASKS)  # The publisher's names are sop and eop, which would be found inside "people".
    if (has_roles := _has_role_tokens(files)) is False:
        return Conventions(pieces, ("</s>",), chat_formats.CHATGLM2, before=_GLM_START)
    pieces.mark(*_GLM_ROLES)
    template = chat_formats.CHATGLM3 if has_roles else chat_formats.CHATGLM_UNKNOWN
    return Conventions(pieces, ("</s>", *_GLM_TURN_ENDS), template, before=_GLM_START)


def _baichuan(files: Files) -> Conventions:
    pieces = read_sentencepiece(files.vocabulary)
    template = None
    if files.generation.has("user_token_id"):  # Only the chat models name their markers.
        markers = []
        for key in ("user_token_id", "assistant_token_id"):
            if (token_id := files.generation.count(key)) >= len(pieces.tokens):
                files.generation.refuse(key, f"the tokenizer has {len(pieces.tokens)} tokens")
            markers.append(pieces.tokens[token_id])
        pieces.mark(*markers)
        template = chat_formats.baichuan(*markers)
    before = ("<s>",) if files.tokenizer.flag("add_bos_token", False) else ()
    after = ("</s>",) if files.tokenizer.flag("add_eos_token", False) else ()
    return Conventions(pieces, ("</s>",), template, "<s>", before, after)


def _qwen(files: Files) -> Conventions:
    files.tokenizer.require("extra_vocab_file", None)
    pieces = read_tiktoken(files.vocabulary, "qwen2")
    pieces.mark("<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{n}|>" for n in range(_QWEN_EXTRAS)))
    if files.generation.text("chat_format", "chatml") == "raw":
        return Conventions(pieces, ("<|endoftext|>",), None)
    return Conventions(pieces, ("<|endoftext|>", "<|im_end|>", "<|im_start|>"), chat_formats.QWEN)


def _yuan(files: Files) -> Conventions:
    """Its tokenizer_config.json asks for <s> and </s>, which the publisher's instructions turn off on loading."""
    pieces = read_sentencepiece(files.vocabulary)
    pieces.mark(*_YUAN_TOKENS)
    return Conventions(pieces, ("<eod>",), chat_formats.YUAN)


# A vocabulary file, and the model type or tokenizer classes under which it has these conventions.
KNOWN: tuple[tuple[str, tuple[str, ...], Callable[[Files], Conventions]], ...] = (
    ("ice_text.model", ("chatglm", "chatglm1", "ChatGLMTokenizer"), _chatglm1),
    ("tokenizer.model", ("chatglm", "ChatGLMTokenizer", "ChatGLM4Tokenizer"), _chatglm),
    ("tokenizer.model", ("baichuan", "BaichuanTokenizer", "BaiChuanTokenizer"), _baichuan),
    ("tokenizer.model", ("yuan", "YuanTokenizer"), _yuan),
    ("qwen.tiktoken", ("qwen", "QWenTokenizer"), _qwen),
)
