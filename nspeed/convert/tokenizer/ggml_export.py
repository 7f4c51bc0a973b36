"""The tokenizer.ggml.* keys, which let llama.cpp run our files. Our own runtime uses the embedded tokenizer.json."""

import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nspeed.convert.tokenizer.files import SENTENCEPIECE_FILES
from nspeed.convert.tokenizer.ggml_vocabulary import ROLES, SPACE_MARK, TokenType, spare_text
from nspeed.convert.tokenizer.pre_tokenizers import recognise, steps
from nspeed.formats.source import MetadataValue

_log = logging.getLogger("nspeed")

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# Publishers often forget to mark these as special, and llama.cpp's files have them as control tokens regardless.
_CONTROL_TOKEN = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL)
_NO_SCORE = -1000.0
_SPARE_SCORE = -10000.0


@dataclass
class _Token:
    text: str
    kind: TokenType


def ggml_vocabulary(folder: Path, tokenizer: Any, config: dict[str, Any], rows: int) -> dict[str, MetadataValue]:
    """The keys for transformers' `tokenizer`, with exactly one token for each of the embedding's `rows`."""
    document = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = _tokens(tokenizer, document, rows)
    model = document["model"]
    if model["type"] == "BPE" and not model.get("byte_fallback"):
        fields = _byte_pair_fields(document)
    elif model["type"] in ("BPE", "Unigram"):
        fields = _sentencepiece_fields(folder, tokenizer, model, tokens)
    else:
        _log.info(f"llama.cpp will not be able to tokenize for this file, whose tokenizer is {model['type']}.")
        fields = {"model": "none"}
    fields["tokens"] = [token.text for token in tokens]
    fields["token_type"] = np.array([token.kind for token in tokens], np.int32)
    fields |= _special_ids(tokenizer, config, rows) | _options(tokenizer, document)
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items()}


def _tokens(tokenizer: Any, document: dict[str, Any], rows: int) -> list[_Token]:
    known = {token_id: _Token(text, TokenType.NORMAL) for text, token_id in tokenizer.get_vocab().items()}
    for added in document["added_tokens"]:
        text = added["content"]
        if added["special"] or _CONTROL_TOKEN.fullmatch(text):
            known[added["id"]] = _Token(text, TokenType.CONTROL)
        else:  # llama.cpp looks for these in the raw text.
            known[added["id"]] = _Token(text.replace(SPACE_MARK, " "), TokenType.USER_DEFINED)
    return [known.get(token_id) or _Token(spare_text(token_id), TokenType.UNUSED) for token_id in range(rows)]


def _byte_pair_fields(document: dict[str, Any]) -> dict[str, MetadataValue]:
    splitting = recognise(document)
    if splitting is None or splitting.ignore_merges != bool(document["model"].get("ignore_merges")):
        _note_other_splitting()
    # A space separates the two halves, so one inside a half takes its byte-level form.
    merges = [" ".join(half.replace(" ", "\u0120") for half in pair) for pair in document["model"]["merges"]]
    return {"model": "gpt2", "pre": splitting.names[0] if splitting else "default", "merges": merges}


def _sentencepiece_fields(
    folder: Path, tokenizer: Any, model: dict[str, Any], tokens: list[_Token]
) -> dict[str, MetadataValue]:
    """Also marks the byte tokens and the unknown token in `tokens`."""
    if model["type"] == "Unigram":
        _note_other_splitting()
        by_text = dict(model["vocab"])
    else:
        by_text = _published_scores(folder) or _merge_scores(model["merges"])
    scores = [
        _SPARE_SCORE if token.kind == TokenType.UNUSED else by_text.get(token.text, _NO_SCORE) for token in tokens
    ]
    unknown = tokenizer.unk_token
    for token in tokens:
        if token.text == unknown:
            token.kind = TokenType.UNKNOWN
        elif _BYTE_TOKEN.fullmatch(token.text):
            token.kind = TokenType.BYTE
    first = tokenizer.tokenize("a")[:1]
    return {
        "model": "t5" if model["type"] == "Unigram" else "llama",
        "pre": "default",
        "scores": np.array(scores, np.float32),
        "add_space_prefix": any(text.startswith(SPACE_MARK) for text in first),
    }


def _published_scores(folder: Path) -> dict[str, float]:
    """The scores in the folder's SentencePiece model, if it has one that can be read."""
    for path in filter(Path.is_file, (folder / name for name in SENTENCEPIECE_FILES)):
        from sentencepiece import SentencePieceProcessor

        try:
            pieces = SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError):
            continue
        return {pieces.id_to_piece(index): pieces.get_score(index) for index in range(len(pieces))}
    return {}


def _merge_scores(merges: list[list[str]]) -> dict[str, float]:
    """SentencePiece makes the best-scored piece first, so falling scores reproduce the order of the merges."""
    pieces = dict.fromkeys(left + right for left, right in merges)
    return {piece: -float(rank) for rank, piece in enumerate(pieces)}


def _special_ids(tokenizer: Any, config: dict[str, Any], rows: int) -> dict[str, MetadataValue]:
    fields: dict[str, MetadataValue] = {}
    for role, name in ROLES.items():
        for token_id in (getattr(tokenizer, f"{role}_token_id", None), config.get(f"{role}_token_id")):
            if type(token_id) is int and 0 <= token_id < rows:
                fields.setdefault(f"{name}_token_id", token_id)
    return fields


def _options(tokenizer: Any, document: dict[str, Any]) -> dict[str, MetadataValue]:
    # Which tokens get added is read off a sample, since there are several ways to configure it.
    added = tokenizer.backend_tokenizer.encode("a").special_tokens_mask
    options: dict[str, MetadataValue] = {
        "add_bos_token": added[:1] == [1],
        "add_eos_token": len(added) > 1 and added[-1] == 1,
    }
    if any(step["type"] == "NFC" for step in steps(document["normalizer"], "normalizers")):
        options["normalizer.nfc"] = True
    return options


def _note_other_splitting() -> None:
    _log.info("llama.cpp may split text differently from this tokenizer. nspeed itself follows it exactly.")
