"""Scales that give the least error when calibration has said how much each input counts."""

import numpy as np

from nspeed.formats.codes import code_values
from nspeed.formats.ggml_packing import is_ggml_block
from nspeed.formats.source import Floats
from nspeed.formats.weight_format import Tiled
from nspeed.quantize.rounding import in_groups, nearest_codes
from nspeed.quantize.scale_search import search_scales
from nspeed.quantize.scales import Scales, divisors, scales_from_extremes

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
