"""Encodes text with a SentencePiece model that the file embeds.

A tokenizer.json cannot say all that such a model does: of merges with equal scores it takes the leftmost, and its
normaliser passes over user-defined pieces. The tokenizer.json still decodes, and names the special tokens.
"""

import re
from itertools import takewhile

import numpy as np
import tokenizers
from sentencepiece import SentencePieceProcessor

from nspeed.formats import tokenizer_keys as keys
from nspeed.formats.json_keys import get_json
from nspeed.formats.source import Metadata
from nspeed.runtime.tokenizer_limits import check_limit, check_steps

MOST_BYTES = 1 << 25
MOST_ADDED_CHARACTERS = 1 << 18  # They become one regular expression.


class SentencePieceEncoder:
    def __init__(self, metadata: Metadata, backend: tokenizers.Tokenizer) -> None:
        model = np.asarray(metadata[keys.SENTENCEPIECE])
        check_limit(model.nbytes, MOST_BYTES, "bytes of a SentencePiece model")
        self._processor = SentencePieceProcessor(model_proto=model.tobytes())
        self._replacements = [(str(plain), str(marked)) for plain, marked in get_json(metadata, keys.REPLACEMENTS, [])]
        check_steps(
            [
                {"type": "Replace", "pattern": {"String": plain}, "content": marked}
                for plain, marked in self._replacements
            ]
        )
        self._added = {token.content: token_id for token_id, token in backend.get_added_tokens_decoder().items()}
        check_limit(sum(map(len, self._added)), MOST_ADDED_CHARACTERS, "characters in all its added tokens")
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
