"""Reads a SentencePiece or tiktoken file into llama.cpp's description of a vocabulary."""

import base64
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from nspeed.convert.files import read_bytes
from nspeed.convert.tokenizer.ggml_vocabulary import TokenType
from nspeed.errors import CheckpointError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.source import MetadataValue

# Byte-level BPE writes each byte as a visible character: itself if it is one, and otherwise the next from U+0100.
_HIDDEN_BYTES = (*range(33), *range(127, 161), 173)
_VISIBLE = {byte: 256 + index for index, byte in enumerate(_HIDDEN_BYTES)}
_GGML_MODELS = {1: "t5", 2: "llama"}  # By SentencePiece's numbers for Unigram and BPE.


@dataclass
class Pieces:
    """`settings` holds the keys that describe how text is split and joined."""

    path: Path
    tokens: list[str]
    types: list[TokenType]
    settings: dict[str, MetadataValue]
    scores: list[float] = field(default_factory=list)

    def add_special(self, *texts: str) -> None:
        """Make these tokens special. Each that is new takes the next id."""
        ids = {text: token_id for token_id, text in enumerate(self.tokens)}
        for text in texts:
            self.put(ids.get(text, len(self.tokens)), text, TokenType.CONTROL)

    def put(self, token_id: int, text: str, token_type: TokenType) -> None:
        gap = token_id + 1 - len(self.tokens)
        self.tokens += [""] * gap
        self.types += [TokenType.UNUSED] * gap
        self.tokens[token_id], self.types[token_id] = text, token_type

    def id_of(self, text: str) -> int:
        if text not in self.tokens:
            raise CheckpointError(f"{self.path} lacks the token {text}. Copy the file from the original model.")
        return self.tokens.index(text)


def read_sentencepiece(path: Path, image_tokens: int = 0) -> Pieces:
    """`image_tokens` ids come before those of the file."""
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    content = read_bytes(path)
    model: Any = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        SentencePieceProcessor(model_proto=content)
        model.ParseFromString(content)
        ggml_model = _GGML_MODELS[model.trainer_spec.model_type]
        if not model.pieces:
            raise ValueError("it has no pieces")
    except Exception as error:  # The two libraries have no common type for a bad file.
        raise CheckpointError(f"{path} is not a BPE or Unigram model of SentencePiece. Download it again.") from error
    if image_tokens:
        images = [model.SentencePiece(piece=f"<image_{n}>", type=TokenType.CONTROL) for n in range(image_tokens)]
        text_pieces = list(model.pieces)
        model.ClearField("pieces")
        model.pieces.extend(images + text_pieces)
    rules = model.normalizer_spec
    settings: dict[str, MetadataValue] = {
        keys.MODEL: ggml_model,
        keys.PRE_TOKENIZER: "default",
        keys.ADD_SPACE_PREFIX: bool(rules.add_dummy_prefix),
        keys.REMOVE_EXTRA_SPACES: bool(rules.remove_extra_whitespaces),
        keys.SENTENCEPIECE: np.frombuffer(model.SerializeToString(), np.uint8),
    }
    # SentencePiece finds its user-defined pieces inside a stretch of text, so they must not part it as ours do.
    types = [
        TokenType.NORMAL if piece.type == TokenType.USER_DEFINED else TokenType(piece.type) for piece in model.pieces
    ]
    return Pieces(path, [piece.piece for piece in model.pieces], types, settings, [p.score for p in model.pieces])


def read_tiktoken(path: Path, pre_tokenizer: str) -> Pieces:
    try:
        lines = (line.split() for line in read_bytes(path).removeprefix(b"\xef\xbb\xbf").splitlines() if line.strip())
        ranks = {_visible(base64.b64decode(token, validate=True)): int(rank) for token, rank in lines}
    except ValueError:
        raise CheckpointError(f"{path} is not a tiktoken vocabulary. Download it again.") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or not all(_visible(bytes([n])) in ranks for n in range(256)):
        raise CheckpointError(f"{path} lacks some of its tokens. Download it again.")
    tokens = sorted(ranks, key=ranks.__getitem__)
    merges = [" ".join(halves) for token in tokens if len(halves := _last_merge(token, ranks)) == 2]
    settings: dict[str, MetadataValue] = {keys.MODEL: "gpt2", keys.PRE_TOKENIZER: pre_tokenizer, keys.MERGES: merges}
    return Pieces(path, tokens, [TokenType.NORMAL] * len(tokens), settings)


def _visible(token: bytes) -> str:
    return token.decode("latin-1").translate(_VISIBLE)


def _last_merge(token: str, ranks: dict[str, int]) -> list[str]:
    """tiktoken lists no merges. Wherever a token forms, it forms from the two parts that it reaches by itself."""
    parts, never = list(token), len(ranks)
    while len(parts) > 2:
        found = [ranks.get(left + right, never) for left, right in pairwise(parts)]
        if (best := min(found)) == never:
            break
        place = found.index(best)
        parts[place : place + 2] = [parts[place] + parts[place + 1]]
    return parts
