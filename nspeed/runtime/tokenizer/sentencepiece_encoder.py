"""Encodes text with a SentencePiece model that the file embeds.

A tokenizer.json cannot say all that such a model does: of merges with equal scores it takes the leftmost, and its
normaliser passes over user-defined pieces. The tokenizer.json still decodes, and names the special tokens.
"""

import re
from collections.abc import Container, Mapping

import numpy as np
import tokenizers
from sentencepiece import SentencePieceProcessor

from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_json
from nspeed.formats.source import Metadata
from nspeed.runtime.tokenizer.limits import check_limit, check_stages

MOST_BYTES = 1 << 25
MOST_ADDED_CHARACTERS = 1 << 18  # They become one regular expression.


class SentencePieceEncoder:
    def __init__(self, metadata: Metadata, added: Mapping[int, tokenizers.AddedToken]) -> None:
        model = np.asarray(metadata[keys.SENTENCEPIECE])
        check_limit(model.nbytes, MOST_BYTES, "bytes of a SentencePiece model")
        self._processor = SentencePieceProcessor(model_proto=model.tobytes())
        self._replacements = [(str(plain), str(marked)) for plain, marked in get_json(metadata, keys.REPLACEMENTS, [])]
        check_stages(
            [
                {"type": "Replace", "pattern": {"String": plain}, "content": marked}
                for plain, marked in self._replacements
            ]
        )
        self._added = {token.content: token_id for token_id, token in added.items()}
        check_limit(sum(map(len, self._added)), MOST_ADDED_CHARACTERS, "characters in all its added tokens")
        longest_first = sorted(self._added, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, text: str, as_text: Container[int] = ()) -> list[int]:
        """The added tokens `as_text` are not looked for."""
        ids: list[int] = []
        start = 0
        for found in self._splitter.finditer(text):
            if (token_id := self._added[found[0]]) not in as_text:
                ids += [*self._encode_plain(text[start : found.start()]), token_id]
                start = found.end()
        return ids + self._encode_plain(text[start:])

    def _encode_plain(self, text: str) -> list[int]:
        for plain, marked in self._replacements:
            text = text.replace(plain, marked)
        return list(self._processor.encode(text))
