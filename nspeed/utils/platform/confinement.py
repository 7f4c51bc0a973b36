"""The limits of CPU time and memory that a child process sets itself, which hold even if its host is killed.

It imports as little as it can, so that the child starts quickly. `child.py` has the host's side.
"""

# ruff: noqa: PTH123, PTH208 (Importing pathlib would slow the start.)
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

if sys.platform == "win32":
    from nspeed.utils.platform import windows

    class Confinement:
        def __init__(self) -> None:
            self._job, self._at_start = None, windows.usage()[1]
            with suppress(OSError):  # The host's own job may allow no other. The host watches this process anyway.
                self._job = windows.join_new_job()

        @contextmanager
        def limited(self, seconds: float, memory: int) -> Iterator[None]:
            # The host's watch comes first, since it can tell why it stopped the process.
            self._limit((windows.usage()[0] + seconds + 1, self._at_start + memory))
            yield
            self._limit(None)

        def _limit(self, limits: tuple[float, int] | None) -> None:
            if self._job is not None:
                windows.limit_job(self._job, limits)

else:
    import os
    import resource
    import signal

    class Confinement:
        def __init__(self) -> None:
            with suppress(OSError):  # The host's files and sockets must close when the host closes them.
                os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)
            # The timer's signal ends the process even inside a call into C, where no Python handler would run.
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            self._at_start, self._inherited = _address_space(), resource.getrlimit(resource.RLIMIT_AS)

        @contextmanager
        def limited(self, seconds: float, memory: int) -> Iterator[None]:
            if sys.platform == "linux":
                with suppress(ValueError):  # The system's own limit is lower.
                    resource.setrlimit(resource.RLIMIT_AS, (self._at_start + memory, self._inherited[1]))
            signal.setitimer(signal.ITIMER_PROF, seconds)  # It counts CPU time, so a busy machine fails nothing.
            yield
            signal.setitimer(signal.ITIMER_PROF, 0)
            if sys.platform == "linux":
                resource.setrlimit(resource.RLIMIT_AS, self._inherited)

    def _address_space() -> int:
        """The bytes that this process has mapped. A forked child begins with all of the host's."""
        try:
            with open("/proc/self/statm", "rb") as sizes:
                return int(sizes.read().split()[0]) * resource.getpagesize()
        except OSError:
            return 0
