"""What generation gives back: a `Result`, or a `Stream` of text that ends in one."""

import json
import threading
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

from nspeed.runtime.chat.events import Event, ToolCall, assistant_message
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
    """`text` and `token_ids` hold only what was generated. A final EOS is among the ids, and not in the text.

    A chat's `text` is its answer, without the `reasoning` and the `tool_calls`.
    """

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    timings: Timings
    score: float | None = None  # A beam's score. Otherwise the mean of the log-probabilities, if they were computed.
    logprobs: list[float] | None = None  # Of each of `token_ids`, by the model alone: before penalties and filters.
    prompt_logprobs: list[float | None] | None = None  # Of each of `prompt_token_ids`. The first has none.
    cut_short: bool = False  # A limit or a stop ended the text before its json_schema, regex or tool call did.
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    _runners_up: tuple["Result", ...] = field(default=(), repr=False)

    @property
    def sequences(self) -> list["Result"]:
        """All `num_return_sequences` results, best first. This one is the first."""
        return [self, *self._runners_up]

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next message of its chat."""
        return assistant_message(self.text, self.reasoning, self.tool_calls)


def _events_of(result: Result) -> list[Event]:
    events = [Event("reasoning", result.reasoning or ""), Event("text", result.text)]
    for call in result.tool_calls:
        events += [Event("call", call.name), Event("arguments", json.dumps(call.arguments, ensure_ascii=False))]
    return [event for event in events if event.text]


class Stream(Iterator[str]):
    """The model runs only while a piece is awaited. `result` is set once the pieces run out."""

    def __init__(self, steps: Generator[None, None, Result], pieces: Sequence[str | Event]) -> None:
        """`pieces` is the list to which a job appends its text or its events as `steps` are run."""
        self.result: Result | None = None
        self.steps, self._pieces = steps, pieces
        self._outcome: Result | None = None
        self._sent = 0
        self._closed = False
        self._lock = threading.Lock()
        self._orphaned = False
        after_fork(self._after_fork)

    def _after_fork(self) -> None:
        self._orphaned = is_orphaned(self._lock)  # It stays held, so `close` leaves the other thread's job alone.

    def __next__(self) -> str:
        while (event := self._next_event()).kind != "text":
            pass
        return event.text

    def events(self) -> Iterator[Event]:
        """The reasoning and the tool calls too, in place of the text alone."""
        return iter(self._next_event, None)

    def _next_event(self) -> Event:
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
                piece = self._pieces[self._sent - 1]
                return Event("text", piece) if isinstance(piece, str) else piece
        finally:
            if self._closed:
                self.close()

    @when_out_of_memory(RAN_OUT)
    def _advance(self) -> None:
        try:
            next(self.steps)
        except StopIteration as end:
            self._outcome = end.value
            # Which of several sequences is the best is known only at the end.
            self._pieces = self._pieces or _events_of(end.value)
        except BaseException:
            self._closed = True
            raise

    def close(self) -> None:
        """Stop early, from any thread, and free the sequence's cache. Dropping the stream does so too."""
        self._closed = True
        # If a step is under way, the thread that runs it comes back here afterwards.
        if self._lock.acquire(blocking=False):
            try:
                self.steps.close()
            finally:
                self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
