"""ggml's block types whose codes come from a grid: IQ1 to IQ3, and Q1_0, which has only signs.

Each function takes [rows, blocks, bytes] apart. The grids themselves come from the gguf package.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.source import Bytes
from nspeed.formats.weights.codes import Scales
from nspeed.formats.weights.grids import Points, as_words
from nspeed.formats.weights.weight_format import Grid, LoadedFormat

_NEGATIVE = 8  # The top bit of a code.
# Seven signs are stored, and the eighth makes the number of negative ones even.
_EIGHT_SIGNS = np.array([seven | seven.bit_count() % 2 << 7 for seven in range(128)], np.uint8)


def _fields(numbers: NDArray[Any], width: int, count: int, dtype: type = np.uint8) -> NDArray[Any]:
    """The lowest `count` fields of each number, one after another along the last axis."""
    fields: NDArray[Any] = np.empty((*numbers.shape, count), dtype)
    for index in range(count):
        fields[..., index] = numbers >> index * width & (1 << width) - 1
    return fields.reshape(*numbers.shape[:-1], -1)


def _first_number(blocks: Bytes) -> NDArray[Any]:
    return blocks[..., :2].view(np.uint16)[..., 0]


def _points(scales: NDArray[Any], factors: NDArray[Any], indices: NDArray[Any], signs: Bytes | None = None) -> Points:
    rows = len(scales)
    return Points(
        Scales(np.array(scales).view(np.float16), None, factors.astype(np.uint8)[:, :, None]),
        indices.reshape(rows, -1),
        None if signs is None else signs.reshape(rows, -1),
    )


def _with_signs_and_factors(blocks: Bytes, indices: Bytes, words: NDArray[Any]) -> Points:
    """A word has four times seven signs, and then their group's factor."""
    return _points(_first_number(blocks), words >> 28, indices, _EIGHT_SIGNS.take(_fields(words, 7, 4)))


def _iq1_s(blocks: Bytes) -> Points:
    high = blocks[..., 34:].view(np.uint16)
    shifts = np.repeat(high >> 15 << 11, 4, axis=-1)
    return _points(
        _first_number(blocks), high >> 12 & 7, blocks[..., 2:34] | _fields(high, 3, 4, np.uint16) << 8 | shifts
    )


def _iq1_m(blocks: Bytes) -> Points:
    words = blocks[..., 48:].view(np.uint16)
    scales = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=-1)
    return _points(scales, _fields(words, 3, 4), blocks[..., :32] | _fields(blocks[..., 32:48], 4, 2, np.uint16) << 8)


def _iq2_xxs(blocks: Bytes) -> Points:
    words = blocks[..., 2:].view(np.uint32)
    return _with_signs_and_factors(blocks, np.ascontiguousarray(words[..., ::2]).view(np.uint8), words[..., 1::2])


def _iq2_xs(blocks: Bytes) -> Points:
    words = blocks[..., 2:66].view(np.uint16)
    return _points(_first_number(blocks), _fields(blocks[..., 66:], 4, 2), words & 511, _EIGHT_SIGNS.take(words >> 9))


def _iq2_s(blocks: Bytes) -> Points:
    indices = blocks[..., 2:34] | _fields(blocks[..., 66:74], 2, 4, np.uint16) << 8
    return _points(_first_number(blocks), _fields(blocks[..., 74:], 4, 2), indices, blocks[..., 34:66])


def _iq3_xxs(blocks: Bytes) -> Points:
    return _with_signs_and_factors(blocks, blocks[..., 2:66], blocks[..., 66:].view(np.uint32))


def _iq3_s(blocks: Bytes) -> Points:
    high = np.unpackbits(blocks[..., 66:74], axis=-1, bitorder="little").astype(np.uint16)
    factors = _fields(blocks[..., 106:], 4, 2)
    return _points(_first_number(blocks), factors, blocks[..., 2:66] | high << 8, blocks[..., 74:106])


def _q1_0(blocks: Bytes) -> Points:
    scales = Scales(np.array(_first_number(blocks)).view(np.float16))
    return Points(scales, None, ~blocks[..., 2:].reshape(len(blocks), -1))


@dataclass(frozen=True)
class _GridType:
    read: Callable[[Bytes], Points]
    group: int
    index_bits: int = 0
    step: float = 1  # A group's scale is its block's, times this, times its factor and a half.
    magnify: float = 1  # It brings the values to the smallest whole numbers.
    is_shifted: bool = False  # In place of signs, the top bit of an index says whether 1/8 is added or taken off.
    is_expanded: bool = False  # Its codes are hardly larger than its indices, and faster.


GRID_TYPES: Mapping[str, _GridType] = {
    "IQ1_S": _GridType(_iq1_s, 32, 12, step=2, magnify=8, is_shifted=True),
    "IQ1_M": _GridType(_iq1_m, 16, 12, step=2, magnify=8, is_shifted=True),
    "IQ2_XXS": _GridType(_iq2_xxs, 32, 8, step=0.25),
    "IQ2_XS": _GridType(_iq2_xs, 16, 12, step=0.25),
    "IQ2_S": _GridType(_iq2_s, 16, 12, step=0.25),
    "IQ3_XXS": _GridType(_iq3_xxs, 32, 16, step=0.5, magnify=0.5),
    "IQ3_S": _GridType(_iq3_s, 32, 16, step=2, is_expanded=True),
    "Q1_0": _GridType(_q1_0, 128),
}


def _table(low: NDArray[Any], high: NDArray[Any]) -> tuple[float, ...]:
    return tuple(float(value) for half in (low, high) for value in np.pad(half, (0, _NEGATIVE - len(half))))


@functools.cache
def describe(name: str) -> tuple[LoadedFormat, Grid]:
    kind = GRID_TYPES[name]
    if not kind.index_bits:
        grid = Grid(np.empty(0, np.uint32), 0, is_signed=True)
        return LoadedFormat(name, 4, kind.group, "table", table=_table(np.ones(1), -np.ones(1)), held_grid=grid), grid
    import gguf  # It is slow to import, and most files do without it.

    source = getattr(gguf.quants, name)
    source.init_grid()
    levels, codes = np.unique(source.grid, return_inverse=True)
    codes = codes.reshape(source.grid_shape)
    if kind.is_shifted:
        codes, halves = np.concatenate([codes, codes | _NEGATIVE]), (levels + source.delta, levels - source.delta)
    else:
        halves = levels, -levels
    points = as_words(codes)
    if kind.index_bits == 12:
        points = np.pad(points, (0, 4096 - len(points)))
    grid = Grid(points, kind.index_bits, is_signed=not kind.is_shifted)
    form = LoadedFormat(
        name,
        4,
        kind.group,
        "table",
        table=_table(*(half * kind.magnify for half in halves)),
        sub_bits=4,
        factors="halves",
        sub_step=kind.step / kind.magnify,
        held_grid=None if kind.is_expanded else grid,
    )
    return form, grid
