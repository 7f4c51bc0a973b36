"""A batch's output, which grows under its own name and which a later run can go on with.

A hidden journal beside it has digests of the run's settings on its first line, and then an entry for each row. An
entry reaches the disk before its row does, so the journal vouches for every byte that a killed run can leave.
"""

import json
import os
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from nspeed.errors import InputError
from nspeed.utils.files import write_errors
from nspeed.utils.platform.filesystem import lock, sync_file, sync_folder

_ENTRY = struct.Struct("<QI12s")  # A row's size, its checksum, and how it ended.
_WAY_ON = "Name another output, or delete this one to start again."


def journal_path(path: Path) -> Path:
    real = Path(os.path.realpath(path))
    return real.with_name(f".{real.name}.nspeed")


def refuse_foreign_file(path: Path) -> None:
    if path.exists() and path.stat().st_size and not journal_path(path).exists():
        raise InputError(
            f"{path} exists, and there is no record that this command began it. {_WAY_ON} "
            f"To go on with an output that was moved, move its hidden journal too, to {journal_path(path)}."
        )


class ResultFile:
    """`endings` counts the rows so far by how they ended."""

    def __init__(self, path: Path, file: IO[bytes], journal: IO[bytes]) -> None:
        self._path, self._file, self._journal = path, file, journal
        self.endings, self._size = Counter[str](), 0

    def begin(self, settings: Mapping[str, str]) -> None:
        with write_errors(self._path):
            self._journal.truncate(0)
            self._journal.write(json.dumps(settings).encode() + b"\n")
            self._journal.flush()
        sync_folder(journal_path(self._path).parent)

    def resume(self, settings: Mapping[str, str], starts: Iterator[bytes], is_whole: Callable[[bytes], bool]) -> None:
        """Keep the whole rows, and drop one that was being written. `starts` has what each row begins with."""
        self._file.seek(0)
        self._journal.seek(0)
        self._check_settings(settings)
        while True:
            ends, start = (self._file.tell(), self._journal.tell()), next(starts, None)
            entry = self._journal.read(_ENTRY.size)
            size, checksum, ending = _ENTRY.unpack(entry) if len(entry) == _ENTRY.size else (None, None, b"")
            row = self._file.read(size) if size else self._file.readline()
            if start is None or not size or len(row) != size or zlib.crc32(row) != checksum:
                break
            self.endings[ending.rstrip(b"\0").decode(errors="replace")] += 1
        row = row.rstrip(b"\0")  # What some file systems leave after a power cut.
        is_short = not is_whole(row) and (not size or len(row) < size)
        if row and not (start and is_short and row[: len(start)] == start[: len(row)]):
            raise InputError(
                f"{self._path} was changed after it was written, from row {self.endings.total() + 1:,} on. {_WAY_ON}"
            )
        with write_errors(self._path):
            for file, end in zip((self._file, self._journal), ends, strict=True):
                if file.seek(0, os.SEEK_END) > end:
                    file.truncate(end)
        self._size = ends[0]

    def _check_settings(self, settings: Mapping[str, str]) -> None:
        try:
            earlier = dict(json.loads(self._journal.readline()))
        except (TypeError, ValueError):
            raise InputError(f"The journal of {self._path} is damaged. {_WAY_ON}") from None
        if changed := [name for name in {**settings, **earlier} if settings.get(name) != earlier.get(name)]:
            raise InputError(f"{self._path} is from a run that differs in {', '.join(changed[:4])}. {_WAY_ON}")

    def append(self, rows: Sequence[tuple[bytes, str]]) -> None:
        """Each row comes with how it ended."""
        with write_errors(self._path):
            self._check_untouched()
            self._journal.writelines(_ENTRY.pack(len(row), zlib.crc32(row), ending.encode()) for row, ending in rows)
            self._journal.flush()
            sync_file(self._journal.fileno())
            self._file.writelines(row for row, _ in rows)
            self._file.flush()
        self._size += sum(len(row) for row, _ in rows)
        self.endings.update(ending for _, ending in rows)

    def _check_untouched(self) -> None:
        """A spreadsheet that saves the file replaces it or writes over it. Further rows would be lost or mixed in."""
        ours = os.fstat(self._file.fileno())
        if ours.st_size != self._size or not self._path.exists() or not os.path.samestat(ours, self._path.stat()):
            raise InputError(
                f"{self._path} was moved, or saved by another program, after row {self.endings.total():,}, so the run "
                "has stopped. If the file is as it was, the same command goes on. To edit results early, use a copy."
            )


@contextmanager
def result_file(
    path: Path, settings: Mapping[str, str], starts: Iterator[bytes], is_whole: Callable[[bytes], bool]
) -> Iterator[ResultFile]:
    """Locked against other runs. A file that these `settings` did not begin is refused, and stays as it is."""
    with ExitStack() as stack:

        def opened(name: Path) -> IO[bytes]:
            with write_errors(name):
                file = name.open("a+b")
            stack.callback(_close, file)
            return file

        file = opened(path)
        with suppress(OSError):  # Some network file systems have no locks.
            try:
                lock(file.fileno(), wait=False)
            except BlockingIOError:
                raise InputError(f"Another run is writing {path}. Wait for it, or name another output.") from None
        refuse_foreign_file(path)
        results = ResultFile(path, file, opened(journal_path(path)))
        if file.seek(0, os.SEEK_END):
            results.resume(settings, starts, is_whole)
        else:
            results.begin(settings)
        yield results
        with write_errors(path):
            sync_file(file.fileno())


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, this fails as the write before it did.
        file.close()
