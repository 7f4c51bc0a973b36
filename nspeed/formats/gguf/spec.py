"""What the reader and the writer agree on: GGUF's constants, ggml's tensor types, and the tensors of a file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nspeed import limits

F32 = 0
F16 = 1
I8 = 24
BF16 = 30


@dataclass(frozen=True)
class GgmlType:
    id: int
    name: str
    block_values: int
    block_bytes: int

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """The size of a tensor whose rows are whole blocks."""
        return math.prod(shape) // self.block_values * self.block_bytes


# The gguf package has this table too, but importing it would delay the first token. The gaps are ids that ggml has
# withdrawn, and Q8_1, which it uses only for activations.
GGML_TYPES: Mapping[int, GgmlType] = {
    kind.id: kind
    for kind in (
        GgmlType(F32, "F32", 1, 4),
        GgmlType(F16, "F16", 1, 2),
        GgmlType(2, "Q4_0", 32, 18),
        GgmlType(3, "Q4_1", 32, 20),
        GgmlType(6, "Q5_0", 32, 22),
        GgmlType(7, "Q5_1", 32, 24),
        GgmlType(8, "Q8_0", 32, 34),
        GgmlType(10, "Q2_K", 256, 84),
        GgmlType(11, "Q3_K", 256, 110),
        GgmlType(12, "Q4_K", 256, 144),
        GgmlType(13, "Q5_K", 256, 176),
        GgmlType(14, "Q6_K", 256, 210),
        GgmlType(15, "Q8_K", 256, 292),
        GgmlType(16, "IQ2_XXS", 256, 66),
        GgmlType(17, "IQ2_XS", 256, 74),
        GgmlType(18, "IQ3_XXS", 256, 98),
        GgmlType(19, "IQ1_S", 256, 50),
        GgmlType(20, "IQ4_NL", 32, 18),
        GgmlType(21, "IQ3_S", 256, 110),
        GgmlType(22, "IQ2_S", 256, 82),
        GgmlType(23, "IQ4_XS", 256, 136),
        GgmlType(I8, "I8", 1, 1),
        GgmlType(25, "I16", 1, 2),
        GgmlType(26, "I32", 1, 4),
        GgmlType(27, "I64", 1, 8),
        GgmlType(28, "F64", 1, 8),
        GgmlType(29, "IQ1_M", 256, 56),
        GgmlType(BF16, "BF16", 1, 2),
        GgmlType(34, "TQ1_0", 256, 54),
        GgmlType(35, "TQ2_0", 256, 66),
        GgmlType(39, "MXFP4", 32, 17),
        GgmlType(40, "NVFP4", 64, 36),
        GgmlType(41, "Q1_0", 128, 18),
        GgmlType(42, "Q2_0", 64, 18),
        GgmlType(43, "F8_E4M3", 1, 1),
    )
}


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
