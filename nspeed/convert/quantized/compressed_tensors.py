"""compressed-tensors: signed codes, packed along the inputs or one to a byte, 8-bit floats, or NVFP4."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.convert.config import Config
from nspeed.convert.quantized import packed
from nspeed.convert.quantized.float_codes import NVFP4_GROUP, read_nvfp4
from nspeed.convert.quantized.packed import INT32, INTEGERS, QuantizedLayer, RowReader, Tensors
from nspeed.convert.tensors import FLOAT_TYPES, FP8, CheckpointTensor, Indices
from nspeed.formats.source import Bytes
from nspeed.formats.weights.codes import Codes, ceil_div

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)
_ALL = 1 << 31  # A block's side that spans any matrix.


@dataclass(frozen=True)
class _Scheme:
    """Each block of `height` outputs and `width` inputs has a scale."""

    is_float: bool
    bits: int
    height: int
    width: int


def reader(settings: Config) -> Callable[[Tensors], None]:
    settings.one_of("format", _FORMATS)
    settings.section("sparsity_config").one_of("format", ("dense",))
    settings.refuse_any(("transform_config", "moe_sparsity_config"), "nspeed does not apply that to the model")
    listed = settings.section("config_groups")
    groups = [listed.section(name) for name in listed.values]
    schemes = [_scheme(group) for group in groups if group.has("weights") and not _is_nvfp4(group.section("weights"))]
    return partial(_read_layers, schemes=schemes)


def _is_nvfp4(weights: Config) -> bool:
    return [weights.values.get(key) for key in ("type", "num_bits", "group_size")] == ["float", 4, NVFP4_GROUP]


def _scheme(group: Config) -> _Scheme:
    group.one_of("format", _FORMATS)
    weights = group.section("weights")
    is_float, bits = weights.one_of("type", ("int", "float")) == "float", weights.count("num_bits", 8)
    if not (8 if is_float else 2) <= bits <= 8:
        weights.refuse("num_bits", "nspeed reads integers of 2 to 8 bits, floats of 8, and NVFP4")
    strategy = weights.one_of("strategy", ("tensor", "channel", "group", "block"))
    if strategy == "block":
        height, width = (max(1, int(side)) for side in weights.positives("block_structure", 2))
        return _Scheme(is_float, bits, height, width)
    width = weights.count("group_size") if strategy == "group" else _ALL
    return _Scheme(is_float, bits, _ALL if strategy == "tensor" else 1, width)


def _read_layers(tensors: Tensors, schemes: list[_Scheme]) -> None:
    for layer in packed.layers_with(tensors, "weight_packed", "weight_scale"):
        if layer.has("weight_global_scale"):
            read_nvfp4(layer, "weight_packed", "weight_global_scale", np.divide)
        else:
            _read_layer(layer, schemes)
    packed.spare_activation_scales(tensors)


def _unpack(words: NDArray[Any], bits: int, count: int) -> Bytes:
    """Older releases left the rest of a word empty where the next code did not fit."""
    is_dense = words.shape[1] == packed.dense_words(count, bits)
    return (packed.unpack_dense if is_dense else packed.unpack_padded)(words, bits, count)


def _fills(words: int, count: int, bits: int) -> bool:
    return words in (packed.dense_words(count, bits), packed.padded_words(count, bits))


def _unsigned(layer: QuantizedLayer, signed: NDArray[Any], bits: int) -> Bytes:
    codes: Bytes = signed.view(np.uint8) + np.uint8(1 << (bits - 1))
    if int(codes.max()) >> bits:
        layer.refuse(f"it has codes of more than {bits} bits")
    return codes


def _zero_points(
    layer: QuantizedLayer, stored: CheckpointTensor, scheme: _Scheme, blocks: tuple[int, int]
) -> Bytes | None:
    """None if they are all 0, which the codes' bias stands for."""
    values, bits = stored.whole(), scheme.bits
    if scheme.is_float or stored.dtype not in (*INT32, "I8"):
        if values.any():
            layer.refuse("it has zero points that are floats")
        return None
    if stored.dtype == "I8" and values.size == blocks[0] * blocks[1]:
        points = _unsigned(layer, values.reshape(blocks), bits)
    elif stored.dtype in INT32 and values.shape[1:] == blocks[1:] and _fills(len(values), blocks[0], bits):
        points = _unpack(values.T, bits, blocks[0]).T
    else:
        layer.refuse_shapes(weight_zero_point=stored)
    return None if (points == 1 << (bits - 1)).all() else points


def _take_weight(layer: QuantizedLayer) -> tuple[CheckpointTensor, int, int]:
    if not layer.has("weight_packed"):
        weight = layer.take("weight", ("I8", FP8), 2)
        return weight, weight.shape[0], weight.shape[1]
    weight, shape = layer.take("weight_packed", INT32, 2), layer.take("weight_shape", INTEGERS, 1).whole().tolist()
    if len(shape) != 2 or shape[0] != weight.shape[0]:
        layer.refuse(f"its weight_shape does not fit a weight_packed of {list(weight.shape)}")
    return weight, shape[0], shape[1]


def _read_layer(layer: QuantizedLayer, schemes: list[_Scheme]) -> None:
    (weight, outputs, inputs), scales = _take_weight(layer), layer.take("weight_scale")
    blocks = (scales.shape[0], scales.shape[1]) if len(scales.shape) == 2 else (int(np.prod(scales.shape)), 1)
    fitting = [
        one
        for one in schemes
        if one.is_float == (weight.dtype == FP8)
        and (ceil_div(outputs, one.height), ceil_div(inputs, one.width)) == blocks
        and (weight.dtype not in INT32 or _fills(weight.shape[1], inputs, one.bits))
    ]
    if not fitting:
        layer.refuse_shapes(weight=weight, weight_scale=scales)
    if weight.dtype in INT32 and len({one.bits for one in fitting}) > 1:
        layer.refuse("its shapes fit config groups of several widths")
    scheme = max(fitting, key=lambda one: one.bits)  # A byte's value does not depend on the width.
    zeros = (
        layer.take("weight_zero_point", (*INT32, "I8", FP8, *FLOAT_TYPES)) if layer.has("weight_zero_point") else None
    )
    symmetric = zeros is None or _zero_points(layer, zeros, scheme, blocks) is None

    def codes(stored: NDArray[Any]) -> Bytes:
        if weight.dtype in INT32:
            return _unpack(stored, scheme.bits, inputs)
        if weight.dtype == FP8 and ((stored & 0x7F) == 0x7F).any():
            layer.refuse("it holds NaN")
        return stored if weight.dtype == FP8 else _unsigned(layer, stored, scheme.bits)

    def load() -> RowReader:
        stored, factors = weight.whole(), layer.scales(scales).reshape(blocks)
        points = None if zeros is None else _zero_points(layer, zeros, scheme, blocks)

        def read(rows: Indices) -> Codes:
            block = rows // scheme.height
            return Codes(codes(stored[rows]), factors[block], None if points is None else points[block])

        return read

    form = packed.integer_format(scheme.bits, scheme.width, inputs, scales, symmetric=symmetric)
    if scheme.is_float:
        form = replace(form, name="fp8", map="e4m3", bias=0, compute="f32")
    g_idx = layer.take("weight_g_idx", INTEGERS, 1).whole() if layer.has("weight_g_idx") else None
    # Until calibration fills it in, g_idx holds -1.
    order = None if g_idx is None or (g_idx == -1).all() else layer.order(g_idx, scheme.width, inputs)
    layer.put((outputs, inputs), form, load, order)
