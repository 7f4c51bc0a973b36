"""Model files that were made from checkpoints, kept between runs.

Each checkpoint and set of settings has a folder, which holds the file for the checkpoint's latest state. A folder that
is saved again and again during training therefore takes the room of one model.
"""

import hashlib
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nspeed.errors import CheckpointError, ModelFileError, WriteError
from nspeed.formats.gguf.reader import GgufFile
from nspeed.ir.serialize import VERSION as GRAPH_VERSION

# Raise this when the same checkpoint and settings come to give a different file, so that old files are made again.
FORMAT_VERSION = 4

log = logging.getLogger("nspeed")


def cache_folder() -> Path:
    if chosen := os.environ.get("NSPEED_CACHE"):
        return Path(chosen).expanduser()
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "nspeed"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nspeed"


def cached_file(
    name: str, key: Sequence[str | None], identity: str, build: Callable[[Path], object], *, or_older: bool = False
) -> Path:
    """The file for `key` (the model, revision and settings) in the state `identity`, which `build` writes if need be.

    `build` writes it whole or not at all, as `save_model` does. `name` only helps a person who looks into the cache.
    With `or_older`, the file that it would replace serves for as long as the checkpoint cannot be had.
    """
    path = _path(name, key, identity)
    if _is_whole(path):
        return path
    with _locked(path.parent, name):
        try:
            if not _is_whole(path):
                _fill(path, build)
        except CheckpointError as error:
            if not or_older or not (older := next(filter(_is_whole, path.parent.glob("*.gguf")), None)):
                raise
            log.warning(
                "The file that another version made of %s is used, since it cannot be made again: %s", name, error
            )
            return older
    return path


def has_file(name: str, key: Sequence[str | None], identity: str) -> bool:
    return _is_whole(_path(name, key, identity))


def _path(name: str, key: Sequence[str | None], identity: str) -> Path:
    readable = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-80:]
    folder = cache_folder() / f"{readable}-{_digest(key)}"
    return folder / f"{readable}-{_digest([identity, FORMAT_VERSION, GRAPH_VERSION])}.gguf"


def _digest(parts: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps(list(parts)).encode()).hexdigest()[:16]


def _is_whole(path: Path) -> bool:
    try:
        GgufFile(path).close()
    except ModelFileError:
        return False
    return True


@contextmanager
def _locked(folder: Path, name: str) -> Iterator[None]:
    """The system frees the lock of a process that dies, so a killed run never blocks the next one."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / "lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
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
    for outdated in set(path.parent.glob("*.gguf")) - {path}:
        with suppress(OSError):  # The new file is whole, so one that stays behind is no reason to fail.
            outdated.unlink()
