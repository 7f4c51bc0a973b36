"""What the reader and the writer agree on: GGUF's constants, and the tensors that a file can hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nspeed import limits
from nspeed.formats.ggml_types import GgmlType

MAGIC = b"GGUF"
VERSION = 3
OLDEST_VERSION = 2  # Version 1 had 32-bit counts.
ALIGNMENT_KEY = "general.alignment"

STRING = 8
ARRAY = 9
NUMBER_TYPES: Mapping[int, np.dtype[Any]] = {
    0: np.dtype("u1"),
    1: np.dtype("i1"),
    2: np.dtype("<u2"),
    3: np.dtype("<i2"),
    4: np.dtype("<u4"),
    5: np.dtype("<i4"),
    6: np.dtype("<f4"),
    7: np.dtype("?"),
    10: np.dtype("<u8"),
    11: np.dtype("<i8"),
    12: np.dtype("<f8"),
}

# Some vocabularies hold tokens that are not UTF-8. This error handler carries their bytes through a read and a write.
TEXT_ERRORS = "surrogateescape"


@dataclass(frozen=True)
class TensorInfo:
    """`shape` is in NumPy's order and counts values. `offset` is from the start of the file."""

    name: str
    shape: tuple[int, ...]
    ggml_type: int
    offset: int
    nbytes: int


def aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def shape_problem(shape: tuple[int, ...], kind: GgmlType) -> str | None:
    """Why a file cannot hold such a tensor, in words that follow its name."""
    if not 1 <= len(shape) <= limits.MAX_DIMENSIONS:
        return f"has {len(shape)} dimensions, not 1 to {limits.MAX_DIMENSIONS}"
    if not all(0 < size <= limits.MAX_AXIS for size in shape) or kind.nbytes(shape) > limits.MAX_TENSOR_BYTES:
        return f"has the impossible shape {list(shape)}"
    if shape[-1] % kind.block_values:
        return f"has rows of {shape[-1]} values, and {kind.name} needs a multiple of {kind.block_values}"
    return None
