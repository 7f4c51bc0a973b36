"""Continuous batching: which sequences each step of the engine runs.

A job is a generator: it yields a `StepRequest`, and is sent the `StepOutput`. It runs only while its caller drives it,
in that thread, so a paused stream costs no time and an error reaches the right caller.

- `TokenSequence` makes one sequence's requests, with chunked prefill and prefix reuse.
- `Batch` is the admission policy for many jobs, with preemption. `generate` and the server both drive one.
- `Scheduler` runs the requests, and joins those of several threads into one step.
"""

import copy
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import OutOfMemoryError
from nspeed.formats.source import Floats
from nspeed.runtime.cache.kv_cache import CachedSequence, pages_for
from nspeed.runtime.cache.prefix_cache import PrefixCache
from nspeed.runtime.cache.recurrent_state import LOG_TOKENS
from nspeed.runtime.engine import BaseEngine
from nspeed.runtime.multimodal.inputs import MultimodalInputs
from nspeed.runtime.runner import MAX_STEP_TOKENS, SequenceInput
from nspeed.runtime.step_costs import StepCosts
from nspeed.utils.forks import after_fork

T = TypeVar("T")

# A step waits this long for threads that are still sampling. Otherwise two callers would alternate, and never batch.
_BATCHING_DELAY_S = 0.002
_SCORED_CHUNK = 128  # Logits for a whole chunk of a prompt would take hundreds of megabytes.
_NO_TOKENS = np.empty(0, np.int64)


class StepRequest(NamedTuple):
    inputs: list[SequenceInput]
    prompt_tokens: int = 0  # These count against the step's budget.
    hidden: bool = False  # Whether the last hidden states are wanted beside the logits.
    multimodal: MultimodalInputs | None = None  # A prefill's media, which recomputing it after preemption needs.


class StepOutput(NamedTuple):
    """One row for each wanted token of the inputs, in order. `hidden` has no columns unless it was requested."""

    logits: Floats
    hidden: Floats


Job: TypeAlias = Generator[StepRequest, StepOutput, T]

PAUSE = StepRequest([])  # Runs nothing, and hands control to the caller. Not for a job in a `Batch`.
_NO_OUTPUT = StepOutput(np.empty((0, 0), np.float32), np.empty((0, 0), np.float32))


def _without_guesses(request: StepRequest) -> StepRequest:
    return request._replace(inputs=[one.without_last(one.guesses) for one in request.inputs])


def _merge(requests: Sequence[StepRequest]) -> StepRequest:
    inputs = [one for request in requests for one in request.inputs]
    return StepRequest(inputs, sum(one.prompt_tokens for one in requests), any(one.hidden for one in requests))


def _split(output: StepOutput, requests: Iterable[StepRequest]) -> Iterator[StepOutput]:
    stop = 0
    for request in requests:
        start, stop = stop, stop + sum(one.logits for one in request.inputs)
        yield StepOutput(output.logits[start:stop], output.hidden[start:stop])


def _within_budget(requests: Iterable[tuple[T, StepRequest]], budget: int) -> dict[T, StepRequest]:
    """Limit the prompt tokens of a step, so that prefill does not stall decoding. The last chunk may overdraw."""
    chosen = {}
    for owner, request in requests:
        if budget > 0 or not request.prompt_tokens:
            chosen[owner] = request
            budget -= request.prompt_tokens
    return chosen


@dataclass(eq=False)
class _Ticket:
    """One thread's request, while it waits for a step."""

    request: StepRequest
    thread: int = field(default_factory=threading.get_ident)
    output: StepOutput | OutOfMemoryError | None = None


class Scheduler:
    """It has no thread of its own: whichever caller finds the engine idle runs the step for all who wait."""

    def __init__(self, engine: BaseEngine) -> None:
        self.engine = engine
        # A step may hold nearly two chunks from each of two callers.
        self.prompt_chunk = min(engine.prompt_chunk, MAX_STEP_TOKENS // 8)
        self.costs = StepCosts(engine.has_experts)
        self._forget_callers()
        after_fork(self._forget_callers)

    def _forget_callers(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[_Ticket] = []
        self._running: list[_Ticket] = []
        self._leader: _Ticket | None = None  # That of the thread which runs the step.
        self._expected: set[int] = set()  # The threads of the last step that have not come back yet.
        self._deadline = 0.0

    def together(self, jobs: Sequence[Job[T]], most: int) -> Job[list[T]]:
        """One job that runs these as a `Batch`, up to `most` at a time. An error in one ends them all."""
        if len(jobs) == 1:
            return [(yield from jobs[0])]
        batch, scheduled = Batch(self, most), [ScheduledJob(job) for job in jobs]
        batch.waiting += scheduled
        try:
            while batch.waiting or batch.running:
                yield from batch.step()
        finally:
            for job in jobs:
                job.close()
        return [cast(T, job.result) for job in scheduled]

    def steps(self, job: Job[T]) -> Generator[None, None, T]:
        """Run a job, and pause after each step. Closing this ends the job, which then frees its pages."""
        with closing(job):
            try:
                request = next(job)
                while True:
                    request = job.send(_NO_OUTPUT if request is PAUSE else self._step(request))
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

    def _step(self, request: StepRequest) -> StepOutput:
        """Run the request, in one step with whatever other threads request at about the same time."""
        ticket = _Ticket(request)
        try:
            with self._changed:
                self._waiting.append(ticket)
                self._expected.discard(ticket.thread)
                self._deadline = time.monotonic() + _BATCHING_DELAY_S
            while (output := self._wait_or_lead(ticket)) is None:
                self._serve(self._running)
                self._hand_over(ticket)
            if isinstance(output, OutOfMemoryError):
                raise output
            return output
        except BaseException:
            self._hand_over(ticket)
            with self._changed:
                # The caller is about to free its sequences, which another thread may be running.
                self._changed.wait_for(lambda: ticket not in self._running)
                self._waiting = [other for other in self._waiting if other is not ticket]
            raise

    def _wait_or_lead(self, ticket: _Ticket) -> StepOutput | OutOfMemoryError | None:
        """The ticket's output, or None if this thread is to run the next step."""
        with self._changed:
            while ticket.output is None:
                if self._leader is not None:
                    self._changed.wait()
                elif self._expected and (delay := self._deadline - time.monotonic()) > 0:
                    self._changed.wait(delay)
                else:
                    self._leader, requests = ticket, ((other, other.request) for other in self._waiting)
                    self._running = list(_within_budget(requests, self.prompt_chunk))
                    return None
            return ticket.output

    def _serve(self, tickets: list[_Ticket]) -> None:
        """A step that is too large for memory is run in parts, so that only the caller who asks too much fails."""
        try:
            self._run_step(tickets)
            return
        except OutOfMemoryError as error:
            if len(tickets) == 1 and not any(one.guesses for one in tickets[0].request.inputs):
                tickets[0].output = error
                return
        if len(tickets) == 1:
            return self._serve_without_guesses(tickets[0])
        for ticket in tickets:
            self._serve([ticket])

    def _serve_without_guesses(self, ticket: _Ticket) -> None:
        """The output keeps its shape, since a `Batch` splits it. A job tells by its sequence's length what has run."""
        inputs, plain = ticket.request.inputs, _Ticket(_without_guesses(ticket.request))
        self._serve([plain])
        ticket.output = plain.output
        if isinstance(plain.output, StepOutput):
            copies = [
                n for one in inputs for n in [*[1] * (one.logits - one.guesses - 1), one.guesses + 1][: one.logits]
            ]
            ticket.output = StepOutput(*(rows.repeat(copies, axis=0) for rows in plain.output))

    def _run_step(self, tickets: list[_Ticket]) -> None:
        requests = [ticket.request for ticket in tickets]
        inputs, prompt_tokens, wants_hidden, _ = _merge(requests)
        for one in inputs:
            one.sequence.slide()
            if len(tickets) > 1:
                one.sequence.freeze()
        lengths = [one.sequence.length for one in inputs]
        width = self.engine.hidden_size if wants_hidden else 0
        hidden = np.empty((sum(one.logits for one in inputs), width), np.float32)
        started = self.costs.clock()
        try:
            logits = self.engine.step(inputs, hidden=hidden) if wants_hidden else self.engine.step(inputs)
        except BaseException:
            # Ctrl-C in this thread must not end the others' calls. They stay in the queue, and are run again.
            for one, length in zip(inputs, lengths, strict=True):
                one.sequence.truncate(length)
            raise
        seconds = 0 if prompt_tokens else self.costs.clock() - started
        self.costs.record(len(inputs), sum(len(one.token_ids) for one in inputs), seconds)
        for ticket, output in zip(tickets, _split(StepOutput(logits, hidden), requests), strict=True):
            ticket.output = output

    def _hand_over(self, ticket: _Ticket) -> None:
        with self._changed:
            if self._leader is ticket:
                self._waiting = [other for other in self._waiting if other.output is None]
                self._expected = {other.thread for other in self._running if other.output is not None}
                self._deadline = time.monotonic() + _BATCHING_DELAY_S
                self._changed.notify_all()
                self._running, self._leader = [], None


class ScheduledJob(Generic[T]):
    """A job's place in a `Batch`."""

    def __init__(self, job: Job[T]) -> None:
        self.result: T | None = None
        self.ended = False
        self.last_step = 0
        self._job = job
        self._request = StepRequest([])
        self._preempted_at = 0  # Its sequence's length at preemption, or 0 once that much is recomputed.
        self._history: dict[int, StepRequest] = {}  # Its requests so far, by the sequence's length before each.
        self._multimodal: MultimodalInputs | None = None

    def may_start(self) -> bool:
        return True

    def token_ids(self) -> NDArray[np.int64]:
        """The tokens of its only sequence. They matter only where a `Batch` has a limit of pages."""
        return _NO_TOKENS

    def request(self, scheduler: Scheduler, keep_history: bool) -> StepRequest:
        """What it needs from the next step: the job's own request, or after preemption a chunk to recompute."""
        if not self._preempted_at:
            if keep_history:
                self._history |= {one.sequence.length: self._request for one in self._request.inputs[:1]}
            return self._request
        sequence = self._request.inputs[0].sequence
        if sequence.length in self._history:
            request = self._history[sequence.length]
            one = request.inputs[0]
            # Of its guesses, those stayed that come before the next request's tokens.
            ends = range(sequence.length + len(one.token_ids) - one.guesses, sequence.length + len(one.token_ids) + 1)
            end = next((end for end in ends if end in self._history or end == self._preempted_at), ends[-1])
            return request._replace(inputs=[replace(one.without_last(ends[-1] - end), guesses=0)])
        # RoPE may depend on the final length, so these tokens get that of the request which followed them.
        end, following = next(iter(self._history.items()), (self._preempted_at, self._request))
        final_length = end + len(following.inputs[0].token_ids) + following.inputs[0].remaining
        ids = self.token_ids()[:end].tolist()
        start, stop = sequence.length, scheduler.engine.chunk_end(ids, sequence.length, scheduler.prompt_chunk)
        stop = min(end, self._multimodal.step_end(start, stop)) if self._multimodal else stop
        one = SequenceInput(sequence, ids[start:stop], 0, final_length - stop)
        return StepRequest([self._multimodal.completed(one) if self._multimodal else one], stop - start)

    def advance(self, output: StepOutput | None = None) -> None:
        """Start the job, or give it the output for its `request`."""
        if self._preempted_at:
            if self._request.inputs[0].sequence.length == self._preempted_at:
                self._preempted_at = 0
            return
        try:
            before, self._request = self._request, next(self._job) if output is None else self._job.send(output)
            self._multimodal = self._request.multimodal or self._multimodal
            if self._history and before.inputs[0].sequence is not self._request.inputs[0].sequence:
                self._history = {}  # The job has begun again.
        except StopIteration as stop:
            self.result = stop.value
            self.end()

    def preempt(self) -> None:
        """Free its pages. Recomputing them gives the same keys and values, so the job notices nothing."""
        (only,) = self._request.inputs
        self._preempted_at = self._preempted_at or only.sequence.length
        only.sequence.release()

    def end(self) -> None:
        self._request, self._history, self._multimodal, self.ended = StepRequest([]), {}, None, True


class Batch:
    """Jobs that join and leave between steps. Add them to `waiting`, from where they start in order.

    With `most_pages`, each job must be one sequence that fits by itself. When they outgrow the pages together, the
    `prefixes` are evicted first, and then the youngest job is preempted until an older one ends.

    With `take_turns`, a new prompt starts while others are in prefill, so that a long one delays nobody. Otherwise it
    waits for them, and can then reuse all that it shares with them.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        most_running: int,
        most_pages: int | None = None,
        prefixes: PrefixCache | None = None,
        take_turns: bool = False,
    ) -> None:
        self._scheduler, self._most_running, self._take_turns = scheduler, most_running, take_turns
        self._most_pages, self._prefixes, engine = most_pages, prefixes, scheduler.engine
        # In these models the keys depend on how the tokens were split into steps, so recomputing repeats the steps.
        self._keep_history = most_pages is not None and bool(engine.rope.dynamic or engine.shares_scales)
        self.waiting: deque[ScheduledJob[Any]] = deque()
        self.running: list[ScheduledJob[Any]] = []  # Oldest first, as is `preempted`.
        self.preempted: list[ScheduledJob[Any]] = []
        self.scheduled: dict[ScheduledJob[Any], StepRequest] = {}  # Those in the latest step.
        self.steps = self.preemptions = 0

    def step(self) -> Job[None]:
        """One step, if any job needs one. Every job that is decoding runs, and prompts share the budget."""
        self._preempt_or_resume()
        self._admit()
        # The job that has waited longest goes first, and among equals the shortest prompt.
        order = sorted(self.running, key=lambda job: (job.last_step, len(job.token_ids())))
        self.scheduled = _within_budget(((job, self._request(job)) for job in order), self._scheduler.prompt_chunk)
        if not self.scheduled:
            return
        self.steps += 1
        guesses = {job: one.guesses for job, request in self.scheduled.items() for one in request.inputs if one.guesses}
        if guesses and not self._fit(self.running, guesses):
            self.scheduled = {job: _without_guesses(request) for job, request in self.scheduled.items()}
        chosen = list(self.scheduled.values())
        self._evict_prefixes(chosen)
        for job, output in zip(self.scheduled, _split((yield _merge(chosen)), chosen), strict=True):
            job.last_step = self.steps
            job.advance(output)
        self.running = [job for job in self.running if not job.ended]

    def remove_ended(self) -> None:
        """Call this after ending jobs from outside."""
        self.waiting = deque(job for job in self.waiting if not job.ended)
        self.running = [job for job in self.running if not job.ended]
        self.preempted = [job for job in self.preempted if not job.ended]

    def _request(self, job: ScheduledJob[Any]) -> StepRequest:
        return job.request(self._scheduler, self._keep_history)

    def _fit(self, jobs: list[ScheduledJob[Any]], guesses: dict[ScheduledJob[Any], int] | None = None) -> bool:
        """Whether there are pages for their tokens so far, even if they share none."""
        if self._most_pages is None or len(jobs) == 1:
            return True
        lengths = (len(job.token_ids()) + (guesses or {}).get(job, 0) for job in jobs)
        return sum(map(self._scheduler.engine.pages_for, lengths)) <= self._most_pages

    def _preempt_or_resume(self) -> None:
        while not self._fit(self.running):
            self.preempted.insert(0, self.running.pop())
            self.preempted[0].preempt()
            self.preemptions += 1
        while self.preempted and self._fit([*self.running, self.preempted[0]]):
            self.running.append(self.preempted.pop(0))

    def _admit(self) -> None:
        """A job looks for a cached prefix as it starts, so one that the step has no room for gains by waiting."""
        if not self.waiting or self.preempted:
            return
        budget = self._scheduler.prompt_chunk
        if not self._take_turns:
            budget -= sum(self._request(job).prompt_tokens for job in self.running)
        while budget > 0 and len(self.running) < self._most_running:
            job = next((job for job in self.waiting if job.may_start()), None)
            if job is None or not self._fit([*self.running, job]):
                return
            self.waiting.remove(job)
            job.last_step = self.steps
            job.advance()
            if not job.ended:
                self.running.append(job)
                budget -= self._request(job).prompt_tokens

    def _evict_prefixes(self, requests: list[StepRequest]) -> None:
        if self._most_pages is not None and self._prefixes:
            # Beside its new pages, a sequence may have to copy a last page that it shares.
            counts = [len(one.token_ids) for request in requests for one in request.inputs]
            engine = self._scheduler.engine
            needed = sum(
                pages_for(count) + 1 + (engine.states.pages_for_step(count) if engine.states else 0) for count in counts
            )
            while engine.pages_in_use > self._most_pages - needed and self._prefixes.drop_oldest():
                pass
            engine.limit_spare(self._most_pages - needed)


class TokenSequence:
    """`cached` has the KV cache of the first `tokens`, and the rest are yet to run. Call `close` or `release`.

    `embeddings`, if any, stand in for as many of the first tokens. `source` is what an encoder made of the prompt.
    `multimodal` has the rows that stand in for the tokens of images and sounds.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        prefixes: PrefixCache,
        tokens: list[int],
        embeddings: Floats | None = None,
        reuse: bool = True,
        source: CachedSequence | None = None,
        multimodal: MultimodalInputs | None = None,
    ) -> None:
        self.tokens = list(tokens)
        self._scheduler = scheduler
        self._embeddings, self._multimodal = embeddings, multimodal
        self._longest = scheduler.engine.context_length + scheduler.engine.leading(tokens)
        self._prefixes = prefixes if embeddings is None and source is None else None
        self._source, self._rope = source, scheduler.engine.rope
        self._final_length = len(tokens)  # The length whose RoPE frequencies the first keys have.
        self._reusable: float = math.inf  # How many of the keys have them. Dynamic RoPE gives later ones others.
        self.cached = self._new_sequence(reuse)
        self._is_prompt = True  # Until its first prefill.

    def _new_sequence(self, reuse: bool) -> CachedSequence:
        # The last token is always run, because logits are not kept.
        kept = self._prefixes if reuse else None
        found = kept.find(self._keys(len(self.tokens) - 1), self._final_length) if kept else None
        if self._multimodal and not (found and found.length):
            found = self._multimodal.new_sequence()
        return found or self._scheduler.engine.new_sequence(self._source)

    @property
    def room(self) -> int:
        return self._longest - len(self.tokens)

    @property
    def step_room(self) -> float:
        """How many more tokens can join the next step, and leave its RoPE frequencies as they are."""
        return min(self.room, self._rope.valid_until(len(self.tokens)) - len(self.tokens))

    def is_stale(self, ahead: int = 0) -> bool:
        """Whether the tokens, with `ahead` more, have crossed LongRoPE's threshold. `prefill` then runs them all."""
        return self._rope.next_switch(len(self.tokens) + ahead) != self._rope.next_switch(self._final_length)

    def fork(self) -> Self:
        child = copy.copy(self)
        child.tokens, child.cached = list(self.tokens), self.cached.fork()
        return child

    def next_input(self, guesses: int = 0) -> SequenceInput:
        """The tokens that are still to be run, of which the last `guesses` are a draft."""
        self._note_final_length(len(self.tokens))
        ids = self.tokens[self.cached.length :]
        return self._with_media(SequenceInput(self.cached, ids, 1 + guesses, guesses=guesses))

    def _changes_rope(self, final_length: int) -> bool:
        return self._rope.valid_until(final_length) != self._rope.valid_until(self._final_length)

    def _note_final_length(self, final_length: int) -> None:
        if self._changes_rope(final_length):
            self._reusable = min(self._reusable, self.cached.length)

    def _with_media(self, one: SequenceInput) -> SequenceInput:
        return self._multimodal.completed(one) if self._multimodal else one

    def prefill(
        self, each_chunk: Callable[[int, StepOutput], None] | None = None, hidden: bool = False, ahead: int = 0
    ) -> Job[Floats]:
        """Chunked prefill: run the tokens a chunk at a time, and return the last one's logits.

        `each_chunk` gets the position of each chunk, and the output for all its tokens. RoPE's frequencies are those
        for a sequence that is `ahead` tokens longer.
        """
        chunk = min(self._scheduler.prompt_chunk, _SCORED_CHUNK) if each_chunk else self._scheduler.prompt_chunk
        if again := self.is_stale(ahead):
            self._start_again(len(self.tokens) + ahead)
        self._note_final_length(len(self.tokens) + ahead)
        if is_recurrent := bool(self._scheduler.engine.states):
            self._mark()
        while True:
            if again and not each_chunk:
                self._skip_cached_prefix()
            start = self.cached.length
            rows = None if self._embeddings is None else self._embeddings[start : start + chunk]
            rows = rows if rows is not None and len(rows) else None
            stop = self._scheduler.engine.chunk_end(self.tokens, start, chunk) if rows is None else start + len(rows)
            if is_recurrent and rows is None and len(self.tokens) - stop <= LOG_TOKENS:
                stop = len(self.tokens)  # A log is written in one step.
            tokens = self.tokens[start : self._multimodal.step_end(start, stop) if self._multimodal else stop]
            remaining = len(self.tokens) - start - len(tokens)
            wanted = len(tokens) if each_chunk else int(not remaining)
            one = self._with_media(SequenceInput(self.cached, tokens, wanted, remaining + ahead, rows))
            output = yield StepRequest([one], len(tokens), hidden, self._multimodal)
            if each_chunk:
                each_chunk(start, output)
            # Prompts that start while this one runs can share what it never changes again.
            if (lasting := self.cached.lasting_length) > start:
                self._cache_prefix(lasting)
            if not remaining:
                last: Floats = output.logits[-1].copy()
                return last

    def _mark(self) -> None:
        """Say where recurrent states are to be saved. With its log, the last serves the same prompt again."""
        past, length = self.cached.length, len(self.tokens)
        if length - past > 1:
            prefixes = self._prefixes if self._is_prompt else None
            earlier, reply = prefixes.marks(self._keys(length), past) if prefixes else ([], length)
            last = max(past + 1, length - LOG_TOKENS)
            self.cached.mark(earlier, min(reply, last) if reply >= past else last, length)
        self._is_prompt = False

    def _start_again(self, final_length: int) -> None:
        self.cached.release()
        self.cached = self._new_sequence(reuse=False)
        self._final_length, self._reusable = final_length, math.inf

    def _skip_cached_prefix(self) -> None:
        """A prompt's beams or samples cross the threshold together, and only the first need run what they share."""
        found = self._new_sequence(reuse=True)
        if found.length > self.cached.length:
            found, self.cached = self.cached, found
        found.release()

    def truncate(self, length: int) -> None:
        self.cached.truncate(min(length, self.cached.length))
        del self.tokens[length:]

    def shift(self, keep: int) -> None:
        """The context shift: drop the older half of a full context past its first `keep` tokens.

        `prefill` then runs the newer half.
        """
        resume = keep + max(1, (self.cached.length - keep) // 2)
        self.cached.truncate(keep)
        del self.tokens[keep:resume]
        if self._embeddings is not None:
            kept = [row for row in range(len(self._embeddings)) if not keep <= row < resume]
            self._embeddings = self._embeddings[kept]
        if self._multimodal:
            self._multimodal = self._multimodal.without(keep, resume)
        self._prefixes = None  # No later prompt begins like this.
        if self._changes_rope(len(self.tokens)) or self._reusable < keep:
            self._start_again(len(self.tokens))

    def _keys(self, length: int) -> list[int]:
        tokens = self.tokens[:length]
        return self._multimodal.cache_keys(tokens) if self._multimodal else tokens

    def _cache_prefix(self, length: int) -> None:
        if self._prefixes:
            self._prefixes.keep(self._keys(int(min(length, self._reusable))), self.cached, self._final_length)

    def release(self) -> None:
        self.cached.release()

    def close(self) -> None:
        """Like `release`, but a later prompt may reuse the pages."""
        try:
            self._cache_prefix(self.cached.length)
        finally:
            self.release()
