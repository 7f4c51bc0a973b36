"""The embedded tokenizer.json behind checks, so that neither bad input nor a damaged file escapes as a Rust error."""

import operator
import re
import secrets
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby, takewhile
from typing import NamedTuple

import numpy as np
import tokenizers

from nspeed.errors import InputError, ModelFileError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_bool, get_str
from nspeed.formats.source import Metadata
from nspeed.runtime.tokenizer.limits import MOST_IDS, check_document, check_limit
from nspeed.utils.validation import failing_as

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CONVERT_AGAIN = "Convert the checkpoint again."
_CANNOT_ENCODE = "The model's tokenizer cannot encode this text"
_SURROGATE = re.compile("[\ud800-\udfff]")

# What transformers' clean_up_tokenization_spaces closes up, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_UNFINISHED_SPACED = "".join({character for text in _SPACED for character in text[:-1]})


class AddedSpan(NamedTuple):
    id: int
    start: int
    end: int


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
        self.splits_special_tokens = get_bool(metadata, keys.SPLIT_SPECIAL_TOKENS, False)
        self._backend.encode_special_tokens = self.splits_special_tokens
        self.added_tokens: dict[int, tokenizers.AddedToken] = self._backend.get_added_tokens_decoder()
        self._special_ids = frozenset(token_id for token_id, token in self.added_tokens.items() if token.special)
        self._cleans_up = get_bool(metadata, keys.CLEAN_UP_SPACES, False)
        self._metadata = metadata
        self._sentencepiece = None
        if np.size(metadata.get(keys.SENTENCEPIECE, ())):
            from nspeed.runtime.tokenizer.sentencepiece_encoder import SentencePieceEncoder  # Few files have one.

            with failing_as(ModelFileError, "The model's SentencePiece model cannot be loaded", _CONVERT_AGAIN):
                self._sentencepiece = SentencePieceEncoder(metadata, self.added_tokens)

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
        with failing_as(InputError, _CANNOT_ENCODE):
            if self._sentencepiece:
                before, after = self.frame if add_special_tokens else ([], [])
                return [*before, *self._sentencepiece.encode(text), *after]
            # Unlike `encode`, the batch call releases the GIL and skips the offsets.
            (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids, such as BOS, that `add_special_tokens` puts before and after a text."""
        with failing_as(InputError, _CANNOT_ENCODE):
            sample = self._backend.encode("a")
        before, after = (len(list(takewhile(bool, sample.special_tokens_mask[::step]))) for step in (1, -1))
        return sample.ids[:before], sample.ids[max(before, len(sample.ids) - after) :]

    def find_added(self, text: str) -> list[AddedSpan]:
        """Where `text` spells added tokens. A span leaves out the spaces that its token swallows."""
        with failing_as(InputError, _CANNOT_ENCODE):
            (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        spans = []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if (token := self.added_tokens.get(token_id)) and (at := text.find(token.content, start, end)) >= 0:
                spans.append(AddedSpan(token_id, at, at + len(token.content)))
        return spans

    def encode_between(self, texts: Sequence[str], tokens: Sequence[int], as_text: frozenset[int]) -> list[int]:
        """The ids of `texts` with one of the added `tokens` between each two. No text yields an id of `as_text`."""
        with failing_as(InputError, _CANNOT_ENCODE):
            if self._sentencepiece:
                encoded = [self._sentencepiece.encode(text, as_text) for text in texts]
            else:
                encoded = self._encode_apart(texts, tokens, as_text)
            ids: list[int] = []
            for text, found, token in zip(texts, encoded, [*tokens, None], strict=True):
                for one in found:
                    # A Unigram or SentencePiece model has such tokens among its own pieces too.
                    is_spelled = one in as_text and self.added_tokens[one].content in text
                    ids += self._letters(self.added_tokens[one].content) if is_spelled else [one]
                ids += [] if token is None else [token]
        return ids

    def _encode_apart(self, texts: Sequence[str], tokens: Sequence[int], as_text: frozenset[int]) -> list[list[int]]:
        """The ids of each text. Those depend on the tokens around it, which go by names that no text can guess."""
        suffix = secrets.token_hex(8)
        twin = tokenizers.Tokenizer(self._backend.model)  # It shares the vocabulary.
        twin.normalizer, twin.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        twin.encode_special_tokens = self.splits_special_tokens
        names = {i: token.content + suffix * (i in as_text) for i, token in self.added_tokens.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
        twin.add_tokens(
            [
                tokenizers.AddedToken(names[i], **{flag: getattr(token, flag) for flag in flags})
                for i, token in self.added_tokens.items()
            ]
        )
        original = {twin.token_to_id(name): i for i, name in names.items()}
        whole = texts[0] + "".join(names[token] + text for token, text in zip(tokens, texts[1:], strict=True))
        encoded: list[list[int]] = [[]]
        (encoding,) = twin.encode_batch([whole], add_special_tokens=False)
        for one, piece in zip(encoding.ids, encoding.tokens, strict=True):
            if suffix in piece:
                encoded.append([])
            else:  # The twin numbers the added tokens anew.
                encoded[-1].append(one if twin.model.token_to_id(piece) == one else original.get(one, one))
        return encoded

    def _letters(self, text: str) -> list[int]:
        return [token.id for letter in text for token in self._backend.model.tokenize(letter)]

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

    def id_of(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def _check_spare(self, token_id: int) -> None:
        tokens = self._metadata.get(keys.TOKENS)
        rows = len(tokens) if isinstance(tokens, list) else 0
        if not 0 <= token_id < rows:
            size = max(rows, self._backend.get_vocab_size())
            raise InputError(f"Token id {token_id} is outside the vocabulary, which runs from 0 to {size - 1}.")

    def raw_text(self, ids: list[int]) -> str:
        """The text, before `clean_up`, of ids that came from `with_text`."""
        with failing_as(ModelFileError, "The model's tokenizer cannot decode", _CONVERT_AGAIN):
            if self._added_words.keys().isdisjoint(ids):
                return str(self._backend.decode(ids, skip_special_tokens=False))
            return "".join(
                "".join(map(self._added_words.__getitem__, run))
                if is_word
                else self._backend.decode(list(run), skip_special_tokens=False)
                for is_word, run in groupby(ids, self._added_words.__contains__)
            )

    @cached_property
    def _added_words(self) -> dict[int, str]:
        """Added tokens are plain text, but a byte-level decoder takes their letters, such as \u00f6, for bytes."""
        decoder, model = self._backend.decoder, self._backend.model
        if decoder is None or decoder.decode(["\u00c3\u00b6"]) != "\u00f6":
            return {}

        def is_piece(token_id: int, text: str) -> bool:
            """Whether merges lead to it too, so that it does stand for bytes."""
            halves = (text[:cut] for cut in range(1, len(text)))
            return model.token_to_id(text) == token_id and (
                len(text) == 1 or any(None not in map(model.token_to_id, (one, text[len(one) :])) for one in halves)
            )

        words = {i: token.content for i, token in self.added_tokens.items()}
        return {i: text for i, text in words.items() if decoder.decode([text]) != text and not is_piece(i, text)}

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
