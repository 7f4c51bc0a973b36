"""Puts the work of many jobs, and of many threads, into shared steps.

A job is a generator: it yields what it needs from the next step, and is sent the answer. It runs in its caller's
thread, and only while the caller drives it, so a paused stream costs no time and an error reaches the right caller.
"""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from nspeed.errors import OutOfMemoryError
from nspeed.formats.source import Floats
from nspeed.runtime.base_engine import MAX_STEP_TOKENS, SequenceInput
from nspeed.runtime.engine import Engine
from nspeed.utils.forks import after_fork

T = TypeVar("T")

# Without a short wait for the threads that are still picking a token, two callers would take turns for ever.
_PATIENCE_S = 0.002


class StepRequest(NamedTuple):
    feeds: list[SequenceInput]
    prompt_tokens: int = 0  # These are rationed, so that prompts do not stall the jobs that are decoding.
    hidden: bool = False  # Whether the head's input is wanted beside the logits.


class StepOutput(NamedTuple):
    """One row for each wanted token of the feeds, in order. `hidden` has no columns unless it was asked for."""

    logits: Floats
    hidden: Floats


Job: TypeAlias = Generator[StepRequest, StepOutput, T]


def _merge(asks: Sequence[StepRequest]) -> StepRequest:
    feeds = [feed for ask in asks for feed in ask.feeds]
    return StepRequest(feeds, sum(ask.prompt_tokens for ask in asks), any(ask.hidden for ask in asks))


def _split(answer: StepOutput, asks: Sequence[StepRequest]) -> Iterator[StepOutput]:
    stop = 0
    for ask in asks:
        start, stop = stop, stop + sum(feed.logits for feed in ask.feeds)
        yield StepOutput(answer.logits[start:stop], answer.hidden[start:stop])


@dataclass(eq=False)
class _Ticket:
    ask: StepRequest
    thread: int = field(default_factory=threading.get_ident)
    answer: StepOutput | OutOfMemoryError | None = None


class Scheduler:
    """It has no thread of its own: whichever caller finds the engine idle runs the step for all who wait."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        # A step may hold nearly two chunks from each of two callers.
        self.prompt_chunk = min(engine.prompt_chunk, MAX_STEP_TOKENS // 8)
        self._forget_callers()
        after_fork(self._forget_callers)

    def _forget_callers(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[_Ticket] = []
        self._running: list[_Ticket] = []
        self._leader: _Ticket | None = None
        self._expected: set[int] = set()  # The threads of the last step that have not come back yet.
        self._deadline = 0.0

    def together(self, jobs: Sequence[Job[T]], most: int) -> Job[list[T]]:
        """One job that runs up to `most` of these at a time, and starts each when a step has room for its prompt."""
        waiting = deque(range(len(jobs)))
        asks: dict[int, StepRequest] = {}
        results: dict[int, T] = {}

        def advance(index: int, answer: StepOutput | None) -> None:
            try:
                asks[index] = next(jobs[index]) if answer is None else jobs[index].send(answer)
            except StopIteration as end:
                asks.pop(index, None)
                results[index] = end.value

        try:
            while True:
                room = self.prompt_chunk - sum(ask.prompt_tokens for ask in asks.values())
                while waiting and len(asks) < most and room > 0:
                    advance(index := waiting.popleft(), None)
                    room -= asks[index].prompt_tokens if index in asks else 0
                if not asks:
                    return [results[index] for index in range(len(jobs))]
                # Jobs that are under way may all have to read their tokens again at once, as at long RoPE's threshold.
                indices, room = [], self.prompt_chunk
                for index, ask in asks.items():
                    if room > 0 or not ask.prompt_tokens:
                        indices.append(index)
                        room -= ask.prompt_tokens
                asked = [asks[index] for index in indices]
                for index, answer in zip(indices, _split((yield _merge(asked)), asked), strict=True):
                    advance(index, answer)
        finally:
            for job in jobs:
                job.close()

    def steps(self, job: Job[T]) -> Generator[None, None, T]:
        """Run a job, and pause after each step. Closing this ends the job, which then frees its pages."""
        with closing(job):
            try:
                ask = next(job)
                while True:
                    ask = job.send(self.step(ask))
                    yield
            except StopIteration as end:
                result: T = end.value
                return result

    def run(self, job: Job[T]) -> T:
        with closing(self.steps(job)) as steps:
            try:
                while True:
                    next(steps)
            except StopIteration as end:
                result: T = end.value
                return result

    def step_all(self, asks: Sequence[StepRequest]) -> list[StepOutput]:
        """Run the asks of many jobs in one step."""
        return list(_split(self.step(_merge(asks)), asks))

    def step(self, ask: StepRequest) -> StepOutput:
        """Run the feeds, in one step with whatever other threads ask for at about the same time."""
        ticket = _Ticket(ask)
        try:
            with self._changed:
                self._waiting.append(ticket)
                self._expected.discard(ticket.thread)
                self._deadline = time.monotonic() + _PATIENCE_S
            while (answer := self._answer_or_lead(ticket)) is None:
                self._serve(self._running)
                self._hand_over(ticket)
            if isinstance(answer, OutOfMemoryError):
                raise answer
            return answer
        except BaseException:
            self._hand_over(ticket)
            with self._changed:
                # The caller is about to free its sequences, which another thread may be running.
                self._changed.wait_for(lambda: ticket not in self._running)
                self._waiting = [other for other in self._waiting if other is not ticket]
            raise

    def _answer_or_lead(self, ticket: _Ticket) -> StepOutput | OutOfMemoryError | None:
        with self._changed:
            while ticket.answer is None:
                if self._leader is not None:
                    self._changed.wait()
                elif self._expected and (delay := self._deadline - time.monotonic()) > 0:
                    self._changed.wait(delay)
                else:
                    self._leader = ticket
                    room = self.prompt_chunk
                    for other in self._waiting:
                        if room > 0 or not other.ask.prompt_tokens:
                            self._running.append(other)
                            room -= other.ask.prompt_tokens
                    return None
            return ticket.answer

    def _serve(self, tickets: list[_Ticket]) -> None:
        """A step that is too large for memory is run in parts, so that only the caller who asks too much fails."""
        try:
            self._run_step(tickets)
            return
        except OutOfMemoryError as error:
            if len(tickets) == 1:
                tickets[0].answer = error
                return
        for ticket in tickets:
            self._serve([ticket])

    def _run_step(self, tickets: list[_Ticket]) -> None:
        asks = [ticket.ask for ticket in tickets]
        feeds, _, wants_hidden = _merge(asks)
        for feed in feeds:
            feed.sequence.slide()
        lengths = [feed.sequence.length for feed in feeds]
        width = self.engine.hidden_size if wants_hidden else 0
        hidden = np.empty((sum(feed.logits for feed in feeds), width), np.float32)
        try:
            logits = self.engine.step(feeds, hidden=hidden) if wants_hidden else self.engine.step(feeds)
        except BaseException:
            # Ctrl-C in this thread must not end the others' calls. They stay in the queue, and are run again.
            for feed, length in zip(feeds, lengths, strict=True):
                feed.sequence.truncate(length)
            raise
        for ticket, answer in zip(tickets, _split(StepOutput(logits, hidden), asks), strict=True):
            ticket.answer = answer

    def _hand_over(self, ticket: _Ticket) -> None:
        with self._changed:
            if self._leader is ticket:
                self._waiting = [other for other in self._waiting if other.answer is None]
                self._expected = {other.thread for other in self._running if other.answer is not None}
                self._deadline = time.monotonic() + _PATIENCE_S
                self._changed.notify_all()
                self._running, self._leader = [], None
