"""Opens, locks, replaces and removes files with one meaning on every system, also while they are open or mapped."""

import errno
import os
import re
import secrets
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform == "win32":
    from nspeed.utils.platform import windows
else:
    import fcntl

# Unless an administrator lifts the limit, Windows takes 260 characters.
HAS_SHORT_PATHS = sys.platform == "win32"
# On Windows, a file that is moved out of a private folder stays private, even from its user if it was made elevated.
SCRATCH_MODE = 0o777 if sys.platform == "win32" else 0o700
_TEMPORARY = ".nspeed-{}.partial"
TEMPORARY_FILES = _TEMPORARY.format("*")
_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\..*)?", re.IGNORECASE | re.DOTALL)


class InUseError(PermissionError):
    """Windows keeps a file in its place while a program that does not share it has it open."""


def temporary_name(folder: Path) -> Path:
    """A new name for a file that any later write in the folder may remove, unless it is locked."""
    return folder / _TEMPORARY.format(secrets.token_hex(8))


def shared(path: str, flags: int) -> int:
    """An opener for `open`, whose file can be renamed or removed while it is open. It does not truncate or append."""
    if sys.platform == "win32":
        return windows.open_shared(path, flags)
    else:
        return os.open(path, flags, 0o666)


def private(path: str, flags: int) -> int:
    """The same for a file in a private folder, which is made if it is missing."""
    if sys.platform == "win32":
        return windows.open_shared(path, flags | os.O_CREAT)
    else:
        return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def lock(descriptor: int, *, wait: bool) -> None:
    """Until the file is closed, or its process dies. Others can still read it.

    Raises BlockingIOError if another holds the lock, and some other OSError on a file system without locks.
    """
    if sys.platform == "win32":
        windows.lock(descriptor, wait)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def sync_file(descriptor: int) -> None:
    """Wait until the disk has the file, so that nothing that is written later can get there before it."""
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's cache.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut, where the system can."""
    if sys.platform != "win32":
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def replace(file: Path, target: Path) -> None:
    """Whoever has the old target open or mapped keeps reading that. If this fails, both files are as they were."""
    try:
        file.replace(target)
    except PermissionError:
        if sys.platform != "win32" or not target.is_file() or not os.access(target, os.W_OK):
            raise
        # Windows replaces no open file, but it renames one that was opened as `shared`.
        with _moved_aside(target) as old:
            file.rename(target)
        with suppress(OSError):  # If it cannot go while it is mapped, a later write in the folder removes it.
            old.rename(temporary_name(old.parent)).unlink()


def remove(file: Path) -> None:
    """Its name is free afterwards, even if it is still open. A missing file is no error."""
    if sys.platform == "win32" and file.exists():
        with _moved_aside(file) as old, _naming_use(file):
            old.unlink()
    else:
        file.unlink(missing_ok=True)


@contextmanager
def _moved_aside(file: Path) -> Iterator[Path]:
    """It moves back if the block fails. If the process is killed, it stays under a name that nothing removes."""
    aside = file.with_name(f"nspeed-{secrets.token_hex(4)}-old{file.suffix}")
    try:
        with _naming_use(file):
            file.rename(aside)
        yield aside
    except BaseException:
        with suppress(OSError):
            aside.rename(file)
        raise


@contextmanager
def _naming_use(file: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise InUseError(errno.EACCES, "a program has it open, or it is protected", str(file)) from None


def rename_new(file: Path, path: Path) -> None:
    """Raises FileExistsError if the name is taken, even by another process at the same moment."""
    if sys.platform == "win32":
        file.rename(path)
        return
    try:
        os.link(file, path)
    except FileExistsError:
        raise
    except OSError:  # FAT and some network file systems have no hard links.
        if os.path.lexists(path):
            raise FileExistsError from None
        file.rename(path)
    else:
        file.unlink()


def file_state(path: Path) -> tuple[int, int, int, int]:
    """It changes with any write, even one that sets the file's time back."""
    status = path.stat()
    if sys.platform == "win32":
        changed = windows.change_time(str(path))
    else:
        changed = status.st_ctime_ns
    return status.st_ino, status.st_size, status.st_mtime_ns, changed


def is_own_folder(path: Path, *, or_disks_owner: bool = False) -> bool:
    """Whether it is a folder of this user's, and no link. A network or FAT disk may give all files one owner."""
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode):
        return False
    if sys.platform == "win32":
        return status.st_reparse_tag != stat.IO_REPARSE_TAG_MOUNT_POINT and windows.is_owner(str(path))
    else:
        if status.st_uid == os.geteuid() or not or_disks_owner:
            return status.st_uid == os.geteuid()
        with tempfile.TemporaryFile(dir=path.parent) as file:
            return status.st_uid == os.fstat(file.fileno()).st_uid


def make_private(folder: Path) -> None:
    """Close a folder, and the files that are made in it, to other users."""
    if sys.platform == "win32":
        windows.make_private(str(folder))
    elif folder.lstat().st_mode & 0o077:
        folder.chmod(0o700)


def name_problem(name: str) -> str | None:
    """Why no file can have this name. Windows would write to a device, a hidden stream or another name instead."""
    if sys.platform == "win32":
        if forbidden := re.search(r'[<>:"|?*\0-\x1f]', name):
            return f"Windows allows no {forbidden[0]!r} in a file's name"
        if name.endswith((".", " ")):
            return "Windows allows no dot or space at the end of a file's name"
        if device := _DEVICE.fullmatch(name):
            return f"Windows keeps the name {device[1]} for a device"
    return None


def user_cache_folder(app: str) -> Path:
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local") / app / "Cache"
    elif sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / app
    else:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / app
