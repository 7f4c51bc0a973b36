"""SmoothQuant's scales for an alpha, and the search that tries each alpha on the real kernels against floats."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, takewhile

import numpy as np

from nspeed.formats.save import check_finite
from nspeed.formats.source import Floats, Tensor
from nspeed.formats.weights import codes
from nspeed.formats.weights.stored import HeldWeight, Loadable
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import InputRange, Tiled
from nspeed.quantize.calibration import work
from nspeed.quantize.calibration.input_groups import InputGroup
from nspeed.quantize.calibration.session import Session
from nspeed.quantize.calibration.store import Store
from nspeed.quantize.options import QuantizeOptions
from nspeed.quantize.rtn import round_to_nearest

# A channel that the text never uses, or that has no weights, counts as this share of a usual one.
_FLOOR = 0.02
_WIDEST_SCALE = 1e3
# Every alpha of every matrix runs over these, and a mean error needs far fewer tokens than the extremes do.
_SEARCH_TOKENS = 1024
_BLOCK_NAME = re.compile(r".*?\.\d+\.")


@dataclass(frozen=True)
class SmoothingGroup:
    """Matrices that share their input and their alpha."""

    inputs: InputGroup
    tensors: Mapping[str, Tensor]
    extremes: Floats  # [2, inputs]: each channel's least and greatest value.

    @cached_property
    def _weight_peaks(self) -> Floats:
        peaks = np.zeros(self.extremes.shape[1], np.float32)
        for name in self.inputs.names:
            matrix = self.tensors[name].matrix()
            for start, stop in matrix.blocks():
                np.maximum(peaks, np.abs(matrix.rows(start, stop)).max(axis=0), out=peaks)
            check_finite(name, peaks)
        return peaks

    def scales(self, alpha: float | None) -> Floats:
        """What each input is multiplied by, and each column of the weights divided by."""
        if alpha is None:
            return np.ones(self.extremes.shape[1], np.float32)
        wanted = _relative(self._weight_peaks) ** (1 - alpha) / _relative(np.abs(self.extremes).max(axis=0)) ** alpha
        # The scales are rounded to fp16, so that a transform takes half the room.
        scales: Floats = wanted.clip(1 / _WIDEST_SCALE, _WIDEST_SCALE).astype(np.float16).astype(np.float32)
        return scales

    def input_range(self, scales: Floats) -> InputRange:
        low, high = self.extremes * scales
        return float(low.min()), float(high.max())


def _relative(peaks: Floats) -> Floats:
    """Dividing by the median changes no rounding, and keeps the weights' scales within the range of fp16."""
    usual = np.median(peaks[peaks > 0]) if peaks.any() else 1.0
    return np.maximum(peaks.astype(np.float64) / usual, _FLOOR)


def trial_windows(windows: list[list[int]]) -> list[list[int]]:
    """The first windows, which alphas are tried on. At least as many others are left to measure extremes on."""
    ends = accumulate(map(len, windows[: max(0, len(windows) // 2 - 1)]))
    return windows[: 1 + sum(1 for _ in takewhile(lambda end: end < _SEARCH_TOKENS, ends))]


def candidate_alphas(options: QuantizeOptions) -> list[float]:
    """Those closest to the start come first, and so win a tie."""
    steps, start = int((options.alpha_max - options.alpha_min) / options.alpha_step + 1e-6), options.first_alpha
    grid = {round(options.alpha_min + step * options.alpha_step, 6) for step in range(steps + 1)}
    return sorted(grid | {start}, key=lambda alpha: (abs(alpha - start), alpha))


class AlphaSearch:
    def __init__(self, session: Session, floats: Store, formats: Mapping[str, Tiled]) -> None:
        self._runner = replace(session, windows=trial_windows(session.windows)).runner(floats)
        self._meter = session.meter
        self._formats, self._options, self._candidates = formats, session.options, candidate_alphas(session.options)

    def run(self, groups: Sequence[SmoothingGroup]) -> list[float]:
        """The alpha of each group. They come in running order."""
        alphas = []
        for number, group in enumerate(groups):
            self._runner.advance(group.inputs.at)
            if self._options.enable_blockwise_loss:
                losses = self._block_losses(group, [one for one in groups[number:] if _block(one) == _block(group)])
            else:
                losses = self._layer_losses(group)
            best = [self._candidates[index] for index in np.argmin(losses, axis=0)]
            shared = {"min": min(best), "mean": round(sum(best) / len(best), 6), "max": max(best)}
            alphas.append(shared[self._options.shared_criterion])
            weights = sum(math.prod(group.tensors[name].shape) for name in group.inputs.names)
            self._meter.add(len(self._candidates) * weights * work.NEAREST)
        return alphas

    def _layer_losses(self, group: SmoothingGroup) -> list[list[float]]:
        """[alpha][matrix]: the error of that matrix's own output."""
        nodes = [self._node(group, name) for name in group.inputs.names]
        wanted = sorted(set(nodes))
        exact = self._runner.compute(wanted)
        tried = (self._runner.fork(self._rounded(group, alpha)).compute(wanted) for alpha in self._candidates)
        return [[_error(found[node], exact[node]) for node in nodes] for found in tried]

    def _block_losses(self, group: SmoothingGroup, rest: Sequence[SmoothingGroup]) -> list[list[float]]:
        """[alpha][matrix]: the error of the block's output, with its later matrices at the first alpha."""
        nodes = self._runner.graph.nodes
        last = max(self._node(one, name) for one in rest for name in one.inputs.names)
        # A block ends where the weights of the next begin, which is after its last sum with the residual.
        stop = next((index for index in range(last + 1, len(nodes)) if nodes[index].weights), len(nodes))

        def outputs(weights: Mapping[str, Loadable]) -> Floats:
            runner = self._runner.fork(weights)
            runner.advance(stop)
            return np.hstack([rows for index, rows in sorted(runner.values.items()) if index >= group.inputs.at])

        others = {name: held for one in rest for name, held in self._rounded(one, self._options.first_alpha).items()}
        exact = outputs({})
        return [
            [_error(outputs(others | {name: held}), exact) for name, held in self._rounded(group, alpha).items()]
            for alpha in self._candidates
        ]

    def _node(self, group: SmoothingGroup, name: str) -> int:
        nodes = self._runner.graph.nodes
        return next(index for index in range(group.inputs.at, len(nodes)) if name in nodes[index].weights.values())

    def _rounded(self, group: SmoothingGroup, alpha: float) -> dict[str, HeldWeight]:
        scales = group.scales(alpha)
        transform = InputTransform(scales=scales)

        def held(name: str) -> HeldWeight:
            tensor, form = group.tensors[name], self._formats[name]
            matrix = tensor.matrix()
            blocks = (transform.weights(matrix.rows(*run)) for run in matrix.blocks(codes.PANEL_ROWS))
            data = np.concatenate([codes.pack(form, round_to_nearest(form, rows)) for rows in blocks]).reshape(-1)
            return HeldWeight(tensor.shape, form, lambda: data, tensor.read, transform, group.input_range(scales))

        with np.errstate(over="ignore"):
            return {name: held(name) for name in group.inputs.names}


def _block(group: SmoothingGroup) -> str:
    name = group.inputs.names[0]
    return match[0] if (match := _BLOCK_NAME.match(name)) else name


def _error(found: Floats, exact: Floats) -> float:
    """Each token's squared error counts relative to its own size, or one outlier token would decide alone."""
    errors, sizes = (np.einsum("ij,ij->i", rows, rows, dtype=np.float64) for rows in (found - exact, exact))
    error = float(np.divide(errors, sizes, out=np.zeros_like(errors), where=sizes > 0).mean())
    return error if np.isfinite(error) else np.inf
