"""GPTQ: rounds one input's weights at a time, with error feedback to the inputs that are still to come.

Write the Hessian as H = U D U^T, with U unit upper triangular. An error e in a row then costs the sum over j of
D[j] (e U)[j]^2. So each weight is rounded after the errors before it, times its column of U, have been added. This form
(Chee et al., 2023) needs one Cholesky factorisation and no inverse. Arrays here are [inputs, rows].
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.source import Bytes, Floats
from nspeed.formats.weights.codes import Codes, Scales, code_values
from nspeed.formats.weights.ggml_blocks import is_ggml_block
from nspeed.formats.weights.weight_format import Tiled
from nspeed.quantize.rtn import nearest_codes, pick_codes
from nspeed.quantize.scales import divisors, in_groups, scales_from_extremes, search_scales

# GPTQ's lazy batch updates, on two levels: errors reach later inputs through one large product per block, a smaller one
# per run, and a vector product within it.
_BLOCK, _RUN = 128, 16
# Enough to hide Python's cost per input, and few enough that a run stays in the L2 cache.
CHUNK_ROWS = 4096
_LEAST_DAMPING = 1e-6
# By the codes' bits: the smallest clipping ratio of a group's range that is worth trying, and how many ratios to try.
_CLIP_RATIOS = {2: (0.4, 8), 3: (0.55, 12), 4: (0.74, 14), 5: (0.82, 10), 6: (0.9, 6)}
_CHUNK_VALUES = 1 << 16


@dataclass(frozen=True)
class HessianFactor:
    """The factored Hessian, with the inputs in the order of their rounding. Those that share a scale stay together."""

    order: NDArray[np.intp]
    borders: list[int]  # Where each span of inputs with one scale begins in that order, and the end.
    lower: Floats  # The transpose of U.
    costs: Floats  # D: what a squared error in each input costs, after error feedback.


def factor_hessian(hessian: Floats, span: int, damping: float, act_order: bool) -> HessianFactor:
    """With act-order, the inputs with the largest Hessian diagonal go first, so most others can make up for them.

    The order is among spans and within each, so the file needs no permutation and scales can follow the updates.
    """
    from scipy.linalg.lapack import spotrf

    diagonal = hessian.diagonal()
    spans = [np.arange(start, min(start + span, len(diagonal))) for start in range(0, len(diagonal), span)]
    if act_order:
        spans = [one[np.argsort(-diagonal[one], kind="stable")] for one in spans]
        spans.sort(key=lambda one: -diagonal[one].mean())
    order = np.concatenate(spans)
    backwards, mean = order[::-1], float(diagonal.mean()) or 1.0
    while True:
        damped = hessian.take(backwards, axis=0).take(backwards, axis=1)
        damped[np.diag_indices_from(damped)] += np.float32(damping * mean)
        cholesky, failed = spotrf(damped.T, lower=False, overwrite_a=True)
        if not failed:
            break
        damping = max(10 * damping, _LEAST_DAMPING)
    pivots = cholesky.diagonal()[::-1].copy()
    lower = np.divide(cholesky[::-1, ::-1], pivots[:, None], order="C")
    borders = [0, *np.cumsum([len(one) for one in spans]).tolist()]
    return HessianFactor(order, borders, lower, pivots**2)


def round_gptq(form: Tiled, matrix: Floats, factor: HessianFactor) -> Codes:
    """The GPTQ loop: span by span, it finds the scales and then rounds each input."""
    loop = _ErrorFeedback(form, matrix, factor)
    scales = {}
    for start, stop in pairwise(factor.borders):
        scales[factor.order[start:stop].min()] = loop.round_span(start, stop)
    # The spans go back into the order of the file.
    found = Scales.stacked([scales[first] for first in sorted(scales)], axis=1)
    return Codes(np.ascontiguousarray(loop.codes[np.argsort(factor.order)].T), **vars(found))


class _ErrorFeedback:
    def __init__(self, form: Tiled, matrix: Floats, factor: HessianFactor) -> None:
        self.form, self.factor = form, factor
        self.values = code_values(form)
        # Each input's row holds its weights until they are rounded, and then their errors.
        self.errors: Floats = matrix.T[factor.order]
        self.codes: Bytes = np.empty(self.errors.shape, np.uint8)
        # The feedback for a block of inputs, from the errors before that block.
        self._ahead = np.empty((0, len(matrix)), np.float32)
        self._ahead_from = 0

    def _feedback(self, start: int, stop: int) -> Floats:
        """What the errors before `start` add to the inputs from there to `stop`."""
        lower = self.factor.lower
        if stop > self._ahead_from + len(self._ahead):
            self._ahead_from = start
            self._ahead = lower[start : max(stop, start + _BLOCK), :start] @ self.errors[:start]
        first = self._ahead_from
        recent: Floats = lower[start:stop, first:start] @ self.errors[first:start]
        recent += self._ahead[start - first : stop - first]
        return recent

    def round_span(self, start: int, stop: int) -> Scales:
        form, lower = self.form, self.factor.lower
        feedback = self._feedback(start, stop)
        # The best unrounded weights, given the errors so far, are what the scales must fit.
        best = self.errors[start:stop] + (np.linalg.inv(lower[start:stop, start:stop]) @ feedback if start else 0)
        inputs = self.factor.order[start:stop]
        in_place = np.argsort(inputs)
        scales = _weighted_scales(form, best[in_place], self.factor.costs[start:stop][in_place])
        scale, offset = (None if one is None else one.T.copy() for one in scales.per_group(form))
        assert scale is not None
        groups = (inputs - inputs.min()) // (form.group or len(inputs))
        for run in range(start, stop, _RUN):
            end = min(run + _RUN, stop)
            wanted = lower[run:end, start:run] @ self.errors[start:run]
            wanted += feedback[run - start : end - start]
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


def _weighted_scales(form: Tiled, weights: Floats, costs: Floats) -> Scales:
    """The scales with the least weighted error, for inputs that share a stored scale.

    `weights` is [inputs, rows], and `costs` has a number per input.
    """
    if is_ggml_block(form) and (form.sub_bits or form.offset != "none" or form.map != "linear"):
        groups = in_groups(form, np.ascontiguousarray(weights.T))
        return search_scales(form, groups, np.broadcast_to(costs.reshape(groups.shape[1:]), groups.shape))
    least, count = _CLIP_RATIOS.get(form.bits, (1.0, 1))
    extremes = np.stack([weights.min(axis=0), weights.max(axis=0)], axis=1)[:, None]
    tried = scales_from_extremes(form, extremes * np.linspace(1, least, count, dtype=np.float32)[:, None])
    if count == 1:
        return tried
    scale, zero = tried.per_group(form)
    step = max(1, _CHUNK_VALUES // len(weights))
    losses = np.empty(scale.shape, np.float32)
    for start in range(0, len(scale), step):
        rows = slice(start, start + step)
        chunk = np.ascontiguousarray(weights[:, rows])
        for ratio in range(count):
            losses[rows, ratio] = _loss(
                form, chunk, costs, scale[rows, ratio], None if zero is None else zero[rows, ratio]
            )
    best = losses.argmin(axis=1)[:, None]
    return Scales(
        np.take_along_axis(tried.scales, best, 1),
        None if tried.offsets is None else np.take_along_axis(tried.offsets, best, 1),
    )


def _loss(form: Tiled, weights: Floats, costs: Floats, scale: Floats, zero: Floats | None) -> Floats:
    steps = weights * (np.float32(1) / divisors(scale))
    if form.map == "linear":
        low = np.float32(-form.bias) if zero is None else -zero
        rounded = np.rint(steps)
        np.maximum(rounded, low, out=rounded)
        steps -= np.minimum(rounded, low + np.float32((1 << form.bits) - 1), out=rounded)
    else:
        steps -= code_values(form).take(nearest_codes(form, steps.copy()))
    steps *= steps
    loss: Floats = (costs @ steps) * np.square(scale)
    return loss
