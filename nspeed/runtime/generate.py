"""Greedy generation as a job for the scheduler, and what it gives back."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from nspeed.errors import ModelFileError
from nspeed.formats.source import Floats
from nspeed.runtime.engine import Engine
from nspeed.runtime.options import Options
from nspeed.runtime.scheduler import Scheduler
from nspeed.runtime.text_stream import TextStream
from nspeed.runtime.tokenizer import Tokenizer

FinishReason: TypeAlias = Literal["eos", "stop", "length", "context"]


@dataclass(frozen=True)
class Timings:
    prefill_s: float  # From the start of the call to the first token.
    decode_s: float  # From the first token to the last.


@dataclass(frozen=True)
class Result:
    """`text` and `token_ids` hold only what was generated. A final EOS is among the ids, and not in the text."""

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    timings: Timings


class Greedy:
    """Continues one prompt with the likeliest token, again and again."""

    def __init__(self, prompt: list[int], options: Options, tokenizer: Tokenizer, context_length: int) -> None:
        self.pending = list(prompt) if options.max_new_tokens else []
        self.pieces: list[str] = []
        self._prompt = prompt
        self._limit = options.max_new_tokens
        self._eos = tokenizer.eos_token_ids if options.eos_token_id is None else options.eos_token_id
        self._room = context_length - len(prompt) + 1  # The last token is not run, so it needs no place in the cache.
        self._text = TextStream(tokenizer, prompt, options.stop_strings)
        self._tokens: list[int] = []
        self._reason: FinishReason = "length"
        self._started = self._first_at = self._last_at = time.perf_counter()

    def accept(self, logits: Floats) -> None:
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise ModelFileError("The model's logits are not finite, so its weights are damaged. Convert it again.")
        self._last_at = time.perf_counter()
        if not self._tokens:
            self._first_at = self._last_at
        self._tokens.append(token)
        piece = "" if token in self._eos else self._text.push(token)
        reason = self._finish_reason(token)
        if reason is None:
            self.pending = [token]
        else:
            piece += self._text.flush()
            self._reason = "stop" if self._text.stopped else reason
        if piece:
            self.pieces.append(piece)

    def _finish_reason(self, token: int) -> FinishReason | None:
        if token in self._eos:
            return "eos"
        if self._text.stopped:
            return "stop"
        if len(self._tokens) == self._limit:
            return "length"
        return "context" if len(self._tokens) == self._room else None

    def result(self) -> Result:
        timings = Timings(self._first_at - self._started, self._last_at - self._first_at)
        return Result("".join(self.pieces), self._tokens, self._prompt, self._reason, timings)


def run_steps(engine: Engine, jobs: Sequence[Greedy]) -> Generator[None]:
    """Run the jobs together, and pause after each step."""
    with closing(Scheduler(engine)) as scheduler:
        for job in jobs:
            scheduler.add(job)
        while scheduler.busy:
            scheduler.step()
            yield


class Stream(Iterator[str]):
    """Pieces of text as they are generated. `result` is set once they run out."""

    def __init__(self, engine: Engine, job: Greedy) -> None:
        self.result: Result | None = None
        self._job = job
        self._steps = run_steps(engine, [job])
        self._sent = 0

    def __next__(self) -> str:
        while self._sent == len(self._job.pieces):
            try:
                next(self._steps)
            except StopIteration:
                if not self._job.pending:
                    self.result = self._job.result()
                raise
        self._sent += 1
        return self._job.pieces[self._sent - 1]

    def close(self) -> None:
        """Stop early, and free the sequence's cache. Dropping the stream does so too."""
        self._steps.close()
