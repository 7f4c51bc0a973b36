"""The folder of the prompt cache on disk: checked files that only their owner can read, within a limit of size.

A file's name says what it holds, and it appears whole or not at all. So processes share the folder with no lock and no
index. A file's time is that of its last use.
"""

import os
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from nspeed.errors import OptionError, WriteError
from nspeed.formats.source import Bytes
from nspeed.utils.platform import filesystem
from nspeed.utils.validation import Number

DEFAULT_MB = 8000
# The folder that the user names may hold other things, and may be open to others.
_SUBFOLDER = "nspeed-prompts"
_OWN_NAME = re.compile(r"\d+-[0-9a-f]{32}\.(pages|window|state|partial)")
_CHECKSUM_BYTES = 4


def _checksum(name: str, parts: Sequence[Bytes]) -> bytes:
    """It covers the name, so that one file cannot pass for another."""
    value = zlib.crc32(name.encode())
    for part in parts:
        value = zlib.crc32(part.data, value)
    return value.to_bytes(_CHECKSUM_BYTES, "little")


def _size(parts: Sequence[Bytes]) -> int:
    return sum(part.nbytes for part in parts) + _CHECKSUM_BYTES


class PromptFolder:
    """Names are a number, a dash, 32 hexadecimal digits and one of our suffixes. No other file is touched."""

    def __init__(self, parent: str | os.PathLike[str], most_bytes: int) -> None:
        self.path, self._most_bytes = Path(parent).expanduser().absolute() / _SUBFOLDER, most_bytes
        try:
            self._make()
            if not os.access(self.path, os.W_OK):
                raise PermissionError("it is read-only")
            self._make_room(0, {})
        except OSError as error:
            reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror or error
            raise WriteError(f"Cannot keep the prompt cache in {parent}: {reason}. Choose another folder.") from None

    def _make(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        if not filesystem.is_own_folder(self.path):
            raise OptionError(
                f"{self.path} is a link or belongs to another user, who could read the prompts. "
                "Give prompt_cache a folder of your own."
            )
        filesystem.make_private(self.path)

    def names(self) -> set[str]:
        try:
            return set(filter(_OWN_NAME.fullmatch, os.listdir(self.path)))  # noqa: PTH208  Paths are slow to make.
        except OSError:
            return set()

    def read(self, name: str, parts: Sequence[Bytes]) -> bool:
        """Fill the arrays from a file, and tell whether it was there and whole."""
        try:
            with open(self.path / name, "rb", opener=filesystem.shared) as file:
                filled = all(file.readinto(part.data) == part.nbytes for part in parts)
                return filled and file.read(_CHECKSUM_BYTES + 1) == _checksum(name, parts)
        except OSError:
            return False

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self.path / name).unlink()

    def store(self, files: Mapping[str, Sequence[Bytes]]) -> None:
        """Write those that are missing, as far as they fit. Each needs those before it. Raises OSError."""
        self._make()  # Deleting the folder is the way to empty the cache.
        names, fitting, total = self.names(), {}, 0
        for name, parts in files.items():
            if (total := total + _size(parts)) > self._most_bytes:
                break
            fitting[name] = parts
        missing = {name: parts for name, parts in fitting.items() if name not in names}
        room = self._make_room(sum(map(_size, missing.values())), fitting) if missing else 0
        now = time.time_ns()
        for index, name in enumerate(fitting):
            if name in missing:
                if (room := room - _size(missing[name])) < 0:
                    break
                self._write(name, missing[name])
            # Later files seem older, so that a prefix is given up from its end.
            with suppress(FileNotFoundError, PermissionError):
                os.utime(self.path / name, ns=(now - 1000 * index,) * 2)
        if missing:
            self._make_room(0, {})  # Another process may have written meanwhile.

    def _write(self, name: str, parts: Sequence[Bytes]) -> None:
        """There is no fsync: what a power cut damages fails its checksum. What a kill leaves ages like any file."""
        temporary = self.path / f"0-{secrets.token_hex(16)}.partial"
        try:
            with open(temporary, "xb", opener=filesystem.private) as file:
                file.writelines([*(part.data for part in parts), _checksum(name, parts)])
            # Another process needed the room, or on Windows is reading the same file, which it wrote first.
            with suppress(FileNotFoundError, PermissionError):
                temporary.replace(self.path / name)
        finally:
            self.remove(temporary.name)

    def _make_room(self, nbytes: int, spared: Mapping[str, object]) -> int:
        """Remove the least recently used files until `nbytes` more fit, and return the room that there is."""
        files = []
        for name in self.names():
            with suppress(FileNotFoundError, PermissionError):
                found = os.lstat(f"{self.path}/{name}")
                files.append((found.st_mtime_ns, found.st_size, name))
        used, disk = sum(size for _, size, _ in files), shutil.disk_usage(self.path)
        # A cache must not fill the disk. Some network file systems report no sizes at all.
        room = min(self._most_bytes, (used + disk.free) // 2 if disk.total else self._most_bytes) - used
        for _, size, name in sorted(files):
            if room < nbytes and name not in spared:
                self.remove(name)
                room += size
        return room


def open_prompt_folder(folder: object, megabytes: object) -> PromptFolder | None:
    """The folder for the options `prompt_cache` and `prompt_cache_mb`, if they ask for one."""
    if folder is None:
        if megabytes is not None:
            raise OptionError("prompt_cache_mb limits a folder on disk. Name one with prompt_cache, or leave it out.")
        return None
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise OptionError(f"prompt_cache must be the path of a folder, not {folder!r:.60}.")
    megabytes = Number(1)("prompt_cache_mb", DEFAULT_MB if megabytes is None else megabytes)
    return PromptFolder(folder, int(megabytes * 10**6))
