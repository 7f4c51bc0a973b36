"""Refuses a step whose cache and buffers would not fit into memory, before any of them is made."""

import logging
import weakref
from collections.abc import Callable, Sequence

from nspeed.errors import OutOfMemoryError
from nspeed.runtime.base_engine import SequenceInput
from nspeed.runtime.cache.kv_cache import CachedSequence, PagePool, pages_for
from nspeed.runtime.memory import RESERVE, MemoryMonitor, free_memory
from nspeed.utils.files import size_text

# Pages are kept for reuse. So the cache stops early, or it would leave the next call nothing for its logits.
_CACHE_RESERVE = 4 * RESERVE

_log = logging.getLogger("nspeed")


class MemoryGuard:
    def __init__(self, token_bytes: int, memory_dtype: str) -> None:
        """`token_bytes` is what the buffers of a step take for each of its tokens."""
        self._token_bytes, self._widest_step = token_bytes, 0
        self._smaller_cache = "" if memory_dtype in ("int8", "fp8_e5m2") else ", or memory_dtype int8"
        self._gauge = MemoryMonitor()
        self._reclaim: Callable[[], Callable[[], bool] | None] = lambda: None

    def reclaim_with(self, method: Callable[[], bool]) -> None:
        """`method` gives up some pages, if it can. Its owner holds the engine, so a weak reference avoids a cycle."""
        self._reclaim = weakref.WeakMethod(method)

    def check_context(self, pages: PagePool, tokens: int) -> None:
        """Only a warning: pages are made on demand, and the context may never fill."""
        nbytes = 0 if pages.window else pages_for(tokens) * pages.program.page_bytes
        if (room := free_memory()) and nbytes > room.nbytes:
            _log.warning(
                "A context of %s tokens is too large for memory: it takes %s when full, and %s. "
                "A text that outgrows the memory will end with an error. Use a shorter context%s.",
                f"{tokens:,}",
                size_text(nbytes),
                room,
                self._smaller_cache,
            )

    def make_room(self, sequence: CachedSequence, tokens: int) -> None:
        """The system may refuse a page that `check_step` allowed. Then too, the kept prefixes go first."""
        while True:
            try:
                return sequence.make_room(tokens)
            except MemoryError:
                if not ((reclaim := self._reclaim()) and reclaim()):
                    raise

    def check_step(self, pages: PagePool, feeds: Sequence[SequenceInput]) -> None:
        """The caller holds the pages' lock."""
        tokens = wanted = ends = 0
        for feed in feeds:
            # A prompt that cannot fit fails at its first chunk. A window frees pages on the way, so there it may.
            end = feed.sequence.length + len(feed.token_ids) + (0 if pages.window else feed.remaining)
            wanted += max(0, pages_for(end) - len(feed.sequence.pages))
            tokens, ends = tokens + len(feed.token_ids), ends + end
        buffers = max(0, tokens - self._widest_step) * self._token_bytes
        while wanted or buffers:
            cache = max(0, wanted - pages.spare_pages) * pages.program.page_bytes
            if (room := self._gauge.shortage(cache + buffers, _CACHE_RESERVE if cache else RESERVE)) is None:
                break
            if not (cache and (reclaim := self._reclaim()) and reclaim()):
                what = f"A context of {ends:,}" if len(feeds) == 1 else f"A batch of {len(feeds)} texts with {ends:,}"
                smaller = "a smaller prompt_chunk" if buffers > cache else f"fewer tokens{self._smaller_cache}"
                raise OutOfMemoryError(
                    f"{what} tokens is too large for memory: it needs {size_text(cache + buffers)} more, and {room}. "
                    f"Use {'a smaller batch, ' * (len(feeds) > 1)}{smaller}."
                )
        self._widest_step = max(self._widest_step, tokens)
