"""Tokenizes a long text a part at a time. A tokenizer takes some 100 bytes for each character that it is given."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeAlias

Encode: TypeAlias = Callable[[str], list[int]]

# All in characters.
PART = 32768
_MARGIN = 256  # Far more than a token. At the edge of a word, text further off than this does not change the ids.
_SEARCHED = 2048

_WORD_EDGE = re.compile(r"\b")
_TRIES = 16


def encoded_parts(pieces: Iterable[str], encode: Encode) -> Iterator[list[int]]:
    """Lists that join to the ids of the whole text. `encode` must add no special token at the end."""
    # Each part begins with the end of the last, whose ids are skipped: tokenizers treat the start of a text apart.
    held: list[str] = []
    length, skipped, enough = 0, 0, PART
    for piece in pieces:
        held.append(piece)
        length += len(piece)
        if length < enough:
            continue
        text = "".join(held)
        if seam := _seam(text, encode):
            cut, overlap = seam
            yield encode(text[:cut])[skipped:]
            text, skipped = text[cut - _MARGIN :], overlap
        held, length, enough = [text], len(text), max(PART, 2 * len(text))
    yield encode("".join(held))[skipped:]


def _seam(text: str, encode: Encode) -> tuple[int, int] | None:
    """A place near the end where what follows changes no earlier id, and the number of ids in the margin before it."""
    for edge in islice(_WORD_EDGE.finditer(text, len(text) - _SEARCHED), _TRIES):
        cut = edge.start()
        if cut + _MARGIN > len(text):
            break
        before = encode(text[cut - _MARGIN : cut])
        if encode(text[cut - _MARGIN : cut + _MARGIN])[: len(before)] == before:
            return cut, len(before)
    return None
