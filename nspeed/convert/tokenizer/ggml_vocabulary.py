"""Reads and checks the tokenizer.ggml.* keys: the tokens, their types, and those that start and end a text."""

import logging
from collections import Counter
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.convert.tokenizer.pre_tokenizers import BY_NAME
from nspeed.errors import ModelFileError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_bool, get_int, get_ints, get_str
from nspeed.formats.source import Metadata

log = logging.getLogger("nspeed")

SPACE_MARK = "\u2581"
OFFER_TOKENIZER = "Give --tokenizer with the original model's hub id, its folder or its tokenizer.json."
_FETCH_AGAIN = "Download it again, or convert the checkpoint with ns-convert."

# A token's role as transformers and chat templates name it -> as GGUF spells it.
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}  # sic
_ENDING_ROLES = ("eos", "eot", "eom")
_DEFAULT_IDS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102},
}
_CLS_ID = "tokenizer.ggml.cls_token_id"  # Older files have it in place of BOS.
_CONTINUES = "##"
_LLAMA_3_EOT = 128009
# Ollama's runtime knows how these split text, so its files may not say.
_PRE_TOKENIZER_OF = {
    **dict.fromkeys(("gptoss", "gpt-oss"), "gpt-4o"),
    **dict.fromkeys(("mistral3", "nemotron_h", "nemotron_h_moe", "nemotron_h_omni"), "tekken"),
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3next", "qwen3vl", "qwen3vlmoe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    **dict.fromkeys(("lfm2", "lfm2moe"), "lfm2"),
    **dict.fromkeys(("olmo2", "olmo3"), "dbrx"),
    "glm4moelite": "glm4",
}
_FALCON_EOS = 11  # llama.cpp's default BOS and EOS for byte-level BPE.

# GGUF has no list of EOS ids, so the end of a turn is known by its text. Old files do not even mark these as control.
ENDINGS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<EOT>",
    "_<EOT>",
    "<eos>",
    "[EOS]",
    "[EOT]",
    "<|calls|>",
    "<|flush|>",
    "<turn|>",
    "<|tool_response>",
    "[e~[",
    "<|ifm|im_end|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# In OpenAI's Harmony format and in Solar's, these end a turn, and <|end|> only separates its messages.
TURN_ENDINGS = (("<|return|>", "<|call|>"), ("<|flush|>", "<|calls|>"))
_CONTROL_ENDING = "</s>"  # It ends a text only as a control token: to Qwen and Gemma, it is a piece of HTML.
# The markers of fill-in-the-middle prompts, with the texts by which llama.cpp knows one whose id a file leaves out.
_INFILL_ROLES = {
    "fim_pre": (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<\uff5cfim\u2581begin\uff5c>", "<PRE>", "\u2581<PRE>"),
        *("<|code_prefix|>", "<|prefix|>"),
    ),
    "fim_suf": (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<\uff5cfim\u2581hole\uff5c>", "<SUF>", "\u2581<SUF>"),
        *("<|code_suffix|>", "<|suffix|>"),
    ),
    "fim_mid": (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<\uff5cfim\u2581end\uff5c>", "<MID>", "\u2581<MID>"),
        *("<|code_middle|>", "<|middle|>"),
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_INFILL_ENDINGS = ("fim_pad", "fim_rep", "fim_sep")


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def spare_text(token_id: int) -> str:
    """The placeholder token for a spare row: a row of the embedding that has no token."""
    return f"[PAD{token_id}]"


def marked_piece(text: str, token_type: int) -> str:
    """WordPiece marks the pieces that continue a word, and llama.cpp marks those that start one."""
    if token_type == TokenType.CONTROL:
        return text
    return text.removeprefix(_CONTINUES) if text.startswith(_CONTINUES) else SPACE_MARK + text


def _word_piece(marked: str, token_type: int) -> str:
    if token_type == TokenType.CONTROL:
        return marked
    # The mark alone is that character as a continuation.
    return marked[1:] if marked.startswith(SPACE_MARK) and marked[1:] else _CONTINUES + marked


def damaged(cause: str, way_out: str = _FETCH_AGAIN) -> ModelFileError:
    return ModelFileError(f"The model file's vocabulary is damaged: {cause}. {way_out}")


def tokenizer_kind(metadata: Metadata) -> str:
    """tokenizer.ggml.model, where Ollama calls Gemma 4's BPE a SentencePiece model."""
    kind = get_str(metadata, keys.MODEL, "")
    return "gemma4" if kind == "llama" and get_str(metadata, keys.PRE_TOKENIZER, "") == "gemma4" else kind


class StoredVocabulary:
    """`tokens` and `types` have an entry for every id, and `ids` leaves out the spare rows."""

    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.tokens = self.texts(keys.TOKENS)
        self.types = self._types()
        if tokenizer_kind(metadata) == "bert":
            self.tokens = list(map(_word_piece, self.tokens, self.types.tolist()))
        self.ids = self._ids()
        self.roles = self._roles()
        self.eos_ids = self._eos_ids()
        for token_id in (*self.eos_ids, *map(self.roles.get, ("bos", *_INFILL_ROLES))):
            # Old converters wrote these as text. A byte or a spare row stays what it is.
            if token_id is not None and self.types[token_id] in (TokenType.NORMAL, TokenType.USER_DEFINED):
                self.types[token_id] = TokenType.CONTROL

    def texts(self, key: str, way_out: str = _FETCH_AGAIN) -> list[str]:
        values = self.metadata.get(key)
        if not isinstance(values, list) or not values:
            raise damaged(f"{key} is missing, empty or not a list of strings", way_out)
        try:
            "".join(values).encode()
        except UnicodeEncodeError:
            raise damaged(f"{key} holds text that is not UTF-8", way_out) from None
        return values

    def numbers(self, key: str, way_out: str = _FETCH_AGAIN) -> NDArray[Any]:
        """A list with one number for each token."""
        values = self.metadata.get(key)
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "iuf" or np.isnan(values).any():
            raise damaged(f"{key} is missing or not a list of numbers", way_out)
        if values.shape != (len(self.tokens),):
            raise damaged(f"{key} has {values.size:,} entries for {len(self.tokens):,} tokens", way_out)
        return values

    def with_type(self, *types: TokenType) -> list[int]:
        return list(np.flatnonzero(np.isin(self.types, types)).tolist())

    def special_tokens(self) -> dict[str, str]:
        """The strings that a chat template may ask for, such as bos_token."""
        return {f"{role}_token": self.tokens[self.roles[role]] for role in ROLES if role in self.roles}

    def adds_bos(self) -> bool:
        """Whether every text starts with BOS. Where the file does not say, that goes by the kind of tokenizer."""
        if found := BY_NAME.get(self.pre_tokenizer_name()):
            return found.always_bos or get_bool(self.metadata, keys.ADD_BOS, found.add_bos)
        return get_bool(self.metadata, keys.ADD_BOS, get_str(self.metadata, keys.MODEL, "") == "llama")

    def pre_tokenizer_name(self) -> str:
        """It is empty for the kinds of tokenizer that have none."""
        model = tokenizer_kind(self.metadata)
        if model in ("gemma4", "whitespace"):
            return model
        if model != "gpt2":
            return ""
        name = get_str(self.metadata, keys.PRE_TOKENIZER, "")
        if name not in ("", "default"):
            return name
        # The first files of Llama 3, which Ollama still serves, are older than the key.
        if self.ids.get("<|eot_id|>") == _LLAMA_3_EOT:
            return "llama-bpe"
        return _PRE_TOKENIZER_OF.get(get_str(self.metadata, "general.architecture", ""), name)

    def _types(self) -> NDArray[np.int32]:
        if keys.TOKEN_TYPES not in self.metadata:
            return np.full(len(self.tokens), TokenType.NORMAL, np.int32)
        stored = self.numbers(keys.TOKEN_TYPES)
        if (odd := np.flatnonzero(~np.isin(stored, [0, *TokenType]))).size:
            raise damaged(f"token {odd[0]} has the unknown type {stored[odd[0]]}")
        types = np.maximum(stored, TokenType.NORMAL).astype(np.int32)  # 0 is "undefined".
        for token_id in np.flatnonzero(types != TokenType.NORMAL).tolist():
            if self.tokens[token_id] == spare_text(token_id):  # Old converters gave these any type.
                types[token_id] = TokenType.UNUSED
        return np.asarray(types, np.int32)

    def _ids(self) -> dict[str, int]:
        ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        if "" in ids:
            self.types[[not text for text in self.tokens]] = TokenType.UNUSED
        spare = self.with_type(TokenType.UNUSED)
        if len(ids) == len(self.tokens):
            for token_id in spare:
                del ids[self.tokens[token_id]]
            return ids
        # Only spare rows may share their text.
        used = np.flatnonzero(self.types != TokenType.UNUSED).tolist()
        for text, count in Counter(self.tokens[token_id] for token_id in used).most_common(1):
            if count > 1:
                raise damaged(f"the token {text!r:.60} is in it {count} times")
        return {self.tokens[token_id]: token_id for token_id in used}

    def _default_roles(self) -> dict[str, int]:
        model = tokenizer_kind(self.metadata)
        roles = {role: one for role, one in _DEFAULT_IDS.get(model, {}).items() if one < len(self.tokens)}
        # In most such vocabularies that id is a comma, which neither starts nor ends a text.
        is_marker = len(self.tokens) > _FALCON_EOS and (
            self.types[_FALCON_EOS] == TokenType.CONTROL or self.tokens[_FALCON_EOS] in ENDINGS
        )
        if model == "gpt2" and is_marker:
            roles = {"bos": _FALCON_EOS, "eos": _FALCON_EOS}
        if model == "bert" and 0 <= (first := get_int(self.metadata, _CLS_ID, -1)) < len(self.tokens):
            roles["bos"] = first
        for role, texts in _INFILL_ROLES.items():
            if found := [self.ids[text] for text in texts if text in self.ids]:
                roles[role] = found[0]
        return roles

    def _roles(self) -> dict[str, int]:
        roles = self._default_roles()
        for role in dict.fromkeys((*ROLES, *_ENDING_ROLES, *_INFILL_ROLES)):
            key = f"tokenizer.ggml.{ROLES.get(role, role)}_token_id"
            token_id = get_int(self.metadata, key, None)
            # Converters have written -1, signed or not, for an id that they did not know.
            if token_id is None or token_id in (-1, 2**32 - 1):
                continue
            cause = f"{key} is {token_id}, and the ids run from 0 to {len(self.tokens) - 1}"
            if 0 <= token_id < len(self.tokens):
                roles[role] = token_id
            elif role in ("bos", *_ENDING_ROLES):
                raise damaged(cause)
            else:
                log.warning(f"In the model file, {cause}. It is ignored.")
        return roles

    def _eos_ids(self) -> list[int]:
        named = {text: self.ids[text] for text in (*ENDINGS, _CONTROL_ENDING) if text in self.ids}
        found = [self.roles[role] for role in _ENDING_ROLES if role in self.roles]
        found += [one for one in get_ints(self.metadata, keys.OLLAMA_EOS_IDS, []) if 0 <= one < len(self.tokens)]
        found += [index for text, index in named.items() if text in ENDINGS or self.types[index] == TokenType.CONTROL]
        found += [self.roles[role] for role in _INFILL_ENDINGS if role in self.roles]
        separator = named.get("<|end|>") if any(last in named for last, _ in TURN_ENDINGS) else None
        return [one for one in dict.fromkeys(found) if one != separator]
