"""Parses a GGUF header. The file is untrusted, so every count, size and offset is checked before it is used."""

import struct
from collections import UserDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nspeed import limits
from nspeed.errors import ModelFileError
from nspeed.formats.gguf import spec
from nspeed.formats.gguf.spec import GGML_TYPES, TensorInfo
from nspeed.formats.source import Metadata, MetadataValue
from nspeed.utils.file_magic import HEAD_BYTES, describe_non_gguf
from nspeed.utils.files import distinct_size_texts, size_text
from nspeed.utils.platform.mapping import Map

_DEFAULT_ALIGNMENT = 32
_AGAIN = "Copy, convert or quantize it again."
_length_at = struct.Struct("<Q").unpack_from


@dataclass(frozen=True)
class _PackedStrings:
    """A string array as the file stores it. Running a model never needs the longest ones, so they wait."""

    data: bytes

    def unpack(self) -> list[str]:
        strings, position = [], 0
        while position < len(self.data):
            start = position + 8
            position = start + _length_at(self.data, position)[0]
            strings.append(self.data[start:position].decode("utf-8", spec.TEXT_ERRORS))
        return strings


# Bytes are a text that has not been decoded.
_Stored: TypeAlias = MetadataValue | _PackedStrings | bytes


class _LazyMetadata(UserDict[str, Any]):
    def __getitem__(self, key: str) -> MetadataValue:
        value: _Stored = self.data[key]
        if isinstance(value, _PackedStrings):
            value = self.data[key] = value.unpack()
        elif isinstance(value, bytes):
            value = self.data[key] = value.decode("utf-8", spec.TEXT_ERRORS)
        return value


class _Cursor:
    """Reads GGUF's values in order, and never past the end of the file."""

    def __init__(self, data: Map, file_name: str) -> None:
        self.data = data
        self.file_name = file_name
        self.position = 0
        self._listed_texts = 0

    def error(self, problem: str) -> ModelFileError:
        return ModelFileError(f"{self.file_name} {problem}")

    def damaged(self, problem: str) -> ModelFileError:
        return self.error(f"is damaged: {problem}. {_AGAIN}")

    def take(self, count: int) -> bytes:
        start, stop = self.position, self.position + count
        if stop > limits.MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims more than the limit of {size_text(limits.MAX_HEADER_BYTES)}")
        if stop > len(self.data):
            raise self.error(f"is cut short: it ends inside its header, after {size_text(len(self.data))}. {_AGAIN}")
        self.position = stop
        return self.data[start:stop]

    def integer(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def count(self, width: int, limit: int, what: str) -> int:
        return self._within(self.integer(width), limit, what)

    def _within(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            raise self.damaged(f"it lists {count:,} {what}, and the limit is {limit:,}")
        return count

    def name(self, limit: int, what: str) -> str:
        data = self.take(self.count(8, limit, f"bytes for {what}"))
        # Names end up in messages, where a control character would act on the terminal.
        name = data.decode("utf-8", spec.TEXT_ERRORS)
        if not name or not name.isprintable():
            raise self.damaged(f"{data[:80]!r} is not valid as {what}")
        return name

    def value(self, key: str) -> _Stored:
        kind = self.integer(4)
        if kind == spec.STRING:
            return self.take(self.count(8, limits.MAX_TEXT_BYTES, f"bytes for {key}"))
        if kind != spec.ARRAY:
            number: np.generic = self._numbers(kind, 1, key)[0]
            return bool(number) if isinstance(number, np.bool_) else number
        kind = self.integer(4)
        if kind == spec.ARRAY:
            raise self.damaged(f"{key} is a nested array")
        count = self.integer(8)
        return self._strings(count) if kind == spec.STRING else self._numbers(kind, count, key)

    def _numbers(self, kind: int, count: int, key: str) -> NDArray[Any]:
        dtype = spec.NUMBER_TYPES.get(kind)
        if dtype is None:
            raise self.damaged(f"{key} has the unknown value type {kind}")
        data = self.take(self._within(count * dtype.itemsize, limits.MAX_ARRAY_BYTES, f"bytes for {key}"))
        return np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)

    def _strings(self, count: int) -> _PackedStrings:
        self._listed_texts = self._within(self._listed_texts + count, limits.MAX_LISTED_TEXTS, "texts in its arrays")
        # This loop is nearly all of the time that opening takes, so the bounds are checked once, by `take`.
        data, stop = self.data, self.position
        try:
            for _ in range(count):
                stop += 8 + _length_at(data, stop)[0]
        except (struct.error, OverflowError):
            stop += 8
        return _PackedStrings(self.take(stop - self.position))


def _check_format(cursor: _Cursor) -> None:
    head = cursor.data[:HEAD_BYTES]
    if not spec.MAGIC.startswith(head[:4]):
        raise cursor.error(describe_non_gguf(head))
    cursor.take(len(spec.MAGIC))
    version = cursor.integer(4)
    if version == 0:
        raise cursor.damaged("its version is 0")
    if version & 0xFFFF == 0:
        raise cursor.error("is a big-endian GGUF file. Get the little-endian one, or convert the checkpoint again.")
    if version < spec.OLDEST_VERSION:
        raise cursor.error(f"is in the older GGUF version {version}. Convert the checkpoint again with ns-convert.")
    if version > spec.VERSION:
        raise cursor.error(f"is GGUF version {version}, and this nspeed reads up to {spec.VERSION}. Upgrade nspeed.")


def _read_metadata(cursor: _Cursor, count: int) -> Metadata:
    values = _LazyMetadata()
    for _ in range(count):
        key = cursor.name(limits.MAX_KEY_BYTES, "a key")
        if key in values:
            raise cursor.damaged(f"it has the key {key[:200]} twice")
        values[key] = cursor.value(key[:200])
    return values


def _read_tensor(cursor: _Cursor) -> tuple[str, tuple[int, ...], int, int, int]:
    """The fields of the next `TensorInfo`, with the offset still counted from the start of the data."""
    name = cursor.name(limits.MAX_NAME_BYTES, "a tensor's name")
    rank = cursor.count(4, limits.MAX_DIMENSIONS, f"dimensions for {name}")
    *sizes, type_id, offset = struct.unpack(f"<{rank}QIQ", cursor.take(8 * rank + 12))
    shape = tuple(sizes[::-1]) or (1,)
    kind = GGML_TYPES.get(type_id)
    if kind is None:
        raise cursor.error(
            f"stores {name} in tensor type {type_id}, which this nspeed does not know. "
            "Upgrade nspeed, or use a file in another precision."
        )
    if problem := spec.shape_problem(shape, kind):
        raise cursor.damaged(f"{name} {problem}")
    return name, shape, type_id, offset, kind.nbytes(shape)


def _alignment(cursor: _Cursor, metadata: Metadata) -> int:
    value = metadata.get(spec.ALIGNMENT_KEY, np.uint32(_DEFAULT_ALIGNMENT))
    # GGUF asks for a multiple of 8, which also keeps every mapped value on its natural boundary.
    if not isinstance(value, np.uint32) or not 8 <= value <= limits.MAX_ALIGNMENT or int(value).bit_count() != 1:
        raise cursor.damaged(f"{spec.ALIGNMENT_KEY} is not a power of two from 8 to {limits.MAX_ALIGNMENT:,}")
    return int(value)


def _check_placement(cursor: _Cursor, tensors: Mapping[str, TensorInfo], alignment: int) -> None:
    end, previous = cursor.position, "the header"
    for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
        if tensor.offset % alignment:
            raise cursor.damaged(f"{tensor.name} does not start at a multiple of {alignment} bytes")
        if tensor.offset < end:
            raise cursor.damaged(f"{tensor.name} overlaps {previous}")
        end, previous = tensor.offset + tensor.nbytes, tensor.name
    if end > len(cursor.data):
        has, listed = distinct_size_texts(len(cursor.data), end)
        raise cursor.error(f"is cut short: it has {has} of the {listed} that its header lists. {_AGAIN}")


def read_header(data: Map, file_name: str) -> tuple[Metadata, Mapping[str, TensorInfo]]:
    """The metadata and the tensors, in file order. Neither keeps a reference to `data`."""
    cursor = _Cursor(data, file_name)
    _check_format(cursor)
    tensor_count = cursor.count(8, limits.MAX_TENSORS, "tensors")
    metadata = _read_metadata(cursor, cursor.count(8, limits.MAX_KEYS, "keys"))
    listed = [_read_tensor(cursor) for _ in range(tensor_count)]
    alignment = _alignment(cursor, metadata)
    data_start = spec.aligned(cursor.position, alignment)
    tensors: dict[str, TensorInfo] = {}
    for name, shape, type_id, offset, nbytes in listed:
        if name in tensors:
            raise cursor.damaged(f"it has the tensor {name} twice")
        tensors[name] = TensorInfo(name, shape, type_id, data_start + offset, nbytes)
    _check_placement(cursor, tensors, alignment)
    return metadata, tensors
