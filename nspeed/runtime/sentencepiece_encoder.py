"""Encodes text with a SentencePiece model that the file embeds.

A tokenizer.json cannot say all that such a model does: of merges with equal scores it takes the leftmost, and its
normaliser passes over user-defined pieces. The tokenizer.json still decodes, and names the special tokens.
"""

import json
import re
from itertools import takewhile

import numpy as np
import tokenizers
from sentencepiece import SentencePieceProcessor

from nspeed.formats import tokenizer_keys as keys
from nspeed.formats.metadata import get_str
from nspeed.formats.source import Metadata


class SentencePieceEncoder:
    def __init__(self, metadata: Metadata, backend: tokenizers.Tokenizer) -> None:
        self._processor = SentencePieceProcessor(model_proto=np.asarray(metadata[keys.SENTENCEPIECE]).tobytes())
        listed = json.loads(get_str(metadata, keys.REPLACEMENTS, "[]"))
        self._replacements = [(str(plain), str(marked)) for plain, marked in listed]
        self._added = {token.content: token_id for token_id, token in backend.get_added_tokens_decoder().items()}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        sample = backend.encode("a")
        before, after = (len(list(takewhile(bool, sample.special_tokens_mask[::step]))) for step in (1, -1))
        self._before, self._after = sample.ids[:before], sample.ids[len(sample.ids) - after :]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self._splitter.split(text)):
            ids += [self._added[part]] if index % 2 else self._encode_plain(part)
        return [*self._before, *ids, *self._after] if add_special_tokens else ids

    def _encode_plain(self, text: str) -> list[int]:
        for plain, marked in self._replacements:
            text = text.replace(plain, marked)
        return list(self._processor.encode(text))
