"""bitsandbytes' NF4 and FP4: a flat run of 4-bit codes into a table, with a scale for each block of that run."""

import json
import math
from collections.abc import Callable

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.quantized.packed import QuantizedLayer, RowReader, Tensors, layers_with
from nspeed.convert.tensors import FLOAT_TYPES, Indices
from nspeed.formats.source import Floats
from nspeed.formats.weights.codes import Codes, ceil_div
from nspeed.formats.weights.weight_format import Tiled

_STATE = "weight.quant_state.bitsandbytes__"
_BYTES = ("U8",)


def reader(settings: Config) -> Callable[[Tensors], None]:
    settings.refuse_any(("load_in_8bit",), "nspeed reads only the 4-bit types of bitsandbytes")
    return _read_layers


def _read_layers(tensors: Tensors) -> None:
    for layer in layers_with(tensors, _STATE + "nf4", _STATE + "fp4"):
        _read_layer(layer, "nf4" if layer.has(_STATE + "nf4") else "fp4")


def _take_state(layer: QuantizedLayer, kind: str) -> Config:
    try:
        values = json.loads(layer.take(_STATE + kind, _BYTES, 1).whole().tobytes())
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        layer.refuse("its quant_state is not a JSON object")
    return Config(values, f"The quant_state of {layer.name}")


def _take_scales(layer: QuantizedLayer, state: Config, count: int) -> Callable[[], Floats]:
    """Double quantization stores the scales, less their mean, as bytes into a second table with scales of its own."""
    nested = layer.has("weight.nested_absmax")
    absmax = layer.take("weight.absmax", _BYTES if nested else FLOAT_TYPES)
    if absmax.shape != (count,):
        layer.refuse_shapes(absmax=absmax)
    if not nested:
        return lambda: layer.scales(absmax).astype(np.float32)
    outer, table = layer.take("weight.nested_absmax"), layer.take("weight.nested_quant_map")
    block, mean = state.count("nested_blocksize"), np.float32(state.number("nested_offset"))
    if (outer.shape, table.shape) != ((ceil_div(count, block),), (256,)):
        layer.refuse_shapes(nested_absmax=outer, nested_quant_map=table)

    def scales() -> Floats:
        steps = layer.scales(table).astype(np.float32)[absmax.whole()]
        values: Floats = steps * layer.scales(outer).astype(np.float32)[np.arange(count) // block] + mean
        return values

    return scales


def _read_layer(layer: QuantizedLayer, kind: str) -> None:
    state = _take_state(layer, kind)
    (outputs, inputs), block = map(int, state.positives("shape", 2)), state.count("blocksize")
    # For sharded training, the bytes may be stored as if they were floats.
    sizes = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4}
    weight, table = layer.take("weight", tuple(sizes)), layer.take("weight.quant_map")
    if math.prod(weight.shape) * sizes[weight.dtype] != ceil_div(outputs * inputs, 2) or table.shape != (16,):
        layer.refuse_shapes(weight=weight, quant_map=table)
    scales = _take_scales(layer, state, ceil_div(outputs * inputs, block))
    group = math.gcd(inputs, block)  # Blocks run on from row to row, and a run of this length never lies in two.

    def load() -> RowReader:
        data, factors = weight.whole().reshape(-1).view(np.uint8), scales()

        def read(rows: Indices) -> Codes:
            starts = rows * inputs
            if inputs % 2:
                places = starts[:, None] + np.arange(inputs)
                codes = np.where(places % 2, data[places // 2] & 15, data[places // 2] >> 4)
            else:
                pairs = data.reshape(outputs, -1)[rows]
                codes = np.stack([pairs >> 4, pairs & 15], axis=-1).reshape(len(rows), -1)
            return Codes(codes, factors[(starts[:, None] + np.arange(0, inputs, group)) // block])

        return read

    values = tuple(map(float, layer.scales(table)))
    form = Tiled(kind, 4, group, "table", table=values, scale="f32", compute="f32")
    layer.put((outputs, inputs), form, load)
