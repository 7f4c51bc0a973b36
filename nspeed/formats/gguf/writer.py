"""Writes a GGUF file as a stream of chunks, so that memory does not follow the model's size.

The header is packed here, as the mirror of header.py. The gguf package's writer opens its own file, which rules out
knowing the size first and holding the temporary, and it refuses the empty arrays that a file may bring along.
"""

import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nspeed import limits
from nspeed.errors import ModelFileError
from nspeed.formats.gguf import spec
from nspeed.formats.gguf.spec import GGML_TYPES
from nspeed.formats.source import Metadata, MetadataValue, Progress, progress_counter
from nspeed.utils.files import atomic_file

# GGUF's default, left unstated: llama-quantize copies a stated alignment into its output, but always pads to 32.
_ALIGNMENT = 32

Chunks: TypeAlias = Callable[[], Iterable[NDArray[Any]]]

_TYPE_IDS = {dtype: type_id for type_id, dtype in spec.NUMBER_TYPES.items()}


@dataclass(frozen=True)
class StoredTensor:
    """`shape` is in NumPy's order and counts values. `chunks()` gives arrays of any dtype: their bytes, in order."""

    name: str
    shape: tuple[int, ...]
    ggml_type: int
    chunks: Chunks

    @property
    def nbytes(self) -> int:
        return GGML_TYPES[self.ggml_type].nbytes(self.shape)


class _UnwritableError(Exception):
    """What was given cannot go into a file that both our reader and llama.cpp accept."""


def write_gguf(
    path: str | os.PathLike[str], metadata: Metadata, tensors: Sequence[StoredTensor], progress: Progress | None = None
) -> None:
    """Write `path`, or leave it as it was. `progress` counts the tensors' bytes."""
    try:
        header, size = _header_and_size(metadata, tensors)
        advance = progress_counter(progress, sum(tensor.nbytes for tensor in tensors))
        with atomic_file(Path(path), size) as write:
            write(header)
            for tensor in tensors:
                for chunk in _counted_chunks(tensor):
                    write(chunk)
                    advance(len(chunk))
                write(bytes(-tensor.nbytes % _ALIGNMENT))
    except _UnwritableError as error:
        raise ModelFileError(f"Cannot write {path}: {error}.") from None


def gguf_bytes(metadata: Metadata, tensors: Sequence[StoredTensor]) -> int:
    try:
        return _header_and_size(metadata, tensors)[1]
    except _UnwritableError as error:
        raise ModelFileError(f"Cannot write this model: {error}.") from None


def _header_and_size(metadata: Metadata, tensors: Sequence[StoredTensor]) -> tuple[bytes, int]:
    header = _header({key: metadata[key] for key in metadata if key != spec.ALIGNMENT_KEY}, tensors)
    return header, len(header) + sum(spec.aligned(tensor.nbytes, _ALIGNMENT) for tensor in tensors)


def _counted_chunks(tensor: StoredTensor) -> Iterator[memoryview]:
    count = 0
    for chunk in tensor.chunks():
        count += chunk.nbytes
        if count > tensor.nbytes:
            raise _UnwritableError(f"{tensor.name} came with more than the {tensor.nbytes:,} bytes of its shape")
        yield np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data
    if count < tensor.nbytes:
        raise _UnwritableError(f"{tensor.name} came with {count:,} of the {tensor.nbytes:,} bytes of its shape")


def _header(metadata: Metadata, tensors: Sequence[StoredTensor]) -> bytes:
    _check_count(len(metadata), limits.MAX_KEYS, "keys")
    _check_count(len(tensors), limits.MAX_TENSORS, "tensors")
    texts = sum(len(value) for value in metadata.values() if isinstance(value, list | tuple))
    _check_count(texts, limits.MAX_LISTED_TEXTS, "texts in its arrays")
    parts = [spec.MAGIC, struct.pack("<IQQ", spec.VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        try:
            parts += [_name(key, limits.MAX_KEY_BYTES), _value(key, value)]
        except UnicodeEncodeError:
            raise _UnwritableError(f"{key} holds text that is not valid Unicode") from None
    offset, names = 0, set()
    for tensor in tensors:
        if tensor.name in names:
            raise _UnwritableError(f"there are two tensors named {tensor.name}")
        names.add(tensor.name)
        parts.append(_tensor_entry(tensor, offset))
        offset += spec.aligned(tensor.nbytes, _ALIGNMENT)
    length = sum(map(len, parts))
    _check_count(length, limits.MAX_HEADER_BYTES, "bytes of header")
    return b"".join([*parts, bytes(-length % _ALIGNMENT)])


def _tensor_entry(tensor: StoredTensor, offset: int) -> bytes:
    name = _name(tensor.name, limits.MAX_NAME_BYTES)
    if tensor.ggml_type not in GGML_TYPES:
        raise _UnwritableError(f"{tensor.name} has the unknown tensor type {tensor.ggml_type}")
    if problem := spec.shape_problem(tensor.shape, GGML_TYPES[tensor.ggml_type]):
        raise _UnwritableError(f"{tensor.name} {problem}")
    rank = len(tensor.shape)
    return name + struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), tensor.ggml_type, offset)


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise _UnwritableError(f"it would have {count:,} {what}, and the limit is {limit:,}")


def _name(name: str, limit: int) -> bytes:
    if not name.isprintable() or not 0 < len(name.encode()) <= limit:
        raise _UnwritableError(f"the name {name!r} is not 1 to {limit:,} bytes of printable text")
    return _string(name)


def _string(text: str) -> bytes:
    data = text.encode("utf-8", spec.TEXT_ERRORS)
    return len(data).to_bytes(8, "little") + data


def _value(key: str, value: MetadataValue) -> bytes:
    if isinstance(value, str):
        _check_count(len(value.encode("utf-8", spec.TEXT_ERRORS)), limits.MAX_TEXT_BYTES, f"bytes in {key}")
        return struct.pack("<I", spec.STRING) + _string(value)
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return _array_start(spec.STRING, len(value)) + b"".join(map(_string, value))
    numbers = _typed(key, value)
    _check_count(numbers.nbytes, limits.MAX_ARRAY_BYTES, f"bytes in {key}")
    type_id = _TYPE_IDS[numbers.dtype]
    start = _array_start(type_id, numbers.size) if numbers.ndim else struct.pack("<I", type_id)
    return start + numbers.tobytes()


def _array_start(type_id: int, count: int) -> bytes:
    return struct.pack("<IIQ", spec.ARRAY, type_id, count)


def _typed(key: str, value: MetadataValue) -> NDArray[Any]:
    if isinstance(value, bool | np.generic | np.ndarray):
        numbers = np.asarray(value)
        if numbers.dtype in _TYPE_IDS and numbers.ndim <= 1:
            return numbers
    elif isinstance(value, int):
        if not 0 <= value < 2**32:
            raise _UnwritableError(f"{key} is {value}, which is outside 0 to {2**32 - 1:,}")
        return np.asarray(value, np.uint32)
    elif isinstance(value, float):
        return np.asarray(value, np.float32)
    raise _UnwritableError(f"{key} is not text, a number, a list of texts or a flat NumPy array of a GGUF type")
