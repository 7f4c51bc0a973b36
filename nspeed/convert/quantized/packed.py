"""What all quantization tools share: a layer's packed tensors, its settings, and the unpacking of bit fields.

Each tool has its own patterns for which layer gets which settings. We need none of them, because the shapes of a
layer's tensors tell which of the settings it has.
"""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nspeed.convert.config import Config
from nspeed.convert.tensors import FLOAT_TYPES, CheckpointTensor, Indices
from nspeed.errors import CheckpointError
from nspeed.formats.source import Bytes, Floats, Tensor
from nspeed.formats.weights.codes import Codes, ceil_div, decode
from nspeed.formats.weights.weight_format import PER_CHANNEL, Number, Tiled, numpy_type
from nspeed.utils.validation import listed

log = logging.getLogger("nspeed")

Tensors: TypeAlias = dict[str, CheckpointTensor]
RowReader: TypeAlias = Callable[[Indices], Codes]  # Gives those rows, with their columns in the checkpoint's order.

INT32 = ("I32",)
INTEGERS = ("I32", "I64")
_SCALE_TYPES: dict[str, Number] = {"F16": "f16", "BF16": "bf16"}
_UNQUANTIZED_BITS = 16
_ACTIVATION_PARTS = (
    *(f".{side}_{part}" for side in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point")),
    *(".input_global_scale", ".input_scale_ub", ".k_proj.k_bias", ".v_proj.v_bias", "activation_scale"),
)


@dataclass(frozen=True)
class Packed(CheckpointTensor):
    """A quantized weight of [outputs, inputs], or a stack of them, however it is stored. Read, it is dequantized.

    The columns of `codes` are in `order` (GPTQ's act-order), in which each group is contiguous. Groups have any size.
    """

    form: Tiled
    codes: RowReader
    order: Indices | None = field(default=None, compare=False)
    input_scales: Floats | None = field(default=None, compare=False)  # They multiply the inputs, in stored order.

    @staticmethod
    def of(values: Tensor, form: Tiled, codes: RowReader, order: Indices | None = None) -> "Packed":
        def columns(start: int, stop: int) -> Floats:
            return values.read().T[start:stop]

        return Packed(values.shape, values.rows, columns, "F32", form, codes, order, matrix_rows=values.matrix_rows)


def integer_format(bits: int, group: int, inputs: int, scales: CheckpointTensor, *, symmetric: bool) -> Tiled:
    return Tiled(
        f"int{bits}",
        bits,
        group if group < inputs else PER_CHANNEL,
        bias=1 << (bits - 1),
        scale=_scale_type(scales),
        offset="none" if symmetric else "zero_point",
    )


def _scale_type(scales: CheckpointTensor) -> Number:
    return _SCALE_TYPES.get(scales.dtype, "f32")


@dataclass(frozen=True)
class QuantizedLayer:
    """The tensors whose names start with `name`. `take` removes one from the checkpoint's tensors."""

    name: str
    tensors: Tensors
    # Keeps the last two matrices in memory, still packed, since most layouts spread one row over a whole tensor.
    cached: Callable[[Callable[[], RowReader]], RowReader]
    lock: threading.Lock
    separator: str = "."
    _taken: list[CheckpointTensor] = field(default_factory=list)

    def has(self, part: str) -> bool:
        return f"{self.name}{self.separator}{part}" in self.tensors

    def take(self, part: str, dtypes: tuple[str, ...] = FLOAT_TYPES, axes: int | None = None) -> CheckpointTensor:
        if not self.has(part):
            self.refuse(f"it lacks {part}")
        tensor = self.tensors.pop(f"{self.name}{self.separator}{part}")
        self._taken.append(tensor)
        if tensor.dtype not in dtypes:
            self.refuse(f"its {part} has type {tensor.dtype}, not {' or '.join(dtypes)}")
        if axes not in (None, len(tensor.shape)) or 0 in tensor.shape:
            self.refuse(f"its {part} has shape {list(tensor.shape)}")
        return tensor

    def scales(self, tensor: CheckpointTensor) -> NDArray[Any]:
        values = tensor.whole().astype(numpy_type(_scale_type(tensor)), copy=False)
        if not np.isfinite(values).all():
            self.refuse("its scales hold NaN or infinity")
        return values

    def order(self, groups: NDArray[Any], group: int, inputs: int) -> Indices | None:
        """The order of inputs that makes each group one run, given each input's group. None if they already are."""
        order, runs = np.argsort(groups, kind="stable"), np.arange(inputs) // group
        if groups.shape != (inputs,) or not np.array_equal(groups[order], runs):
            self.refuse(f"its g_idx does not put {inputs} inputs into groups of {group}")
        return None if np.array_equal(groups, runs) else order

    def take_qweight(self) -> tuple[CheckpointTensor, CheckpointTensor, CheckpointTensor]:
        """The codes, zero points and scales, under the names that GPTQ and AWQ share."""
        return self.take("qweight", INT32, 2), self.take("qzeros", INT32, 2), self.take("scales", axes=2)

    def refuse_shapes(self, **tensors: CheckpointTensor) -> NoReturn:
        shapes = ", ".join(f"{part} {list(tensor.shape)}" for part, tensor in tensors.items())
        self.refuse(f"no width and group size of its quantization settings gives the shapes {shapes}")

    def refuse(self, reason: str) -> NoReturn:
        raise CheckpointError(
            f"The quantized layer {self.name} cannot be read: {reason}. "
            "Check that the config belongs to these weights, or download them again."
        )

    def put(
        self, shape: tuple[int, int], form: Tiled, load: Callable[[], RowReader], order: Indices | None = None
    ) -> None:
        """Give the checkpoint this layer's weight. `load` reads the packed tensors when a row is first needed."""

        def codes(rows: Indices) -> Codes:
            with self.lock:
                read = self.cached(load)
            parts = read(rows)
            return parts if order is None else replace(parts, codes=parts.codes.take(order, axis=1))

        def values(start: int, stop: int) -> Floats:
            decoded = decode(form, codes(np.arange(start, stop)))
            return decoded if order is None else decoded.take(np.argsort(order), axis=1)

        self.put_packed(Packed.of(Tensor(shape, values), form, codes, order))

    def put_packed(self, weight: Packed) -> None:
        self.tensors[f"{self.name}.weight"] = weight.made_of(self._taken[0])
        # Several tools give every layer a bias, of zeros where the model has none.
        bias = self.tensors.get(f"{self.name}.bias")
        if bias and bias.dtype in FLOAT_TYPES and not bias.whole().any():
            self.tensors[f"{self.name}.bias"] = replace(bias, spare=True)


def layers_with(tensors: Tensors, *parts: str, separator: str = ".") -> list[QuantizedLayer]:
    """The layers that have one of these tensors."""
    cached, lock = lru_cache(maxsize=2)(lambda load: load()), threading.Lock()
    ends = [separator + part for part in parts]
    names = (name.removesuffix(end) for name in tensors for end in ends if name.endswith(end))
    return [QuantizedLayer(name, tensors, cached, lock, separator) for name in dict.fromkeys(names)]


def spare_activation_scales(tensors: Tensors) -> None:
    if unused := [name for name in tensors if name.endswith(_ACTIVATION_PARTS)]:
        log.info("Activations and the cache are rounded in nspeed's way, so their stored scales are not used.")
        tensors.update({name: replace(tensors[name], spare=True) for name in unused})


@dataclass(frozen=True)
class Choices:
    """The bit widths and group sizes that the settings name for any layer."""

    bits: tuple[int, ...]
    groups: tuple[int, ...]

    def group(self, inputs: int, count: int) -> int | None:
        """The size that cuts the inputs into `count` groups."""
        return next((size for size in (inputs, *self.groups) if ceil_div(inputs, size) == count), None)


def layer_overrides(settings: Config) -> list[Config]:
    """The settings of single layers that are quantized: GPTQModel's `dynamic` and AutoRound's `extra_config`."""
    sections = (settings.section(key) for key in ("dynamic", "extra_config"))
    layers = (section.section(name) for section in sections for name, value in section.values.items() if value)
    return [layer for layer in layers if layer.count("bits", 1) < _UNQUANTIZED_BITS]


def read_choices(settings: Config, known_bits: tuple[int, ...]) -> Choices:
    bits, groups = [], []
    for one in (settings, *layer_overrides(settings)):
        if one is settings or one.has("bits"):
            bits.append(one.count("bits"))
            if bits[-1] not in known_bits:
                one.refuse("bits", f"nspeed reads this format at {listed(map(str, known_bits))} bits")
        if one.has("group_size") and one.values["group_size"] != -1:
            groups.append(one.count("group_size"))
    return Choices(tuple(dict.fromkeys(bits)), tuple(dict.fromkeys(groups)))


def dense_words(count: int, bits: int) -> int:
    return ceil_div(count * bits, 32)


def padded_words(count: int, bits: int) -> int:
    return ceil_div(count, 32 // bits)


def unpack_dense(words: NDArray[Any], bits: int, count: int) -> Bytes:
    """The first `count` fields of each row. A field may begin in one word and end in the next."""
    data = np.ascontiguousarray(words).view(np.uint8)
    # Eight fields fill `bits` bytes, so each of the eight lies alike in every such run.
    runs = np.pad(data, ((0, 0), (0, -data.shape[1] % bits))).reshape(len(data), -1, bits)
    fields = np.empty((*runs.shape[:2], 8), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        field = runs[..., byte] >> shift
        if shift + bits > 8:
            field |= runs[..., byte + 1] << (8 - shift)
        fields[..., index] = field & ((1 << bits) - 1)
    return fields.reshape(len(data), -1)[:, :count]


def unpack_padded(words: NDArray[Any], bits: int, count: int) -> Bytes:
    """The same where each 32-bit word holds only whole fields."""
    fields = words.view(np.uint32)[..., None] >> np.arange(0, 33 - bits, bits, dtype=np.uint32)
    return (fields & ((1 << bits) - 1)).astype(np.uint8).reshape(len(words), -1)[:, :count]
