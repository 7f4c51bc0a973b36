"""The tensors of a model file, each with its format: as bytes for the kernels, or decoded to floats."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import numpy as np

from nspeed.errors import ModelFileError
from nspeed.formats.gguf.reader import GgufFile
from nspeed.formats.gguf.spec import BF16, F16, F32, I8
from nspeed.formats.source import Bytes, Floats, Tensor, matrix_shape
from nspeed.formats.weights import codes
from nspeed.formats.weights.codes import decode
from nspeed.formats.weights.descriptions import Description
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import NUMBER_BYTES, Format, InputRange, Plain, numpy_type

PLAIN_TYPES = {"f32": F32, "f16": F16, "bf16": BF16}
_PLAIN_FORMATS = {F32: Plain("f32"), F16: Plain("f16"), BF16: Plain("bf16")}


class Loadable(Protocol):
    """What the runtime needs of a weight, wherever it is kept."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def format(self) -> Format: ...
    @property
    def transform(self) -> InputTransform | None: ...
    @property
    def input_range(self) -> InputRange | None: ...
    def data(self) -> Bytes: ...
    def read(self) -> Floats: ...


@dataclass(frozen=True)
class Weight:
    file: GgufFile
    name: str
    shape: tuple[int, ...]
    format: Format
    transform: InputTransform | None = field(default=None, kw_only=True)
    input_range: InputRange | None = field(default=None, kw_only=True)  # Of static activation scales.

    @property
    def nbytes(self) -> int:
        return self.file.tensors[self.name].nbytes

    @property
    def data_bytes(self) -> int:
        """The size of `data()`."""
        return self.nbytes

    def data(self) -> Bytes:
        """The bytes that the kernels read."""
        return self.file.mapped(self.name)

    def rows(self, start: int, stop: int) -> Floats:
        """Dequantized rows, with any input transform undone. A stack's rows are those of its matrices in turn."""
        stored = self.stored_values(start, stop)
        return self.transform.restore(stored) if self.transform else stored

    def stored_values(self, start: int, stop: int) -> Floats:
        """The rows that multiply the transformed input."""
        if isinstance(self.format, Plain):
            row_shape = self.shape[1:][-1:]
            row_bytes = math.prod(row_shape) * NUMBER_BYTES[self.format.number]
            data = self.file.read(self.name, start * row_bytes, stop * row_bytes)
            return data.view(numpy_type(self.format.number)).astype(np.float32, copy=False).reshape(-1, *row_shape)
        read = partial(self.file.read, self.name)
        return decode(self.format, codes.unpack_rows(self.format, self.shape[-1], read, start, stop))

    def tensor(self) -> Tensor:
        return Tensor.from_matrix(self.shape, self.rows)

    def read(self) -> Floats:
        return self.tensor().read()


def stored_as(form: Format, shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """The GGUF type and shape that hold a tensor of this format."""
    if isinstance(form, Plain):
        return PLAIN_TYPES[form.number], shape
    return I8, codes.tiled_shape(form, *matrix_shape(shape))


def open_weight(file: GgufFile, name: str, description: Description | None) -> Weight:
    info = file.tensors[name]
    if description and description.format:
        if stored_as(description.format, description.shape) != (info.ggml_type, info.shape):
            raise ModelFileError(f"{file.path} is damaged: {name} does not have the size of its format.")
        return Weight(file, name, description.shape, description.format, input_range=description.input_range)
    return Weight(file, name, info.shape, _PLAIN_FORMATS[info.ggml_type])
