"""Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0 by ggml's own rule, so that the bytes are the ones that its tools write.

It differs from ours in the last bit: codes come from the scale before it is rounded to f16, and ties go up.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.ggml_packing import is_ggml_block
from nspeed.formats.source import Bytes, Floats
from nspeed.formats.weight_format import Tiled
from nspeed.quantize.scales import Scales, divisors, largest_scale


def applies(form: Tiled) -> bool:
    return is_ggml_block(form) and form.map == "linear" and not form.sub_bits


def scales(form: Tiled, groups: Floats) -> Scales:
    scale, offset = _exact_scales(form, groups)
    return Scales(scale[:, :, 0].astype(np.float16), None if offset is None else offset[:, :, 0].astype(np.float16))


def codes(form: Tiled, groups: Floats) -> Bytes:
    scale, offset = _exact_scales(form, groups)
    # The inverse of a subnormal scale would be infinite, and f16 stores such a scale as zero anyway.
    inverse = 1 / divisors(np.where(np.abs(scale) < np.finfo(np.float32).tiny, np.float32(0), scale))
    steps = (groups if offset is None else groups - offset) * inverse
    if form.bits == 8:
        # Ties go away from zero. With a full half, the largest float below 0.5 would round to 1.
        steps = np.trunc(steps + np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), steps)) + form.bias
    else:
        steps += np.float32(form.bias + 0.5)
    picked: Bytes = np.clip(steps, 0, (1 << form.bits) - 1, out=steps).astype(np.uint8)
    return picked


def _exact_scales(form: Tiled, groups: Floats) -> tuple[NDArray[Any], NDArray[Any] | None]:
    limit = largest_scale(form)
    if form.offset == "float":
        low = np.clip(_at(groups, groups.argmin(axis=2)), -limit, limit)
        return np.clip((_at(groups, groups.argmax(axis=2)) - low) / ((1 << form.bits) - 1), 0, limit), low
    extreme = _at(groups, np.abs(groups).argmax(axis=2))
    return np.clip(np.abs(extreme) / 127 if form.bits == 8 else extreme / -form.bias, -limit, limit), None


def _at(groups: Floats, index: NDArray[np.intp]) -> Floats:
    return np.take_along_axis(groups, index[:, :, None], axis=2)
