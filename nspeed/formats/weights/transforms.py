"""Input transforms: what happens to a matrix's input before the product, and the small tensors that store that."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed import _native
from nspeed.errors import ModelFileError
from nspeed.formats.gguf.reader import GgufFile
from nspeed.formats.gguf.spec import GGML_TYPES
from nspeed.formats.gguf.writer import StoredTensor
from nspeed.formats.source import Floats
from nspeed.formats.weights.format_metadata import Description, StoredTransform
from nspeed.utils.system import chosen_isa

HADAMARD_SIZES = (16, 32, 64, 128, 256)
# Up to this size a matrix product beats NumPy's passes of sums and differences.
_PRODUCT_SIZE = 64
_TYPES: dict[str, dict[str, type[np.generic]]] = {
    "order": {"I16": np.int16, "I32": np.int32},
    "scales": {"F16": np.float16, "F32": np.float32},
}


@dataclass(frozen=True, eq=False)
class InputTransform:
    """x' = H (x[order] * scales), and the stored matrix multiplies x'.

    H is Sylvester's orthonormal Hadamard matrix, applied to each run of `hadamard` inputs. The methods work on the last
    axis, and give float64 for float64 and otherwise float32.
    """

    order: NDArray[np.int32] | None = None
    scales: Floats | None = None
    hadamard: int = 0

    def __post_init__(self) -> None:
        for name, dtype in (("order", np.int32), ("scales", np.float32)):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, np.ascontiguousarray(values, dtype))

    def inputs(self, x: NDArray[Any]) -> NDArray[Any]:
        x = self._ordered(x)
        if self.hadamard and x.dtype == np.float32:
            return self._natively(x, self.scales)
        return _rotated(x if self.scales is None else x * self.scales, self.hadamard)

    def weights(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """The matrix to store, which does to x' what this one does to x."""
        matrix = self._ordered(matrix)
        if self.hadamard and matrix.dtype == np.float32:
            return self._natively(matrix, None if self.scales is None else np.reciprocal(self.scales))
        return _rotated(matrix if self.scales is None else matrix / self.scales, self.hadamard)

    def restore(self, stored: NDArray[Any]) -> NDArray[Any]:
        """The matrix that does to x what the stored one does to x'. It is in NumPy, as the kernels' reference."""
        matrix = _rotated(_floats(stored), self.hadamard)
        if self.scales is not None:
            matrix = matrix * self.scales
        return matrix if self.order is None else matrix.take(np.argsort(self.order), axis=-1)

    def problem(self, width: int) -> str | None:
        """Why it cannot be applied to inputs of this width."""
        if self.order is not None and not (
            self.order.shape == (width,) and np.array_equal(np.sort(self.order), np.arange(width))
        ):
            return f"its order is not a permutation of {width} inputs"
        if self.scales is not None and not (
            self.scales.shape == (width,) and np.isfinite(self.scales).all() and self.scales.all()
        ):
            return f"its scales are not {width} finite numbers other than 0"
        if self.hadamard and (self.hadamard not in HADAMARD_SIZES or width % self.hadamard):
            return f"its Hadamard size {self.hadamard} is not a power of two from 16 to 256 that divides {width}"
        return None

    @property
    def label(self) -> str:
        words = [word for word, part in (("order", self.order), ("scales", self.scales)) if part is not None]
        return "+".join([*words, f"hadamard{self.hadamard}"] if self.hadamard else words)

    def stored(self) -> dict[str, NDArray[Any]]:
        """The order and the scales as a file holds them: in 16 bits where that loses nothing."""
        parts: dict[str, NDArray[Any]] = {}
        for name, values, short in (("order", self.order, np.int16), ("scales", self.scales, np.float16)):
            if values is not None:
                with np.errstate(over="ignore"):
                    narrow = values.astype(short)
                parts[name] = narrow if np.array_equal(narrow, values) else values
        return parts

    def _natively(self, x: Floats, scales: Floats | None) -> Floats:
        rows = x.reshape(-1, x.shape[-1])
        out = np.empty(rows.shape, np.float32)
        _native.transform_rows(chosen_isa(), rows, scales, self.hadamard, out)
        return out.reshape(x.shape)

    def _ordered(self, x: NDArray[Any]) -> NDArray[Any]:
        return _floats(x) if self.order is None else _floats(x).take(self.order, axis=-1)


def _floats(x: NDArray[Any]) -> NDArray[Any]:
    return x if x.dtype == np.float64 else x.astype(np.float32, copy=False)


@functools.cache
def _hadamard_matrix(size: int) -> NDArray[Any]:
    return np.ones((1, 1)) if size == 1 else np.kron([[1.0, 1.0], [1.0, -1.0]], _hadamard_matrix(size // 2))


def _rotated(x: NDArray[Any], size: int) -> NDArray[Any]:
    if not size:
        return x
    run = min(size, _PRODUCT_SIZE)
    result: NDArray[Any] = x.reshape(-1, run) @ (_hadamard_matrix(run) / np.sqrt(size)).astype(x.dtype)
    while run < size:
        first, second = result.reshape(-1, 2, run).transpose(1, 0, 2)
        difference = first - second
        first += second
        second[...] = difference
        run *= 2
    return result.reshape(x.shape)


class TransformTensors:
    """Collects the tensors to write. Equal values are stored once."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[str, str, bytes], StoredTensor] = {}

    def add(self, weight: str, width: int, transform: InputTransform | None) -> StoredTransform | None:
        if transform is None or not transform.label:
            return None
        if problem := transform.problem(width):
            raise ModelFileError(f"The input transform of {weight} cannot be stored: {problem}.")
        names = {part: self._name(part, values) for part, values in transform.stored().items()}
        return StoredTransform(names.get("order"), names.get("scales"), int(transform.hadamard))

    def tensors(self) -> list[StoredTensor]:
        return list(self._tensors.values())

    def _name(self, part: str, values: NDArray[Any]) -> str:
        kind = next(kind for kind in GGML_TYPES.values() if _TYPES[part].get(kind.name) is values.dtype.type)
        new = StoredTensor(f"nspeed.input_{part}.{len(self._tensors)}", values.shape, kind.id, lambda: [values])
        return self._tensors.setdefault((part, kind.name, values.tobytes()), new).name


def read_transforms(holders: Mapping[str, GgufFile], described: Mapping[str, Description]) -> dict[str, InputTransform]:
    """By the name of each weight that has one. Weights that share a transform get the same object."""
    distinct: dict[tuple[StoredTransform, int], InputTransform] = {}
    transforms = {}
    for name, description in described.items():
        if description.transform is None or name not in holders:
            continue
        key = description.transform, description.shape[-1]
        if key not in distinct:
            try:
                distinct[key] = _read(holders, *key)
            except ValueError as error:
                raise ModelFileError(
                    f"{holders[name].path} is damaged: the input transform of {name} is unusable, since {error}. "
                    "Quantize it again."
                ) from None
        transforms[name] = distinct[key]
    return transforms


def _read(holders: Mapping[str, GgufFile], stored: StoredTransform, width: int) -> InputTransform:
    def values(part: str, name: str | None) -> NDArray[Any] | None:
        if name is None:
            return None
        if name not in holders:
            raise ValueError(f"the tensor {name!r} is missing")
        info = holders[name].tensors[name]
        dtype = _TYPES[part].get(GGML_TYPES[info.ggml_type].name)
        if dtype is None or info.shape != (width,):
            raise ValueError(f"{name} is not {width} numbers of the type {' or '.join(_TYPES[part])}")
        return holders[name].read(name, 0, info.nbytes).view(dtype)

    transform = InputTransform(values("order", stored.order), values("scales", stored.scales), stored.hadamard)
    if problem := transform.problem(width):
        raise ValueError(problem)
    return transform
