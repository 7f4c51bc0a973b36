"""The models of a server. Each is loaded when a request needs it, and unloaded when another needs its memory."""

import asyncio
import logging
import math
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

from nspeed import ir
from nspeed.api.load import load, model_path, open_model_file
from nspeed.errors import ClosedError, Error, OptionError
from nspeed.formats.source import Progress
from nspeed.runtime.cache.kv_cache import PAGE_TOKENS
from nspeed.runtime.memory import free_memory, retiled_bytes
from nspeed.runtime.model import Model
from nspeed.runtime.onnx.layout import find_export
from nspeed.runtime.scheduler_thread import SchedulerThread, ThreadJob
from nspeed.runtime.whisper.settings import SPEECH_KEY
from nspeed.serve.errors import ApiError
from nspeed.serve.preprocess import Preprocessor
from nspeed.serve.settings import MB, ServerSettings

_HEADROOM_MB = 1000  # Kept free for a model's cache and buffers to grow into, unless its cache may only be smaller.

T = TypeVar("T")
Report: TypeAlias = Callable[[list[ThreadJob]], None]

log = logging.getLogger("nspeed")


@dataclass(frozen=True)
class ModelEntry:
    """What is known of a model without loading it."""

    name: str
    load: Callable[[], Model]
    nbytes: int = 0
    mapped_bytes: int = 0  # The weights that run from the file's map. The system counts their memory as free.
    context_length: int | None = None
    task: str = "text"


def _task(output: str, transcribes: bool) -> str:
    """What /v1/models says that a model is for."""
    return {ir.EMBEDDING: "embedding", ir.SCORE: "rerank"}.get(output, "transcription" if transcribes else "text")


def model_entry(name: str, model: str, options: dict[str, Any], progress: Progress | None = None) -> ModelEntry:
    """Fetches and converts the model if need be, and checks its file, so that no request has to.

    `options` are those of `load`, but a context length is only a ceiling, since models differ in theirs.
    """
    # Those that cannot keep prompts on disk must not keep the others from it.
    without_disk: dict[str, Any] = options | {"prompt_cache": None, "prompt_cache_mb": None}
    if export := find_export(model, None):
        nbytes = sum(one.stat().st_size for one in export.parent.glob(f"{export.name}*"))
        return ModelEntry(name, partial(load, model, **without_disk), nbytes)
    path = model_path(model, progress=progress)
    with open_model_file(path) as file:
        longest, task = file.graph.context_length, _task(file.graph.output, SPEECH_KEY in file.metadata)
        options = without_disk if file.graph.encoder or file.graph.pooled else options
        if options.get("context_length", 0) >= longest:
            options = options | {"context_length": None}
        mapped = 0 if options.get("numa") == "interleave" else file.nbytes - retiled_bytes(file)
        context = options.get("context_length") or longest
        return ModelEntry(name, partial(load, path, **options), file.nbytes, mapped, context, task)


class LoadedModel:
    """A model with the thread that runs its steps."""

    def __init__(self, model: Model, settings: ServerSettings, report: Report) -> None:
        engine, page_bytes = model.engine, model.engine.pages.page_bytes
        pages = int(settings.cache_mb * MB) // page_bytes
        if engine.pages_for(PAGE_TOKENS) > pages:
            what = "one page and its recurrent states, which take" if engine.states else "one page, which takes"
            least = math.ceil(engine.pages_for(PAGE_TOKENS)) * page_bytes
            raise OptionError(f"--cache_mb must hold at least {what} {least / MB:.3g} MB.")
        counts = range(1, 2**31)  # With sliding windows, more may fit than there are pages of all layers.
        fitting = bisect_right(counts, pages, key=lambda count: math.ceil(engine.pages_for(count * PAGE_TOKENS)))
        self.model, self.cache_limit_bytes = model, pages * page_bytes
        # An embedder keeps no pages between steps.
        is_pooled = engine.output != ir.LOGITS
        most_tokens = model.context_length if is_pooled else fitting * PAGE_TOKENS
        self.preprocessor = Preprocessor(model, most_tokens, settings.chat_defaults, settings.draft)
        # A transcription has several sequences, so it cannot be preempted. Its context is short.
        self.thread = SchedulerThread(model, report, settings.batch_size, None if model.speech or is_pooled else pages)

    @property
    def cache_bytes(self) -> int:
        return round(self.model.engine.pages_in_use * self.model.engine.pages.page_bytes)

    def close(self) -> None:
        self.thread.close()
        self.model.close()


class Slot:
    """A model's place in the pool, whether or not it is loaded."""

    def __init__(self, entry: ModelEntry) -> None:
        self.entry = entry
        self.loaded: LoadedModel | None = None
        self.most_tokens, self.task = entry.context_length, entry.task
        self.users, self.last_used = 0, 0.0
        self.idle = asyncio.Event()
        self.idle.set()
        self.leaving = False  # It takes no new request, so that a busy model cannot keep another out for ever.


class ModelPool:
    """The first model is loaded at once. `acquire` and `release` belong to the event loop."""

    def __init__(self, entries: Sequence[ModelEntry], settings: ServerSettings, report: Report) -> None:
        self.slots = {entry.name: Slot(entry) for entry in entries}
        self._settings, self._report = settings, report
        self._changing = asyncio.Lock()
        # With one thread, loads keep their order even if the request that began one has gone.
        self._thread = ThreadPoolExecutor(1, "nspeed-load")
        self._stopped = False
        self._past_steps = self._past_preemptions = 0
        self._load(self.find(None))

    @property
    def loaded(self) -> list[LoadedModel]:
        return [loaded for slot in self.slots.values() if (loaded := slot.loaded)]

    @property
    def steps(self) -> int:
        return self._past_steps + sum(one.thread.batch.steps for one in self.loaded)

    @property
    def preemptions(self) -> int:
        return self._past_preemptions + sum(one.thread.batch.preemptions for one in self.loaded)

    def find(self, name: str | None, any_name: bool = False) -> Slot:
        """A request's name for a model is never used as a path."""
        if name is None or (any_name and len(self.slots) == 1):
            return next(iter(self.slots.values()))
        if name not in self.slots:
            message = f"The model {name!r:.80} is not served here. This server has {', '.join(map(repr, self.slots))}."
            raise ApiError(message, "model", status=404, code="model_not_found")
        return self.slots[name]

    async def acquire(self, slot: Slot) -> LoadedModel:
        """The model, which stays loaded until `release`."""
        # Caches grow and other programs take memory, so a model that is loaded may need room too.
        if slot.loaded is None or slot.leaving or (len(self.loaded) > 1 and not self._changing.locked()):
            async with self._changing:
                await self._make_room(slot)
                try:
                    await self._in_thread(self._load, slot)
                except Error as error:
                    log.error("%s cannot be loaded: %s", slot.entry.name, error)  # It may name a path.
                    message = f"The model {slot.entry.name!r} cannot be loaded. The server's log has the cause."
                    raise ApiError(message, "model", status=503, code="model_not_loaded") from None
        if self._stopped or slot.loaded is None:
            raise ClosedError("The server has been stopped.")
        slot.users += 1
        slot.idle.clear()
        return slot.loaded

    def release(self, slot: Slot) -> None:
        slot.users, slot.last_used = slot.users - 1, time.monotonic()
        if not slot.users:
            slot.idle.set()

    async def _make_room(self, slot: Slot) -> None:
        """Unload the least recently used idle models. Only a load is worth waiting for a busy one to finish."""
        while await self._in_thread(self._is_short, slot):
            others = [one for one in self.slots.values() if one is not slot and one.loaded]
            if not (others := [one for one in others if slot.loaded is None or not one.users]):
                return
            leaver = min(others, key=lambda one: (one.users > 0, one.last_used))
            leaver.leaving = True
            try:
                await leaver.idle.wait()
            finally:
                leaver.leaving = False
            loaded, leaver.loaded = leaver.loaded, None
            assert loaded
            self._past_steps += loaded.thread.batch.steps
            self._past_preemptions += loaded.thread.batch.preemptions
            log.info("Unloading %s, since memory is short.", leaver.entry.name)
            await self._in_thread(loaded.close)

    def _is_short(self, slot: Slot) -> bool:
        if (room := free_memory(physical=True)) is None:
            return False
        mapped = sum(one.entry.mapped_bytes for one in self.slots.values() if one.loaded)
        needed = min(_HEADROOM_MB, self._settings.cache_mb) * MB + (0 if slot.loaded else slot.entry.nbytes)
        return needed > room.nbytes - mapped

    def _load(self, slot: Slot) -> None:
        if slot.loaded or self._stopped:
            return
        model = slot.entry.load()
        try:
            loaded = LoadedModel(model, self._settings, self._report)
        except BaseException:
            model.close()
            raise
        slot.most_tokens, slot.task = loaded.preprocessor.most_tokens, _task(model.engine.output, bool(model.speech))
        slot.loaded = loaded
        if slot.most_tokens < model.context_length:
            log.info(
                "--cache_mb holds %d tokens, which is less than the context of %s.", slot.most_tokens, slot.entry.name
            )

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(function, *arguments)))

    def stop(self) -> None:
        """End the jobs of every model with a ClosedError. This waits for the steps under way."""
        self._stopped = True
        for loaded in self.loaded:
            loaded.thread.close()

    def close(self, forked: bool) -> None:
        self.stop()
        if not forked:
            self._thread.shutdown()
        for loaded in self.loaded:
            loaded.close()
