"""One section for each publisher's tokenizer class: the special tokens and the chat template that it adds in Python.

They are not in convert/models/, because a checkpoint of any family may name one of these classes.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nspeed.convert.config import Config
from nspeed.convert.files import read_bytes
from nspeed.convert.tokenizer.from_gguf import CHATML
from nspeed.convert.tokenizer.hf_tokenizer import CHATGLM_CODE, is_tiktoken
from nspeed.convert.tokenizer.remote_code.pieces import Pieces, read_sentencepiece, read_tiktoken


@dataclass(frozen=True)
class Files:
    """A vocabulary file, with the config.json, tokenizer_config.json and generation_config.json beside it."""

    vocabulary: Path
    model: Config
    tokenizer: Config
    generation: Config


@dataclass(frozen=True)
class Conventions:
    """`before` and `after` go around every text. `replacements` are applied in turn, and undone when decoding."""

    pieces: Pieces
    endings: tuple[str, ...]  # The first is the EOS token.
    chat_template: str | None
    bos: str | None = None
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    replacements: tuple[tuple[str, str], ...] = ()


def _only_roles(*roles: str) -> str:
    """A format has no place for other roles, and must not drop their messages in silence."""
    return (
        f"{{% for message in messages if message.role not in {json.dumps(roles)} %}}"
        f"{{{{ raise_exception('the roles are {', '.join(roles)}') }}}}{{% endfor %}}"
    )


_ROLE_CHECK = _only_roles("system", "user", "assistant")


# ChatGLM and GLM-4

_GLM_MASKS = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>")
_GLM_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_GLM_START = ("[gMASK]", "<sop>")
_GLM_TURN_ENDS = ("<|user|>", "<|observation|>")
_LONGEST_BLANK = 80
_QUESTION, _ANSWER = "\u95ee\uff1a", "\u7b54\uff1a"


def _rounds(first: int, gap: str) -> str:
    """Numbered questions and answers. There is no system role, so such a message goes before them as plain text."""
    return (
        f"{{% set round = namespace(number={first}) %}}"
        "{% for message in messages %}"
        "{% if message.role == 'user' %}"
        f"[Round {{{{ round.number }}}}]{gap}{_QUESTION}{{{{ message.content }}}}{gap}{_ANSWER}"
        "{% set round.number = round.number + 1 %}"
        f"{{% else %}}{{{{ message.content }}}}{gap}{{% endif %}}"
        "{% endfor %}"
    )


_GLM_ROLE_CHECK = _only_roles("system", "user", "assistant", "observation")
_GLM_REPLY = "{% if add_generation_prompt %}<|assistant|>{% endif %}"

# A first question goes in bare.
_CHATGLM1_TEMPLATE = (
    _ROLE_CHECK
    + "{% if messages | length == 1 %}{{ messages[0].content }}{% else %}"
    + _rounds(0, "{{ '\\n' }}")
    + "{% endif %}[gMASK]<sop>"
)
_CHATGLM2_TEMPLATE = _ROLE_CHECK + "[gMASK]<sop>" + _rounds(1, "{{ '\\n\\n' }}")
# The publisher encodes the content by itself, so SentencePiece puts a space before it.
_CHATGLM3_TEMPLATE = (
    _GLM_ROLE_CHECK + "[gMASK]<sop>{% for message in messages %}<|{{ message.role }}|>{{ message.metadata }}{{ '\\n' }}"
    "{% if message.content %}{{ ' ' + message.content }}{% endif %}{% endfor %}" + _GLM_REPLY
)
# Plain text is the same to both models, so only a chat is refused.
_CHATGLM_UNKNOWN_TEMPLATE = (
    "{{ raise_exception('Nothing in the checkpoint said whether this is ChatGLM 2 or 3, whose chat formats differ. "
    "Set name_or_path to chatglm2 or chatglm3 in its tokenizer_config.json, and convert it again.') }}"
)
_GLM4_TEMPLATE = (
    _GLM_ROLE_CHECK + "[gMASK]<sop>{% for message in messages %}<|{{ message.role }}|>{{ message.metadata }}{{ '\\n' }}"
    "{{ message.content }}{% endfor %}" + _GLM_REPLY
)


def _chatglm1(files: Files) -> Conventions:
    files.tokenizer.require("remove_space", False)
    files.tokenizer.require("do_lower_case", False)
    images = files.tokenizer.number("num_image_tokens", 0)
    if images > 1e6:
        files.tokenizer.refuse("num_image_tokens", "the published models have 0 or 20000")
    pieces = read_sentencepiece(files.vocabulary, int(images))
    for text in _GLM_MASKS:
        pieces.id_of(text)
    pieces.add_special(*_GLM_MASKS)
    blanks = ((" " * length, f"<|blank_{length}|>") for length in range(_LONGEST_BLANK, 1, -1))
    replacements = (("\n", "<n>"), ("\t", "<|tab|>"), *blanks)
    return Conventions(pieces, ("<eop>",), _CHATGLM1_TEMPLATE, "<sop>", after=_GLM_START, replacements=replacements)


def _has_role_tokens(files: Files) -> bool | None:
    """ChatGLM 2 and 3 have the same vocabulary file and config keys, and differ only in their code. None: unknown."""
    if "<|user|>" in str(files.tokenizer.values):
        return True
    if (code := files.vocabulary.with_name(CHATGLM_CODE)).is_file():
        return b"<|user|>" in read_bytes(code)
    names = (files.tokenizer.text("name_or_path", "") + files.model.text("_name_or_path", "")).lower()
    if "chatglm2" in names or "codegeex2" in names:
        return False
    return True if "chatglm3" in names else None


def _chatglm(files: Files) -> Conventions:
    if is_tiktoken(files.vocabulary):
        pieces = read_tiktoken(files.vocabulary, "glm4")
        pieces.add_special("<|endoftext|>", *_GLM_MASKS, *_GLM_ROLES)
        return Conventions(pieces, ("<|endoftext|>", *_GLM_TURN_ENDS), _GLM4_TEMPLATE, before=_GLM_START)
    pieces = read_sentencepiece(files.vocabulary)
    pieces.add_special(*_GLM_MASKS)  # The publisher's names are sop and eop, which would be found inside "people".
    if (has_roles := _has_role_tokens(files)) is False:
        return Conventions(pieces, ("</s>",), _CHATGLM2_TEMPLATE, before=_GLM_START)
    pieces.add_special(*_GLM_ROLES)
    template = _CHATGLM3_TEMPLATE if has_roles else _CHATGLM_UNKNOWN_TEMPLATE
    return Conventions(pieces, ("</s>", *_GLM_TURN_ENDS), template, before=_GLM_START)


def with_chatglm3_mended(template: str) -> str:
    """The published template writes <sop> as sop, and at first had a space that the publisher's own chat does not."""
    if "[gMASK]sop" not in template:
        return template
    return template.replace("[gMASK]sop", "[gMASK]<sop>").replace("|> \n ", "|>\n ")


# Baichuan


def _baichuan_template(user: str, assistant: str) -> str:
    """Each turn starts with its marker, and a system message has none."""
    markers = json.dumps({"system": "", "user": user, "assistant": assistant}, ensure_ascii=False)
    return (
        f"{_ROLE_CHECK}{{% set markers = {markers} %}}"
        "{% for message in messages %}{{ markers[message.role] }}{{ message.content }}{% endfor %}"
        "{% if add_generation_prompt %}{{ markers.assistant }}{% endif %}"
    )


def _baichuan(files: Files) -> Conventions:
    pieces = read_sentencepiece(files.vocabulary)
    template = None
    if files.generation.has("user_token_id"):  # Only the chat models name their markers.
        markers = []
        for key in ("user_token_id", "assistant_token_id"):
            if (token_id := files.generation.count(key)) >= len(pieces.tokens):
                files.generation.refuse(key, f"the tokenizer has {len(pieces.tokens)} tokens")
            markers.append(pieces.tokens[token_id])
        pieces.add_special(*markers)
        template = _baichuan_template(*markers)
    before = ("<s>",) if files.tokenizer.flag("add_bos_token", False) else ()
    after = ("</s>",) if files.tokenizer.flag("add_eos_token", False) else ()
    return Conventions(pieces, ("</s>",), template, "<s>", before, after)


# Qwen 1

_QWEN_EXTRAS = 205
_QWEN_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
    + CHATML
)


def _qwen(files: Files) -> Conventions:
    files.tokenizer.require("extra_vocab_file", None)
    pieces = read_tiktoken(files.vocabulary, "qwen2")
    pieces.add_special("<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{n}|>" for n in range(_QWEN_EXTRAS)))
    if files.generation.text("chat_format", "chatml") == "raw":
        return Conventions(pieces, ("<|endoftext|>",), None)
    return Conventions(pieces, ("<|endoftext|>", "<|im_end|>", "<|im_start|>"), _QWEN_TEMPLATE)


# Yuan

_YUAN_TOKENS = (
    *("<eod>", "<sep>", "<pad>", "<mask>", "<predict>", "<FIM_SUFFIX>", "<FIM_PREFIX>", "<FIM_MIDDLE>"),
    *("<commit_before>", "<commit_msg>", "<commit_after>"),
    *("<jupyter_start>", "<jupyter_text>", "<jupyter_code>", "<jupyter_output>", "<empty_output>"),
)
_YUAN_TEMPLATE = (
    _ROLE_CHECK + "{% for message in messages %}{{ message.content }}"
    "{% if not loop.last %}{{ '\\n' if message.role == 'system' else '<n>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<sep>{% endif %}"
)


def _yuan(files: Files) -> Conventions:
    """Its tokenizer_config.json asks for <s> and </s>, which the publisher's instructions turn off on loading."""
    pieces = read_sentencepiece(files.vocabulary)
    pieces.add_special(*_YUAN_TOKENS)
    return Conventions(pieces, ("<eod>",), _YUAN_TEMPLATE)


# A vocabulary file, and the model type or tokenizer classes under which it has these conventions.
KNOWN: tuple[tuple[str, tuple[str, ...], Callable[[Files], Conventions]], ...] = (
    ("ice_text.model", ("chatglm", "chatglm1", "ChatGLMTokenizer"), _chatglm1),
    ("tokenizer.model", ("chatglm", "ChatGLMTokenizer", "ChatGLM4Tokenizer"), _chatglm),
    ("tokenizer.model", ("baichuan", "BaichuanTokenizer", "BaiChuanTokenizer"), _baichuan),
    ("tokenizer.model", ("yuan", "YuanTokenizer"), _yuan),
    ("qwen.tiktoken", ("qwen", "QWenTokenizer"), _qwen),
)
