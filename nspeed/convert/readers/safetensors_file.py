"""Reads a safetensors file a block of rows at a time.

The safetensors package (0.8) cannot do that in flat memory: a mapped file becomes resident, and its `pread` backend
reads the whole tensor for each slice. Nor can it give fp8 without torch.
"""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.convert.files import open_file
from nspeed.convert.tensors import FP8, CheckpointTensor
from nspeed.errors import CheckpointError
from nspeed.formats.source import Floats, Tensor
from nspeed.formats.weights.weight_format import numpy_type

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
# BF16 is read as the upper half of a float32: importing ml_dtypes for it would take a second.
_DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16, "F64": np.float64, FP8: np.uint8}
_DTYPES |= {"U8": np.uint8, "I8": np.int8, "I32": np.int32, "I64": np.int64}


def _widen(block: NDArray[Any], dtype: str) -> Floats:
    if dtype == FP8:  # A table is several times faster than converting each value.
        block = np.arange(256, dtype=np.uint8).view(numpy_type("e4m3")).astype(np.float32)[block]
    if dtype == "BF16":
        block = np.left_shift(block, 16, dtype=np.uint32).view(np.float32)
    return block.astype(np.float32, copy=False)


def _lazy(path: Path, fields: dict[str, Any], data_start: int) -> CheckpointTensor:
    dtype, shape, (begin, end) = str(fields["dtype"]), tuple(fields["shape"]), fields["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
        raise ValueError("a size or offset is not a whole number")
    if dtype in _DTYPES and end - begin != math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize:
        raise ValueError("a tensor's size does not match its shape")

    def read(firsts: Sequence[int], count: int) -> NDArray[Any]:
        """A row of `count` values from each of these places in the flattened tensor."""
        block = np.empty((len(firsts), count), _DTYPES[dtype])
        with open_file(path) as file:
            for first, row in zip(firsts, block, strict=True):
                file.seek(data_start + begin + first * block.itemsize)
                remaining = row.view(np.uint8).data
                while remaining:
                    if not (done := file.readinto(remaining)):
                        raise CheckpointError(f"{path} was cut short while it was being read. Download it again.")
                    remaining = remaining[done:]
        return block

    def rows(start: int, stop: int) -> Floats:
        width = shape[-1] if len(shape) > 1 else 1
        return _widen(read([start * width], (stop - start) * width), dtype).reshape(stop - start, *shape[1:][-1:])

    def columns(start: int, stop: int) -> Floats:
        return _widen(np.ascontiguousarray(read(range(start, math.prod(shape), shape[1]), stop - start).T), dtype)

    def stored() -> NDArray[Any]:
        block = read([0], math.prod(shape)).reshape(shape)
        return block.view(numpy_type("bf16")) if dtype == "BF16" else block

    return CheckpointTensor(
        shape, Tensor.from_matrix(shape, rows).rows, columns, dtype, matrix_rows=rows, read_stored=stored
    )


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
        entries = {name: fields for name, fields in json.loads(header).items() if name != "__metadata__"}
        tensors = {name: _lazy(path, fields, data_start) for name, fields in entries.items()}
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged header ({error}). Download it again.") from None
    _check_size(path, size, data_start + max((fields["data_offsets"][1] for fields in entries.values()), default=0))
    return tensors
