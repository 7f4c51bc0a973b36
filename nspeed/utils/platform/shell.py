"""What a command has to do with its shell: standard streams, pipes, the signals that end it, and quoting."""

import errno
import io
import os
import re
import select
import shlex
import signal
import stat
import sys
import time
from typing import Any, TextIO

if sys.platform == "win32":
    from nspeed.utils.platform import windows

_SHORTEST_SLEEP_S, _LONGEST_SLEEP_S = 0.0001, 0.01


def prepare_streams() -> None:
    """Redirected output is the same bytes on every system. A terminal gets escapes for the characters that it lacks."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            if not is_terminal(stream):
                stream.reconfigure(encoding="utf-8", newline="\n")
            stream.reconfigure(errors="backslashreplace")
    if sys.platform == "win32" and _is_pipe(sys.stdin) and sys.__stdin__ is sys.stdin:
        sys.stdin = io.TextIOWrapper(io.BufferedReader(_InterruptiblePipe(0)), "utf-8")


def is_terminal(stream: TextIO | None) -> bool:
    if stream is None or not stream.isatty():
        return False
    if sys.platform == "win32":  # There, NUL passes for a terminal.
        return windows.is_console(stream.fileno())
    else:
        return True


def can_edit_lines() -> bool:
    """On Windows, prompt_toolkit draws only on the console that stdout leads to."""
    return sys.platform != "win32" or is_terminal(sys.stdout)


def _is_pipe(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode)
    except (OSError, ValueError):
        return False


def is_closed_pipe(error: OSError) -> bool:
    """Whether a write to stdout failed because its reader has gone. Windows calls that an invalid argument."""
    is_invalid = sys.platform == "win32" and error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (is_invalid and _is_pipe(sys.stdout))


def wait_for_pipe(pipe: int, seconds: float) -> bool:
    """Whether a read would return at once, with data or with the pipe's end. Ctrl-C interrupts the wait."""
    if sys.platform == "win32":
        # Windows cannot wait for an anonymous pipe, and of Python's waits only sleep wakes up for Ctrl-C.
        started = time.perf_counter()
        try:
            while not windows.bytes_waiting(pipe):
                if (waited := time.perf_counter() - started) >= seconds:
                    return False
                time.sleep(min(max(waited / 8, _SHORTEST_SLEEP_S), _LONGEST_SLEEP_S))
        except OSError:  # The read tells what is wrong.
            pass
        return True
    else:
        poll = select.poll()
        poll.register(pipe, select.POLLIN)
        return bool(poll.poll(1000 * seconds))


class _InterruptiblePipe(io.RawIOBase):
    def __init__(self, pipe: int) -> None:
        self._pipe = pipe

    def fileno(self) -> int:
        return self._pipe

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not wait_for_pipe(self._pipe, 60):
            pass
        data = os.read(self._pipe, len(buffer))
        buffer[: len(data)] = data
        return len(data)


def ending_signals() -> list[signal.Signals]:
    """Those that ask a command to end, besides Ctrl-C. The loss of the terminal is none under nohup."""
    if sys.platform == "win32":
        return [signal.SIGTERM, signal.SIGBREAK]
    else:
        return (
            [signal.SIGTERM] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGTERM, signal.SIGHUP]
        )


def quoted(word: object) -> str:
    """A word of a command that the user may paste. Only double quotes serve both cmd and PowerShell."""
    text = str(word)
    if sys.platform == "win32":
        # A backslash before the closing quote would escape it.
        return text if re.fullmatch(r"[\w.:/\\+-]+", text) else '"{}"'.format(re.sub(r"(\\+)$", r"\1\1", text))
    else:
        return shlex.quote(text)
