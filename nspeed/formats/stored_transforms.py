"""Input transforms as the small tensors that a file holds them in."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import ModelFileError
from nspeed.formats.descriptions import Description, StoredTransform
from nspeed.formats.ggml_types import GGML_TYPES
from nspeed.formats.gguf_file import GgufFile
from nspeed.formats.transform import InputTransform
from nspeed.formats.writer import StoredTensor

_TYPES: dict[str, dict[str, type[np.generic]]] = {
    "order": {"I16": np.int16, "I32": np.int32},
    "scales": {"F16": np.float16, "F32": np.float32},
}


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
