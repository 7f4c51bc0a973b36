"""Joins the event loop to the scheduler's thread: lets requests in, and wakes each when its choices have grown."""

import asyncio
import math
import threading
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from nspeed.errors import ClosedError, InputError, OptionError
from nspeed.runtime.cache.kv_cache import PAGE_TOKENS
from nspeed.runtime.model import Model
from nspeed.runtime.scheduler_thread import SchedulerThread, ServedJob
from nspeed.serve.metrics import Metrics
from nspeed.serve.preprocess import Choice, Preprocessor
from nspeed.serve.protocol import ApiError, Body, ChatBody, CompletionBody, api_error, parse_body
from nspeed.serve.replies import Reply
from nspeed.serve.settings import MB, ServerSettings

_PREPROCESSING_THREADS = 4  # So that a long prompt or a large schema does not hold up the next request.


class Run:
    """A request whose choices are with the scheduler. Call `cancel` when it is done with."""

    def __init__(self, body: Body, reply: Reply, jobs: list[ServedJob]) -> None:
        self.body, self.reply, self.jobs = body, reply, jobs
        self.changed = asyncio.Event()
        self.cancelled = False

    @property
    def has_all_results(self) -> bool:
        return all(job.result for job in self.jobs)

    def cancel(self) -> None:
        self.cancelled = True
        for job in self.jobs:
            job.cancelled = True
        self.changed.set()

    async def wait(self) -> None:
        """Wait until a choice has ended or, if the reply is streamed, has a new token."""
        await self.changed.wait()
        self.changed.clear()
        for job in self.jobs:
            if job.error:
                raise api_error(job.error)


class Service:
    def __init__(self, model: Model, settings: ServerSettings) -> None:
        if model.speech:
            raise InputError("This model transcribes speech, and the server takes only text. Use it with ns-run.")
        self.settings = settings
        engine, page_bytes = model.engine, model.engine.pages.page_bytes
        pages = int(settings.cache_mb * MB) // page_bytes
        if engine.pages_for(PAGE_TOKENS) > pages:
            what = "one page and its recurrent states, which take" if engine.states else "one page, which takes"
            least = math.ceil(engine.pages_for(PAGE_TOKENS)) * page_bytes
            raise OptionError(f"--cache_mb must hold at least {what} {least / MB:.3g} MB.")
        counts = range(1, min(pages, 2**31) + 1)
        fitting = bisect_right(counts, pages, key=lambda count: math.ceil(engine.pages_for(count * PAGE_TOKENS)))
        self._preprocessor = Preprocessor(model, fitting * PAGE_TOKENS)
        self.most_tokens = self._preprocessor.most_tokens
        self._threads = ThreadPoolExecutor(_PREPROCESSING_THREADS, "nspeed-preprocess")
        self._reserved: dict[object, int] = {}  # The sequences of each request that is on its way to the scheduler.
        self._reserved_lock = threading.Lock()
        self._runs: dict[ServedJob, Run] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._scheduler_thread = thread = SchedulerThread(model, self._report, settings.batch_size, pages)
        self.metrics = metrics = Metrics(settings.name)
        metrics.gauge("nspeed_running_sequences", "Choices in the batch.", lambda: len(thread.batch.running))
        metrics.gauge("nspeed_waiting_sequences", "Choices that wait.", lambda: thread.load - len(thread.batch.running))
        metrics.gauge(
            "nspeed_cache_bytes",
            "KV cache and recurrent states in use.",
            lambda: round(engine.pages_in_use * page_bytes),
        )
        metrics.gauge("nspeed_cache_limit_bytes", "The most KV cache.", lambda: pages * page_bytes)
        metrics.total("nspeed_steps", "Forward steps.", lambda: thread.batch.steps)
        metrics.total(
            "nspeed_pauses", "Preemptions: times that a choice gave up its pages.", lambda: thread.batch.preemptions
        )

    def check_name(self, name: str | None, any_name: bool = False) -> None:
        """Refuse a request for another model. Its name is never used as a path."""
        if not any_name and name not in (None, self.settings.name):
            message = f"The model {name!r:.80} is not served here. This server has {self.settings.name!r}."
            raise ApiError(message, "model", status=404, code="model_not_found")

    async def start(self, kind: type[ChatBody] | type[CompletionBody], data: bytes) -> Run:
        """A body waits for a preprocessing thread as bytes, since parsed it may take 30 times as much."""
        self._scheduler_thread.check_process()
        self._loop, request = asyncio.get_running_loop(), object()
        try:
            self._reserve(request, 1, is_new=True)
            body, choices = await self._loop.run_in_executor(self._threads, self._preprocess, request, kind, data)
            jobs = [one.job for one in choices]
            run = Run(body, Reply(body, choices, self.settings.name, self._preprocessor.spell), jobs)
            with self._reserved_lock:  # Or another thread could count them in both places, and refuse a request.
                del self._reserved[request]
                self._scheduler_thread.submit(jobs)
        finally:
            with self._reserved_lock:
                self._reserved.pop(request, None)
        self._runs |= dict.fromkeys(run.jobs, run)
        return run

    def _reserve(self, request: object, count: int, is_new: bool = False) -> None:
        """Hold places in the queue for a request's sequences, or refuse it if the queue is full."""
        most = self.settings.batch_size + self.settings.max_queue
        if count > most:
            raise ApiError(f"n times the prompts is {count}, and this server takes {most} sequences at a time.", "n")
        with self._reserved_lock:
            if not is_new and self._reserved.pop(request, None) is None:
                raise ClosedError("The request was given up.")
            if sum(self._reserved.values()) + self._scheduler_thread.load + count > most:
                raise ApiError(
                    f"The server is full, at {most} sequences. Try again soon.", status=429, code="queue_full"
                )
            self._reserved[request] = count

    def _preprocess(
        self, request: object, kind: type[ChatBody] | type[CompletionBody], data: bytes
    ) -> tuple[Body, list[Choice]]:
        body = parse_body(kind, data)
        self.check_name(body.model, self.settings.any_name)
        if isinstance(body, ChatBody):
            self._reserve(request, body.n)
            return body.for_reply(), self._preprocessor.chat(body)
        assert isinstance(body, CompletionBody)
        self._reserve(request, body.n * len(body.prompt))
        return body.for_reply(), self._preprocessor.completion(body)

    def _report(self, jobs: list[ServedJob]) -> None:
        """One wake-up for all the jobs of a step, after which the scheduler's thread soon lets go of the GIL."""
        assert self._loop is not None
        with suppress(RuntimeError):  # The loop has ended, and nobody is left to tell.
            self._loop.call_soon_threadsafe(self._wake, [(job, job.ended) for job in jobs])

    def _wake(self, jobs: list[tuple[ServedJob, bool]]) -> None:
        for job, ended in jobs:
            run = self._runs.pop(job) if ended else self._runs[job]
            if ended or run.body.stream:
                run.changed.set()
            if ended:
                self._count(job)

    def _count(self, job: ServedJob) -> None:
        metrics, result, tokens = self.metrics, job.result, len(job.output.tokens)
        metrics.sequences.labels(result.finish_reason if result else "error" if job.error else "cancelled").inc()
        metrics.generated_tokens.inc(tokens)
        if result:
            metrics.prompt_tokens.inc(len(result.prompt_token_ids))
            metrics.cached_tokens.inc(result.timings.reused_tokens)
            if tokens:
                metrics.first_token.observe(result.timings.prefill_s)
            if tokens > 1:
                metrics.between_tokens.observe(result.timings.decode_s / (tokens - 1))

    def end_replies(self) -> None:
        """Replies under way, and any later ones, get a 503. This waits for the step under way."""
        self._scheduler_thread.close()

    def close(self) -> None:
        self.end_replies()
        if not self._scheduler_thread.forked:  # A child has none of the threads, and one may have held the pool's lock.
            self._threads.shutdown(cancel_futures=True)
