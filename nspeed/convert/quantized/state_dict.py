"""A GPTQ state dict, as Intel Extension for PyTorch saved one beside the model that it was made from."""

from pathlib import Path

import numpy as np

from nspeed.convert.quantized import gptq
from nspeed.convert.quantized.choices import Choices
from nspeed.convert.quantized.fields import dense_words, unpack_dense
from nspeed.convert.quantized.packed import (
    WHOLE_NUMBERS,
    WORDS,
    Layer,
    RowReader,
    Tensors,
    integer_format,
    layers_with,
    packed,
)
from nspeed.convert.safetensors_file import read_safetensors
from nspeed.convert.torch_file import read_torch_file
from nspeed.errors import CheckpointError
from nspeed.formats.codes import Codes

_CHOICES = Choices((4, 8, 2, 3), tuple(1 << shift for shift in range(3, 16)))  # No settings come with the file.


def read_state_dict(path: Path) -> Tensors:
    tensors = read_safetensors(path) if path.suffix == ".safetensors" else read_torch_file(path)
    legacy = layers_with(tensors, "packed_weight")
    if not legacy and not layers_with(tensors, "qweight"):
        raise CheckpointError(f"{path} is not a GPTQ state dict: none of its keys ends in qweight or packed_weight.")
    for layer in legacy:
        _read_legacy_layer(layer)
    gptq.read_layers(tensors, _CHOICES, gptq.Zeros.WRAPPED)
    return tensors


def over_base(state: Tensors, base: Tensors, prefix: str) -> Tensors:
    """The state dict, and what it lacks from the base model. Either may leave out the base model's prefix."""
    given = {name.removeprefix(prefix) for name in state}
    return {name: tensor for name, tensor in base.items() if name.removeprefix(prefix) not in given} | state


def _read_legacy_layer(layer: Layer) -> None:
    """Four bits, one row for each output. Zero points are stored as they are; without them the codes are signed."""
    weight, scales = layer.take("packed_weight", WORDS, 2), layer.take("scale", axes=2)
    zeros = layer.take("packed_zp", WORDS, 2) if layer.has("packed_zp") else None
    (outputs, count), inputs = scales.shape, 8 * weight.shape[1]
    group = _CHOICES.group(inputs, count)
    if group is None or weight.shape[0] != outputs:
        layer.misfit(packed_weight=weight, scale=scales)
    if zeros and zeros.shape != (outputs, dense_words(count, 4)):
        layer.misfit(packed_zp=zeros, scale=scales)

    def load() -> RowReader:
        words, factors = weight.whole(), layer.scales(scales)
        if zeros is None:
            return lambda rows: Codes(unpack_dense(words[rows], 4, inputs) ^ np.uint8(8), factors[rows])
        points = unpack_dense(zeros.whole(), 4, count)
        return lambda rows: Codes(unpack_dense(words[rows], 4, inputs), factors[rows], points[rows])

    order = None
    if layer.has("g_idx"):
        groups = layer.take("g_idx", WHOLE_NUMBERS, 1).whole()
        # The writer of this layout lists the inputs in the order in which it rounded them, not their groups.
        is_permutation = np.array_equal(np.sort(groups), np.arange(inputs))
        order = layer.order(np.argsort(groups) // group if is_permutation else groups, group, inputs)
    form = integer_format(4, group, inputs, scales, symmetric=zeros is None)
    layer.put(packed((outputs, inputs), form, layer.loader.reader(load), order))
