"""The calls of macOS's C library that Python does not wrap."""

import ctypes
import functools
import os
import struct


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("/usr/lib/libSystem.B.dylib", use_errno=True)


def _sysctl(name: str) -> bytes:
    """Empty if this version of the system has no such value."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = _library().sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def sysctl_number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")


def sysctl_text(name: str) -> str:
    return _sysctl(name).rstrip(b"\0").decode(errors="replace")


def footprint(pid: int) -> int:
    """The bytes that a process holds, including those that the system has compressed."""
    usage, version = ctypes.create_string_buffer(96), 0  # rusage_info_v0 has a UUID, and then ten numbers.
    if _library().proc_pid_rusage(pid, version, usage):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(struct.unpack_from("<16x10Q", usage)[7])
