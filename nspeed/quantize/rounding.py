"""Floats to codes, in two steps that also serve apart: find the scales, then pick each value's closest code."""

import numpy as np

from nspeed.formats.source import Bytes, Floats
from nspeed.formats.weights.codes import Codes, code_values
from nspeed.formats.weights.ggml_blocks import is_ggml_block
from nspeed.formats.weights.weight_format import Tiled, numpy_type
from nspeed.quantize import scales as ggml_rule
from nspeed.quantize.scales import Scales, divisors, reach, scales_from_extremes, search_scales


def round_to_nearest(form: Tiled, matrix: Floats) -> Codes:
    rows, columns = matrix.shape
    groups = in_groups(form, matrix)
    scales = find_scales(form, groups)
    if ggml_rule.applies(form):
        codes = ggml_rule.codes(form, groups)
    else:
        scale, offset = scales.per_group(form)
        codes = pick_codes(form, groups, scale[:, :, None], None if offset is None else offset[:, :, None])
    return Codes(codes.reshape(rows, -1)[:, :columns], scales.scales, scales.offsets, scales.factors)


def in_groups(form: Tiled, matrix: Floats) -> Floats:
    """[rows, groups, values]. A short last group is padded with zeros."""
    rows, columns = matrix.shape
    size = min(form.group or columns, columns)
    padded = np.pad(matrix, ((0, 0), (0, -columns % size))) if columns % size else matrix
    return padded.reshape(rows, -1, size)


def find_scales(form: Tiled, groups: Floats) -> Scales:
    if ggml_rule.applies(form):
        return ggml_rule.scales(form, groups)
    return search_scales(form, groups) if is_ggml_block(form) else scales_from_extremes(form, groups)


def pick_codes(form: Tiled, values: Floats, scale: Floats, offset: Floats | None = None) -> Bytes:
    """The closest code to each value. `scale` and `offset` are from `Scales.per_group`, shaped to broadcast."""
    if form.offset == "float" and offset is not None:
        return nearest_codes(form, (values - offset) / divisors(scale))
    return nearest_codes(form, values / divisors(scale), offset)


def nearest_codes(form: Tiled, steps: Floats, zero: Floats | None = None) -> Bytes:
    """The closest code to each value, which is given in units of its scale. `steps` is overwritten."""
    if form.map == "linear":
        np.rint(steps, out=steps)
        steps += np.float32(form.bias) if zero is None else zero
        return np.clip(steps, 0, (1 << form.bits) - 1, out=steps).astype(np.uint8)
    if form.map != "table":
        return np.clip(steps, -reach(form), reach(form), out=steps).astype(numpy_type(form.map)).view(np.uint8)
    values, codes = np.unique(code_values(form), return_index=True)
    rank = np.zeros(steps.shape, np.uint8)
    for border in (values[:-1] + values[1:]) / 2:
        rank += (steps > border).view(np.uint8)
    return codes.astype(np.uint8).take(rank)


# By the codes' bits: the smallest share of a group's range that is worth trying, and how many shares to try.
_SHARES = {2: (0.4, 8), 3: (0.55, 12), 4: (0.74, 14), 5: (0.82, 10), 6: (0.9, 6)}
_CHUNK_VALUES = 1 << 16


def weighted_scales(form: Tiled, weights: Floats, costs: Floats) -> Scales:
    """For the inputs that share one stored scale. `weights` is [inputs, rows], and `costs` has a number per input."""
    if is_ggml_block(form) and (form.sub_bits or form.offset != "none" or form.map != "linear"):
        groups = in_groups(form, np.ascontiguousarray(weights.T))
        return search_scales(form, groups, np.broadcast_to(costs.reshape(groups.shape[1:]), groups.shape))
    least, count = _SHARES.get(form.bits, (1.0, 1))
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
        for share in range(count):
            losses[rows, share] = _loss(
                form, chunk, costs, scale[rows, share], None if zero is None else zero[rows, share]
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
