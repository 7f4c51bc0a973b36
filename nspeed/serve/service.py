"""Joins the event loop to the models' threads: lets requests in, and wakes each when its jobs have news."""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from nspeed.runtime.scheduler_thread import ThreadJob
from nspeed.serve.errors import ApiError, api_error
from nspeed.serve.fields import IgnoredLog
from nspeed.serve.metrics import Metrics
from nspeed.serve.models import ModelEntry, ModelPool, Slot
from nspeed.serve.protocol import Body, Reply
from nspeed.serve.settings import MB, ServerSettings
from nspeed.utils.forks import fork_error

_PREPROCESSING_THREADS = 4  # So that a long prompt or a large schema does not hold up the next request.
_LEAST_HELD_BYTES = 500 * MB  # What the bodies of all requests may take together, or else
_LEAST_HELD_BODIES = 4  # this many of the largest.
_MOST_AUDIO_HOURS = 12  # Of all requests together. An hour's features take 115 to 185 MB of temporary files.

T = TypeVar("T")


class Run:
    """One request, from its first byte until its response and its jobs have ended. Only the event loop changes it."""

    def __init__(self) -> None:
        self.held_bytes, self.audio_seconds = 0, 0.0
        self.reserved = 0  # Places in the queue, until it has jobs.
        self.jobs: Sequence[ThreadJob] = ()
        self.stream = self.closed = False
        self.changed = asyncio.Event()
        self.slot: Slot | None = None  # While it keeps that model loaded.
        self.unreported = 0  # Jobs whose end the event loop has yet to hear of.

    @property
    def sequences(self) -> int:
        return self.reserved + sum(not job.ended for job in self.jobs)

    async def wait(self) -> None:
        """Wait until a job has ended or, if the reply is streamed, has had a step."""
        await self.changed.wait()
        self.changed.clear()
        for job in self.jobs:
            if job.error:
                raise api_error(job.error)


class Service:
    def __init__(self, entries: Sequence[ModelEntry], settings: ServerSettings) -> None:
        self.settings = settings
        self.models = models = ModelPool(entries, settings, self._report)
        self._threads = ThreadPoolExecutor(_PREPROCESSING_THREADS, "nspeed-preprocess")
        # A small file can take seconds and gigabytes to decode. So those take turns, and text does not wait for them.
        self._media_thread = ThreadPoolExecutor(1, "nspeed-media")
        self._runs: set[Run] = set()
        self._owners: dict[ThreadJob, Run] = {}
        self._ignored = IgnoredLog()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._process = os.getpid()
        self.metrics = metrics = Metrics(models.slots)

        def running() -> int:
            return sum(len(one.thread.batch.running) for one in models.loaded)

        for name, meaning, read in (
            ("running_sequences", "Choices in a batch.", running),
            (
                "waiting_sequences",
                "Choices that wait.",
                lambda: sum(one.thread.load for one in models.loaded) - running(),
            ),
            (
                "cache_bytes",
                "KV cache and recurrent states in use.",
                lambda: sum(one.cache_bytes for one in models.loaded),
            ),
            ("cache_limit_bytes", "The most KV cache.", lambda: sum(one.cache_limit_bytes for one in models.loaded)),
            ("loaded_models", "Models in memory.", lambda: len(models.loaded)),
        ):
            metrics.gauge(f"nspeed_{name}", meaning, read)
        metrics.total("nspeed_steps", "Forward steps.", lambda: models.steps)
        metrics.total(
            "nspeed_pauses", "Preemptions: times that a choice gave up its pages.", lambda: models.preemptions
        )

    def open(self) -> Run:
        """Call `close_run` when the response has ended."""
        if os.getpid() != self._process:  # No job would ever end.
            raise fork_error("from the one that runs the server", "Start a server of its own in the child")
        self._loop, run = asyncio.get_running_loop(), Run()
        self._runs.add(run)
        return run

    def hold(self, run: Run, nbytes: int) -> None:
        """Count memory that a request's body takes, or refuse it if all of them take too much."""
        most = max(_LEAST_HELD_BYTES, _LEAST_HELD_BODIES * self.settings.max_body_mb * MB)
        if sum(one.held_bytes for one in self._runs) + nbytes > most:
            message = "The server holds too many large requests. Try again soon."
            raise ApiError(message, status=429, code="queue_full")
        run.held_bytes += nbytes

    def _reserve(self, run: Run, count: int) -> None:
        """Hold places in the queue for a request's sequences, or refuse it if the queue is full."""
        most = self.settings.batch_size + self.settings.max_queue
        if count > most:
            raise ApiError(f"n times the prompts is {count}, and this server takes {most} sequences at a time.", "n")
        if sum(one.sequences for one in self._runs if one is not run) + count > most:
            raise ApiError(f"The server is full, at {most} sequences. Try again soon.", status=429, code="queue_full")
        run.reserved = count

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """For work that would stall the event loop."""
        return await asyncio.wrap_future(self._threads.submit(function, *arguments))

    async def parse(self, run: Run, kind: type[Body], data: bytes, content_type: str) -> Body:
        self._reserve(run, 1)
        body = await self.in_thread(kind.parse, data, content_type)
        run.stream = body.stream
        return body

    async def start(self, run: Run, body: Body) -> Reply:
        slot = self.models.find(body.model, self.settings.any_name)
        self._reserve(run, body.sequences)
        loaded = await self.models.acquire(slot)
        run.slot = slot
        threads = self._media_thread if body.has_media else self._threads
        try:
            reply = await asyncio.wrap_future(threads.submit(body.start, loaded.preprocessor, slot.entry.name))
        except asyncio.CancelledError:
            body.abandon()
            raise
        if sum(one.audio_seconds for one in self._runs) + reply.audio_seconds > _MOST_AUDIO_HOURS * 3600:
            raise ApiError("The server holds too many long recordings. Try again soon.", status=429, code="queue_full")
        run.audio_seconds = reply.audio_seconds
        self._ignored.note(body.ignored)
        loaded.thread.submit(reply.jobs)
        run.jobs, run.reserved, run.unreported = reply.jobs, 0, len(reply.jobs)
        self._owners |= dict.fromkeys(run.jobs, run)
        return reply

    def close_run(self, run: Run) -> None:
        run.closed = True
        for job in run.jobs:
            job.cancelled = True
        self._tidy(run)

    def _tidy(self, run: Run) -> None:
        """A model is free once the jobs have ended, however slowly the client reads."""
        if not run.unreported:
            if run.slot:
                self.models.release(run.slot)
                run.slot = None
            if run.closed:
                self._runs.discard(run)

    def _report(self, jobs: list[ThreadJob]) -> None:
        """One wake-up for all the jobs of a step, after which the model's thread soon lets go of the GIL."""
        assert self._loop is not None
        with suppress(RuntimeError):  # The loop has ended, and nobody is left to tell.
            self._loop.call_soon_threadsafe(self._wake, [(job, job.ended) for job in jobs])

    def _wake(self, jobs: list[tuple[ThreadJob, bool]]) -> None:
        for job, ended in jobs:
            run = self._owners.pop(job) if ended else self._owners[job]
            if ended or run.stream:
                run.changed.set()
            if ended:
                run.unreported -= 1
                self._count(job)
                self._tidy(run)

    def _count(self, job: ThreadJob) -> None:
        metrics, result, tokens = self.metrics, job.result, job.generated_tokens
        reason = result.finish_reason if result is not None else "error" if job.error else "cancelled"
        metrics.sequences.labels(reason).inc()
        metrics.generated_tokens.inc(tokens)
        if result is not None:
            metrics.prompt_tokens.inc(len(result.prompt_token_ids))
            metrics.cached_tokens.inc(result.timings.reused_tokens)
            if tokens:
                metrics.first_token.observe(result.timings.prefill_s)
            if tokens > 1:
                metrics.between_tokens.observe(result.timings.decode_s / (tokens - 1))

    def end_replies(self) -> None:
        """Replies under way, and any later ones, get a 503. This waits for the steps under way."""
        self.models.stop()

    def close(self) -> None:
        self.end_replies()
        # A child has none of the threads, and one may have held a pool's lock.
        if not (forked := os.getpid() != self._process):
            for threads in (self._threads, self._media_thread):
                threads.shutdown(cancel_futures=True)
        self.models.close(forked)
