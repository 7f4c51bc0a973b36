"""Rounds a whole matrix or stack in runs of rows, each of which one thread reads, transforms and rounds."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from nspeed.formats.source import Floats, Tensor
from nspeed.formats.weights.codes import PANEL_ROWS, Codes
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import Tiled
from nspeed.quantize.encoder import rows_at_once
from nspeed.quantize.gptq import HessianFactor, round_gptq
from nspeed.quantize.rtn import round_to_nearest
from nspeed.utils.threads import map_in_threads


def transformed(matrix: Tensor, transform: InputTransform | None) -> Tensor:
    """The matrix to store, which is computed anew for each read."""
    if transform is None:
        return matrix
    return Tensor(matrix.shape, lambda start, stop: transform.weights(matrix.rows(start, stop)))


def round_matrix(
    form: Tiled, matrix: Tensor, factor_of: Callable[[int], HessianFactor] | None, parts: int, threads: int
) -> Iterator[Codes]:
    """The codes, in runs of rows. Without `factor_of` they are the nearest ones.

    A stack has `parts` of equal size, each with its own Hessian. `factor_of` is asked for those in order, on the
    caller's thread. A trellis's panel that has rows of two parts gets no error feedback, since it has no one Hessian.
    """
    rows, step = matrix.shape[0], rows_at_once(form)
    each, multiple = rows // parts if factor_of else rows, PANEL_ROWS if form.map == "trellis" else 1
    borders = {
        border for first in range(0, rows, each) for border in (first - first % multiple, first + -first % multiple)
    }

    def runs() -> Iterator[tuple[int, int, HessianFactor | None]]:
        for first, last in pairwise([*sorted(border for border in borders if border < rows), rows]):
            factor = factor_of(first // each) if factor_of and first // each == (last - 1) // each else None
            for start in range(first, last, step):
                yield start, min(start + step, last), factor

    def codes(run: tuple[int, int, HessianFactor | None]) -> Codes:
        start, stop, factor = run
        with np.errstate(over="ignore"):
            weights: Floats = matrix.rows(start, stop)
            return round_gptq(form, weights, factor) if factor else round_to_nearest(form, weights)

    return map_in_threads(codes, runs(), threads)
