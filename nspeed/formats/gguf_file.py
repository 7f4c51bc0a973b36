"""An open GGUF file: its checked header, and its tensors' bytes through a memory map or by plain reads."""

import errno
import mmap
import os
import stat
import threading
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import Self

import numpy as np

from nspeed.errors import ModelFileError, OutOfMemoryError
from nspeed.formats.gguf_spec import TensorInfo
from nspeed.formats.header import read_header
from nspeed.formats.sizes import size_text
from nspeed.formats.source import Bytes

__all__ = ["GgufFile", "TensorInfo"]


class GgufFile:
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
                self._file.seek(tensor.offset + start)
                count = self._file.readinto(result.data)
            except OSError as error:
                raise _unreadable(self.path, error) from None
        if count != result.size:
            raise ModelFileError(f"{self.path} was cut short while it was being read. Copy it again.")
        return result

    def close(self) -> None:
        with self._lock:
            self._file.close()
            self._bytes = None

    def __enter__(self) -> Self:
        return self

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
        return path.open("rb")
    except (FileNotFoundError, NotADirectoryError):
        raise ModelFileError(f"{path} does not exist. Check the path, or make the file with ns-convert.") from None
    except OSError as error:
        raise _unreadable(path, error) from None


def _map(file: BufferedReader, path: Path) -> mmap.mmap:
    if (size := os.fstat(file.fileno()).st_size) == 0:
        raise ModelFileError(f"{path} is empty. Copy, convert or quantize it again.")
    try:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise OutOfMemoryError(
                f"{path} is too large for memory: the system refused to map its {size_text(size)}. "
                "Raise `ulimit -v`, or use a smaller file."
            ) from None
        raise _unreadable(path, error) from None
    # Every token reads all the weights, and huge pages save most of those TLB misses. Not every kernel has them.
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            data.madvise(mmap.MADV_HUGEPAGE)
    return data
