"""Writes a file so that it appears whole or not at all, whatever stops the process, and words files' sizes."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path

from nspeed.errors import WriteError
from nspeed.utils.platform import filesystem
from nspeed.utils.platform.filesystem import TEMPORARY_FILES, InUseError, shared, sync_folder

_SCRATCH = ".scratch"  # The suffix of a folder that lasts as long as the temporary file of its name.
_FREE_SPACE = "Free some space, or write to another disk."
_WAYS_OUT = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EFBIG: "Raise `ulimit -f`, or write to a disk that takes larger files.",
}


@contextmanager
def atomic_file(path: Path, size: int) -> Iterator[Callable[[bytes | memoryview], object]]:
    """Give a function that appends bytes. The `size` bytes become `path` only if the block ends without an error."""
    target = _cleared_target(path, size)
    with _temporary_file(target.parent, path) as (temporary, file):
        yield write_errors(path)(file.write)
        with write_errors(path):
            file.flush()
            filesystem.sync_file(file.fileno())
            filesystem.replace(temporary, target)  # Closing it first would drop the lock too soon.
        sync_folder(target.parent)


def check_room(path: Path, size: int, temporary: int = 0) -> None:
    """Fail now, before long work, if `path` could not take `size` bytes beside `temporary` ones."""
    with scratch_folder(_cleared_target(path, size, temporary).parent):
        pass


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A folder for the length of the block. If the process is killed, the next write in `parent` removes it."""
    with write_errors(parent):
        _remove_leftovers(parent)
    with _temporary_file(parent, parent) as (holder, _):
        folder = holder.with_suffix(_SCRATCH)
        try:
            with write_errors(parent):
                folder.mkdir(filesystem.SCRATCH_MODE)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def lasting_folder(path: Path) -> Path:
    """The folder in which a file ends up, also if it is first written in a scratch folder."""
    is_scratch = path.parent.match(str(Path(TEMPORARY_FILES).with_suffix(_SCRATCH)))
    return path.parent.parent if is_scratch else path.parent


def move_if_free(file: Path, path: Path) -> bool:
    """Give a finished file the name `path` on its disk, unless that is taken, even by a run at the same moment."""
    with write_errors(path):
        try:
            filesystem.rename_new(file, path)
        except FileExistsError:
            return False
    sync_folder(path.parent)
    return True


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        way_out = _WAYS_OUT.get(error.errno or 0, "Choose another place or name.")
        if isinstance(error, InUseError):
            way_out = "Close that program, or choose another name."
        raise WriteError(f"Cannot write {path}: {error.strerror or error}. {way_out}") from None


def check_name(path: Path) -> None:
    if problem := filesystem.name_problem(path.name):
        raise WriteError(f"Cannot write {path}: {problem}. Choose another name.")


def _cleared_target(path: Path, size: int, temporary: int = 0) -> Path:
    """The real path, once the leftovers of killed runs are removed and the disk is known to have room."""
    check_name(path)
    with write_errors(path):
        target = Path(os.path.realpath(path))  # Write through a link, as open() would.
        _check_target(path, target)
        _remove_leftovers(target.parent)
        _check_space(path, target.parent, size, temporary)
    return target


def _check_target(path: Path, target: Path) -> None:
    if not target.parent.is_dir():
        raise WriteError(f"Cannot write {path}: there is no folder {target.parent}. Create it first.")
    if target.is_dir():
        raise WriteError(f"Cannot write {path}: it is a folder. Name a file, such as {path / 'model.gguf'}.")
    if path.exists() and not path.is_file():
        raise WriteError(f"Cannot write {path}: it is a pipe or a device. Name a file.")


def _check_space(path: Path, folder: Path, size: int, temporary: int) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < size + temporary:  # Some network file systems report no sizes at all.
        needed, free = distinct_size_texts(size + temporary, usage.free)
        needed += f", {size_text(temporary)} of that only while it is made" if temporary else ""
        raise WriteError(f"Cannot write {path}: it needs {needed}, and the disk has {free} free. {_FREE_SPACE}")


def _remove_leftovers(folder: Path) -> None:
    for leftover in folder.glob(TEMPORARY_FILES):
        with suppress(OSError):
            if leftover.is_symlink() or not leftover.is_file():
                continue
            with open(leftover, "r+b", opener=shared) as file:
                if lock(file.fileno(), wait=False):
                    # The folder goes first: nothing would lead to it if this run were stopped in between.
                    shutil.rmtree(leftover.with_suffix(_SCRATCH), ignore_errors=True)
                    _remove_temporary(leftover)


@contextmanager
def _temporary_file(folder: Path, destination: Path) -> Iterator[tuple[Path, BufferedWriter]]:
    """A new, locked file that is removed when the block ends. Errors name `destination`."""
    with write_errors(destination):
        while True:
            temporary = filesystem.temporary_name(folder)
            file = open(temporary, "xb", opener=shared)  # noqa: SIM115
            lock(file.fileno(), wait=True)
            if temporary.exists():  # Until it was locked, another run could take it for a leftover.
                break
            file.close()
    try:
        yield temporary, file
    finally:
        with suppress(OSError):
            file.close()
        with suppress(OSError):
            _remove_temporary(temporary)


def _remove_temporary(file: Path) -> None:
    """It stays while its folder does, as one with a mapped file may, since nothing else leads a later write there."""
    if not file.with_suffix(_SCRATCH).exists():
        file.unlink()


def lock(descriptor: int, *, wait: bool) -> bool:
    """The system unlocks a dead writer's file. Unlike a process id, that stays true across containers and reboots."""
    try:
        filesystem.lock(descriptor, wait=wait)
    except OSError:  # Locked by a live writer, or on a file system without locks, where leftovers have to stay.
        return False
    return True


def size_text(nbytes: int) -> str:
    """A size in decimal units, such as "278.4 MB"."""
    if nbytes >= 10**10:
        return f"{nbytes / 1e9:,.1f} GB"
    if nbytes >= 10**6:
        return f"{nbytes / 1e6:,.1f} MB"
    if nbytes >= 10**4:
        return f"{nbytes / 1e3:.1f} kB"
    return "1 byte" if nbytes == 1 else f"{nbytes:,} bytes"


def distinct_size_texts(first: int, second: int) -> tuple[str, str]:
    """Two sizes that a message compares, in bytes if rounding would make them look equal."""
    if size_text(first) == size_text(second):
        return f"{first:,} bytes", f"{second:,} bytes"
    return size_text(first), size_text(second)
