"""One quantized matrix of a checkpoint, in the terms of our weight formats."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nspeed.convert.tensors import FLOAT_TYPES, CheckpointTensor, Indices
from nspeed.errors import CheckpointError
from nspeed.formats.codes import Codes, decode
from nspeed.formats.source import Floats
from nspeed.formats.weight_format import PER_CHANNEL, Number, Tiled, numpy_type

Tensors: TypeAlias = dict[str, CheckpointTensor]
RowReader: TypeAlias = Callable[[Indices], Codes]  # Gives those rows, with their columns in the checkpoint's order.

WORDS = ("I32",)
WHOLE_NUMBERS = ("I32", "I64")
_SCALE_TYPES: dict[str, Number] = {"F16": "f16", "BF16": "bf16"}


@dataclass(frozen=True)
class Packed(CheckpointTensor):
    """Its shape is [outputs, inputs] however the layer stores it, and as a tensor it gives the decoded values.

    `codes` has its columns in `order`, in which each group is one run. The format's group may be of any size.
    """

    form: Tiled
    codes: RowReader
    order: Indices | None = field(default=None, compare=False)
    input_scales: Floats | None = field(default=None, compare=False)  # They multiply the inputs, in stored order.


class Loader:
    """Holds the last matrices that were read, still packed: most layouts spread one row over all of a tensor."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._load = lru_cache(maxsize=2)(lambda load: load())

    def reader(self, load: Callable[[], RowReader]) -> RowReader:
        def read(rows: Indices) -> Codes:
            with self._lock:
                loaded: RowReader = self._load(load)
            return loaded(rows)

        return read


def packed(shape: tuple[int, int], form: Tiled, read: RowReader, order: Indices | None = None) -> Packed:
    def codes(rows: Indices) -> Codes:
        parts = read(rows)
        return parts if order is None else replace(parts, codes=parts.codes.take(order, axis=1))

    def values(start: int, stop: int) -> Floats:
        decoded = decode(form, codes(np.arange(start, stop)))
        return decoded if order is None else decoded.take(np.argsort(order), axis=1)

    return Packed(shape, values, lambda start, stop: values(0, shape[0]).T[start:stop], "F32", form, codes, order)


def with_input_scales(tensor: Packed, scales: Floats) -> Packed:
    return replace(
        tensor,
        rows=lambda start, stop: tensor.rows(start, stop) * scales,
        columns=lambda start, stop: tensor.columns(start, stop) * scales[start:stop, None],
        input_scales=scales,
    )


def integer_format(bits: int, group: int, inputs: int, scales: CheckpointTensor, *, symmetric: bool) -> Tiled:
    return Tiled(
        f"int{bits}",
        bits,
        group if group < inputs else PER_CHANNEL,
        bias=1 << (bits - 1),
        scale=scale_type(scales),
        offset="none" if symmetric else "zero_point",
    )


def scale_type(scales: CheckpointTensor) -> Number:
    return _SCALE_TYPES.get(scales.dtype, "f32")


@dataclass(frozen=True)
class Layer:
    """The tensors whose names start with `name`. Those that are taken leave the checkpoint."""

    name: str
    tensors: Tensors
    loader: Loader

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors

    def take(self, part: str, dtypes: tuple[str, ...] = FLOAT_TYPES, axes: int | None = None) -> CheckpointTensor:
        if not self.has(part):
            self.refuse(f"it lacks {part}")
        tensor = self.tensors.pop(f"{self.name}.{part}")
        if tensor.dtype not in dtypes:
            self.refuse(f"its {part} has type {tensor.dtype}, not {' or '.join(dtypes)}")
        if axes not in (None, len(tensor.shape)) or 0 in tensor.shape:
            self.refuse(f"its {part} has shape {list(tensor.shape)}")
        return tensor

    def scales(self, tensor: CheckpointTensor) -> NDArray[Any]:
        values = tensor.whole().astype(numpy_type(scale_type(tensor)), copy=False)
        if not np.isfinite(values).all():
            self.refuse("its scales hold NaN or infinity")
        return values

    def order(self, groups: NDArray[Any], group: int, inputs: int) -> Indices | None:
        """The order of inputs that makes each group one run, given each input's group. None if they already are."""
        order, runs = np.argsort(groups, kind="stable"), np.arange(inputs) // group
        if groups.shape != (inputs,) or not np.array_equal(groups[order], runs):
            self.refuse(f"its g_idx does not put {inputs} inputs into groups of {group}")
        return None if np.array_equal(groups, runs) else order

    def misfit(self, **tensors: CheckpointTensor) -> NoReturn:
        shapes = ", ".join(f"{part} {list(tensor.shape)}" for part, tensor in tensors.items())
        self.refuse(f"no width and group size of its quantization settings gives the shapes {shapes}")

    def refuse(self, reason: str) -> NoReturn:
        raise CheckpointError(
            f"The quantized layer {self.name} cannot be read: {reason}. "
            "Check that the config belongs to these weights, or download them again."
        )

    def put(self, weight: Packed) -> None:
        self.tensors[f"{self.name}.weight"] = weight
        # Several tools give every layer a bias, of zeros where the model has none.
        bias = self.tensors.get(f"{self.name}.bias")
        if bias and bias.dtype in FLOAT_TYPES and not bias.whole().any():
            self.tensors[f"{self.name}.bias"] = replace(bias, spare=True)


def layers_with(tensors: Tensors, *parts: str) -> list[Layer]:
    """The layers that have one of these tensors."""
    loader = Loader()
    names = (name.removesuffix(f".{part}") for name in tensors for part in parts if name.endswith(f".{part}"))
    return [Layer(name, tensors, loader) for name in dict.fromkeys(names)]
