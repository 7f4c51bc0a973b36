"""Turns work that is done into progress that is about linear in time, and work that is left into minutes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from nspeed.formats.source import Progress

_STEPS = 1_000_000
_TRIAL_SIZE, _TRIALS = 512, 4
_BRIEF_WORK = 1e10  # This takes only seconds on any machine, so it is not worth a trial.
_SCALING = 0.85  # The rate grows as this power of the threads, since some steps use only one.


class Meter:
    """Work is in the units of work.py, and counts only inside a phase."""

    def __init__(self, progress: Progress | None = None) -> None:
        self._progress, self._shown = progress, -1
        self._base = 0.0  # The share of the bar that was filled when the plan was made.
        self._done = self._planned = self._phase_end = 0.0

    def plan(self, work: float) -> None:
        """Shares the rest of the bar out among this much work."""
        self._base, self._planned = self._share, work
        self._done = self._phase_end = 0.0
        self._reach(0.0)

    @contextmanager
    def phase(self, work: float) -> Iterator[Progress]:
        """A part of the plan. It moves on by `add` or by the callback, whichever is ahead."""
        start = self._done
        self._phase_end = start + work
        yield lambda done, total: self._reach(start + work * done / max(1, total))
        self._reach(self._phase_end)

    def add(self, work: float) -> None:
        self._reach(self._done + work)

    def counter(self, each: float) -> Callable[[int], None]:
        """A function that adds a number of things of this much work."""
        return lambda count: self.add(count * each)

    @property
    def _share(self) -> float:
        return self._base + (1 - self._base) * (min(1.0, self._done / self._planned) if self._planned else 0.0)

    def _reach(self, done: float) -> None:
        self._done = max(self._done, min(done, self._phase_end))
        if self._progress and (steps := round(_STEPS * self._share)) > self._shown:
            self._shown = steps
            self._progress(steps, _STEPS)


def expected_seconds(work: float, threads: int) -> float:
    return work / (_rate() * float(threads**_SCALING)) if work > _BRIEF_WORK else 0.0


def _rate() -> float:
    """The multiply-adds that one thread does in a second, from a trial of some milliseconds."""
    from threadpoolctl import threadpool_limits

    matrix, other, out = np.ones((3, _TRIAL_SIZE, _TRIAL_SIZE), np.float32)
    seconds = []
    with threadpool_limits(1):
        for _ in range(_TRIALS):
            start = time.perf_counter()
            np.matmul(matrix, other, out=out)
            seconds.append(time.perf_counter() - start)
    return _TRIAL_SIZE**3 / min(seconds)


def duration_text(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    if minutes >= 100:
        return f"{minutes / 60:.1f} hours"
    return "1 minute" if minutes == 1 else f"{minutes} minutes"
