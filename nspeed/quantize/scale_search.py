"""Scales for ggml's types: round each group at several widths, refit each by least squares, keep the best.

Arrays here are [values of a group, groups], so that a sum over each group is a few additions of long vectors.
"""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.codes import code_values
from nspeed.formats.source import Floats
from nspeed.formats.weight_format import SUPER_GROUP, Tiled
from nspeed.quantize.scales import Scales, divisors, stored_scales

Array: TypeAlias = NDArray[Any]
Snap: TypeAlias = Callable[[Array], Array]  # Values in units of their scale -> the closest that a code has.

# The search makes about a hundred passes over a few arrays of this size, so they should stay in the L2 cache.
_CHUNK_VALUES = 1 << 16
# Beyond what any f16 scale reaches, and far below where a difference would overflow.
_LIMIT = 1e12
_SMALLEST_SCALE = 2.0**-24
_TINY = np.float32(1e-30)


def search_scales(form: Tiled, groups: Floats, costs: Floats | None = None) -> Scales:
    """`costs` says how much each value's error counts, if calibration has measured that."""
    rows = len(groups)
    weights = repeat(None) if costs is None else _chunks(costs)
    found = [_search(form, *chunk) for chunk in zip(_chunks(groups), weights, strict=False)]
    scales = np.concatenate([one.scales for one in found]).reshape(rows, -1)
    offsets = [one.offsets for one in found if one.offsets is not None]
    factors = [one.factors for one in found if one.factors is not None]
    return Scales(
        scales,
        np.concatenate(offsets).reshape(scales.shape) if offsets else None,
        np.concatenate(factors).reshape(*scales.shape, *factors[0].shape[1:]) if factors else None,
    )


def _chunks(groups: Floats) -> Iterator[Array]:
    flat = groups.reshape(-1, groups.shape[2])
    step = _CHUNK_VALUES // groups.shape[2]
    for start in range(0, len(flat), step):
        chunk = flat[start : start + step].T.copy()
        yield np.clip(chunk, -_LIMIT, _LIMIT, out=chunk)


def _search(form: Tiled, values: Array, costs: Array | None) -> Scales:
    low, high = values.min(axis=0), values.max(axis=0)
    if form.offset == "none":
        extreme = np.where(high > -low, high, low)
        units = values / divisors(extreme)
        scale = _fit_scale(form, units, _importance(units) if costs is None else costs) * extreme
        if not form.sub_bits:
            # IQ4_NL has no code for zero, so a group that is smaller than any scale would grow.
            return Scales(stored_scales(form, np.where(np.abs(extreme) < _SMALLEST_SCALE / 2, np.float32(0), scale)))
        shared, factors = _two_levels(form, scale, -form.sub_bias)
        return Scales(shared, None, _factor_bytes(form, factors, form.sub_bias)[:, None])
    low = np.minimum(low, 0)  # The offsets of a block share one sign.
    span = divisors(high - low)
    weights = _importance(values / divisors(np.maximum(high, -low))) if costs is None else costs
    scale, offset = _fit_scale_and_offset(form, (values - low) / span, weights)
    scale, offset = scale * (high - low), np.minimum(offset * (high - low) + low, 0)
    if not form.sub_bits:
        return Scales(stored_scales(form, scale), stored_scales(form, offset))
    top = (1 << form.sub_bits) - 1
    (shared, factors), (shared_offset, offset_factors) = _two_levels(form, scale, top), _two_levels(form, offset, top)
    return Scales(shared, shared_offset, _factor_bytes(form, np.stack([factors, offset_factors], axis=1), 0))


def _importance(units: Array) -> Array:
    """A model suffers more from an error in a large weight than plain least squares assumes."""
    weights: Array = np.abs(units) + np.sqrt(_dot(units, units) / len(units)) + _TINY
    return weights


def _fit_scale(form: Tiled, units: Array, weights: Array) -> Array:
    """For groups whose extreme is 1."""
    snap, weighted = _snap(form), weights * units
    sums = []
    for target in _targets(form):
        levels = snap(units * target)
        sums.append((_dot(weighted, levels), _dot(weights * levels, levels)))
    cross, square = np.moveaxis(np.array(sums), 1, 0)
    scale = cross / divisors(square)
    return _best(scale * cross, scale)


def _fit_scale_and_offset(form: Tiled, units: Array, weights: Array) -> tuple[Array, Array]:
    """For groups that span 0 to 1."""
    snap, top = _snap(form), (1 << form.bits) - 1
    weights = weights / weights.sum(axis=0)
    mean = _dot(weights, units)
    centred = weights * (units - mean)
    sums = []
    for stretch, shift in _GRIDS:
        levels = snap(units * np.float32(top + stretch) + np.float32(shift - stretch / 2))
        weighted = weights * levels
        sums.append((_dot(centred, levels), _dot(weighted, levels), weighted.sum(axis=0)))
    cross, square, mean_level = np.moveaxis(np.array(sums), 1, 0)
    variance = square - mean_level**2
    # If all of a group's values take one code, any line through it fits.
    scale = np.where(variance > 1e-2, cross / np.maximum(variance, 1e-2), np.float32(1 / top))
    gain = scale * cross
    return _best(gain, scale), _best(gain, mean - scale * mean_level)


_GRIDS = [(stretch, shift) for stretch in (-0.8, -0.4, 0, 0.4, 0.8, 1.2) for shift in (-0.25, 0, 0.25)]


def _targets(form: Tiled) -> Array:
    """Where to try a group's extreme, in units of the scale."""
    lowest = code_values(form).min()
    if form.map == "table":
        return np.concatenate(
            [lowest * np.linspace(0.88, 1.12, 7), form.table[-1] * np.linspace(0.96, 1.12, 3)], dtype=np.float32
        )
    return np.linspace(lowest - 0.3, lowest + 4.2, 16, dtype=np.float32)


def _snap(form: Tiled) -> Snap:
    values = code_values(form)
    if form.map == "linear":
        return lambda steps: np.clip(np.rint(steps, out=steps), values[0], values[-1], out=steps)
    # The table holds whole numbers, so the closest one changes only at multiples of a half.
    halves = np.arange(2 * values[0], 2 * values[-1]) / 2 + 0.25
    closest = values[np.abs(halves[:, None] - values).argmin(axis=1)]
    return lambda steps: closest.take((2 * (steps - values[0])).astype(np.intp), mode="clip")


def _two_levels(form: Tiled, wanted: Array, last_factor: int) -> tuple[Array, Array]:
    """One f16 per block, which puts its extreme at `last_factor`, and the multiple of it that each group wants."""
    by_block = wanted.reshape(-1, SUPER_GROUP // form.group)
    extreme = np.take_along_axis(by_block, np.abs(by_block).argmax(axis=1)[:, None], axis=1)
    shared = stored_scales(form, extreme / last_factor)
    return shared[:, 0], by_block / divisors(shared.astype(np.float32))


def _factor_bytes(form: Tiled, factors: Array, bias: int) -> Array:
    stored: Array = np.clip(np.rint(factors) + bias, 0, (1 << form.sub_bits) - 1).astype(np.uint8)
    return stored


def _dot(first: Array, second: Array) -> Array:
    sums: Array = np.einsum("ij,ij->j", first, second)
    return sums


def _best(gain: Array, candidates: Array) -> Array:
    best: Array = np.take_along_axis(candidates, gain.argmax(axis=0)[None], axis=0)[0]
    return best
