"""GPTQ: rounds one input's weights at a time, with error feedback to the inputs that are still to come.

Write the Hessian as H = U D U^T, with U unit upper triangular. An error e in a row then costs the sum over j of
D[j] (e U)[j]^2. So each weight is rounded after the errors before it, times its column of U, have been added. This form
(Chee et al., 2023) needs one Cholesky factorisation and no inverse. The loop is in native/quantizer/rounding.cpp. It
holds squares of 256 on U's diagonal as floats, and the rest as int8.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from nspeed import _native
from nspeed.formats.source import Floats
from nspeed.formats.weights.codes import Codes, ceil_div
from nspeed.formats.weights.weight_format import Tiled
from nspeed.quantize.encoder import Feedback, encode, rows_at_once
from nspeed.quantize.lapack import cholesky_in_place, without_blas_threads
from nspeed.utils.system import chosen_isa
from nspeed.utils.threads import map_in_threads

_BLOCK = _native.PRODUCT_BLOCK
_LEAST_DAMPING = 1e-6
# Their mean over a span of 512 inputs or more is within a few percent.
_PROBES = 8


@dataclass(frozen=True)
class HessianFactor:
    """The factored Hessian, with the inputs in the order of their rounding. Those that share a scale stay together."""

    order: NDArray[np.intp]
    costs: Floats  # D: what a squared error in each input costs, after error feedback.
    feedback: Feedback


@dataclass(frozen=True)
class _Factored:
    """One block of a Hessian, with U in the parts that native/quantizer/rounding.h describes."""

    order: NDArray[np.intp]
    pivots: Floats
    spreads: Floats
    lower: Floats
    upper: list[_native.ByteMatrix | None]


def factor_hessian(
    hessian: Floats | Sequence[Floats], span: int, damping: float, act_order: bool, threads: int = 1
) -> HessianFactor:
    """A block-diagonal Hessian is given as its blocks, of which all but the last are a multiple of 256 wide.

    With act-order, the inputs with the largest Hessian diagonal go first, so most others can make up for them. The
    order is among the spans of a block and within each, so the file needs no permutation and scales can follow the
    updates.
    """
    blocks, isa = [hessian] if isinstance(hessian, np.ndarray) else hessian, chosen_isa()
    if any(len(block) % _BLOCK for block in blocks[:-1]):
        raise ValueError(f"the blocks of a Hessian, but for the last, must be a multiple of {_BLOCK} wide")
    mean = float(np.concatenate([block.diagonal() for block in blocks]).mean()) or 1.0

    def factored(block: Floats) -> _Factored:
        order = _act_order(block.diagonal(), span) if act_order else np.arange(len(block))
        return _split(isa, _reversed_cholesky(block, order, damping, mean), order, span)

    with without_blas_threads():
        parts = list(map_in_threads(factored, blocks, min(threads, len(blocks))))
    firsts = accumulate(map(len, blocks), initial=0)
    order = np.concatenate([part.order + first for part, first in zip(parts, firsts, strict=False)])
    pivots, spreads = np.concatenate([part.pivots for part in parts]), np.concatenate([part.spreads for part in parts])
    relative, starts = np.square(pivots / pivots.max()).clip(1e-20), np.arange(0, len(order), span)
    widening = np.add.reduceat(relative * spreads, starts) / np.add.reduceat(relative, starts)
    lower, upper = np.concatenate([part.lower for part in parts]), [above for part in parts for above in part.upper]
    native = _native.Feedback(order.tolist(), relative, widening.astype(np.float32), lower.reshape(-1), upper)
    return HessianFactor(order, pivots**2, Feedback(native, isa, relative[np.argsort(order)]))


def round_gptq(form: Tiled, matrix: Floats, factor: HessianFactor, threads: int = 1) -> Codes:
    """The GPTQ loop: span by span, it finds the scales and then rounds each input. The threads change no bit."""
    step = rows_at_once(form)
    runs = (matrix[start : start + step] for start in range(0, len(matrix), step))
    return Codes.stacked(list(map_in_threads(lambda rows: encode(form, rows, factor.feedback), runs, threads)))


def _act_order(diagonal: Floats, span: int) -> NDArray[np.intp]:
    """A short span stays last, so that no span straddles two squares of U."""
    spans = [np.arange(start, min(start + span, len(diagonal))) for start in range(0, len(diagonal), span)]
    spans = [one[np.argsort(-diagonal[one], kind="stable")] for one in spans]
    return np.concatenate(sorted(spans, key=lambda one: (len(one) < span, -diagonal[one].mean())))


def _reversed_cholesky(hessian: Floats, order: NDArray[np.intp], damping: float, mean: float) -> Floats:
    """The lower Cholesky factor for the inputs from last to first. What lies above its diagonal has no meaning."""
    backwards = order[::-1].copy()
    damped = np.zeros(hessian.shape, np.float32)
    while True:
        for row, source in enumerate(backwards):
            hessian[source].take(backwards[: row + 1], out=damped[row, : row + 1], mode="wrap")
        damped[np.diag_indices_from(damped)] += np.float32(damping * mean)
        if cholesky_in_place(damped):
            return damped
        damping = max(10 * damping, _LEAST_DAMPING)


def _split(isa: str, cholesky: Floats, order: NDArray[np.intp], span: int) -> _Factored:
    width, unscaled = len(order), cholesky[::-1, ::-1]  # U, with each column times its pivot.
    pivots = unscaled.diagonal().copy()
    lower = np.zeros((ceil_div(width, _BLOCK) * _BLOCK, _BLOCK), np.float32)

    def of_columns(start: int) -> _native.ByteMatrix | None:
        inputs, count = slice(start, start + _BLOCK), min(_BLOCK, width - start)
        lower[start : start + count, :count] = np.triu(unscaled[inputs, inputs] / pivots[inputs]).T
        if not start:
            return None
        above = _native.ByteMatrix(isa, start, count)
        for index, first in enumerate(range(0, start, _BLOCK)):
            above.set(index, unscaled[first : first + _BLOCK, inputs].copy(), scales=np.reciprocal(pivots[inputs]))
        return above

    upper = [of_columns(start) for start in range(0, width, _BLOCK)]
    spreads = _spread_within_spans(lower[:width], span) if span <= _BLOCK else _spread_in_all(cholesky)
    return _Factored(order, pivots, spreads, lower, upper)


def _spread_within_spans(lower: Floats, span: int) -> Floats:
    """The variance that feedback within its span adds to each weight, in units of a rounding error's.

    Independent rounding errors r move the weights by (I - U^-T) r.
    """
    from scipy.linalg.lapack import strtri

    spreads = []
    for start in range(0, len(lower), span):
        rows = lower[start : start + span, start % _BLOCK :]
        inverse = strtri(rows[:, : len(rows)], lower=True, unitdiag=True)[0]
        spreads.append(np.einsum("ij,ij->i", inverse, inverse) - 1)
    return np.concatenate(spreads)


def _spread_in_all(cholesky: Floats) -> Floats:
    """The same for all the feedback, since wide spans get their scales before any. It is sampled with random errors."""
    from scipy.linalg.blas import strsm

    errors = np.random.default_rng(0).standard_normal((len(cholesky), _PROBES), np.float32)
    moves = errors - strsm(1.0, cholesky.T, errors * cholesky.diagonal()[:, None])
    spreads: Floats = np.square(moves).mean(axis=1)[::-1]
    return spreads
