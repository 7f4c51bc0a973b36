"""GPTQ: round one input's weights at a time, and let the inputs still to come make up for the error.

With the inputs' second moments H = U D UT and U unit upper triangular, an error e in a row costs the sum over j of
D[j] (e U)[j]^2. So each weight is rounded after the errors before it, times its column of U, have been added. This form
(Chee et al., 2023) needs one Cholesky factorisation and no inverse. Arrays here are [inputs, rows].
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.source import Bytes, Floats
from nspeed.formats.weights.codes import Codes, code_values
from nspeed.formats.weights.weight_format import Tiled
from nspeed.quantize.rounding import pick_codes, weighted_scales
from nspeed.quantize.scales import Scales

# Errors reach later inputs through one large product per block, a smaller one per run, and a vector product within it.
_BLOCK, _RUN = 128, 16
# Enough to hide Python's cost per input, and few enough that a run stays in the L2 cache.
CHUNK_ROWS = 4096
_LEAST_DAMPING = 1e-6


@dataclass(frozen=True)
class HessianFactor:
    """Inputs in the order of their rounding. Those that share a stored scale stay together."""

    order: NDArray[np.intp]
    borders: list[int]  # Where each span of inputs with one scale begins in that order, and the end.
    lower: Floats  # UT
    costs: Floats  # D


def plan_feedback(moments: Floats, span: int, damping: float, act_order: bool) -> HessianFactor:
    """With `act_order`, the strongest inputs go first, so that the most others can make up for them.

    The order is among spans and within each, so the file needs no permutation and scales can follow the updates.
    """
    from scipy.linalg.lapack import spotrf

    energy = moments.diagonal()
    spans = [np.arange(start, min(start + span, len(energy))) for start in range(0, len(energy), span)]
    if act_order:
        spans = [one[np.argsort(-energy[one], kind="stable")] for one in spans]
        spans.sort(key=lambda one: -energy[one].mean())
    order = np.concatenate(spans)
    backwards, mean = order[::-1], float(energy.mean()) or 1.0
    while True:
        damped = moments.take(backwards, axis=0).take(backwards, axis=1)
        damped[np.diag_indices_from(damped)] += np.float32(damping * mean)
        factor, failed = spotrf(damped.T, lower=False, overwrite_a=True)
        if not failed:
            break
        damping = max(10 * damping, _LEAST_DAMPING)
    pivots = factor.diagonal()[::-1].copy()
    lower = np.divide(factor[::-1, ::-1], pivots[:, None], order="C")
    borders = [0, *np.cumsum([len(one) for one in spans]).tolist()]
    return HessianFactor(order, borders, lower, pivots**2)


def round_with_feedback(form: Tiled, matrix: Floats, feedback: HessianFactor) -> Codes:
    rounding = _Rounding(form, matrix, feedback)
    scales = {}
    for start, stop in pairwise(feedback.borders):
        scales[feedback.order[start:stop].min()] = rounding.span(start, stop)
    found = [scales[first] for first in sorted(scales)]

    def joined(part: str) -> Any:
        parts = [getattr(one, part) for one in found]
        return None if parts[0] is None else np.concatenate(parts, axis=1)

    codes = np.ascontiguousarray(rounding.codes[np.argsort(feedback.order)].T)
    return Codes(codes, joined("scales"), joined("offsets"), joined("factors"))


class _Rounding:
    def __init__(self, form: Tiled, matrix: Floats, feedback: HessianFactor) -> None:
        self.form, self.feedback = form, feedback
        self.values = code_values(form)
        # Each input's row holds its weights until they are rounded, and then their errors.
        self.errors: Floats = matrix.T[feedback.order]
        self.codes: Bytes = np.empty(self.errors.shape, np.uint8)
        self._pushed = np.empty((0, len(matrix)), np.float32)
        self._pushed_from = 0

    def pushes(self, start: int, stop: int) -> Floats:
        """What the errors before `start` add to the inputs from there to `stop`."""
        lower = self.feedback.lower
        if stop > self._pushed_from + len(self._pushed):
            self._pushed_from = start
            self._pushed = lower[start : max(stop, start + _BLOCK), :start] @ self.errors[:start]
        first = self._pushed_from
        recent: Floats = lower[start:stop, first:start] @ self.errors[first:start]
        recent += self._pushed[start - first : stop - first]
        return recent

    def span(self, start: int, stop: int) -> Scales:
        form, lower = self.form, self.feedback.lower
        pushed = self.pushes(start, stop)
        # The best unrounded weights, given the errors so far, are what the scales must fit.
        best = self.errors[start:stop] + (np.linalg.inv(lower[start:stop, start:stop]) @ pushed if start else 0)
        inputs = self.feedback.order[start:stop]
        in_place = np.argsort(inputs)
        scales = weighted_scales(form, best[in_place], self.feedback.costs[start:stop][in_place])
        scale, offset = (None if one is None else one.T.copy() for one in scales.per_group(form))
        assert scale is not None
        groups = (inputs - inputs.min()) // (form.group or len(inputs))
        for run in range(start, stop, _RUN):
            end = min(run + _RUN, stop)
            wanted = lower[run:end, start:run] @ self.errors[start:run]
            wanted += pushed[run - start : end - start]
            wanted += self.errors[run:end]
            for at in range(run, end):
                group = groups[at - start]
                values = wanted[at - run] + lower[at, run:at] @ self.errors[run:at]
                self._round(at, values, scale[group], None if offset is None else offset[group])
        return scales

    def _round(self, at: int, wanted: Floats, scale: Floats, offset: Floats | None) -> None:
        codes = self.codes[at] = pick_codes(self.form, wanted, scale, offset)
        values = self.values.take(codes)
        if offset is not None and self.form.offset == "zero_point":
            values += np.float32(self.form.bias) - offset
        values *= scale
        if offset is not None and self.form.offset == "float":
            values += offset
        self.errors[at] -= values
