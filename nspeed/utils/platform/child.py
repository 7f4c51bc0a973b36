"""A child process that answers each line on its stdin with one on its stdout, within limits of CPU time and memory.

The child limits itself, with `confinement.py`. But macOS enforces no limit on memory, and Windows looks at a
process's time only every few seconds, so there the host watches it too.
"""

import errno
import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TypeAlias

from nspeed.utils.platform import macos
from nspeed.utils.platform.cpus import has_one_cpu
from nspeed.utils.platform.linux import ROOT, named_numbers
from nspeed.utils.platform.shell import wait_for_pipe

if sys.platform == "win32":
    import _winapi
    import msvcrt
    import subprocess
    import weakref

    from nspeed.utils.platform import windows

NEEDS_WATCHING = sys.platform != "linux"
_WATCH_S = 0.005  # A process fills some tens of megabytes in this time.
_LARGEST_FORKED = 256 * 10**6  # A fork takes time by the process's memory, and may come to hold a copy of it all.
# Unlike multiprocessing, this neither imports the app's __main__ again nor opens a socket.
_PROGRAM = (
    "import os, sys; sys.path[:] = sys.argv[1:]; import confinement, {0}; "
    "{0}.serve(confinement.Confinement().limited); os._exit(0)"
)


def _interpreter_command(module: str) -> list[str]:
    # On Windows, a virtual environment's python.exe only starts the real one, which would escape the watch.
    python = getattr(sys, "_base_executable", "") if sys.platform == "win32" else sys.executable
    if getattr(sys, "frozen", False) or not Path(python or "").name.lower().startswith("python"):
        raise FileNotFoundError(errno.ENOENT, "this app has no Python interpreter")
    *packages, name = module.split(".")
    root = Path(__file__).parents[3]  # An editable install's folder is not in sys.path.
    folders = [Path(__file__).parent, root.joinpath(*packages), *sys.path, root]
    return [python, "-ISB" if sys.dont_write_bytecode else "-IS", "-c", _PROGRAM.format(name), *map(str, folders)]


if sys.platform == "win32":

    class _Process:
        """`subprocess` would drop the handle of the main thread, whose CPU time even Wine can tell."""

        was_timed_out = False

        def __init__(self, module: str, stdin: int, stdout: int) -> None:
            command, startup = _interpreter_command(module), subprocess.STARTUPINFO()
            handles = [msvcrt.get_osfhandle(pipe) for pipe in (stdin, stdout)]
            for handle in handles:
                os.set_handle_inheritable(handle, True)
            startup.dwFlags, startup.lpAttributeList = subprocess.STARTF_USESTDHANDLES, {"handle_list": handles}
            startup.hStdInput, startup.hStdOutput = handles
            flags = subprocess.DETACHED_PROCESS  # With no console, it opens no window and gets no Ctrl-C.
            line = subprocess.list2cmdline(command)
            started = _winapi.CreateProcess(command[0], line, None, None, True, flags, dict(os.environ), None, startup)
            self._process, self._thread, self.pid, _ = started
            for handle in (self._process, self._thread):
                weakref.finalize(self, _winapi.CloseHandle, handle).atexit = False

        def is_alive(self, wait: bool = False) -> bool:
            return _winapi.WaitForSingleObject(self._process, _winapi.INFINITE if wait else 0) == _winapi.WAIT_TIMEOUT

        def kill(self) -> None:
            with suppress(PermissionError):  # It is ending already.
                _winapi.TerminateProcess(self._process, 1)

        def usage(self) -> tuple[float, int]:
            return windows.usage(self._process, self._thread)

    spawn = _Process

    def launchers() -> list["Launcher"]:
        return [spawn]

else:

    class _Process:
        def __init__(self, pid: int) -> None:
            self.pid, self.was_timed_out, self._has_ended = pid, False, False

        def is_alive(self, wait: bool = False) -> bool:
            if not self._has_ended:
                try:
                    ended, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
                except ChildProcessError:  # The app collects its children itself, or ignores SIGCHLD.
                    ended, status = self.pid, 0
                if ended:
                    self._has_ended, self.was_timed_out = True, os.waitstatus_to_exitcode(status) == -signal.SIGPROF
            return not self._has_ended

        def kill(self) -> None:
            os.kill(self.pid, signal.SIGKILL)

        def usage(self) -> tuple[float, int]:
            """CPU seconds and bytes. The child's own timer is exact, so the host need not count time."""
            return 0.0, macos.footprint(self.pid)

    def spawn(module: str, stdin: int, stdout: int) -> _Process:
        """Start a new Python, in a process group of its own so that Ctrl-C reaches only the host."""
        command = _interpreter_command(module)
        pipes = [(os.POSIX_SPAWN_DUP2, stdin, 0), (os.POSIX_SPAWN_DUP2, stdout, 1)]
        no_stderr = (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)
        return _Process(os.posix_spawn(command[0], command, os.environ, file_actions=[*pipes, no_stderr], setpgroup=0))

    def _fork(module: str, stdin: int, stdout: int) -> _Process:
        """Make the child a copy of this process. That also serves a frozen app, which has no interpreter to start."""
        from nspeed.utils.platform.confinement import Confinement

        serve = import_module(module).serve
        if pid := os.fork():
            return _Process(pid)
        try:
            os.setpgid(0, 0)
            gc.freeze()  # The finalizers of the host's garbage are for the host to run.
            for number in signal.valid_signals():
                if callable(signal.getsignal(number)):  # So are its signal handlers.
                    signal.signal(number, signal.SIG_DFL)
            for descriptor, standard in ((stdin, 0), (stdout, 1), (os.open(os.devnull, os.O_WRONLY), 2)):
                os.dup2(descriptor, standard)
            serve(Confinement().limited)
        finally:
            os._exit(0)

    def launchers() -> list["Launcher"]:
        """Best first. On one CPU, the host would wait for a new Python, and a fork is safe if no other thread runs."""
        status = named_numbers(ROOT / "proc/self/status")
        is_safe = status.get("Threads") == 1 and 0 < status.get("RssAnon", 0) < _LARGEST_FORKED
        return [_fork, spawn] if is_safe and has_one_cpu() else [spawn, _fork]


Launcher: TypeAlias = Callable[[str, int, int], _Process]


class Child:
    """Runs `serve` of a module that imports nothing of nspeed. Its pipes have no buffers, which a fork could lock."""

    def __init__(self, launch: Launcher, module: str) -> None:
        (stdin, requests), (replies, stdout) = os.pipe(), os.pipe()
        self._pipes = [requests, replies]
        self._idle_bytes: int | None = None
        self._most: tuple[float, int] | None = None
        self._excess: str | None = None
        try:
            self._process = launch(module, stdin, stdout)
        except BaseException:
            self.disown()
            raise
        finally:
            os.close(stdin)
            os.close(stdout)
        self.pid = self._process.pid

    @property
    def cause_of_end(self) -> str:
        """The limit that it passed, which is "time" or "memory", or else "died"."""
        return self._excess or ("time" if self._process.was_timed_out else "died")

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def watch(self, seconds: float, memory: int) -> None:
        """Hold the next request to these limits. Call it while the child is idle."""
        if NEEDS_WATCHING:
            with suppress(OSError):  # It has ended, as `receive` will find.
                used, nbytes = self._process.usage()
                self._idle_bytes = self._idle_bytes or nbytes
                self._most = used + seconds, self._idle_bytes + memory

    def send(self, line: bytes) -> None:
        unsent = memoryview(line)
        with suppress(OSError):  # The pipe is broken, and `receive` tells how the process ended.
            while unsent:
                unsent = unsent[os.write(self._pipes[0], unsent) :]

    def receive(self) -> bytes | None:
        """None if the process has ended."""
        line = bytearray()
        while not line.endswith(b"\n"):
            if not wait_for_pipe(self._pipes[1], _WATCH_S if self._most else 1):
                self._enforce_limits()
                # If another thread forked while the child started, the pipe stays open after the child's end.
                if self.is_alive():
                    continue
                return None
            if not (part := os.read(self._pipes[1], 1 << 16)):
                self._process.is_alive(wait=True)
                return None
            line += part
        return bytes(line)

    def _enforce_limits(self) -> None:
        if self._most:
            with suppress(OSError):  # It has just ended.
                used, nbytes = self._process.usage()
                self._excess = "memory" if nbytes > self._most[1] else "time" if used > self._most[0] else None
            if self._excess:
                self._kill()

    def _kill(self) -> None:
        if self.is_alive():
            self._process.kill()
            self._process.is_alive(wait=True)

    def stop(self) -> None:
        self._kill()
        self.disown()

    def disown(self) -> None:
        """Let go of the process, without ending it."""
        while self._pipes:
            os.close(self._pipes.pop())
