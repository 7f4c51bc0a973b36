"""Runs chat templates in a worker process, so that none can hang this process or use up its memory.

A template is a program from the model file. The worker runs `sandbox.py`, and is replaced if it passes a limit or dies.
All models share the workers.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from queue import Empty, LifoQueue
from typing import Any, NamedTuple

from nspeed.errors import Error, InputError, ModelFileError
from nspeed.utils.forks import after_fork
from nspeed.utils.platform.child import NEEDS_WATCHING, Child, Launcher, launchers, spawn
from nspeed.utils.platform.cpus import has_one_cpu

MOST_TEMPLATE_CHARACTERS = 1 << 20
# The limits of one rendering grow with the chat. Compiling takes time by the template's length.
SECONDS, SECONDS_PER_CHARACTER, SECONDS_PER_TEMPLATE_CHARACTER = 2.0, 1e-5, 3e-5
# For each message, the templates of Gemma 4, Command R and DeepSeek V3.2 look through all the others.
SECONDS_PER_PAIR, MOST_SECONDS_FOR_PAIRS = 2e-4, 60.0
MEMORY, MEMORY_PER_CHARACTER = 256 * 10**6, 256
OUTPUT, OUTPUT_PER_CHARACTER = 1 << 21, 16

_MOST_WORKERS = 4  # All but the first start only if chats overlap, so that a slow chat holds up no other.
# A longer template could fill the pipe, and the load would wait. Nobody watches the worker during a load.
_LONGEST_PRECOMPILED = 0 if NEEDS_WATCHING else 1 << 15
# In a longer chat, even a sound template may pass a limit, so the error blames the chat and not the file.
_LONG_CHAT_CHARACTERS, _LONG_CHAT_MESSAGES = 100_000, 500
WAY_OUT = "Give it plain text."
_SANDBOX = "nspeed.runtime.chat.sandbox"


class _Limits(NamedTuple):
    seconds: float
    memory: int
    characters: int


def precompile(source: str) -> None:
    """Start the first worker without waiting for it. It imports Jinja and compiles `source` while the model loads."""
    if not has_one_cpu():  # There it would only hold up the load, even for a caller who never chats.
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
    outcome, text = _pool.run(_request(source, chat, limits), limits)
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


class _Worker:
    """A process that starts when it is needed."""

    def __init__(self) -> None:
        self.child: Child | None = None
        self._is_idle = False  # Whether it has answered every request.
        self._is_starting = False  # Whether the reply to the request in `start` has yet to be read.

    def start(self, launch: Launcher, source: str = "") -> Child:
        """The reply to compiling `source` will show that the process works."""
        self.stop()
        self._is_idle = self._is_starting = False
        self.child = Child(launch, _SANDBOX)
        self.child.send(_request(source, "null", _limits(source)))
        self._is_starting = True
        return self.child

    def run(self, request: bytes, limits: _Limits) -> tuple[str, str]:
        """The outcome and the text, as `sandbox.py` gives them, or the cause of the process's end."""
        try:
            child, self._is_idle = self._ready_child(), False
            child.watch(limits.seconds, limits.memory)
            child.send(request)
            outcome, text = self._receive(child) or (child.cause_of_end, "")
        except BaseException:  # After Ctrl-C, nobody waits for the reply.
            self.stop()
            raise
        if outcome in ("memory", "output"):  # Python may not give that memory back.
            self.stop()
        return outcome, text

    def stop(self) -> None:
        if self.child:
            self.child.stop()
        self.child = None

    def disown(self) -> None:
        if self.child:
            self.child.disown()
        self.child = None

    def _ready_child(self) -> Child:
        if (
            self.child
            and self.child.is_alive()
            and (self._is_idle or (self._is_starting and self._receive(self.child)))
        ):
            return self.child
        cause = "it ended at once"
        for launch in launchers():
            try:
                if self._receive(child := self.start(launch)):
                    return child
            except OSError as error:
                cause = error.strerror or cause
        raise Error(f"Cannot start the process that runs chat templates: {cause}. Allow one, or give plain text.")

    def _receive(self, child: Child) -> list[str] | None:
        if (line := child.receive()) is None:
            return None
        self._is_idle, self._is_starting = True, False
        return list(json.loads(line))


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
                if not any(one.child for one in self._workers):
                    worker.start(spawn, source)
            finally:
                self._idle.put(worker)

    def run(self, request: bytes, limits: _Limits) -> tuple[str, str]:
        worker = None
        while worker is None:
            with suppress(Empty):  # On Windows, Ctrl-C interrupts no wait for a lock.
                worker = self._idle.get(timeout=0.1)
        try:
            return worker.run(request, limits)
        finally:
            self._idle.put(worker)


_pool = _Pool()
