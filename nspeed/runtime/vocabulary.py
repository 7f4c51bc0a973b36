"""The embedded tokenizer.json behind checks, so that neither bad input nor a damaged file escapes as a Rust error."""

import operator
import re
from collections.abc import Iterable

import numpy as np
import tokenizers

from nspeed.errors import InputError, ModelFileError
from nspeed.formats import tokenizer_keys as keys
from nspeed.formats.metadata import get_bool, get_str
from nspeed.formats.source import Metadata
from nspeed.runtime.library_errors import failing_as
from nspeed.runtime.tokenizer_limits import MOST_IDS, check_document, check_limit

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CONVERT_AGAIN = "Convert the checkpoint again."
_SURROGATE = re.compile("[\ud800-\udfff]")

# What transformers' clean_up_tokenization_spaces closes up, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_UNFINISHED_SPACED = "".join({character for text in _SPACED for character in text[:-1]})


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        text = get_str(metadata, keys.TOKENIZER_JSON, None)
        if text is None:
            raise ModelFileError(
                "The model file has no tokenizer.json in it, so another tool must have written it. "
                "Convert the checkpoint with ns-convert."
            )
        with failing_as(ModelFileError, "The model's tokenizer cannot be loaded", _CONVERT_AGAIN):
            check_document(text)
            self._backend = tokenizers.Tokenizer.from_str(text)
        # A tokenizer.json keeps whatever its last training run used, and would cut or pad prompts in silence.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = get_bool(metadata, keys.SPLIT_SPECIAL_TOKENS, False)
        added = self._backend.get_added_tokens_decoder()
        self._special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._cleans_up = get_bool(metadata, keys.CLEAN_UP_SPACES, False)
        self._metadata = metadata
        self._sentencepiece = None
        if np.size(metadata.get(keys.SENTENCEPIECE, ())):
            from nspeed.runtime.sentencepiece_encoder import SentencePieceEncoder  # Few files have one.

            with failing_as(ModelFileError, "The model's SentencePiece model cannot be loaded", _CONVERT_AGAIN):
                self._sentencepiece = SentencePieceEncoder(metadata, self._backend)

    def to_json(self) -> str:
        # The library walks through every id up to the highest, and whoever reads the result makes a table of them.
        check_limit(max(self._backend.get_vocab().values(), default=0), MOST_IDS, "token ids")
        return str(self._backend.to_str())

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"The text to encode must be a string, not {type(text).__name__}.")
        if found := _SURROGATE.search(text):
            raise InputError(
                f"The text is not valid Unicode: character {found.start() + 1} is the lone surrogate "
                f"U+{ord(found.group()):04X}. Check that its source is UTF-8."
            )
        with failing_as(InputError, "The model's tokenizer cannot encode this text"):
            if self._sentencepiece:
                return self._sentencepiece.encode(text, add_special_tokens)
            # Unlike `encode`, the batch call releases the GIL and skips the offsets.
            (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def with_text(self, ids: Iterable[int], skip_special_tokens: bool) -> list[int]:
        """Check the ids and keep those that have text. Embeddings often have spare rows, whose ids have none."""
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise InputError(f"Token ids must be a list of whole numbers, not {type(ids).__name__}.")
        kept = []
        for token_id in map(_whole_number, ids):
            if not 0 <= token_id < 2**32 or self._backend.id_to_token(token_id) is None:
                self._check_spare(token_id)
            elif not (skip_special_tokens and token_id in self._special_ids):
                kept.append(token_id)
        return kept

    def _check_spare(self, token_id: int) -> None:
        tokens = self._metadata.get(keys.TOKENS)
        rows = len(tokens) if isinstance(tokens, list) else 0
        if not 0 <= token_id < rows:
            size = max(rows, self._backend.get_vocab_size())
            raise InputError(f"Token id {token_id} is outside the vocabulary, which runs from 0 to {size - 1}.")

    def raw_text(self, ids: list[int]) -> str:
        """The text, before `clean_up`, of ids that came from `with_text`."""
        with failing_as(ModelFileError, "The model's tokenizer cannot decode", _CONVERT_AGAIN):
            return str(self._backend.decode(ids, skip_special_tokens=False))

    def is_byte(self, token_id: int) -> bool:
        """Whether this is one of the tokens with which a SentencePiece model spells out an unknown character."""
        return _BYTE_TOKEN.fullmatch(self._backend.id_to_token(token_id) or "") is not None

    def clean_up(self, text: str) -> str:
        if self._cleans_up:
            for spaced in _SPACED:
                text = text.replace(spaced, spaced.strip())
        return text

    def settled_length(self, text: str) -> int:
        """How much of `text` is cleaned up in the same way whatever follows it."""
        return len(text.rstrip(_UNFINISHED_SPACED) if self._cleans_up else text)


def _whole_number(value: int) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise InputError(f"A token id must be a whole number, not {value!r:.60}.")
