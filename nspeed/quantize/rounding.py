"""Round to nearest: picks each group's scale from its extremes, then each value's closest code."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.codes import Codes, code_values
from nspeed.formats.source import Bytes, Floats
from nspeed.formats.weight_format import Tiled, numpy_type


_FLOAT16_MAX = 65504.0


def largest_scale(form: Tiled) -> float:
    """The largest scale that its type holds, and that leaves every decoded value finite."""
    reach = float(1 << form.bits) if form.map == "linear" else _reach(form)
    return _FLOAT16_MAX if form.scale == "f16" else 2.0 ** (127 - math.ceil(math.log2(reach)))


def _reach(form: Tiled) -> float:
    values = code_values(form)
    return float(values[np.isfinite(values)].max())


def _stored_scales(form: Tiled, wanted: Floats) -> NDArray[Any]:
    """Scales as the file holds them. Where their type is coarse they round up, so that no value is cut off."""
    dtype = numpy_type(form.scale)
    size = np.abs(wanted)
    if form.scale == "e8m0":
        size = np.exp2(np.ceil(np.log2(np.maximum(size, np.float32(2.0**-126)))))
    elif form.scale == "f16":
        subnormal = np.ceil(np.minimum(size, np.float32(2.0**-14)) * np.float32(2.0**24)) * np.float32(2.0**-24)
        size = np.where(size < 2.0**-14, subnormal, size)
    stored: NDArray[Any] = np.copysign(np.minimum(size, np.float32(largest_scale(form))), wanted).astype(dtype)
    return stored


def _wanted_scales(form: Tiled, low: Floats, high: Floats) -> NDArray[Any]:
    if form.map != "linear":
        return np.maximum(high, np.abs(low)) / np.float32(_reach(form))
    if form.offset == "zero_point":
        steps = np.float32((1 << form.bits) - 1)
        return high / steps + np.abs(low) / steps
    half = np.float32(form.bias)
    if form.scale == "e8m0":  # It has no sign.
        return np.where(high / (half - 1) > -low / half, high / (half - 1), np.abs(low) / half)
    # The extreme goes to the lowest code, which has no positive twin; the scale's sign takes it there.
    return np.where(high > -low, high, low) / -half


def nearest_codes(form: Tiled, steps: Floats, zero: Floats | None = None) -> Bytes:
    """The closest code to each value, which is given in units of its scale. `steps` is overwritten."""
    if form.map == "linear":
        np.rint(steps, out=steps)
        steps += np.float32(form.bias) if zero is None else zero
        return np.clip(steps, 0, (1 << form.bits) - 1, out=steps).astype(np.uint8)
    if form.map != "table":
        return np.clip(steps, -_reach(form), _reach(form), out=steps).astype(numpy_type(form.map)).view(np.uint8)
    values, codes = np.unique(code_values(form), return_index=True)
    rank = np.zeros(steps.shape, np.uint8)
    for border in (values[:-1] + values[1:]) / 2:
        rank += steps > border
    nearest: Bytes = codes.astype(np.uint8)[rank]
    return nearest


def round_to_nearest(form: Tiled, matrix: Floats) -> Codes:
    rows, columns = matrix.shape
    span = min(form.scale_span(columns), columns)
    padded = np.pad(matrix, ((0, 0), (0, -columns % span))) if columns % span else matrix
    groups = padded.reshape(rows, -1, span)
    # The range takes in zero, so padding changes nothing and zero stays exact.
    low, high = groups.min(axis=2, initial=0), groups.max(axis=2, initial=0)
    scales = _stored_scales(form, _wanted_scales(form, low, high))
    divisors = scales.astype(np.float32)
    divisors[divisors == 0] = np.inf
    zero = np.clip(np.rint(-low / divisors), 0, (1 << form.bits) - 1) if form.offset == "zero_point" else None
    codes = nearest_codes(form, groups / divisors[:, :, None], None if zero is None else zero[:, :, None])
    return Codes(codes.reshape(rows, -1)[:, :columns], scales, None if zero is None else zero.astype(np.uint8))
