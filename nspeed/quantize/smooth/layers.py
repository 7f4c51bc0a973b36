"""Matrices that are smoothed together, and what an alpha makes of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nspeed.formats.save import check_finite
from nspeed.formats.source import Floats, Tensor
from nspeed.formats.weight_format import InputRange
from nspeed.quantize.calibration.sites import Site

# A channel that the text never uses, or that has no weights, counts as this share of a usual one.
_FLOOR = 0.02
_WIDEST_SCALE = 1e3


@dataclass(frozen=True)
class Layer:
    site: Site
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
