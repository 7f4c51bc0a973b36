"""A quantized matrix with one byte per code, and what its numbers mean. This decoder is the kernels' reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.source import Bytes, Floats
from nspeed.formats.weights.weight_format import Tiled, numpy_type


@dataclass(frozen=True)
class Codes:
    """Every array has one row per output."""

    codes: Bytes  # [rows, columns]
    scales: NDArray[Any]  # [rows, spans], in the format's scale type
    offsets: NDArray[Any] | None = None  # [rows, spans]: zero points as bytes, or floats in the scale type
    factors: Bytes | None = None  # [rows, spans, 1 or 2, groups per span]: for the scale, then for the offset

    def rows(self, run: slice) -> "Codes":
        offsets, factors = (None if part is None else part[run] for part in (self.offsets, self.factors))
        return Codes(self.codes[run], self.scales[run], offsets, factors)

    @staticmethod
    def stacked(runs: Sequence["Codes"]) -> "Codes":
        parts = zip(*(vars(run).values() for run in runs), strict=True)
        return Codes(*(None if part[0] is None else np.concatenate(part) for part in parts))  # type: ignore[arg-type]


def code_values(form: Tiled) -> Floats:
    """What each code stands for, before its scale."""
    codes = np.arange(1 << form.bits, dtype=np.uint8)
    if form.map == "linear":
        return codes.astype(np.float32) - np.float32(form.bias)
    if form.map == "table":
        return np.array(form.table, np.float32)
    return codes.view(numpy_type(form.map)).astype(np.float32)


def decode(form: Tiled, parts: Codes) -> Floats:
    rows, columns = parts.codes.shape
    scales = parts.scales.astype(np.float32)
    offsets = None if parts.offsets is None else parts.offsets.astype(np.float32)
    if parts.factors is not None:
        factors = parts.factors.astype(np.float32)
        scales = (scales[:, :, None] * (factors[:, :, 0] - np.float32(form.sub_bias))).reshape(rows, -1)
        if offsets is not None:
            offsets = (offsets[:, :, None] * factors[:, :, 1]).reshape(rows, -1)

    def per_input(per_group: Floats) -> Floats:
        return np.repeat(per_group, min(form.group or columns, columns), axis=1)[:, :columns]

    values = code_values(form)[parts.codes]
    if offsets is None:
        return values * per_input(scales)
    if form.offset == "zero_point":
        return (values + (np.float32(form.bias) - per_input(offsets))) * per_input(scales)
    return values * per_input(scales) + per_input(offsets)
