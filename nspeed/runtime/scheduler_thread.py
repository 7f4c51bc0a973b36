"""The thread that drives a server's `Batch`.

With a thread for each generation, steps would be shared only by those that come back within the batching delay.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import ClosedError, OutOfMemoryError
from nspeed.runtime.generate import Generation
from nspeed.runtime.model import Model
from nspeed.runtime.results import Result
from nspeed.runtime.scheduler import Batch, Job, ScheduledJob, StepOutput, StepRequest
from nspeed.utils.forks import after_fork, fork_error


class ThreadJob(ScheduledJob[Result]):
    """A job whose error ends only itself. Other threads may set `cancelled`."""

    def __init__(self, job: Job[Result]) -> None:
        super().__init__(job)
        self.error: BaseException | None = None
        self.cancelled = False

    @property
    def generated_tokens(self) -> int:
        return 0 if self.result is None else len(self.result.token_ids)

    def advance(self, output: StepOutput | None = None) -> None:
        try:
            super().advance(output)
        except BaseException as error:  # A panic in a Rust library is no Exception, and must not end the other jobs.
            self.end(error)

    def end(self, error: BaseException | None = None) -> None:
        try:
            self._job.close()
        except Exception as failure:  # It would end the thread, and every other job would wait for ever.
            error = error or failure
        self.error = error
        super().end()


class ServedJob(ThreadJob):
    """A generation, whose `output` other threads may read as it grows."""

    def __init__(self, generation: Generation, job: Job[Result] | None = None, after: Self | None = None) -> None:
        """`job` wraps the generation's own. It waits for the prefill of `after`, so as to reuse those pages."""
        super().__init__(job or generation.job())
        self.output, self._after = generation.output, after

    @property
    def generated_tokens(self) -> int:
        return len(self.output.tokens)

    def may_start(self) -> bool:
        return self._after is None or self._after.ended or bool(self._after.output.tokens)

    def token_ids(self) -> NDArray[np.int64]:
        return self.output.ids

    def end(self, error: BaseException | None = None) -> None:
        self._after = None
        super().end(error)


J = TypeVar("J", bound=ThreadJob)


def _demand(request: StepRequest) -> int:
    """The tokens that its sequences hold once their prefill is done."""
    return sum(one.sequence.length + len(one.token_ids) + one.remaining for one in request.inputs)


class SchedulerThread(Generic[J]):
    """After each step, `report` gets the jobs that ran or ended, in this thread. `Batch` explains the limits."""

    def __init__(
        self, model: Model, report: Callable[[list[J]], None], most_running: int, most_pages: int | None = None
    ) -> None:
        self._scheduler, prefixes, self._report = model.generator.scheduler, model.generator.prefixes, report
        if most_pages is not None:
            prefixes.resize(most_pages)
        self.batch = Batch(self._scheduler, most_running, most_pages, prefixes, take_turns=True)
        self._jobs: list[J] = []  # Those that have been submitted and have not ended, oldest first.
        self._closed = self.forked = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="nspeed-scheduler", daemon=True)
        after_fork(self._after_fork)
        self._thread.start()

    @property
    def load(self) -> int:
        return len(self._jobs)

    def _after_fork(self) -> None:
        self._changed = threading.Condition()
        self._closed = self.forked = True

    def check_process(self) -> None:
        """In a forked child no job would ever end, so call this before waiting for one."""
        if self.forked:
            raise fork_error("from the one that runs the server", "Start a server of its own in the child")

    def submit(self, jobs: Sequence[J]) -> None:
        self.check_process()
        with self._changed:
            if self._closed:
                raise ClosedError("The server has been stopped.")
            self._jobs += jobs
            self._changed.notify()

    def close(self) -> None:
        """End every job with a ClosedError, once the step under way is done."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _work(self) -> None:
        known = 0  # How many of the first jobs are in the batch.
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if not self._jobs:
                    return
                self.batch.waiting += self._jobs[known:]
                jobs = list(self._jobs)
            self._step(jobs)
            known = sum(not job.ended for job in jobs)
            with self._changed:
                self._jobs = [job for job in self._jobs if not job.ended]
            self._report([job for job in jobs if job.ended or job in self.batch.scheduled])
            # An idle server must not keep its last jobs alive.
            jobs.clear()
            self.batch.scheduled.clear()

    def _step(self, jobs: list[J]) -> None:
        batch = self.batch
        for job in jobs:
            if job.cancelled or self._closed:
                job.end(None if job.cancelled else ClosedError("The server was stopped before the reply was done."))
        batch.remove_ended()
        try:
            self._scheduler.run(batch.step())
        except Exception as error:
            failed = list(filter(batch.scheduled.__contains__, jobs))
            if not failed:
                raise
            if isinstance(error, OutOfMemoryError):
                # The others try again in the next step, with the pages of the largest to spare.
                failed = [max(failed, key=lambda job: _demand(batch.scheduled[job]))]
            for job in failed:
                job.end(error)
            batch.remove_ended()
