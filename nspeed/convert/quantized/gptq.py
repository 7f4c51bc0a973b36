"""GPTQ's layout: codes packed along the inputs, zero points along the outputs, and each input's group in g_idx."""

import logging
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from pathlib import Path

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.quantized import packed
from nspeed.convert.quantized.packed import INT32, INTEGERS, Choices, QuantizedLayer, RowReader, Tensors
from nspeed.convert.readers.shards import read_tensors
from nspeed.convert.tensors import CheckpointTensor
from nspeed.errors import CheckpointError
from nspeed.formats.source import Bytes
from nspeed.formats.weights.codes import Codes

log = logging.getLogger("nspeed")

BITS = (2, 3, 4, 8)
_CHOICES = Choices((4, 8, 2, 3), tuple(1 << shift for shift in range(3, 16)))  # A state dict has no settings.


class Zeros(Enum):
    """Version 1 stores each zero point less one, and its writers differ in what that makes of a zero point of 0."""

    PLAIN = auto()  # Version 2.
    WRAPPED = auto()  # It wraps around within its field.
    BORROWED = auto()  # Whole words are subtracted, so it also takes one from the next field.
    UNKNOWN = auto()  # Read as WRAPPED. AutoGPTQ also overwrites the rest of the word, which nothing can undo.


def reader(settings: Config) -> Callable[[Tensors], None]:
    settings = settings.with_old_names(format="checkpoint_format")
    version = settings.one_of("checkpoint_format", ("gptq", "gptq_v2"))
    settings.one_of("pack_dtype", ("int32",))
    settings.refuse_any(("is_marlin_format",), "nspeed does not read Marlin's layout")
    settings.refuse_any(("adapter", "rotation"), "nspeed does not apply that to the weights")
    writer = str(settings.section("meta").values.get("quantizer")).lower()
    borrows = "gptqmodel" in writer or settings.has("autoround_version")
    zeros = Zeros.PLAIN if version == "gptq_v2" else Zeros.BORROWED if borrows else Zeros.UNKNOWN
    return partial(read_layers, choices=packed.read_choices(settings, BITS), zeros=zeros)


def read_layers(tensors: Tensors, choices: Choices, zeros: Zeros) -> None:
    doubtful = [layer.name for layer in packed.layers_with(tensors, "qweight") if _read_layer(layer, choices, zeros)]
    if doubtful and zeros is Zeros.UNKNOWN:
        log.warning(
            "%s has zero points of 0, which GPTQ's first format cannot hold: its writer may have spoiled those beside "
            "them. If the model answers badly, use a symmetric or a gptq_v2 checkpoint.",
            doubtful[0] if len(doubtful) == 1 else f"Each of {doubtful[0]} and {len(doubtful) - 1} more layers",
        )


def _zero_points(qzeros: CheckpointTensor, bits: int, outputs: int, zeros: Zeros) -> Bytes:
    words, largest = qzeros.whole().view(np.uint32), (1 << bits) - 1
    if zeros is Zeros.BORROWED and 32 % bits == 0:
        return packed.unpack_dense(words + np.uint32(0xFFFFFFFF // largest), bits, outputs).T
    stored = packed.unpack_dense(words, bits, outputs).T
    return stored if zeros is Zeros.PLAIN else (stored + np.uint8(1)) & np.uint8(largest)


def _read_layer(layer: QuantizedLayer, choices: Choices, zeros: Zeros) -> bool:
    """Returns whether a zero point is 0."""
    qweight, qzeros, scales = layer.take_qweight()
    g_idx = layer.take("g_idx", INTEGERS, 1) if layer.has("g_idx") else None
    count, outputs = scales.shape
    for bits in choices.bits:
        inputs = g_idx.shape[0] if g_idx else qweight.shape[0] * 32 // bits
        shapes = (packed.dense_words(inputs, bits), outputs), (count, packed.dense_words(outputs, bits))
        if (qweight.shape, qzeros.shape) == shapes and (group := choices.group(inputs, count)):
            break
    else:
        layer.refuse_shapes(qweight=qweight, qzeros=qzeros, scales=scales)
    # The `sym` setting is not used: single layers may depart from it.
    found = _zero_points(qzeros, bits, outputs, zeros)
    symmetric = bool((found == 1 << (bits - 1)).all())

    def load() -> RowReader:
        words, factors = qweight.whole().T, layer.scales(scales).T
        points = None if symmetric else _zero_points(qzeros, bits, outputs, zeros)
        return lambda rows: Codes(
            packed.unpack_dense(words[rows], bits, inputs), factors[rows], None if points is None else points[rows]
        )

    form = packed.integer_format(bits, group, inputs, scales, symmetric=symmetric)
    order = layer.order(g_idx.whole(), group, inputs) if g_idx else None
    layer.put((outputs, inputs), form, load, order)
    return not found.all()


def read_state_dict(path: Path) -> Tensors:
    tensors = read_tensors(path)
    legacy = packed.layers_with(tensors, "packed_weight")
    if not legacy and not packed.layers_with(tensors, "qweight"):
        raise CheckpointError(f"{path} is not a GPTQ state dict: none of its keys ends in qweight or packed_weight.")
    for layer in legacy:
        _read_legacy_layer(layer)
    read_layers(tensors, _CHOICES, Zeros.WRAPPED)
    return tensors


def _read_legacy_layer(layer: QuantizedLayer) -> None:
    """Four bits, one row for each output. Zero points are stored as they are; without them the codes are signed."""
    weight, scales = layer.take("packed_weight", INT32, 2), layer.take("scale", axes=2)
    zeros = layer.take("packed_zp", INT32, 2) if layer.has("packed_zp") else None
    (outputs, count), inputs = scales.shape, 8 * weight.shape[1]
    group = _CHOICES.group(inputs, count)
    if group is None or weight.shape[0] != outputs:
        layer.refuse_shapes(packed_weight=weight, scale=scales)
    if zeros and zeros.shape != (outputs, packed.dense_words(count, 4)):
        layer.refuse_shapes(packed_zp=zeros, scale=scales)

    def load() -> RowReader:
        words, factors = weight.whole(), layer.scales(scales)
        if zeros is None:
            return lambda rows: Codes(packed.unpack_dense(words[rows], 4, inputs) ^ np.uint8(8), factors[rows])
        points = packed.unpack_dense(zeros.whole(), 4, count)
        return lambda rows: Codes(packed.unpack_dense(words[rows], 4, inputs), factors[rows], points[rows])

    order = None
    if layer.has("g_idx"):
        groups = layer.take("g_idx", INTEGERS, 1).whole()
        # The writer of this layout lists the inputs in the order in which it rounded them, not their groups.
        is_permutation = np.array_equal(np.sort(groups), np.arange(inputs))
        order = layer.order(np.argsort(groups) // group if is_permutation else groups, group, inputs)
    form = packed.integer_format(4, group, inputs, scales, symmetric=zeros is None)
    layer.put((outputs, inputs), form, load, order)
