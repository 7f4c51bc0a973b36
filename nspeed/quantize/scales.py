"""A matrix's scales, apart from its codes, and the rule that takes them from each group's extremes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.codes import code_values
from nspeed.formats.source import Bytes, Floats
from nspeed.formats.weight_format import Tiled, numpy_type

_FLOAT16_MAX = 65504.0


@dataclass(frozen=True)
class Scales:
    """What `Codes` holds besides its codes, as the file stores it."""

    scales: NDArray[Any]
    offsets: NDArray[Any] | None = None
    factors: Bytes | None = None

    def per_group(self, form: Tiled) -> tuple[Floats, Floats | None]:
        """Each group's scale, and its zero point or offset: [rows, groups]."""
        scales = self.scales.astype(np.float32)
        offsets = None if self.offsets is None else self.offsets.astype(np.float32)
        if self.factors is None:
            return scales, offsets
        factors = self.factors.astype(np.float32)
        if offsets is not None:
            offsets = (offsets[:, :, None] * factors[:, :, 1]).reshape(len(scales), -1)
        return (scales[:, :, None] * (factors[:, :, 0] - form.sub_bias)).reshape(len(scales), -1), offsets


def reach(form: Tiled) -> float:
    """The largest value of a code."""
    values = code_values(form)
    return float(values[np.isfinite(values)].max())


def largest_scale(form: Tiled) -> float:
    """The largest scale that its type holds, and that leaves every decoded value finite."""
    top = float(1 << form.bits) if form.map == "linear" else reach(form)
    return _FLOAT16_MAX if form.scale == "f16" else 2.0 ** (127 - math.ceil(math.log2(top)))


def stored_scales(form: Tiled, wanted: Floats) -> NDArray[Any]:
    """Scales as the file holds them. Where their type is coarse they round up, so that no value is cut off."""
    size = np.minimum(np.abs(wanted), np.float32(largest_scale(form)))
    if form.scale == "e8m0":
        fraction, exponent = np.frexp(np.maximum(size, np.float32(2.0**-126)))
        size = np.ldexp(np.float32(1), exponent - (fraction == 0.5))
    elif form.scale == "f16":
        subnormal = np.ceil(np.minimum(size, np.float32(2.0**-14)) * np.float32(2.0**24)) * np.float32(2.0**-24)
        size = np.where(size < 2.0**-14, subnormal, size)
    stored: NDArray[Any] = np.copysign(size, wanted).astype(numpy_type(form.scale))
    return stored


def scales_from_extremes(form: Tiled, groups: Floats) -> Scales:
    # The range takes in zero, so padding changes nothing and zero stays exact.
    low, high = groups.min(axis=2, initial=0), groups.max(axis=2, initial=0)
    scales = stored_scales(form, _wanted_scales(form, low, high))
    if form.offset == "none":
        return Scales(scales)
    zero = np.rint(-low / divisors(scales.astype(np.float32)))
    return Scales(scales, np.clip(zero, 0, (1 << form.bits) - 1).astype(np.uint8))


def divisors(scales: Floats) -> Floats:
    """What to divide by: under a scale of zero, every value comes out as zero."""
    return np.where(scales == 0, np.float32(np.inf), scales)


def _wanted_scales(form: Tiled, low: Floats, high: Floats) -> NDArray[Any]:
    if form.map != "linear":
        return np.maximum(np.abs(high), np.abs(low)) / np.float32(reach(form))
    if form.offset == "zero_point":
        steps = np.float32((1 << form.bits) - 1)
        return high / steps + np.abs(low) / steps
    half = np.float32(form.bias)
    if form.scale == "e8m0":  # It has no sign.
        return np.where(high / (half - 1) > -low / half, high / (half - 1), np.abs(low) / half)
    # The extreme goes to the lowest code, which has no positive twin; the scale's sign takes it there.
    return np.where(high > -low, high, low) / -half
