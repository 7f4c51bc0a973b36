"""The ggml types that no format describes, such as the lattice codes. The gguf package decodes them, for int8."""

import functools

import numpy as np

from nspeed.formats.codes import Codes
from nspeed.formats.ggml_blocks import GgmlFormat
from nspeed.formats.ggml_types import GgmlType
from nspeed.formats.source import Bytes, Floats

_GROUP = 32
_BIAS = 128


def int8_format(kind: GgmlType) -> GgmlFormat:
    return GgmlFormat(kind.name, 8, _GROUP, bias=_BIAS, scale="f32")


def dequantize(kind: GgmlType, data: Bytes) -> Floats:
    """The values of whole blocks, as [blocks, values]."""
    import gguf  # It is slow to import, and most files do without it.

    with np.errstate(invalid="ignore", over="ignore"):
        values: Floats = gguf.dequantize(data.reshape(-1, kind.block_bytes), gguf.GGMLQuantizationType(kind.id))
    return values


@functools.cache
def is_decodable(kind: GgmlType) -> bool:
    try:
        dequantize(kind, np.zeros(kind.block_bytes, np.uint8))
    except (NotImplementedError, ValueError):
        return False
    return kind.block_values % _GROUP == 0


def to_int8(values: Floats) -> Codes:
    groups = values.reshape(len(values), -1, _GROUP)
    scales = np.abs(groups).max(axis=-1) / np.float32(127)
    steps = np.maximum(scales, np.finfo(np.float32).tiny)[..., None]
    return Codes((np.rint(groups / steps) + _BIAS).astype(np.uint8).reshape(values.shape), scales)
