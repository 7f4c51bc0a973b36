"""`alpha="auto"`: tries each alpha on the real kernels, and measures how far the result is from the float model's."""

import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, takewhile

import numpy as np

from nspeed.formats.save import check_finite
from nspeed.formats.source import Floats, Progress, Tensor
from nspeed.formats.weights import tiles
from nspeed.formats.weights.stored import Loadable
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import InputRange, Tiled
from nspeed.quantize.calibration.input_groups import InputGroup
from nspeed.quantize.calibration.runner import LayerwiseRunner, Subgraph
from nspeed.quantize.calibration.session import Session
from nspeed.quantize.calibration.store import HeldWeight, Store
from nspeed.quantize.rounding import round_to_nearest
from nspeed.quantize.smoothquant.options import Search

# A channel that the text never uses, or that has no weights, counts as this share of a usual one.
_FLOOR = 0.02
_WIDEST_SCALE = 1e3


@dataclass(frozen=True)
class SmoothingGroup:
    site: InputGroup
    tensors: Mapping[str, Tensor]
    extremes: Floats  # [2, inputs]: each channel's least and greatest value.

    @cached_property
    def _weight_peaks(self) -> Floats:
        peaks = np.zeros(self.extremes.shape[1], np.float32)
        for name in self.site.names:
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
        # Numbers that 16 bits hold, so that a transform takes half the room.
        scales: Floats = wanted.clip(1 / _WIDEST_SCALE, _WIDEST_SCALE).astype(np.float16).astype(np.float32)
        return scales

    def input_range(self, scales: Floats) -> InputRange:
        low, high = self.extremes * scales
        return float(low.min()), float(high.max())


def _relative(peaks: Floats) -> Floats:
    """A common factor changes no rounding, and without it the weights' scales stay within the reach of fp16."""
    usual = np.median(peaks[peaks > 0]) if peaks.any() else 1.0
    return np.maximum(peaks.astype(np.float64) / usual, _FLOOR)


# Every alpha of every matrix runs over these, and a mean error needs far fewer tokens than the extremes do.
_SEARCH_TOKENS = 1024
_BLOCK_NAME = re.compile(r".*?\.\d+\.")


def trial_windows(windows: list[list[int]]) -> list[list[int]]:
    """The first ones, which alphas are tried on. At least as many others are left to measure extremes on."""
    ends = accumulate(map(len, windows[: max(0, len(windows) // 2 - 1)]))
    return windows[: 1 + sum(1 for _ in takewhile(lambda end: end < _SEARCH_TOKENS, ends))]


class AlphaSearch:
    def __init__(self, session: Session, floats: Store, formats: Mapping[str, Tiled], search: Search) -> None:
        self._walk = replace(session, windows=trial_windows(session.windows)).walk(floats)
        self._formats, self._search = formats, search

    def run(self, layers: Sequence[SmoothingGroup], progress: Progress) -> list[float]:
        """The alpha of each layer. They come in running order."""
        alphas = []
        for number, layer in enumerate(layers):
            self._walk.advance(layer.site.at)
            if self._search.enable_blockwise_loss:
                losses = self._block_losses(layer, [one for one in layers[number:] if _block(one) == _block(layer)])
            else:
                losses = self._layer_losses(layer)
            best = np.argmin(losses, axis=0)
            alphas.append(self._search.shared([self._search.candidates[index] for index in best]))
            progress(number + 1, len(layers))
        return alphas

    def _layer_losses(self, layer: SmoothingGroup) -> list[list[float]]:
        """[alpha][matrix]: the error of that matrix's own output."""
        walk, nodes = self._walk, [self._node(layer, name) for name in layer.site.names]
        windows = [walk.route.tokens_at(layer.site.at, window) for window in walk.windows]

        def outputs(weights: Mapping[str, Loadable]) -> dict[int, Floats]:
            wanted = sorted(set(nodes))
            segment = Subgraph(walk.route.nodes, walk.route.widths, walk.values, wanted, weights, walk.threads)
            return segment.run(windows, walk.values)

        exact, losses = outputs(walk.weights), []
        for alpha in self._search.candidates:
            found = outputs(self._over_floats(self._rounded(layer, alpha)))
            losses.append([_error(found[node], exact[node]) for node in nodes])
        return losses

    def _block_losses(self, layer: SmoothingGroup, rest: Sequence[SmoothingGroup]) -> list[list[float]]:
        """[alpha][matrix]: the error of the block's output, while its other matrices from here on have the start."""
        nodes = self._walk.route.nodes
        last = max(self._node(one, name) for one in rest for name in one.site.names)
        # A block ends where the weights of the next begin, which is after its last sum with the residual.
        stop = next((index for index in range(last + 1, len(nodes)) if nodes[index].weights), len(nodes))

        def outputs(weights: Mapping[str, Loadable]) -> Floats:
            walk: LayerwiseRunner = self._walk.fork(weights)
            walk.advance(stop)
            return np.hstack([rows for index, rows in sorted(walk.values.items()) if index >= layer.site.at])

        others = {name: held for one in rest for name, held in self._rounded(one, self._search.init_alpha).items()}
        exact = outputs(self._walk.weights)
        return [
            [
                _error(outputs(self._over_floats(others | {name: held})), exact)
                for name, held in self._rounded(layer, alpha).items()
            ]
            for alpha in self._search.candidates
        ]

    def _node(self, layer: SmoothingGroup, name: str) -> int:
        nodes = self._walk.route.nodes
        return next(index for index in range(layer.site.at, len(nodes)) if name in nodes[index].weights.values())

    def _over_floats(self, rounded: Mapping[str, Loadable]) -> Mapping[str, Loadable]:
        return ChainMap(rounded, self._walk.weights)  # type: ignore[arg-type]  # It is only read.

    def _rounded(self, layer: SmoothingGroup, alpha: float) -> dict[str, HeldWeight]:
        scales = layer.scales(alpha)
        transform = InputTransform(scales=scales)

        def held(name: str) -> HeldWeight:
            tensor, form = layer.tensors[name], self._formats[name]
            matrix = tensor.matrix()
            blocks = (transform.weights(matrix.rows(*run)) for run in matrix.blocks(tiles.PANEL_ROWS))
            data = np.concatenate([tiles.pack(form, round_to_nearest(form, rows)) for rows in blocks]).reshape(-1)
            return HeldWeight(tensor.shape, form, lambda: data, tensor.read, transform, layer.input_range(scales))

        with np.errstate(over="ignore"):
            return {name: held(name) for name in layer.site.names}


def _block(layer: SmoothingGroup) -> str:
    name = layer.site.names[0]
    return match[0] if (match := _BLOCK_NAME.match(name)) else name


def _error(found: Floats, exact: Floats) -> float:
    """Each token's squared error counts relative to its own size, or the huge first token would decide alone."""
    errors, sizes = (np.einsum("ij,ij->i", rows, rows, dtype=np.float64) for rows in (found - exact, exact))
    error = float(np.divide(errors, sizes, out=np.zeros_like(errors), where=sizes > 0).mean())
    return error if np.isfinite(error) else np.inf
