"""What generation gives back: a `Result`, or a `Stream` of text that ends in one."""

import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Literal, Self, TypeAlias

from nspeed.runtime.engine import RAN_OUT
from nspeed.utils.forks import after_fork, fork_error, is_orphaned
from nspeed.utils.validation import when_out_of_memory

FinishReason: TypeAlias = Literal["eos", "stop", "length", "context"]


@dataclass(frozen=True)
class Timings:
    prefill_s: float  # From the start of the call to the first token.
    decode_s: float  # From the first token to the last.
    reused_tokens: int = 0  # Prompt tokens that came from a kept prefix.
    drafted_tokens: int = 0  # Draft tokens that speculative decoding verified.
    accepted_tokens: int = 0  # Those of them that were right.


@dataclass(frozen=True)
class Result:
    """`text` and `token_ids` hold only what was generated. A final EOS is among the ids, and not in the text."""

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    timings: Timings
    score: float | None = None  # A beam's score. Otherwise the mean of the log-probabilities, if they were computed.
    logprobs: list[float] | None = None  # Of each of `token_ids`, by the model alone: before penalties and filters.
    prompt_logprobs: list[float | None] | None = None  # Of each of `prompt_token_ids`. The first has none.
    cut_short: bool = False  # A limit or a stop ended the text before its json_schema or regex did.
    _runners_up: tuple["Result", ...] = field(default=(), repr=False)

    @property
    def sequences(self) -> list["Result"]:
        """All `num_return_sequences` results, best first. This one is the first."""
        return [self, *self._runners_up]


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
