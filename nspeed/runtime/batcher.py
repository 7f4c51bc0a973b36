"""Continuous batching: one thread drives the generations of a server, which join and leave between steps.

A thread for each generation would also share steps, but only with those that come back within the scheduler's patience.
"""

import threading
from collections.abc import Callable, Sequence

from nspeed.errors import ClosedError, OutOfMemoryError
from nspeed.runtime.base_engine import SequenceInput
from nspeed.runtime.cache.kv_cache import pages_for
from nspeed.runtime.engine import Engine
from nspeed.runtime.generate import Generation
from nspeed.runtime.model import Model
from nspeed.runtime.results import Result
from nspeed.runtime.scheduler import Job, StepOutput, StepRequest
from nspeed.utils.forks import after_fork, fork_error


class Task:
    """Only the batcher's thread changes it, but for `cancelled`. Others may read `output` as it grows."""

    def __init__(self, generation: Generation, job: Job[Result] | None = None, after: "Task | None" = None) -> None:
        """`job` wraps the generation's own. It waits for `after` to read its prompt, so as to reuse those pages."""
        self.output = generation.output
        self.result: Result | None = None
        self.error: BaseException | None = None
        self.cancelled = False
        self.ended = False
        self.turn = 0  # The step in which it last ran.
        self._job = job or generation.job()
        self._after = after
        self._ask = StepRequest([])
        self._lost = 0  # The length that the job's sequence had before it was emptied.
        self._asked: dict[
            int, StepRequest
        ] = {}  # By the sequence's length, where keys depend on how the tokens were fed.

    @property
    def may_start(self) -> bool:
        return self._after is None or self._after.ended or bool(self._after.output.tokens)

    @property
    def pages(self) -> int:
        """What a single sequence needs for its prompt and its next step, if it shares no page."""
        return pages_for(len(self.output.ids))

    def ask(self, engine: Engine, chunk: int) -> StepRequest:
        if not self._lost:
            if engine.rope.dynamic or engine.shares_scales:
                self._asked |= {feed.sequence.length: self._ask for feed in self._ask.feeds[:1]}
            return self._ask
        sequence = self._ask.feeds[0].sequence
        if sequence.length in self._asked:
            return self._asked[sequence.length]
        # These tokens were made for the length that the ask after them has in view, on which RoPE may depend.
        end, following = next(iter(self._asked.items()), (self._lost, self._ask))
        horizon = end + len(following.feeds[0].token_ids) + following.feeds[0].remaining
        ids = self.output.ids[:end].tolist()
        start, stop = sequence.length, engine.chunk_end(ids, sequence.length, chunk)
        return StepRequest([SequenceInput(sequence, ids[start:stop], 0, horizon - stop)], stop - start)

    def advance(self, answer: StepOutput | None = None) -> None:
        """Start the job, or give it the answer to `ask`."""
        if self._lost:
            if self._ask.feeds[0].sequence.length == self._lost:
                self._lost = 0
            return
        try:
            before, self._ask = self._ask, next(self._job) if answer is None else self._job.send(answer)
            if self._asked and before.feeds[0].sequence is not self._ask.feeds[0].sequence:
                self._asked = {}  # The job has begun again.
        except StopIteration as stop:
            self.result = stop.value
            self.end()
        except BaseException as error:  # A panic in a Rust library is no Exception, and must not end the other tasks.
            self.end(error)

    def preempt(self) -> None:
        """The tokens are read again later. That gives the same keys and values, so the job notices nothing."""
        (feed,) = self._ask.feeds
        self._lost = self._lost or feed.sequence.length
        feed.sequence.release()

    def end(self, error: BaseException | None = None) -> None:
        try:
            self._job.close()
        except Exception as failure:  # It would end the batcher's thread, and every other task would wait for ever.
            error = error or failure
        self.error, self._after, self._ask, self._asked = error, None, StepRequest([]), {}
        self.ended = True


def _demand(ask: StepRequest) -> int:
    """The tokens that its sequences hold once their prompts are read."""
    return sum(feed.sequence.length + len(feed.token_ids) + feed.remaining for feed in ask.feeds)


class Batcher:
    """Tasks start in their order of arrival. After each step, `report` gets those that ran or ended, in its thread.

    With `most_pages`, each task must be one sequence that fits by itself. When they outgrow the pages together, the
    kept prefixes go first, and then the youngest task waits for an older one to end.
    """

    def __init__(
        self, model: Model, report: Callable[[list[Task]], None], most_running: int, most_pages: int | None = None
    ) -> None:
        call = model.prepare({"ignore_generation_config": True})
        self._scheduler, self._prefixes, self._engine = call.scheduler, call.prefixes, model.engine
        self._report, self._most_running, self._most_pages = report, most_running, most_pages
        if most_pages is not None:
            self._prefixes.resize(most_pages)
        self.steps = 0
        self.pauses = 0
        self.running: list[Task] = []  # Oldest first, as is `_paused`.
        self._paused: list[Task] = []
        self._queue: list[Task] = []
        self.load = 0  # The tasks that have been submitted and have not ended.
        self._closed = self.forked = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="nspeed-batcher", daemon=True)
        after_fork(self._after_fork)
        self._thread.start()

    def _after_fork(self) -> None:
        self._changed = threading.Condition()
        self._closed = self.forked = True

    def check_process(self) -> None:
        """In a forked child no task would ever end, so call this before waiting for one."""
        if self.forked:
            raise fork_error("from the one that runs the server", "Start a server of its own in the child")

    def submit(self, tasks: Sequence[Task]) -> None:
        self.check_process()
        with self._changed:
            if self._closed:
                raise ClosedError("The server has been stopped.")
            self._queue += tasks
            self.load += len(tasks)
            self._changed.notify()

    def close(self) -> None:
        """End every task with a ClosedError, once the step under way is done."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.load or self._closed)
                if self._closed and not self.load:
                    return
            self._round()

    def _round(self) -> None:
        with self._changed:
            queue = list(self._queue)
        tasks = [*self.running, *self._paused, *queue]
        for task in tasks:
            if task.cancelled or self._closed:
                task.end(None if task.cancelled else ClosedError("The server was stopped before the reply was done."))
        self._forget_ended()
        self._admit([task for task in queue if not task.ended])
        ran = self._step()
        self._forget_ended()
        with self._changed:
            self.load -= sum(task.ended for task in tasks)
        self._report([task for task in tasks if task.ended or task in ran])

    def _forget_ended(self) -> None:
        with self._changed:
            self.running, self._paused, self._queue = (
                [task for task in group if not task.ended] for group in (self.running, self._paused, self._queue)
            )

    def _fit(self, tasks: list[Task]) -> bool:
        return self._most_pages is None or len(tasks) == 1 or sum(task.pages for task in tasks) <= self._most_pages

    def _admit(self, queue: list[Task]) -> None:
        while not self._fit(self.running):
            self._paused.insert(0, self.running.pop())
            self._paused[0].preempt()
            self.pauses += 1
        while self._paused and self._fit([*self.running, self._paused[0]]):
            self.running.append(self._paused.pop(0))
        # A task looks for a kept prefix as it starts, so those that the step has no room for gain by starting later.
        room = self._scheduler.prompt_chunk
        for task in filter(lambda task: task.may_start, queue):
            if room <= 0 or self._paused or len(self.running) >= self._most_running:
                return
            if not self._fit([*self.running, task]):
                return
            with self._changed:
                self._queue.remove(task)
            task.turn = self.steps
            task.advance()
            if not task.ended:
                self.running.append(task)
                room -= self._ask(task).prompt_tokens

    def _ask(self, task: Task) -> StepRequest:
        return task.ask(self._engine, self._scheduler.prompt_chunk)

    def _step(self) -> dict[Task, StepRequest]:
        """Every task that is decoding runs. Prompts take turns, a chunk at a time, so a long one stalls nothing."""
        asks: dict[Task, StepRequest] = {}
        room = self._scheduler.prompt_chunk
        # Of those that have waited equally long, the shortest goes first.
        for task in sorted(self.running, key=lambda task: (task.turn, len(task.output.ids))):
            ask = self._ask(task)
            if room > 0 or not ask.prompt_tokens:
                asks[task] = ask
                room -= ask.prompt_tokens
        if not asks:
            return asks
        self.steps += 1
        try:
            self._make_room(list(asks.values()))
            answers = self._scheduler.step_all(list(asks.values()))
        except OutOfMemoryError as error:
            # The others try again in the next round, with its pages to spare.
            max(asks, key=lambda task: _demand(asks[task])).end(error)
            return {}
        except Exception as error:
            for task in asks:
                task.end(error)
            return asks
        for task, answer in zip(asks, answers, strict=True):
            task.turn = self.steps
            task.advance(answer)
        return asks

    def _make_room(self, asks: list[StepRequest]) -> None:
        if self._most_pages is not None:
            # Beside its new pages, a sequence may have to copy a last page that it shares.
            most = self._most_pages - sum(pages_for(len(feed.token_ids)) + 1 for ask in asks for feed in ask.feeds)
            while self._engine.pages.whole_pages_in_use > most and self._prefixes.drop_oldest():
                pass
