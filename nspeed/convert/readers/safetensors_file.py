"""Reads a safetensors file with plain reads: the safetensors package maps it, and resident memory would grow."""

import json
import math
import os
from dataclasses import dataclass, replace
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.convert.readers.files import open_file
from nspeed.convert.tensors import FP8, CheckpointTensor
from nspeed.errors import CheckpointError
from nspeed.formats.source import Floats, matrix_shape
from nspeed.formats.weights.weight_format import numpy_type

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
# BF16 is read as the upper half of a float32: importing ml_dtypes for it would take a second.
_DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16, "F64": np.float64, FP8: np.uint8}
_DTYPES |= {"U8": np.uint8, "I8": np.int8, "I32": np.int32, "I64": np.int64}


@dataclass(frozen=True)
class _Entry:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int

    def rows(self, start: int, stop: int) -> Floats:
        block = np.empty((stop - start, *self.shape[1:]), _DTYPES[self.dtype])
        with open_file(self.path) as file:
            self._fill(file, block, start * math.prod(self.shape[1:]))
        return self._widen(block)

    def stored(self) -> NDArray[Any]:
        block = np.empty(self.shape, _DTYPES[self.dtype])
        with open_file(self.path) as file:
            self._fill(file, block, 0)
        return block.view(numpy_type("bf16")) if self.dtype == "BF16" else block

    def matrix_rows(self, start: int, stop: int) -> Floats:
        return replace(self, shape=matrix_shape(self.shape)).rows(start, stop)

    def columns(self, start: int, stop: int) -> Floats:
        block = np.empty((self.shape[0], stop - start), _DTYPES[self.dtype])
        with open_file(self.path) as file:
            for index, row in enumerate(block):
                self._fill(file, row, index * self.shape[1] + start)
        return self._widen(np.ascontiguousarray(block.T))

    def _widen(self, block: NDArray[Any]) -> Floats:
        if self.dtype == FP8:  # A table is several times faster than converting each value.
            block = np.arange(256, dtype=np.uint8).view(numpy_type("e4m3")).astype(np.float32)[block]
        if self.dtype == "BF16":
            block = np.left_shift(block, 16, dtype=np.uint32).view(np.float32)
        return block.astype(np.float32, copy=False)

    def _fill(self, file: FileIO, target: NDArray[Any], first_value: int) -> None:
        file.seek(self.start + first_value * target.itemsize)
        remaining = target.reshape(-1).view(np.uint8).data
        while remaining:
            count = file.readinto(remaining)
            if not count:
                raise CheckpointError(f"{self.path} was cut short while it was being read. Download it again.")
            remaining = remaining[count:]


def _entry(path: Path, fields: dict[str, Any], data_start: int) -> _Entry:
    dtype, shape, (start, stop) = str(fields["dtype"]), tuple(fields["shape"]), fields["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, stop)):
        raise ValueError("a size or offset is not a whole number")
    if dtype in _DTYPES and stop - start != math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize:
        raise ValueError("a tensor's size does not match its shape")
    return _Entry(path, dtype, shape, data_start + start, data_start + stop)


def _check_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise CheckpointError(f"{path} is cut short: it has {size:,} of at least {needed:,} bytes. Download it again.")


def read_safetensors(path: Path) -> dict[str, CheckpointTensor]:
    with open_file(path) as file:
        size = os.fstat(file.fileno()).st_size
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise CheckpointError(f"{path} is not a safetensors file. Download it again.")
        data_start = _LENGTH_BYTES + header_bytes
        _check_size(path, size, data_start)
        header = file.read(header_bytes)
    try:
        listed = json.loads(header).items()
        entries = {name: _entry(path, fields, data_start) for name, fields in listed if name != "__metadata__"}
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged header ({error}). Download it again.") from None
    _check_size(path, size, max((entry.stop for entry in entries.values()), default=0))
    return {
        name: CheckpointTensor(
            entry.shape, entry.rows, entry.columns, entry.dtype, matrix_rows=entry.matrix_rows, read_stored=entry.stored
        )
        for name, entry in entries.items()
    }
