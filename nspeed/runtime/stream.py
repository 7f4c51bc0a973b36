"""Generated text, piece by piece."""

import threading
from collections.abc import Generator, Iterator
from typing import Self

from nspeed.runtime.engine import RAN_OUT
from nspeed.runtime.results import Result
from nspeed.utils.forks import after_fork, fork_error, is_orphaned
from nspeed.utils.validation import when_out_of_memory


class Stream(Iterator[str]):
    """The model runs only while a piece is awaited. `result` is set once the pieces run out."""

    def __init__(self, steps: Generator[None, None, Result], pieces: list[str]) -> None:
        """`pieces` is the list to which a job appends its text as `steps` are run."""
        self.result: Result | None = None
        self._steps, self._pieces = steps, pieces
        self._outcome: Result | None = None
        self._sent = 0
        self._closed = False
        self._lock = threading.Lock()
        self._orphaned = False
        after_fork(self._after_fork)

    def _after_fork(self) -> None:
        self._orphaned = is_orphaned(self._lock)  # It stays held, so `close` leaves the other thread's job alone.

    def __next__(self) -> str:
        if self._orphaned:
            raise fork_error("while another thread was reading this stream", "Start a new one in the child")
        try:
            with self._lock:
                while not self._closed and self._outcome is None and self._sent == len(self._pieces):
                    self._advance()
                if self._closed or self._sent == len(self._pieces):
                    self.result = self._outcome
                    raise StopIteration
                self._sent += 1
                return self._pieces[self._sent - 1]
        finally:
            if self._closed:
                self.close()

    @when_out_of_memory(RAN_OUT)
    def _advance(self) -> None:
        try:
            next(self._steps)
        except StopIteration as end:
            self._outcome = end.value
            # Which of several sequences is the best is known only at the end.
            if not self._pieces and end.value.text:
                self._pieces = [end.value.text]
        except BaseException:
            self._closed = True
            raise

    def close(self) -> None:
        """Stop early, from any thread, and free the sequence's cache. Dropping the stream does so too."""
        self._closed = True
        # If a step is under way, the thread that runs it comes back here afterwards.
        if self._lock.acquire(blocking=False):
            try:
                self._steps.close()
            finally:
                self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
