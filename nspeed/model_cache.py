"""Model files that were made from checkpoints, kept between runs.

Each checkpoint and set of settings has a folder, which holds the file for the checkpoint's latest state. A folder that
is saved again and again during training therefore takes the room of one model. A record in the folder says what it is.
For a ready file, which stays in Hugging Face's cache, the folder has only that record.
"""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from nspeed.errors import CheckpointError, ModelFileError, WriteError
from nspeed.formats.gguf.reader import GgufFile
from nspeed.ir.serialize import VERSION as GRAPH_VERSION
from nspeed.utils.files import atomic_file, write_errors
from nspeed.utils.platform import filesystem

# Raise this when the same checkpoint and settings come to give a different file, so that old files are made again.
FORMAT_VERSION = 4

_RECORD, _LOCK = "record.json", "lock"
_LONGEST_NAME = 40 if filesystem.HAS_SHORT_PATHS else 80  # A path holds it twice.
_FOLDER = re.compile(r"(.+)-[0-9a-f]{16}")
# Models, with the work of a stopped calibration, and what a killed run was writing.
_MADE = re.compile(r".+-[0-9a-f]{16}\.gguf(\.nspeed-resume)?|\.nspeed-[0-9a-f]+\.(partial|scratch)")

log = logging.getLogger("nspeed")


@dataclass(frozen=True)
class Record:
    """`source:tag` is the model's name. A ready one has `hub_files`, of which the first is the one to load."""

    source: str
    tag: str | None = None
    revision: str | None = None
    hub_files: list[str] = field(default_factory=list)
    base: str | None = None  # Of an adapter.
    commit: str | None = None  # The checkpoint's, on the hub.
    contents: str | None = None  # A digest of the files of that commit that bear on the model.


@dataclass(frozen=True)
class Entry:
    folder: Path
    record: Record

    @property
    def file(self) -> Path | None:
        """None if the work on it is not finished."""
        if self.record.hub_files:
            return first if (first := Path(self.record.hub_files[0])).is_file() else None
        return next((path for path in self._made() if path.suffix == ".gguf"), None)

    @property
    def own_bytes(self) -> int:
        made = [path for path in self._made() if not path.is_symlink()]
        return _bytes([*made, *(inner for path in made for inner in path.glob("**/*"))])

    @property
    def hub_bytes(self) -> int:
        return _bytes(list(map(Path, self.record.hub_files)))

    def _made(self) -> list[Path]:
        return [path for path in self.folder.glob("*") if _MADE.fullmatch(path.name)]

    def remove(self) -> None:
        """Anything else that lies in the folder stays."""
        with _locked(self.folder, self.record.source, wait=False), write_errors(self.folder):
            for path in (*self._made(), self.folder / _RECORD):
                self._remove(path)
            try:
                (self.folder / _LOCK).unlink(missing_ok=True)
                is_lock_left = False
            except PermissionError:  # Windows removes it only once no process has it open.
                is_lock_left = True
        with suppress(OSError):
            if is_lock_left:
                (self.folder / _LOCK).unlink(missing_ok=True)
            self.folder.rmdir()

    def _remove(self, path: Path) -> None:
        try:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                filesystem.remove(path)
        except filesystem.InUseError as error:
            raise WriteError(f"Cannot remove {path}: {error.strerror}. Close what has the model loaded.") from None


def entries() -> list[Entry]:
    """A folder that has no record goes by its own name."""
    found = []
    for folder in sorted(cache_folder().glob("*/")):
        named = _FOLDER.fullmatch(folder.name)
        if named and not folder.is_symlink():
            entry = Entry(folder, _read_record(folder) or Record(named[1]))
            # On Windows, the lock's file goes when it is released.
            if any((folder / mark).exists() for mark in (_LOCK, _RECORD)) or entry._made():
                found.append(entry)
    return found


def entry_for(name: str, key: Sequence[str | None]) -> Entry:
    folder = _path(name, key, "").parent
    return Entry(folder, _read_record(folder) or Record(name))


def remember(name: str, key: Sequence[str | None], record: Record) -> None:
    """Give a cached model its name in the list. It runs just as well if that cannot be written."""
    with suppress(OSError, WriteError):
        folder = entry_for(name, key).folder
        folder.mkdir(parents=True, exist_ok=True)
        if _read_record(folder) != record:
            data = json.dumps(asdict(record)).encode()
            with atomic_file(folder / _RECORD, len(data)) as write:
                write(data)


def _read_record(folder: Path) -> Record | None:
    try:
        return Record(**json.loads((folder / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _bytes(paths: list[Path]) -> int:
    total = 0
    for path in paths:
        with suppress(OSError):  # Another process may be at work here.
            total += path.stat().st_size if path.is_file() else 0
    return total


def cache_folder() -> Path:
    if chosen := os.environ.get("NSPEED_CACHE"):
        return Path(chosen).expanduser()
    return filesystem.user_cache_folder("nspeed")


def cached_file(
    name: str,
    key: Sequence[str | None],
    identity: str,
    build: Callable[[Path], object],
    *,
    or_older: bool = False,
    record: Record | None = None,
) -> Path:
    """The file for `key` (the model, revision and settings) in the state `identity`, which `build` writes if need be.

    `build` writes it whole or not at all, as `save_model` does. `name` only helps a person who looks into the cache.
    With `or_older`, the file that it would replace serves for as long as the checkpoint cannot be had.
    """
    path = _path(name, key, identity)
    if _is_whole(path):
        return path
    with _locked(path.parent, name):
        if record:  # It comes first, so that the work of a stopped run can be listed and removed.
            remember(name, key, record)
        try:
            if not _is_whole(path):
                _fill(path, build)
        except CheckpointError as error:
            if not or_older or not (older := next(filter(_is_whole, _models_beside(path)), None)):
                raise
            log.warning(
                "The file that another version made of %s is used, since it cannot be made again: %s", name, error
            )
            return older
        finally:
            if not entry_for(name, key).own_bytes:
                with suppress(OSError):
                    (path.parent / _RECORD).unlink()
    return path


def has_file(name: str, key: Sequence[str | None], identity: str) -> bool:
    return _is_whole(_path(name, key, identity))


def _path(name: str, key: Sequence[str | None], identity: str) -> Path:
    readable = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-_LONGEST_NAME:]
    folder = cache_folder() / f"{readable}-{_digest(key)}"
    return folder / f"{readable}-{_digest([identity, FORMAT_VERSION, GRAPH_VERSION])}.gguf"


def _models_beside(path: Path) -> list[Path]:
    """A file that a person has put there is none of ours."""
    return [one for one in path.parent.glob("*.gguf") if _MADE.fullmatch(one.name)]


def _digest(parts: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps(list(parts)).encode()).hexdigest()[:16]


def _is_whole(path: Path) -> bool:
    try:
        GgufFile(path).close()
    except ModelFileError:
        return False
    return True


@contextmanager
def _locked(folder: Path, name: str, wait: bool = True) -> Iterator[None]:
    """The system frees the lock of a process that dies, so a killed run never blocks the next one."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / _LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise WriteError(f"Another process is preparing {name}. Stop that first, or let it finish.") from None
        log.info("Waiting for another process that is preparing %s.", name)
        lock.acquire()
    except OSError as error:
        raise WriteError(
            f"Cannot write to the cache in {folder.parent}: {error.strerror}. Set NSPEED_CACHE to another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _fill(path: Path, build: Callable[[Path], object]) -> None:
    try:
        build(path)
    except WriteError as error:
        raise WriteError(f"{error} NSPEED_CACHE sets the cache's folder.") from None
    for outdated in set(_models_beside(path)) - {path}:
        with suppress(OSError):  # The new file is whole, so one that stays behind is no reason to fail.
            filesystem.remove(outdated)
