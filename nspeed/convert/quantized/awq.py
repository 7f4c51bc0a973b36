"""AWQ's GEMM layout: 4-bit codes and zero points, both packed along the outputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.convert.config import Config
from nspeed.convert.quantized import packed
from nspeed.convert.quantized.packed import Choices, Packed, QuantizedLayer, RowReader, Tensors
from nspeed.convert.tensors import Indices
from nspeed.formats.source import Bytes
from nspeed.formats.weights.codes import Codes

BITS = (4,)
_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)  # Of a word's eight outputs: the even ones come first.


def reader(settings: Config) -> Callable[[Tensors], None]:
    settings = settings.with_old_names(w_bit="bits", q_group_size="group_size").with_defaults(group_size=128)
    for key in ("version", "format", "checkpoint_format"):
        settings.one_of(key, ("gemm",))
    if settings.values.get("backend") == "llm-awq":
        settings.refuse("backend", "nspeed reads only AutoAWQ's gemm layout")
    return partial(read_layers, choices=packed.read_choices(settings, BITS))


def read_layers(tensors: Tensors, choices: Choices) -> None:
    for layer in packed.layers_with(tensors, "qweight"):
        _read_layer(layer, choices)
    for activation in packed.layers_with(tensors, "scales"):
        _read_activation(activation)


def _outputs(words: NDArray[Any], rows: Indices) -> Bytes:
    # Neighbouring outputs share a word, which is fetched from across the matrix only once.
    columns, places = np.unique(rows // 8, return_inverse=True)
    fetched = np.ascontiguousarray(words.take(columns, axis=1).T).view(np.uint32)
    return (fetched[places] >> _SHIFTS[rows % 8, None]).astype(np.uint8) & np.uint8(15)


def _read_layer(layer: QuantizedLayer, choices: Choices) -> None:
    qweight, qzeros, scales = layer.take_qweight()
    (inputs, words), (count, outputs) = qweight.shape, scales.shape
    group = choices.group(inputs, count)
    if group is None or outputs != 8 * words or qzeros.shape != (count, words):
        layer.refuse_shapes(qweight=qweight, qzeros=qzeros, scales=scales)
    symmetric = bool((qzeros.whole().view(np.uint32) == 0x88888888).all())

    def load() -> RowReader:
        codes, factors, points = qweight.whole(), layer.scales(scales).T, qzeros.whole()
        return lambda rows: Codes(_outputs(codes, rows), factors[rows], None if symmetric else _outputs(points, rows))

    form = packed.integer_format(4, group, inputs, scales, symmetric=symmetric)
    layer.put((outputs, inputs), form, load)


def _read_activation(activation: QuantizedLayer) -> None:
    """In an MLP without a gate, AWQ divides the activation's result by scales that the next layer's weights carry."""
    divisors = activation.scales(activation.take("scales", axes=1)).astype(np.float32)
    parent = activation.name.rpartition(".")[0]
    readers = {
        name: tensor
        for name, tensor in activation.tensors.items()
        if isinstance(tensor, Packed) and name.rsplit(".", 2)[0] == parent and tensor.shape[1] == len(divisors)
    }
    if len(readers) != 1 or not (divisors > 1e-30).all():
        activation.refuse("its scales must be positive, and fit the inputs of one quantized layer beside it")
    name, tensor = readers.popitem()
    scales = np.reciprocal(divisors)
    activation.tensors[name] = replace(
        tensor,
        rows=lambda start, stop: tensor.rows(start, stop) * scales,
        columns=lambda start, stop: tensor.columns(start, stop) * scales[start:stop, None],
        input_scales=scales,
    )
