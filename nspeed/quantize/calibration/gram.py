"""Sums of squares and products over many rows, on threads. The number of threads changes no bit."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed import _native
from nspeed.formats.source import Floats, Tensor
from nspeed.formats.weights.codes import ceil_div
from nspeed.formats.weights.transforms import InputTransform
from nspeed.utils.system import chosen_isa
from nspeed.utils.threads import map_in_threads, run_in_threads

_BLOCK = _native.PRODUCT_BLOCK
# Where the sums of a block lie within this, none overflowed in f32, and only negligible terms vanished.
_SAFE_SUMS = (1e-25, 1e37)


def row_squares(x: Floats, threads: int = 1) -> NDArray[np.float64]:
    """The squared norm of each row."""

    def of_block(start: int) -> NDArray[Any]:
        rows = x[start : start + _BLOCK]
        return _in_range(np.einsum("ij,ij->i", rows, rows), lambda: np.square(rows, dtype=np.float64).sum(axis=1))

    return np.concatenate([np.empty(0), *map_in_threads(of_block, range(0, len(x), _BLOCK), threads)])


def column_squares(x: Floats | Tensor, factors: Floats | None = None, threads: int = 1) -> NDArray[np.float64]:
    """The squared norm of each column, with each row times its factor. NaN or infinity in a column shows in its sum."""
    isa, (count, width) = chosen_isa(), x.shape

    def of_block(start: int) -> NDArray[Any]:
        stop = min(start + _BLOCK, count)
        rows = x.rows(start, stop) if isinstance(x, Tensor) else x[start:stop]
        each = np.ones(len(rows), np.float32) if factors is None else factors[start:stop]
        sums = np.zeros(width, np.float32)
        _native.add_squares(isa, rows, each, sums)
        return _in_range(sums, lambda: np.square(rows * each[:, None].astype(np.float64)).sum(axis=0))

    return sum(map_in_threads(of_block, range(0, count, _BLOCK), threads), np.zeros(width))


def _in_range(sums: Floats, in_float64: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    return sums if _SAFE_SUMS[0] < sums.max() < _SAFE_SUMS[1] else in_float64()


def gram_matrix(
    x: Floats,
    factors: Floats | None = None,
    transform: InputTransform | None = None,
    weight: float = 1,
    threads: int = 1,
) -> Floats:
    """weight * Y^T Y, where row t of Y is transform.inputs(factors[t] * x[t]). `x` may be some columns of an array.

    Y is rounded to int8, with a scale for each column in each block of 256 rows. The result is the Gram matrix of those
    rounded values, so it is symmetric and positive semidefinite. The noise has about 0.04% of each column's variance.
    """
    transform = transform or InputTransform()
    assert transform.order is None
    tokens, width = x.shape
    if not tokens:
        return np.zeros((width, width), np.float32)
    if x.strides[1] != x.itemsize:
        x = np.ascontiguousarray(x)
    rounded = _native.ByteMatrix(chosen_isa(), tokens, width)

    def round_block(index: int) -> None:
        rows = slice(index * _BLOCK, (index + 1) * _BLOCK)
        rounded.set(index, x[rows], None if factors is None else factors[rows], transform.scales, transform.hadamard)

    run_in_threads(round_block, range(ceil_div(tokens, _BLOCK)), threads)
    gram = np.empty((width, width), np.float32)
    tiles = [(i, j) for i in range(ceil_div(width, _BLOCK)) for j in range(i + 1)]
    run_in_threads(lambda tile: rounded.gram_tile(tile[0], tile[1], weight, gram), tiles, threads)
    return gram


def add_diagonal(gram: Floats, diagonal: NDArray[Any], transform: InputTransform | None) -> None:
    """Adds T diag(diagonal) T^T, where T is the transform: what that diagonal of the inputs before it comes to."""
    transform = transform or InputTransform()
    assert transform.order is None
    scaled = diagonal.astype(np.float64) * (1 if transform.scales is None else np.square(transform.scales))
    size = transform.hadamard
    if not size:
        gram[np.diag_indices_from(gram)] += scaled
        return
    # Entry (i, j) of H diag(d) H is entry i XOR j of H d, over the root of the size.
    spectra = InputTransform(hadamard=size).inputs(scaled) / np.sqrt(size)
    differing = np.arange(size)[:, None] ^ np.arange(size)
    for start in range(0, len(gram), size):
        gram[start : start + size, start : start + size] += spectra[start + differing]
