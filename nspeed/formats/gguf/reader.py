"""An open GGUF file, whole or split into parts: its checked header, and its tensors' bytes, mapped or read."""

import copy
import errno
import os
import re
import stat
import threading
import weakref
from contextlib import AbstractContextManager
from io import BufferedReader
from pathlib import Path

import numpy as np

from nspeed import limits
from nspeed.errors import ModelFileError, OutOfMemoryError
from nspeed.formats.gguf.header import read_header
from nspeed.formats.gguf.metadata import get_int
from nspeed.formats.source import Bytes
from nspeed.utils.files import size_text
from nspeed.utils.platform.filesystem import shared
from nspeed.utils.platform.mapping import Map, map_file, read_at, with_huge_pages, without_huge_pages

SPLIT_KEYS = _INDEX, _COUNT, _TENSORS = "split.no", "split.count", "split.tensors.count"
PART_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.ASCII | re.IGNORECASE)

_AGAIN = "Fetch all the parts again, from one place."


class GgufFile(AbstractContextManager["GgufFile"]):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._lock = threading.Lock()
        self._file = _open(self.path)
        try:
            data = _map(self._file, self.path)
            self.metadata, self.tensors = read_header(data, str(self.path))
        except BaseException:
            self._file.close()
            raise
        self.nbytes = len(data)
        self.header_bytes = min((tensor.offset for tensor in self.tensors.values()), default=self.nbytes)
        self._bytes: Bytes | None = np.frombuffer(data, np.uint8)
        self._map = weakref.ref(data)

    def duplicate(self) -> "GgufFile":
        """The same file, which stays open after this one is closed, for as long as it is referred to."""
        other = copy.copy(self)
        other._lock, other._file = threading.Lock(), os.fdopen(os.dup(self._file.fileno()), "rb")
        weakref.finalize(other, other._file.close)
        return other

    def expect_scattered_reads(self, name: str) -> None:
        """Keep a read of one row of this tensor from mapping the 2 MB around it."""
        if (data := self._map()) is not None:
            without_huge_pages(data, self.tensors[name].offset, self.tensors[name].nbytes)

    def mapped(self, name: str) -> Bytes:
        """A tensor's bytes as a read-only view of the map, which lives for as long as any view does."""
        if self._bytes is None:
            raise ModelFileError(f"{self.path} has been closed. Open it again.")
        tensor = self.tensors[name]
        return self._bytes[tensor.offset : tensor.offset + tensor.nbytes]

    def read(self, name: str, start: int, stop: int) -> Bytes:
        """A copy of a range of a tensor's bytes. Unlike a mapped page, it leaves the process when it is dropped."""
        tensor = self.tensors[name]
        if not 0 <= start <= stop <= tensor.nbytes:
            raise IndexError(f"bytes {start} to {stop} are outside {name}, which has {tensor.nbytes}")
        result = np.empty(stop - start, np.uint8)
        with self._lock:
            if self._file.closed:
                raise ModelFileError(f"{self.path} has been closed. Open it again.")
            try:
                count = read_at(self._file.fileno(), result.data, tensor.offset + start)
            except OSError as error:
                raise _unreadable(self.path, error) from None
        if count != result.size:
            raise ModelFileError(f"{self.path} was cut short while it was being read. Copy it again.")
        return result

    def close(self) -> None:
        with self._lock:
            self._file.close()
            self._bytes = None

    def __exit__(self, *exception: object) -> None:
        self.close()


def _unreadable(path: Path, error: OSError) -> ModelFileError:
    return ModelFileError(f"Cannot read {path}: {error.strerror or error}.")


def _open(path: Path) -> BufferedReader:
    try:
        # Look first, since opening a pipe would wait for ever.
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise ModelFileError(
                f"{path} is a folder, not a model file. Name a .gguf file, or make one with ns-convert."
            )
        if not stat.S_ISREG(mode):
            raise ModelFileError(f"{path} is a pipe or a device. Save the model to a file first.")
        return open(path, "rb", opener=shared)
    except (FileNotFoundError, NotADirectoryError):
        raise ModelFileError(f"{path} does not exist. Check the path, or make the file with ns-convert.") from None
    except OSError as error:
        raise _unreadable(path, error) from None


def _map(file: BufferedReader, path: Path) -> Map:
    if (size := os.fstat(file.fileno()).st_size) == 0:
        raise ModelFileError(f"{path} is empty. Copy, convert or quantize it again.")
    try:
        data = map_file(file.fileno())
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise OutOfMemoryError(
                f"{path} is too large for memory: the system refused to map its {size_text(size)}. "
                "Raise `ulimit -v`, or use a smaller file."
            ) from None
        raise _unreadable(path, error) from None
    return with_huge_pages(data)


def part_path(path: Path, index: int) -> Path:
    """The name of part `index`, counted from 0, given the name of any part. Any other name stays as it is."""
    return path.parent / PART_SUFFIX.sub(rf"-{index + 1:05}-of-\2", path.name)


def part_paths(path: Path) -> list[Path]:
    """The files that a name stands for, going by the name alone."""
    match = PART_SUFFIX.search(path.name)
    return [part_path(path, index) for index in range(int(match[2]))] if match else [path]


class GgufParts(AbstractContextManager["GgufParts"]):
    """Opened by the name of any part. `path` and `metadata` are the first part's."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._files = [GgufFile(path)]
        try:
            parts = self._open_parts(self._files[0])
            self.holders = _holders(parts)  # The file that each tensor is in.
        except BaseException:
            self.close()
            raise
        self.path, self.metadata = parts[0].path, parts[0].metadata
        self.nbytes = sum(part.nbytes for part in parts)

    def _open_parts(self, named: GgufFile) -> list[GgufFile]:
        count = get_int(named.metadata, _COUNT, 0)
        if count <= 1:
            return [named]
        _check_total(named.path, count, limits.MAX_PARTS, "parts")
        suffix = PART_SUFFIX.search(named.path.name)
        if not suffix or not 0 < int(suffix[1]) <= int(suffix[2]) == count:
            raise ModelFileError(
                f"{named.path} is one of {count} parts of a model, and its name does not lead to the others. "
                f"Give the parts their names back: NAME-00001-of-{count:05}.gguf and so on."
            )
        parts, tensors, header_bytes = [], 0, 0
        for index, path in enumerate(part_paths(named.path)):
            if not path.exists():
                raise ModelFileError(f"{path} is missing: it is part {index + 1} of {count}. Put it beside the others.")
            if path != named.path:
                self._files.append(GgufFile(path))
            parts.append(named if path == named.path else self._files[-1])
            found = [get_int(parts[-1].metadata, key, None) for key in SPLIT_KEYS]
            if found != [index, count, get_int(parts[0].metadata, _TENSORS, None)]:
                raise ModelFileError(f"{path} is not part {index + 1} of this model's {count}. {_AGAIN}")
            tensors, header_bytes = tensors + len(parts[-1].tensors), header_bytes + parts[-1].header_bytes
            _check_total(named.path, tensors, limits.MAX_TENSORS, "tensors")
            _check_total(named.path, header_bytes, limits.MAX_HEADER_BYTES, "bytes of headers")
        return parts

    def close(self) -> None:
        for file in self._files:
            file.close()

    def __exit__(self, *exception: object) -> None:
        self.close()


def _check_total(path: Path, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ModelFileError(f"{path} is part of a model with more than the limit of {limit:,} {what}. {_AGAIN}")


def _holders(parts: list[GgufFile]) -> dict[str, GgufFile]:
    holders: dict[str, GgufFile] = {}
    for part in parts:
        for name in part.tensors:
            if holders.setdefault(name, part) is not part:
                raise ModelFileError(f"{holders[name].path} and {part.path} both hold {name}. {_AGAIN}")
    if len(parts) > 1 and (listed := get_int(parts[0].metadata, _TENSORS, len(holders))) != len(holders):
        raise ModelFileError(f"{parts[0].path} lists {listed} tensors, and its parts hold {len(holders)}. {_AGAIN}")
    return holders
