"""neural-speed's `ModelServer`: queries go in at any time, and a callback gets each reply when it is done."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import nspeed
from nspeed.compat import options as translate
from nspeed.compat.loading import limit_context, load_for_text
from nspeed.compat.tensors import id_rows
from nspeed.errors import ClosedError, InputError, OptionError
from nspeed.paths import PathLike
from nspeed.runtime.generate import Generation
from nspeed.runtime.options import Options
from nspeed.runtime.scheduler_thread import SchedulerThread, ServedJob
from nspeed.utils.validation import whole_number

_DEFAULT_CONTEXT = 512


@dataclass
class Response:
    id: int
    token_ids: list[int]


Callback = Callable[[list[Response], int], object]


class ModelServer:
    """`callback(responses, working)` runs in the server's thread. `working` counts the queries that are not done.

    The server stops when it is deleted or closed.
    """

    def __init__(self, model_name: str, callback: Callback, model_path: PathLike, **options: Any) -> None:
        if not callable(callback):
            raise OptionError(f"The callback must be a function of (responses, working), not {callback!r:.60}.")
        return_prompt, print_log = bool(options.pop("return_prompt", False)), bool(options.pop("print_log", False))
        init_cb = options.pop("init_cb", None)
        if options.pop("policy", "fcfs") != "fcfs":
            raise OptionError('The only policy is "fcfs". Leave it out.')
        sizes = [
            whole_number(name, options.pop(name), 1) for name in ("max_request_num", "batch_size") if name in options
        ]
        options = translate.known(options)
        context = whole_number("ctx_size", options.get("ctx_size", _DEFAULT_CONTEXT), 1)
        self._options = translate.generation_options(options)
        if init_cb is not None:
            init_cb()
        self._model = load_for_text(model_path, **translate.load_options(options))
        limit_context(self._model, self._model.context_length, context, "ctx_size" in options)
        self._model.generator.prepare(self._options)  # A bad option is refused now, and not with the first query.
        # The thread must not refer to the server, or `del` would never stop it.
        self._queries = _Queries(callback, return_prompt, print_log)
        self._scheduler_thread = SchedulerThread(
            self._model, self._queries.report, max(sizes, default=Options.batch_size)
        )
        self._stop = weakref.finalize(self, _stop, self._scheduler_thread, self._model)

    def issueQuery(self, index: int, token_ids: Any) -> None:
        """Queue one prompt, of the shape [tokens] or [1, tokens]. Its response has `index` as its id."""
        self._scheduler_thread.check_process()
        self._queries.raise_failure()
        if not self._stop.alive:
            raise ClosedError("The server has been stopped.")
        rows = id_rows(token_ids, "token_ids")
        if len(rows) > 1:
            raise InputError(f"A query is one prompt, and token_ids has {len(rows)} rows. Issue a query for each.")
        job = ServedJob(Generation(self._model.generator.prepare(self._options), rows[0]))
        self._queries.add(job, whole_number("index", index, 0))
        self._scheduler_thread.submit([job])

    def Empty(self) -> bool:
        """Whether the callback has dealt with every query. An error in a query or in the callback is raised here."""
        self._scheduler_thread.check_process()
        empty = not self._queries.indices
        self._queries.raise_failure()
        return empty

    def close(self) -> None:
        """Drop the queries that are not done, and free the model."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _stop(thread: SchedulerThread[ServedJob], model: nspeed.Model) -> None:
    thread.close()
    model.close()


class _Queries:
    def __init__(self, callback: Callback, return_prompt: bool, print_log: bool) -> None:
        self._callback, self._return_prompt, self._print_log = callback, return_prompt, print_log
        self.indices: dict[ServedJob, int] = {}
        self._failures: list[BaseException] = []
        self._lock = threading.Lock()

    def add(self, job: ServedJob, index: int) -> None:
        with self._lock:
            self.indices[job] = index

    def raise_failure(self) -> None:
        with self._lock:
            if self._failures:
                raise self._failures.pop(0)

    def report(self, jobs: list[ServedJob]) -> None:
        ended = [job for job in jobs if job.ended]
        failures = [job.error for job in ended if job.error and not isinstance(job.error, ClosedError)]
        responses = [
            Response(self.indices[job], job.result.prompt_token_ids * self._return_prompt + job.result.token_ids)
            for job in ended
            if job.result
        ]
        try:
            for response in responses if self._print_log else []:
                print(f"Query {response.id} is done, with {len(response.token_ids)} tokens.", flush=True)
            if responses:
                self._callback(responses, len(self.indices) - len(ended))
        except BaseException as error:
            failures.append(error)
        with self._lock:
            self._failures += failures
            for job in ended:
                del self.indices[job]
