"""Generation for asyncio. Each call has a thread of its own, so that calls share steps and the event loop runs on."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event as Flag
from typing import Self, TypeVar

from nspeed.runtime.chat.events import Event
from nspeed.runtime.results import Result, Stream

T = TypeVar("T")


async def _in_thread(thread: ThreadPoolExecutor, work: Callable[[], T], stop: Callable[[], None]) -> T:
    """If the caller is cancelled, this ends the work and waits for the step under way, which frees its cache."""
    running = asyncio.wrap_future(thread.submit(work))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        stop()
        await asyncio.gather(running, return_exceptions=True)
        raise


async def run_steps(start: Callable[[], Generator[None, None, T]]) -> T:
    cancelled, thread = Flag(), ThreadPoolExecutor(1, "nspeed-generate")

    def work() -> T:
        with closing(start()) as steps:
            try:
                while not cancelled.is_set():
                    next(steps)
            except StopIteration as end:
                result: T = end.value
                return result
        raise asyncio.CancelledError

    try:
        return await _in_thread(thread, work, cancelled.set)
    finally:
        thread.shutdown(wait=False)


class AsyncStream(AsyncIterator[str]):
    """A `Stream` for `async for`. The model runs only while a piece is awaited."""

    def __init__(self, start: Callable[[], Stream]) -> None:
        self._start, self._thread = start, ThreadPoolExecutor(1, "nspeed-stream")
        self._stream: Stream | None = None
        self._closed = False

    @property
    def result(self) -> Result | None:
        return self._stream.result if self._stream else None

    async def __anext__(self) -> str:
        while event := await self._next_event():
            if event.kind == "text":
                return event.text
        raise StopAsyncIteration

    async def events(self) -> AsyncIterator[Event]:
        """The reasoning and the tool calls too."""
        while event := await self._next_event():
            yield event

    async def _next_event(self) -> Event | None:
        event = None
        try:
            event = None if self._closed else await _in_thread(self._thread, self._read, self.close)
        finally:
            if event is None:
                self.close()
        return event

    def _read(self) -> Event | None:
        self._stream = self._stream or self._start()
        if self._closed:  # That came while the prompt was being prepared.
            self._stream.close()
        return next(self._stream.events(), None)

    def close(self) -> None:
        """Stop early, and free the sequence's cache. Dropping the stream does so too."""
        self._closed = True
        self._thread.shutdown(wait=False)
        if self._stream:
            self._stream.close()

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
