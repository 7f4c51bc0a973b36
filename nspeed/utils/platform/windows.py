"""The calls of the Windows API that Python does not wrap. Each raises OSError if it fails."""

import ctypes
import os
import struct
import sys
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p, c_wchar_p
from typing import Any

assert sys.platform == "win32"

import msvcrt  # noqa: E402

_kernel, _security = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))

_READ, _WRITE, _READ_ATTRIBUTES = 0x80000000, 0x40000000, 0x80
_SHARE_ALL = 7  # Others may read, write, and rename or delete.
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_INVALID_HANDLE = c_void_p(-1).value
_THIS_PROCESS, _THIS_THREAD, _THIS_TOKEN = -1, -2, -4
_ERROR_LOCK_VIOLATION, _ERROR_HANDLE_EOF = 33, 38
# A lock keeps others from reading the bytes that it covers, so it covers one that no file reaches.
_LOCKED_BYTE = 1 << 62
_TICKS_PER_SECOND = 10**7
# What Python gives a folder of mode 0o700: full access for its owner, the system and administrators, and no other.
_PRIVATE = "D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;FA;;;OW)"


def _bind(name: str, *arguments: Any, library: ctypes.CDLL = _kernel, result: Any = ctypes.c_int) -> Callable[..., Any]:
    def checked(value: Any, *_: object) -> Any:
        if not value or value == _INVALID_HANDLE:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = library[name]
    function.argtypes, function.restype, function.errcheck = arguments, result, checked
    return function


_P, _N = c_void_p, c_uint32
_create_file = _bind("CreateFileW", c_wchar_p, _N, _N, _P, _N, _N, _P, result=_P)
_reopen_file = _bind("ReOpenFile", _P, _N, _N, _N, result=_P)
_close_handle = _bind("CloseHandle", _P)
_read_file = _bind("ReadFile", _P, _P, _N, _P, _P)
_lock_file = _bind("LockFileEx", _P, _N, _N, _N, _N, _P)
_file_information = _bind("GetFileInformationByHandleEx", _P, _N, _P, _N)
_peek_pipe = _bind("PeekNamedPipe", _P, _P, _N, _P, _P, _P)
_console_mode = _bind("GetConsoleMode", _P, _P)
_processor_information = _bind("GetLogicalProcessorInformationEx", _N, _P, _P)
_affinity = _bind("GetProcessAffinityMask", _P, _P, _P)
_memory_status = _bind("GlobalMemoryStatusEx", _P)
_thread_times = _bind("GetThreadTimes", _P, _P, _P, _P, _P)
_process_memory = _bind("K32GetProcessMemoryInfo", _P, _P, _N)
_create_job = _bind("CreateJobObjectW", _P, _P, result=_P)
_join_job = _bind("AssignProcessToJobObject", _P, _P)
_set_job = _bind("SetInformationJobObject", _P, _N, _P, _N)
_get_security = _bind("GetFileSecurityW", c_wchar_p, _N, _P, _N, _P, library=_security)
_set_security = _bind("SetFileSecurityW", c_wchar_p, _N, _P, library=_security)
_owner_in = _bind("GetSecurityDescriptorOwner", _P, _P, _P, library=_security)
_token_information = _bind("GetTokenInformation", _P, _N, _P, _N, _P, library=_security)
_is_member = _bind("CheckTokenMembership", _P, _P, _P, library=_security)
_parse_security = _bind(
    "ConvertStringSecurityDescriptorToSecurityDescriptorW", c_wchar_p, _N, _P, _P, library=_security
)


class _Overlapped(ctypes.Structure):
    _fields_ = (("internal", c_size_t * 2), ("offset", c_uint64), ("event", _P))


class _MemoryCounters(ctypes.Structure):
    _fields_ = (
        *(("size", _N), ("faults", _N), ("peak_resident", c_size_t), ("resident", c_size_t)),
        *(("pools", c_size_t * 4), ("committed", c_size_t), ("peak_committed", c_size_t)),
    )


class _JobLimits(ctypes.Structure):
    _fields_ = (
        *(("process_ticks", c_uint64), ("job_ticks", c_uint64), ("flags", _N), ("working_set", c_size_t * 2)),
        *(("processes", _N), ("affinity", c_size_t), ("classes", _N * 2), ("io", c_uint64 * 6)),
        *(("process_bytes", c_size_t), ("job_bytes_and_peaks", c_size_t * 3)),
    )


def open_shared(path: str, flags: int) -> int:
    """Like `os.open`, whose files nobody can rename or delete while they are open."""
    access = _READ | (_WRITE if flags & (os.O_WRONLY | os.O_RDWR) else 0)
    creation = _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS if flags & os.O_CREAT else _OPEN_EXISTING
    return msvcrt.open_osfhandle(_create_file(path, access, _SHARE_ALL, None, creation, 0, None), os.O_NOINHERIT)


def reopen(descriptor: int) -> int:
    """The same file for reading, with a position of its own."""
    return msvcrt.open_osfhandle(_reopen_file(msvcrt.get_osfhandle(descriptor), _READ, _SHARE_ALL, 0), os.O_NOINHERIT)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    count, start = c_uint32(), ctypes.c_char.from_buffer(buffer)
    try:
        place = _Overlapped(offset=offset)
        _read_file(msvcrt.get_osfhandle(descriptor), byref(start), buffer.nbytes, byref(count), byref(place))
    except OSError as error:
        if error.winerror != _ERROR_HANDLE_EOF:
            raise
    return count.value


def lock(descriptor: int, wait: bool) -> None:
    exclusive, at_once = 2, 1
    try:
        place = _Overlapped(offset=_LOCKED_BYTE)
        _lock_file(msvcrt.get_osfhandle(descriptor), exclusive | (0 if wait else at_once), 0, 1, 0, byref(place))
    except OSError as error:
        if error.winerror == _ERROR_LOCK_VIOLATION:
            raise BlockingIOError(error.errno, error.strerror) from None
        raise


def change_time(path: str) -> int:
    """In nanoseconds. Python's `st_ctime` is here the time of creation."""
    handle, basic = _create_file(path, _READ_ATTRIBUTES, _SHARE_ALL, None, _OPEN_EXISTING, 0, None), (c_uint64 * 5)()
    try:
        _file_information(handle, 0, basic, ctypes.sizeof(basic))
    finally:
        _close_handle(handle)
    return 100 * int(basic[3])


def is_owner(path: str) -> bool:
    """Whether this user owns it, or the administrators do, who own what an elevated command makes."""
    descriptor, owner, is_member = ctypes.create_string_buffer(1024), c_void_p(), c_uint32()
    only_owner, administrators = 1, 26
    _get_security(path, only_owner, descriptor, len(descriptor), byref(c_uint32()))
    _owner_in(descriptor, byref(owner), byref(c_uint32()))
    if not owner:  # The file system has no owners.
        return True
    user = (c_void_p * 32)()  # A pointer to the user's SID, and room for that.
    _token_information(_THIS_TOKEN, 1, user, ctypes.sizeof(user), byref(c_uint32()))
    _is_member(None, owner, byref(is_member))  # On FAT, the group of all users owns everything.
    is_user = _security.EqualSid(owner, c_void_p(user[0]))
    return bool(is_user or is_member.value or _security.IsWellKnownSid(owner, administrators))


def make_private(path: str) -> None:
    descriptor, only_access_list = c_void_p(), 4
    _parse_security(_PRIVATE, 1, byref(descriptor), None)
    try:
        _set_security(path, only_access_list, descriptor)
    finally:
        _kernel.LocalFree(descriptor)


def bytes_waiting(pipe: int) -> int:
    """Raises BrokenPipeError at the pipe's end."""
    count = c_uint32()
    _peek_pipe(msvcrt.get_osfhandle(pipe), None, 0, None, byref(count), None)
    return count.value


def is_console(descriptor: int) -> bool:
    try:
        return bool(_console_mode(msvcrt.get_osfhandle(descriptor), byref(c_uint32())))
    except OSError:
        return False


def core_records() -> bytes:
    """A SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each core."""
    records, size = ctypes.create_string_buffer(1 << 18), c_uint32(1 << 18)
    _processor_information(0, records, byref(size))
    return records.raw[: size.value]


def affinity_mask() -> int | None:
    """None unless the process is held to some of its processor group's CPUs."""
    own, all_cpus = c_size_t(), c_size_t()
    _affinity(_THIS_PROCESS, byref(own), byref(all_cpus))
    return own.value if own.value not in (0, all_cpus.value) else None


def available_memory() -> tuple[int, int]:
    """The physical bytes that are free or cached, and those that can be committed with today's page file."""
    status = ctypes.create_string_buffer(struct.pack("<I", 64), 64)
    _memory_status(status)
    physical, committable = struct.unpack_from("<16xQ8xQ", status)
    return physical, committable


def peak_resident_bytes() -> int:
    return int(_memory_counters(_THIS_PROCESS).peak_resident)


def usage(process: int = _THIS_PROCESS, thread: int = _THIS_THREAD) -> tuple[float, int]:
    """By their handles, a thread's CPU seconds and its process's committed bytes."""
    created, ended, in_kernel, in_user = (c_uint64() for _ in range(4))
    _thread_times(thread, *map(byref, (created, ended, in_kernel, in_user)))
    return (in_kernel.value + in_user.value) / _TICKS_PER_SECOND, _memory_counters(process).committed


def _memory_counters(process: int) -> _MemoryCounters:
    counters = _MemoryCounters()
    _process_memory(process, byref(counters), ctypes.sizeof(counters))
    return counters


def join_new_job() -> int:
    """Put this process in a job object, which can limit it. It then shows no dialog if it crashes."""
    job: int = _create_job(None, None)
    _join_job(job, _THIS_PROCESS)
    limit_job(job, None)
    return job


def limit_job(job: int, limits: tuple[float, int] | None) -> None:
    """`limits` has the CPU seconds and the bytes that a process may have in all."""
    time_flag, memory_flag, no_dialog, extended_limits = 0x2, 0x100, 0x400, 9
    settings = _JobLimits(flags=no_dialog)
    if limits:
        settings.flags |= time_flag | memory_flag
        settings.process_ticks, settings.process_bytes = int(limits[0] * _TICKS_PER_SECOND), limits[1]
    _set_job(job, extended_limits, byref(settings), ctypes.sizeof(settings))
