"""Layers of 8-bit floats with a scale for the tensor or for each row, and of NVFP4, whichever tool wrote them."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nspeed.convert.quantized.packed import QuantizedLayer, RowReader, integer_format
from nspeed.convert.tensors import FP8
from nspeed.formats.source import Bytes, Floats
from nspeed.formats.weights.codes import Codes
from nspeed.formats.weights.weight_format import DOUBLED_E2M1, Tiled

NVFP4_GROUP = 16
_NVFP4 = Tiled("nvfp4", 4, NVFP4_GROUP, "table", table=DOUBLED_E2M1, scale="f32")


def nibbles(pairs: Bytes) -> Bytes:
    """Rows with two codes to a byte, the first in its low half."""
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)


def read_fp8(layer: QuantizedLayer, scale_part: str) -> None:
    weight, scales = layer.take("weight", (FP8,), 2), layer.take(scale_part)
    outputs, inputs = weight.shape
    if math.prod(scales.shape) != 1 and scales.shape not in ((outputs,), (outputs, 1)):
        layer.refuse_shapes(weight=weight, **{scale_part: scales})

    def load() -> RowReader:
        codes, factors = weight.whole(), np.broadcast_to(layer.scales(scales).reshape(-1, 1), (outputs, 1))
        if ((codes & 0x7F) == 0x7F).any():
            layer.refuse("it holds NaN")
        return lambda rows: Codes(codes[rows], factors[rows])

    form = integer_format(8, inputs, inputs, scales, symmetric=True)
    layer.put((outputs, inputs), replace(form, name="fp8", map="e4m3", bias=0, compute="f32"), load)


def read_nvfp4(
    layer: QuantizedLayer, codes_part: str, global_part: str, join: Callable[[Floats, Floats], Floats]
) -> None:
    """`join` makes a group's scale of its E4M3 one and the tensor's."""
    weight, scales = layer.take(codes_part, ("U8",), 2), layer.take("weight_scale", (FP8,), 2)
    overall, outputs, inputs = layer.take(global_part), weight.shape[0], 2 * weight.shape[1]
    if scales.shape != (outputs, inputs / NVFP4_GROUP) or math.prod(overall.shape) != 1:
        layer.refuse_shapes(**{codes_part: weight, "weight_scale": scales, global_part: overall})

    def load() -> RowReader:
        with np.errstate(all="ignore"):
            pairs, factors = weight.whole(), join(scales.read(), layer.scales(overall).astype(np.float32).ravel()) / 2
        if not np.isfinite(factors).all():
            layer.refuse("its scales hold NaN or infinity")
        return lambda rows: Codes(nibbles(pairs[rows]), factors[rows])

    layer.put((outputs, inputs), _NVFP4, load)
