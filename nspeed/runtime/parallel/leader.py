"""Rank 0, which alone tokenizes, samples and prints. The other ranks replay its calls to its native programs.

So every kind of decoding works as in one process, and no two ranks can disagree on a token.
"""

import itertools
import signal
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed import _native, ir
from nspeed.errors import Error
from nspeed.formats.model_file import ModelFile
from nspeed.runtime.parallel.process_group import ProcessGroup
from nspeed.runtime.parallel.rank import Drop, Load, Rank, Run, fingerprint
from nspeed.runtime.programs import Programs
from nspeed.utils.forks import after_fork, fork_error
from nspeed.utils.platform.shell import ending_signals


class Leader:
    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._dropped: deque[int] = deque()
        self._dismissed = self.forked = False
        after_fork(self._after_fork)

    def _after_fork(self) -> None:
        """A child must send nothing, since the other ranks could not tell its messages from its parent's."""
        self._lock = threading.Lock()
        self._dismissed = self.forked = True

    def compile(
        self, file: ModelFile, isa: str, threads: int | None, cache_type: str, pin_threads: bool, interleave: bool
    ) -> Programs:
        """Load the model on all ranks. Only the decoder and the encoder are sharded; the rest runs on rank 0."""
        entries = {name: entry for name, entry in file.graph.entries.items() if name in (ir.DECODER, ir.ENCODER)}
        model = _Model(self, next(self._numbers))
        weakref.finalize(model, self._drop, model.number)
        source = file.path.absolute(), fingerprint(file), ir.to_json(replace(file.graph, entries=entries))
        message = Load(model.number, *source, isa, threads, cache_type, pin_threads, interleave)
        with self.sending(message):
            try:
                programs = Rank(self.group, file, message, model.new_program)
            finally:
                problem = self.group.first_problem()
        if problem:
            raise problem
        return programs

    @contextmanager
    def sending(self, message: Load | Run) -> Iterator[None]:
        """Send a message, and keep other threads from the group while rank 0 does its own part."""
        with self._lock, _signals_deferred():
            if self.forked:
                raise fork_error("from rank 0, which alone can reach the other ranks' shares of the model")
            if self._dismissed:
                raise Error("The other ranks have left with their shares of this model. Use it inside run_parallel.")
            self._send_drops()
            self.group.broadcast(message)
            yield

    def _drop(self, model: int) -> None:
        # The garbage collector can call this in the middle of a message. The next one then takes it along.
        self._dropped.append(model)
        if self._lock.acquire(blocking=False):
            try:
                self._send_drops()
            finally:
                self._lock.release()

    def _send_drops(self) -> None:
        while self._dropped and not self._dismissed:
            self.group.broadcast(Drop(self._dropped.popleft()))

    def dismiss(self) -> None:
        if self.forked:
            return
        with self._lock, _signals_deferred():
            self._dismissed = True
            self.group.broadcast(None)


class _Model:
    """Lives as long as any of a model's programs does. When it goes, the other ranks drop their shards."""

    def __init__(self, leader: Leader, number: int) -> None:
        self.leader, self.number = leader, number
        self._indices = itertools.count()

    def new_program(self, *arguments: Any) -> _native.Program:
        return _LeadingProgram(self, next(self._indices), *arguments)


class _LeadingProgram(_native.Program):
    """The numbers of pages and states follow from the calls so far, so the same calls give all ranks the same."""

    def __init__(self, model: _Model, index: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._model, self._index = model, index
        self._calls: list[tuple[str, tuple[int, ...]]] = []

    def _call(self, name: str, *arguments: int) -> Any:
        with _signals_deferred():
            result = getattr(super(), name)(*arguments)
            self._calls.append((name, arguments))
        return result

    def add_page(self, windowed: bool = False) -> int:
        return int(self._call("add_page", windowed))

    def remove_page(self, page: int) -> None:
        self._call("remove_page", page)

    def copy_page(self, source: int, target: int, tokens: int = _native.PAGE_TOKENS) -> None:
        self._call("copy_page", source, target, tokens)

    def add_state(self, log: bool) -> int:
        return int(self._call("add_state", log))

    def remove_state(self, state: int) -> None:
        self._call("remove_state", state)

    def run(
        self,
        requests: Sequence[_native.Request],
        out: NDArray[np.float32],
        timed: bool,
        hidden: NDArray[np.float32] | None = None,
    ) -> list[float]:
        leader, group = self._model.leader, self._model.leader.group
        with leader.sending(Run(self._model.number, self._index, self._calls, list(requests), out.shape)):
            self._calls = []
            try:
                seconds = super().run(requests, out, timed, hidden)
            except Exception:
                group.channel.vote(False)  # A step fails before its first op, or not at all.
                group.first_problem()
                raise
            if group.channel.vetoed and (problem := group.first_problem()):
                raise problem
        return seconds[1:]  # The first native op is the vote, which is not in the plan.


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Ctrl-C must not raise between a message and rank 0's part in it, for which the others would wait for ever."""
    numbers = (signal.SIGINT, *ending_signals()) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    caught: list[int] = []
    for number in handlers:
        signal.signal(number, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for late in caught:
            signal.raise_signal(late)
