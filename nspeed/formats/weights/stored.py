"""The tensors of a model file, each with its format: as bytes for the kernels, or decoded to floats."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import TypeAlias, TypeVar

import numpy as np

from nspeed.errors import ModelFileError
from nspeed.formats.gguf.reader import GgufFile
from nspeed.formats.gguf.spec import BF16, F16, F32, I8, aligned
from nspeed.formats.source import BLOCK_VALUES, Bytes, Floats, Tensor, matrix_shape
from nspeed.formats.weights.codes import PANEL_ROWS, Codes, decode, tiled_shape, unpack_rows
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import (
    NUMBER_BYTES,
    Format,
    InputRange,
    LoadedFormat,
    Plain,
    Tiled,
    numpy_type,
)
from nspeed.utils.files import size_text
from nspeed.utils.platform.mapping import map_memory, with_huge_pages

PLAIN_FORMATS = {F32: Plain("f32"), F16: Plain("f16"), BF16: Plain("bf16")}
_PLAIN_TYPES = {form.number: type_id for type_id, form in PLAIN_FORMATS.items()}
# Each thread holds a few megabytes of temporaries, and beyond this many the disk is the bottleneck.
MAX_IO_THREADS = 16
_CACHE_LINE = 64
_RUNS_PER_JOB = 16  # A waiting job takes 2 kB, which is 4% of a run of the smallest types.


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
        return decode(self.format, self.codes(start, stop))

    def codes(self, start: int, stop: int) -> Codes:
        assert isinstance(self.format, Tiled)
        return unpack_rows(self.format, self.shape[-1], partial(self.file.read, self.name), start, stop)

    def tensor(self) -> Tensor:
        return Tensor.from_matrix(self.shape, self.rows)

    def read(self) -> Floats:
        return self.tensor().read()


@dataclass(frozen=True)
class HeldWeight:
    """A weight that is in no model file, such as one that calibration has just rounded."""

    shape: tuple[int, ...]
    format: Format
    data: Callable[[], Bytes]
    read: Callable[[], Floats]
    transform: InputTransform | None = None
    input_range: InputRange | None = None


Loadable: TypeAlias = Weight | HeldWeight  # What the runtime can give to the kernels.


@dataclass(frozen=True)
class CopiedWeight(Weight):
    """A matrix that the kernels cannot read from the map, so that `load_copies` must give it memory of its own."""

    panels: Bytes | None = field(default=None, kw_only=True, compare=False, repr=False)  # Of floats, each is a row.

    @property
    def panels_shape(self) -> tuple[int, int]:
        rows, columns = matrix_shape(self.shape)
        if isinstance(self.format, Plain):
            return rows, columns * NUMBER_BYTES[self.format.number]
        return tiled_shape(self.format, rows, columns)

    @property
    def data_bytes(self) -> int:
        return math.prod(self.panels_shape)

    def data(self) -> Bytes:
        assert self.panels is not None
        return self.panels.reshape(-1)

    def runs_to_fill(self) -> Iterator[tuple[int, int]]:
        # The types that we only read are taken apart in NumPy, with temporaries of many times their small size.
        values = BLOCK_VALUES // 4 if isinstance(self.format, LoadedFormat) else BLOCK_VALUES
        return self.tensor().matrix().blocks(PANEL_ROWS, values)

    def fill(self, start: int, stop: int) -> None:
        """Writes the panels of these rows."""
        raise NotImplementedError


Copy = TypeVar("Copy", bound=CopiedWeight)


def load_copies(weights: Sequence[Copy], threads: int) -> list[Copy]:
    """The weights with their panels. Plain reads fill those, so the file's pages never become resident."""
    # All share one allocation, so that small ones get huge pages too.
    *starts, total = accumulate((aligned(weight.data_bytes, _CACHE_LINE) for weight in weights), initial=0)
    try:
        memory = np.frombuffer(with_huge_pages(map_memory(max(total, 1))), np.uint8)
    except OSError:
        raise ModelFileError(
            f"The model's weights need {size_text(total)} of memory, which the system refused. Use a smaller file."
        ) from None
    copies = [
        replace(weight, panels=memory[at : at + weight.data_bytes].reshape(weight.panels_shape))
        for weight, at in zip(weights, starts, strict=True)
    ]
    with ThreadPoolExecutor(min(threads, MAX_IO_THREADS)) as pool:
        runs = [(copy, rows) for copy in copies for rows in copy.runs_to_fill()]
        jobs = (runs[at : at + _RUNS_PER_JOB] for at in range(0, len(runs), _RUNS_PER_JOB))
        list(pool.map(lambda job: [copy.fill(*rows) for copy, rows in job], jobs))
    return copies


def stored_as(form: Format, shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """The GGUF type and shape that hold a tensor of this format."""
    if isinstance(form, Plain):
        return _PLAIN_TYPES[form.number], shape
    return I8, tiled_shape(form, *matrix_shape(shape))
