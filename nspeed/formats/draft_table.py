"""The metadata key of the n-gram table from which speculative decoding guesses."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from nspeed.formats.gguf.metadata import damaged_key
from nspeed.formats.source import Metadata

DRAFT_TABLE_KEY = "nspeed.draft_table"
ANY_TOKEN = -1
ROW_BYTES = 16
MOST_ROWS = 1 << 16

# The token before the last or ANY_TOKEN, and the last -> the likeliest next token, and its chance in percent.
DraftTable: TypeAlias = Mapping[tuple[int, int], tuple[int, int]]


def draft_table_metadata(table: DraftTable) -> Metadata:
    rows = [(*context, *guess) for context, guess in sorted(table.items())]
    return {DRAFT_TABLE_KEY: np.array(rows, np.int32).ravel()} if rows else {}


def read_draft_table(metadata: Metadata, known_tokens: int) -> DraftTable:
    """Empty for a file that has none."""
    if (numbers := metadata.get(DRAFT_TABLE_KEY)) is None:
        return {}
    if not isinstance(numbers, np.ndarray) or numbers.dtype != np.int32 or numbers.size % 4:
        raise damaged_key(DRAFT_TABLE_KEY)
    rows, least, stop = numbers.reshape(-1, 4), (ANY_TOKEN, 0, 0, 1), (known_tokens, known_tokens, known_tokens, 100)
    if len(rows) > MOST_ROWS or (rows < least).any() or (rows >= stop).any():
        raise damaged_key(DRAFT_TABLE_KEY)
    before, last, following, percent = rows.T.tolist()
    return dict(zip(zip(before, last, strict=True), zip(following, percent, strict=True), strict=True))
