"""Small whole numbers that are packed into words, low bits first."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.source import Bytes
from nspeed.formats.tiles import ceil_div


def dense_words(count: int, bits: int) -> int:
    return ceil_div(count * bits, 32)


def padded_words(count: int, bits: int) -> int:
    return ceil_div(count, 32 // bits)


def unpack_dense(words: NDArray[Any], bits: int, count: int) -> Bytes:
    """The first `count` fields of each row. A field may begin in one word and end in the next."""
    data = np.ascontiguousarray(words).view(np.uint8)
    # Eight fields fill `bits` bytes, so each of the eight lies alike in every such run.
    runs = np.pad(data, ((0, 0), (0, -data.shape[1] % bits))).reshape(len(data), -1, bits)
    fields = np.empty((*runs.shape[:2], 8), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        field = runs[..., byte] >> shift
        if shift + bits > 8:
            field |= runs[..., byte + 1] << (8 - shift)
        fields[..., index] = field & ((1 << bits) - 1)
    return fields.reshape(len(data), -1)[:, :count]


def unpack_padded(words: NDArray[Any], bits: int, count: int) -> Bytes:
    """The same where each 32-bit word holds only whole fields."""
    fields = words.view(np.uint32)[..., None] >> np.arange(0, 33 - bits, bits, dtype=np.uint32)
    return (fields & ((1 << bits) - 1)).astype(np.uint8).reshape(len(words), -1)[:, :count]
