"""The one stream of events that every text API is translated from."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeAlias

from pydantic_core import from_json

from nspeed.runtime.chat.events import Event
from nspeed.runtime.scheduler_thread import ServedJob
from nspeed.serve.logprobs import Scored

Finish: TypeAlias = Literal["stop", "length", "tool_calls"]


class Update(NamedTuple):
    """What a choice has gained since it was last read."""

    events: list[Event]
    scored: list[Scored] | None
    finish: Finish | None


class Choice:
    """One of the sequences that a request asks for. The scheduler's thread only appends, so reading needs no lock."""

    def __init__(self, job: ServedJob, prompt: list[int], scored: list[Scored] | None) -> None:
        """In `scored`, the prompt's tokens come first if they are scored."""
        self.job, self.prompt, self._scored = job, prompt, scored
        self.started = self.finished = False
        self._events_read = self._scored_read = 0
        self._called = False

    @property
    def has_news(self) -> bool:
        """Nothing is sent before the prompt is read."""
        if self.finished or self.job.result is not None:
            return not self.finished
        if self._scored is not None and self.job.output.options.prompt_logprobs:
            return len(self._scored) > len(self.prompt)
        return bool(self.job.output.tokens)

    def read(self) -> Update:
        result = self.job.result  # First, since the events are complete only once it is there.
        self.started, self.finished = True, result is not None
        events = self.job.output.events[self._events_read :]
        self._events_read += len(events)
        self._called |= any(event.kind == "call" for event in events)
        scored = None if self._scored is None else self._scored[self._scored_read :]
        self._scored_read += len(scored or ())
        finish: Finish = "tool_calls" if self._called else "stop"
        # A client would run a call that could not be read to its end, unless it is told that the reply is incomplete.
        if result and (result.finish_reason in ("length", "context") or (self._called and result.cut_short)):
            finish = "length"
        return Update(_joined(events), scored, finish if result else None)


def _joined(events: list[Event]) -> list[Event]:
    joined: list[Event] = []
    for kind, run in groupby(events, lambda event: event.kind):
        texts = [event.text for event in run]
        joined += [Event(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
    return joined


class Usage(NamedTuple):
    prompt: int
    cached: int  # Of the prompt's tokens.
    generated: int
    reasoning: int  # Of those generated.


def usage(choices: Sequence[Choice], n: int = 1) -> Usage:
    """A prompt counts once, though it has `n` choices."""
    return Usage(
        sum(len(choice.prompt) for choice in choices[::n]),
        sum(choice.job.result.timings.reused_tokens for choice in choices[::n] if choice.job.result),
        sum(len(choice.job.output.tokens) for choice in choices),
        sum(choice.job.output.reasoning_tokens for choice in choices),
    )


@dataclass
class Block:
    """A thought, a text, or a call whose pieces are its arguments."""

    index: int
    kind: str
    name: str = ""  # Of a call.
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> dict[str, Any]:
        """A call's, or those that were whole when a limit cut it short."""
        try:
            return dict(json.loads(self.text or "{}"))
        except ValueError:
            return dict(from_json(self.text, allow_partial=True))


class Blocks:
    """Groups events into blocks, for the APIs in which each part of a reply starts, grows and stops."""

    def __init__(self) -> None:
        self.last: Block | None = None
        self.ended = False  # Whether the block that stops is the reply's last.

    def changes(self, update: Update) -> Iterator[tuple[Literal["start", "delta", "stop"], Block]]:
        """At a delta, the block's last piece is the new one."""
        for kind, text in update.events:
            if kind == "call" or self.last is None or kind not in (self.last.kind, "arguments"):
                if self.last:
                    yield "stop", self.last
                self.last = Block(self.last.index + 1 if self.last else 0, kind, text if kind == "call" else "")
                yield "start", self.last
            if kind != "call":
                self.last.pieces.append(text)
                yield "delta", self.last
        self.ended = update.finish is not None
        if self.ended and self.last:
            yield "stop", self.last
