"""Runs chat templates in a worker process, so that none can hang this process or use up its memory.

A template is a program from the model file. The worker runs `sandbox.py`, and is replaced if it passes a limit or dies.
All models share the workers.
"""

import gc
import json
import os
import re
import select
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from queue import Empty, LifoQueue
from typing import Any, NamedTuple

from nspeed.errors import Error, InputError, ModelFileError
from nspeed.utils.forks import after_fork
from nspeed.utils.system import system_text

MOST_TEMPLATE_CHARACTERS = 1 << 20
# The limits of one rendering grow with the chat. Compiling takes time by the template's length.
SECONDS, SECONDS_PER_CHARACTER, SECONDS_PER_TEMPLATE_CHARACTER = 2.0, 1e-5, 3e-5
# For each message, the templates of Gemma 4, Command R and DeepSeek V3.2 look through all the others.
SECONDS_PER_PAIR, MOST_SECONDS_FOR_PAIRS = 2e-4, 60.0
MEMORY, MEMORY_PER_CHARACTER = 256 * 10**6, 256
OUTPUT, OUTPUT_PER_CHARACTER = 1 << 21, 16

_MOST_WORKERS = 4  # All but the first start only if chats overlap, so that a slow chat holds up no other.
_LONGEST_PRECOMPILED = 1 << 15  # A longer template could fill the pipe, and the load would wait for the worker.
_LARGEST_FORKED = 256 * 10**6  # A fork takes time by the process's memory, and may come to hold a copy of it all.
# In a longer chat, even a sound template may pass a limit, so the error blames the chat and not the file.
_LONG_CHAT_CHARACTERS, _LONG_CHAT_MESSAGES = 100_000, 500
WAY_OUT = "Give it plain text."
# Unlike multiprocessing, this neither imports the app's __main__ again nor opens a socket.
_PROGRAM = "import os, sys; sys.path[:] = sys.argv[1:]; import sandbox; sandbox.serve(); os._exit(0)"


class _Limits(NamedTuple):
    seconds: float
    memory: int
    characters: int


def precompile(source: str) -> None:
    """Start the first worker without waiting for it. It imports Jinja and compiles `source` while the model loads."""
    if not _has_one_cpu():  # There it would only hold up the load, even for a caller who never chats.
        _pool.warm_up(source if len(source) <= _LONGEST_PRECOMPILED else "")


def render_template(source: str, variables: Mapping[str, Any]) -> str:
    """`variables` hold only JSON data, and among it the "messages"."""
    if len(source) > MOST_TEMPLATE_CHARACTERS:
        raise ModelFileError(
            f"The model's chat template has more than {MOST_TEMPLATE_CHARACTERS:,} characters. {WAY_OUT}"
        )
    try:
        chat, messages = json.dumps(variables, ensure_ascii=False), len(variables["messages"])
    except RecursionError:
        raise InputError("The chat's data is nested too deeply.") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"The chat's tools must hold only JSON data: {error}.") from None
    limits = _limits(source, len(chat), messages)
    outcome, text = _pool.run(_request(source, chat, limits))
    # The words of a reason come from the file, so repr makes their control characters harmless.
    match outcome:
        case "text":
            return text
        case "refused":
            raise InputError(f"The model's chat template refuses these messages: {text!r}.")
        case "failed":
            raise InputError(f"The model's chat template cannot render these messages: {text!r}.")
        case "damaged":
            raise ModelFileError(f"The model's chat template is damaged: {text!r}. {WAY_OUT}")
        case "unsafe":
            raise ModelFileError(
                f"The model's chat template tried something unsafe and was stopped: {text!r}. {WAY_OUT}"
            )
    excess = {
        "time": f"ran for more than {limits.seconds:.0f} s",
        "memory": f"took more than {limits.memory / 1e6:,.0f} MB",
        "output": f"made a prompt of more than {limits.characters:,} characters",
        "died": "ran in a process that crashed or was killed",
    }[outcome]
    if len(chat) > _LONG_CHAT_CHARACTERS or messages > _LONG_CHAT_MESSAGES:
        raise InputError(f"The model's chat template {excess}, and was stopped. Shorten the chat.")
    raise ModelFileError(f"The model's chat template {excess}, and was stopped. {WAY_OUT}")


def _limits(source: str, characters: int = 0, messages: int = 0) -> _Limits:
    seconds = SECONDS + SECONDS_PER_CHARACTER * characters + SECONDS_PER_TEMPLATE_CHARACTER * len(source)
    seconds += min(SECONDS_PER_PAIR * messages**2, MOST_SECONDS_FOR_PAIRS)
    return _Limits(seconds, MEMORY + MEMORY_PER_CHARACTER * characters, OUTPUT + OUTPUT_PER_CHARACTER * characters)


def _request(source: str, chat: str, limits: _Limits) -> bytes:
    return f"[{json.dumps(source)}, {chat}, {json.dumps(limits)}]\n".encode(errors="surrogatepass")


def _has_one_cpu() -> bool:
    return hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == 1


def _prefers_fork() -> bool:
    """On one CPU, the first token would wait for a new Python to start. A fork is safe if no other thread runs."""
    status = dict(re.findall(r"(\w+):\s+(\d+)", system_text(Path("/proc/self/status"))))
    is_small = 0 < 1024 * int(status.get("RssAnon", 0)) < _LARGEST_FORKED
    return _has_one_cpu() and status.get("Threads") == "1" and is_small


def _spawn(stdin: int, stdout: int) -> int:
    """Start a new Python, in a process group of its own so that Ctrl-C reaches only the host."""
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        raise FileNotFoundError  # The executable is the app itself.
    flags = "-ISB" if sys.dont_write_bytecode else "-IS"
    arguments = [sys.executable, flags, "-c", _PROGRAM, str(Path(__file__).parent), *map(str, sys.path)]
    pipes = [(os.POSIX_SPAWN_DUP2, stdin, 0), (os.POSIX_SPAWN_DUP2, stdout, 1)]
    no_stderr = (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)
    return os.posix_spawn(sys.executable, arguments, os.environ, file_actions=[*pipes, no_stderr], setpgroup=0)


def _fork(stdin: int, stdout: int) -> int:
    """Make the worker a copy of this process. That also serves a frozen Python, which has no interpreter to start."""
    from nspeed.runtime.chat import sandbox

    if pid := os.fork():
        return pid
    try:
        os.setpgid(0, 0)
        gc.freeze()  # The finalizers of the host's garbage are for the host to run.
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):  # So are its signal handlers.
                signal.signal(number, signal.SIG_DFL)
        for descriptor, standard in ((stdin, 0), (stdout, 1), (os.open(os.devnull, os.O_WRONLY), 2)):
            os.dup2(descriptor, standard)
        sandbox.serve()
    finally:
        os._exit(0)


class _Worker:
    """A process that starts when it is needed. Its pipes have no buffers, whose locks a fork could leave held."""

    def __init__(self) -> None:
        self.pid = 0
        self._pipes: list[int] = []  # This side's ends, for requests and for replies.
        self._is_idle = False  # Whether it has answered every request.
        self._is_starting = False  # Whether the reply to the request in `start` has yet to be read.
        self._was_timed_out = False

    def start(self, launch: Callable[[int, int], int], source: str = "") -> None:
        """The reply to compiling `source` will show that the process works."""
        self.stop()
        (stdin, requests), (replies, stdout) = os.pipe(), os.pipe()
        self._pipes, self._is_idle, self._is_starting = [requests, replies], False, False
        try:
            self.pid = launch(stdin, stdout)
        finally:
            os.close(stdin)
            os.close(stdout)
        self._send(_request(source, "null", _limits(source)))
        self._is_starting = True

    def run(self, request: bytes) -> tuple[str, str]:
        """The outcome and the text, as `sandbox.py` gives them, or "time" or "died" if the process ended."""
        try:
            self._make_ready()
            self._send(request)
            outcome, text = self._receive() or ("time" if self._was_timed_out else "died", "")
        except BaseException:  # After Ctrl-C, nobody waits for the reply.
            self.stop()
            raise
        if outcome in ("memory", "output"):  # Python may not give that memory back.
            self.stop()
        return outcome, text

    def stop(self) -> None:
        if self._is_alive():
            os.kill(self.pid, signal.SIGKILL)
            self._is_alive(wait=True)
        self.disown()

    def disown(self) -> None:
        """Forget the process, without ending it."""
        self.pid = 0
        while self._pipes:
            os.close(self._pipes.pop())

    def _make_ready(self) -> None:
        if self._is_alive() and (self._is_idle or (self._is_starting and self._receive())):
            return
        cause = "it ended at once"
        for launch in (_fork, _spawn) if _prefers_fork() else (_spawn, _fork):
            try:
                self.start(launch)
                if self._receive():
                    return
            except OSError as error:
                cause = error.strerror or cause
        raise Error(f"Cannot start the process that runs chat templates: {cause}. Allow one, or give plain text.")

    def _send(self, request: bytes) -> None:
        self._is_idle, unsent = False, memoryview(request)
        with suppress(BrokenPipeError):  # Reading the reply tells how the process ended.
            while unsent:
                unsent = unsent[os.write(self._pipes[0], unsent) :]

    def _receive(self) -> list[str] | None:
        line, poll = bytearray(), select.poll()
        poll.register(self._pipes[1], select.POLLIN)
        while not line.endswith(b"\n"):
            # If another thread forked while the worker started, the pipe stays open after the worker's end.
            if not poll.poll(1000) and self._is_alive():
                continue
            if not self.pid or not (part := os.read(self._pipes[1], 1 << 16)):
                self._is_alive(wait=True)
                return None
            line += part
        self._is_idle, self._is_starting = True, False
        return list(json.loads(line))

    def _is_alive(self, wait: bool = False) -> bool:
        if self.pid:
            try:
                ended, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
            except ChildProcessError:  # The app collects its children itself, or ignores SIGCHLD.
                ended, status = self.pid, 0
            if ended:
                self.pid, self._was_timed_out = 0, os.waitstatus_to_exitcode(status) == -signal.SIGPROF
        return bool(self.pid)


class _Pool:
    def __init__(self) -> None:
        self._workers = [_Worker() for _ in range(_MOST_WORKERS)]
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        """A forked child leaves the running workers to its parent."""
        self._idle: LifoQueue[_Worker] = LifoQueue()
        for worker in self._workers:
            worker.disown()
            self._idle.put(worker)

    def warm_up(self, source: str) -> None:
        with suppress(Empty, OSError):  # The first chat tries again, and reports what fails.
            worker = self._idle.get_nowait()
            try:
                if not any(one.pid for one in self._workers):
                    worker.start(_spawn, source)
            finally:
                self._idle.put(worker)

    def run(self, request: bytes) -> tuple[str, str]:
        worker = self._idle.get()
        try:
            return worker.run(request)
        finally:
            self._idle.put(worker)


_pool = _Pool()
