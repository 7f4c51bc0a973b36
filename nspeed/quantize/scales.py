"""A matrix's scales: how they are found, and whether their type can hold them.

They come from each group's extremes, from ggml's rule for its older types, or from a search for its newer ones.
The search minimises a weighted squared error, as llama.cpp's does for the K and IQ types.

fp16 scales span about twelve powers of ten, and a model that was trained in bf16 may have weights outside them. bf16
scales have the range of f32 in the same two bytes, so putting them in place of fp16 changes no file size.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import ModelFileError
from nspeed.formats.save import QuantizedTensor, check_finite
from nspeed.formats.source import Bytes, Floats, Tensor
from nspeed.formats.weights.codes import Scales, code_values
from nspeed.formats.weights.ggml_blocks import is_ggml_block
from nspeed.formats.weights.stored import MAX_IO_THREADS
from nspeed.formats.weights.weight_format import SUPER_GROUP, Format, Tiled, numpy_type
from nspeed.utils.threads import map_in_threads

Array: TypeAlias = NDArray[Any]
Snap: TypeAlias = Callable[[Array], Array]  # Values in units of their scale -> the closest that a code has.

# The search makes about a hundred passes over a few arrays of this size, so they should stay in the L2 cache.
_CHUNK_VALUES = 1 << 16
# Beyond what any f16 scale reaches, and far below where a difference would overflow.
_LIMIT = 1e12
_SMALLEST_SCALE = 2.0**-24
_TINY = np.float32(1e-30)
# How the search stretches and shifts the codes over a group's range, in steps.
_GRIDS = [(stretch, shift) for stretch in (-0.8, -0.4, 0, 0.4, 0.8, 1.2) for shift in (-0.25, 0, 0.25)]

_FLOAT16_MAX = 65504.0
# Four times the smallest fp16 number. Below it, rounding a scale can make the codes' steps a quarter coarser.
_LEAST_EXACT_SCALE = 2.0**-22
# Error feedback moves weights after this check.
_HEADROOM = 2
# The search for a ggml type's scale may put a group's extreme this far short of the last code.
_SEARCHED_SHARE = 0.85

_log = logging.getLogger("nspeed")


def in_groups(form: Tiled, matrix: Floats) -> Floats:
    """[rows, groups, values]. A short last group is padded with zeros."""
    rows, columns = matrix.shape
    size = min(form.group or columns, columns)
    padded = np.pad(matrix, ((0, 0), (0, -columns % size))) if columns % size else matrix
    return padded.reshape(rows, -1, size)


def largest_code_value(form: Tiled) -> float:
    values = code_values(form)
    return float(values[np.isfinite(values)].max())


def largest_scale(form: Tiled) -> float:
    """The largest scale that its type holds, and that leaves every decoded value finite."""
    top = float(1 << form.bits) if form.map == "linear" else largest_code_value(form)
    return _FLOAT16_MAX if form.scale == "f16" else 2.0 ** (127 - math.ceil(math.log2(top)))


def _stored_scales(form: Tiled, wanted: Floats) -> NDArray[Any]:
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
    scales = _stored_scales(form, _wanted_scales(form, low, high))
    if form.offset == "none":
        return Scales(scales)
    zero = np.rint(-low / divisors(scales.astype(np.float32)))
    return Scales(scales, np.clip(zero, 0, (1 << form.bits) - 1).astype(np.uint8))


def divisors(scales: Floats) -> Floats:
    """What to divide by: under a scale of zero, every value comes out as zero."""
    return np.where(scales == 0, np.float32(np.inf), scales)


def _wanted_scales(form: Tiled, low: Floats, high: Floats) -> NDArray[Any]:
    if form.map != "linear":
        return np.maximum(np.abs(high), np.abs(low)) / np.float32(largest_code_value(form))
    if form.offset == "zero_point":
        steps = np.float32((1 << form.bits) - 1)
        return high / steps + np.abs(low) / steps
    half = np.float32(form.bias)
    if form.scale == "e8m0":  # It has no sign.
        return np.where(high / (half - 1) > -low / half, high / (half - 1), np.abs(low) / half)
    # The extreme goes to the lowest code, which is one step larger than the highest. The sign takes it there.
    return np.where(high > -low, high, low) / -half


def follows_ggml_rule(form: Tiled) -> bool:
    """That rule differs from ours in the last bit: codes come from the scale before it is rounded, and ties go up."""
    return is_ggml_block(form) and form.map == "linear" and not form.sub_bits


def round_by_ggml_rule(form: Tiled, groups: Floats) -> tuple[Bytes, Scales]:
    scale, offset = _exact_scales(form, groups)
    # The inverse of a subnormal scale would be infinite, and f16 stores such a scale as zero anyway.
    inverse = 1 / divisors(np.where(np.abs(scale) < np.finfo(np.float32).tiny, np.float32(0), scale))
    steps = (groups if offset is None else groups - offset) * inverse
    if form.bits == 8:
        # Ties go away from zero. With a full half, the largest float below 0.5 would round to 1.
        steps = np.trunc(steps + np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), steps)) + form.bias
    else:
        steps += np.float32(form.bias + 0.5)
    stored = Scales(scale[:, :, 0].astype(np.float16), None if offset is None else offset[:, :, 0].astype(np.float16))
    return np.clip(steps, 0, (1 << form.bits) - 1, out=steps).astype(np.uint8), stored


def _exact_scales(form: Tiled, groups: Floats) -> tuple[NDArray[Any], NDArray[Any] | None]:
    limit = largest_scale(form)
    if form.offset == "float":
        low = np.clip(_at(groups, groups.argmin(axis=2)), -limit, limit)
        return np.clip((_at(groups, groups.argmax(axis=2)) - low) / ((1 << form.bits) - 1), 0, limit), low
    extreme = _at(groups, np.abs(groups).argmax(axis=2))
    return np.clip(np.abs(extreme) / 127 if form.bits == 8 else extreme / -form.bias, -limit, limit), None


def _at(groups: Floats, index: NDArray[np.intp]) -> Floats:
    return np.take_along_axis(groups, index[:, :, None], axis=2)


def search_scales(form: Tiled, groups: Floats, costs: Floats | None = None) -> Scales:
    """`costs` says how much each value's error counts, as an importance matrix does, if calibration has measured that.

    The search's arrays are [values of a group, groups], so that a sum over each group adds a few long vectors.
    """
    weights = repeat(None) if costs is None else _chunks(costs)
    found = Scales.stacked([_search(form, *chunk) for chunk in zip(_chunks(groups), weights, strict=False)])
    by_row = {
        name: one.reshape(len(groups), -1, *one.shape[1:]) for name, one in vars(found).items() if one is not None
    }
    return Scales(**by_row)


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
            return Scales(_stored_scales(form, np.where(np.abs(extreme) < _SMALLEST_SCALE / 2, np.float32(0), scale)))
        shared, factors = _two_levels(form, scale, -form.sub_bias)
        return Scales(shared, None, _factor_bytes(form, factors, form.sub_bias)[:, None])
    low = np.minimum(low, 0)  # The offsets of a block share one sign.
    span = divisors(high - low)
    weights = _importance(values / divisors(np.maximum(high, -low))) if costs is None else costs
    scale, offset = _fit_scale_and_offset(form, (values - low) / span, weights)
    scale, offset = scale * (high - low), np.minimum(offset * (high - low) + low, 0)
    if not form.sub_bits:
        return Scales(_stored_scales(form, scale), _stored_scales(form, offset))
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
    shared = _stored_scales(form, extreme / last_factor)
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


def formats_in_range(
    tensors: Mapping[str, Tensor], formats: Mapping[str, Format], *, widen: bool, threads: int
) -> dict[str, Format]:
    """`format_in_range` for each matrix that is still to be rounded. One that has its codes keeps its format."""

    def checked(name: str) -> Format:
        tensor, form = tensors[name], formats[name]
        if isinstance(tensor, QuantizedTensor):
            return tensor.format
        return format_in_range(name, tensor, form, widen=widen) if isinstance(form, Tiled) else form

    with ThreadPoolExecutor(min(threads, MAX_IO_THREADS)) as pool:
        return dict(zip(formats, pool.map(checked, formats), strict=True))


def format_in_range(name: str, tensor: Tensor, form: Tiled, *, widen: bool, threads: int = 1) -> Tiled:
    """`form`, or with `widen` the same with bf16 scales if any group is too large or too small for fp16 ones.

    Scales that cannot be widened are refused if they would cut a weight off, or if the whole matrix is too small for
    them. Single groups may be, since many ordinary models have unused rows whose weights have decayed to nearly zero.
    """
    may_widen = _may_widen(form, widen)
    least = _smallest_extreme(form)
    matrix = tensor.matrix()

    def scan(run: tuple[int, int]) -> tuple[float, bool]:
        with np.errstate(over="ignore"):
            rows = matrix.rows(*run)
        extremes = np.array([rows.min(), rows.max()])
        check_finite(name, extremes)
        return float(np.abs(extremes).max()), may_widen and _has_tiny_group(form, rows, least)

    scanned = list(map_in_threads(scan, matrix.blocks(), threads))
    peak, has_tiny_group = max((one for one, _ in scanned), default=0.0), any(one for _, one in scanned)
    if may_widen and (has_tiny_group or peak * _HEADROOM > _largest_weight(form)):
        _log.debug("%s has bf16 scales, since its weights are outside the range of fp16 ones.", name)
        form, least = replace(form, scale="bf16"), 0
    if peak > _largest_weight(form) or 0 < peak < least:
        raise ModelFileError(
            f"The largest weight of {name} is {peak:.3g}, which is too {'small' if peak < least else 'large'} for "
            + _range_advice(name, form)
        )
    return form


def is_well_in_range(form: Tiled, rows: Floats, *, widen: bool) -> bool:
    """If this holds for each block of a finite matrix, `format_in_range` would leave its format as it is."""
    least, peak = _smallest_extreme(form), max(float(rows.max()), -float(rows.min()))
    if peak * _HEADROOM > _largest_weight(form) or 0 < peak < least:
        return False
    return not (_may_widen(form, widen) and _has_tiny_group(form, rows, least))


def _may_widen(form: Tiled, widen: bool) -> bool:
    return widen and form.scale == "f16" and not is_ggml_block(form)


def _has_tiny_group(form: Tiled, rows: Floats, least: float) -> bool:
    groups = in_groups(form, rows)
    suspects = groups[np.abs(groups[:, :, 0]) < least]  # One value of each group clears nearly all of them.
    peaks = np.abs(suspects).max(axis=1)
    return bool(((peaks > 0) & (peaks < least)).any())


def _smallest_extreme(form: Tiled) -> float:
    """The least that a group's extreme can be without a loss from its scale's underflow."""
    if form.scale != "f16":
        return 0
    # fp8 codes have exponents of their own, so they lose nothing until the weights are as small as 8-bit integers'.
    steps = min(largest_code_value(form), 127)
    # ggml picks the codes before it rounds the scale, so that must be about as exact as they are.
    return _LEAST_EXACT_SCALE * steps * (max(1, steps / 8) if follows_ggml_rule(form) else 1)


def _largest_weight(form: Tiled) -> float:
    if form.offset == "float":  # An offset has the type of a scale, and must reach the group's least weight alone.
        return largest_scale(form) * max(1, (1 << form.sub_bits) - 1)
    is_searched = is_ggml_block(form) and not follows_ggml_rule(form)
    return (
        largest_scale(form) * largest_code_value(form) * (form.sub_bias or 1) * (_SEARCHED_SHARE if is_searched else 1)
    )


def _range_advice(name: str, form: Tiled) -> str:
    override = f"--override '{name.removesuffix('.weight')}="
    if form.scale != "f16":
        return f"any scale. If the model is not damaged, add {override}f32'."
    if is_ggml_block(form):
        return f"the fp16 scales of {form.name}. Add {override}bf16', or use a type that is not ggml's."
    return "fp16 scales. Leave scale_dtype out, or give it bf16 scales."
