"""Fills each step from the jobs that are under way. Jobs may join and leave between any two steps."""

from collections import deque
from typing import Protocol

from nspeed.formats.source import Floats
from nspeed.runtime.engine import Engine, Feed
from nspeed.runtime.kv_cache import CachedSequence

# Past this many, a step is bound by arithmetic, so more would add cache memory and no speed.
MAX_RUNNING = 16


class Job(Protocol):
    """A decoding policy for one sequence."""

    pending: list[int]  # The tokens to run next. The job is over when `accept` leaves this empty.

    def accept(self, logits: Floats) -> None:
        """Takes the logits that follow the last pending token."""


class Scheduler:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiting: deque[Job] = deque()
        self._running: dict[Job, CachedSequence] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, job: Job) -> None:
        if job.pending:
            self._waiting.append(job)

    def step(self) -> None:
        """Advance the jobs in order of arrival, by up to a prompt chunk of tokens in all."""
        while self._waiting and len(self._running) < MAX_RUNNING:
            self._running[self._waiting.popleft()] = self._engine.new_sequence()
        feeds: dict[Job, Feed] = {}
        room = self._engine.prompt_chunk
        for job, sequence in self._running.items():
            if tokens := job.pending[:room]:
                remaining = len(job.pending) - len(tokens)
                feeds[job] = Feed(sequence, tokens, int(not remaining), remaining)
                room -= len(tokens)
        rows = iter(self._engine.step(list(feeds.values())))
        for job, feed in feeds.items():
            job.pending = job.pending[len(feed.token_ids) :]
            if feed.logits:
                job.accept(next(rows))
            if not job.pending:
                self._running.pop(job).release()

    def close(self) -> None:
        """Drop every job, and free its pages."""
        self._waiting.clear()
        while self._running:
            self._running.popitem()[1].release()
