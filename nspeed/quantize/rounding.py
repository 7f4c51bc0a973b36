"""Floats to codes, in two steps that also serve apart: find the scales, then pick each value's closest code."""

import numpy as np

from nspeed.formats.codes import Codes, code_values
from nspeed.formats.ggml_packing import is_ggml_block
from nspeed.formats.source import Bytes, Floats
from nspeed.formats.weight_format import Tiled, numpy_type
from nspeed.quantize import ggml_rule
from nspeed.quantize.scale_search import search_scales
from nspeed.quantize.scales import Scales, divisors, reach, scales_from_extremes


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
