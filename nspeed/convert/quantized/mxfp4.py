"""gpt-oss's MXFP4: stacks of experts as `_blocks` of 32 E2M1 codes, and `_scales` with a power of two for each."""

from collections.abc import Callable

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.quantized.float_codes import nibbles
from nspeed.convert.quantized.packed import Packed, QuantizedLayer, Tensors, layers_with
from nspeed.convert.tensors import CheckpointTensor, Indices
from nspeed.formats.source import Bytes, Floats, Tensor
from nspeed.formats.weights.codes import Codes, decode
from nspeed.formats.weights.weight_format import DOUBLED_E2M1, Tiled, numpy_type

_GROUP = 32
_NAN = 255
# In tiles and not in ggml's blocks, so that the experts run from the file's map.
_MXFP4 = Tiled("mxfp4", 4, _GROUP, "table", table=DOUBLED_E2M1, scale="e8m0")


def reader(settings: Config) -> Callable[[Tensors], None]:
    return _read_stacks


def _read_stacks(tensors: Tensors) -> None:
    for layer in layers_with(tensors, "blocks", "scales", separator="_"):
        _read_stack(layer)


def _bytes_of(tensor: CheckpointTensor, rows: Indices, each: int = 1) -> Bytes:
    """Those runs of `each` rows. A stack can take a gigabyte, so it is not read whole."""
    first, stop = int(rows.min()), int(rows.max()) + 1
    return tensor.matrix().rows(first * each, stop * each).astype(np.uint8).reshape(stop - first, -1)[rows - first]


def _read_stack(layer: QuantizedLayer) -> None:
    blocks, scales = layer.take("blocks", ("U8",), 4), layer.take("scales", ("U8",), 3)
    if blocks.shape != (*scales.shape, _GROUP // 2):
        layer.refuse_shapes(blocks=blocks, scales=scales)
    experts, outputs, groups = scales.shape

    def codes(rows: Indices) -> Codes:
        exponents = _bytes_of(scales, rows)
        if (exponents == _NAN).any():
            layer.refuse("its scales hold NaN")
        # The table is doubled, so the scales are halved. Only 2^-127 has no half, and stays.
        halves = (np.maximum(exponents, 1) - 1).view(numpy_type("e8m0"))
        return Codes(nibbles(_bytes_of(blocks, rows, groups)), halves)

    def values(start: int, stop: int) -> Floats:
        return decode(_MXFP4, codes(np.arange(start, stop)))

    stack = Tensor.from_matrix((experts, outputs, groups * _GROUP), values)
    layer.put_packed(Packed.of(stack, _MXFP4, codes))
