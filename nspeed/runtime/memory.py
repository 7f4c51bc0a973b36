"""How much memory the process can still take, and the refusal of what does not fit.

Linux grants almost any request, and kills the process once the pages are used. So only a check beforehand can turn
a lack of memory into an error.
"""

import logging
import os
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

from nspeed.errors import OutOfMemoryError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.weights.ggml_weights import GgmlWeight
from nspeed.formats.weights.lookup_tables import lookup_tables
from nspeed.formats.weights.stored import Weight
from nspeed.runtime.cache.cache_type import CACHE_BYTES
from nspeed.runtime.cache.demand import Demand
from nspeed.utils.files import size_text
from nspeed.utils.platform.linux import ROOT
from nspeed.utils.platform.memory import address_budgets, physical_budgets

# Left for Python and the tokenizer, whose Rust code ends the process if an allocation fails.
RESERVE = 8 * 10**6
# Pages are kept for reuse. So the cache stops early, or it would leave the next call nothing for its logits.
_CACHE_RESERVE = 4 * RESERVE
# A check reads several files of /proc, so the next comes only after this much, or a quarter of what was free.
_MOST_UNCHECKED = 256 * 10**6
_STALE_S = 1.0  # Other programs take memory too.

_log = logging.getLogger("nspeed")


class MemoryBudget(NamedTuple):
    """What one limit leaves. Cached pages of files count as free, since the system drops them when it must."""

    nbytes: int
    limit: str

    def __str__(self) -> str:
        return f"{self.limit} leaves {size_text(self.nbytes)}"


def free_memory(reserve: int = RESERVE, *, physical: bool = False) -> MemoryBudget | None:
    """The tightest limit, if any is known. `physical` leaves out those on addresses, which a mapped file has met."""
    if os.environ.get("NSPEED_MEMORY_CHECK", "").lower() in ("0", "off"):
        return None
    budgets = [
        (nbytes, "this machine" if container is None else f"the container's limit of {size_text(container)}")
        for nbytes, container in physical_budgets(ROOT)
    ]
    budgets += () if physical else address_budgets(ROOT)
    return min((MemoryBudget(max(0, nbytes - reserve), limit) for nbytes, limit in budgets), default=None)


class MemoryGuard:
    """Refuses a step whose KV pages, recurrent states, buffers or logits would not fit, before any is made."""

    def __init__(self, token_bytes: int, memory_dtype: str) -> None:
        """`token_bytes` is what the buffers of a step take for each of its tokens."""
        self.widest_step = 0  # The buffers already hold this many tokens.
        self._token_bytes = token_bytes
        self._smaller_cache = ", or memory_dtype int8_rotated" if CACHE_BYTES[memory_dtype] > 1 else ""
        self._unchecked, self._stale_at = 0, 0.0
        self._reclaim: Callable[[], Callable[[], bool] | None] = lambda: None

    def reclaim_with(self, method: Callable[[], bool]) -> None:
        """`method` gives up some pages, if it can. Its owner holds the engine, so a weak reference avoids a cycle."""
        self._reclaim = weakref.WeakMethod(method)

    def reclaim(self) -> bool:
        """Have the prefix cache give up some pages, and tell whether it had any."""
        method = self._reclaim()
        return method is not None and method()

    def check_context(self, tokens: int, nbytes: int) -> None:
        """Only a warning: pages are made on demand, and the context may never fill."""
        if (room := free_memory()) and nbytes > room.nbytes:
            _log.warning(
                "A context of %s tokens is too large for memory: it takes %s when full, and %s. "
                "A text that outgrows the memory will end with an error. Use a shorter context%s.",
                f"{tokens:,}",
                size_text(nbytes),
                room,
                self._smaller_cache,
            )

    def check_logits(self, tokens: int, vocab_size: int) -> None:
        nbytes = tokens * vocab_size * 4
        if room := self._shortage(nbytes, RESERVE):
            raise OutOfMemoryError(
                f"The logits of {tokens:,} tokens are too large for memory: they need {size_text(nbytes)}, and {room}. "
                "Ask for fewer at a time."
            )

    def check_step(self, demand: Demand, tokens: int, context: int, sequences: int) -> None:
        """The step has `tokens` tokens, and its sequences grow to `context` in all. The pool's lock must be held."""
        buffers = max(0, tokens - self.widest_step) * self._token_bytes
        while True:
            cache = demand.bytes_to_make
            if (room := self._shortage(cache + buffers, _CACHE_RESERVE if cache else RESERVE)) is None:
                break
            if not (demand.remove_surplus() or self.reclaim()):
                what = "A context of" if sequences == 1 else f"A batch of {sequences} texts with"
                smaller = "a smaller prompt_chunk" if buffers > cache else f"fewer tokens{self._smaller_cache}"
                raise OutOfMemoryError(
                    f"{what} {context:,} tokens is too large for memory: it needs {size_text(cache + buffers)} more, "
                    f"and {room}. Use {'a smaller batch, ' * (sequences > 1)}{smaller}."
                )
        self.widest_step = max(self.widest_step, tokens)

    def _shortage(self, nbytes: int, reserve: int) -> MemoryBudget | None:
        """The limit that `nbytes` would break. If there is none, they count as taken."""
        if not nbytes or (nbytes <= self._unchecked and time.monotonic() < self._stale_at):
            self._unchecked -= nbytes
            return None
        room, self._stale_at = free_memory(reserve), time.monotonic() + _STALE_S
        if room is not None and nbytes > room.nbytes:
            self._unchecked = 0
            return room
        self._unchecked = _MOST_UNCHECKED if room is None else min(_MOST_UNCHECKED, (room.nbytes - nbytes) // 4)
        return None


def _loaded(file: ModelFile) -> list[Weight]:
    """A table that is only looked up enters memory a few rows at a time, so it does not count."""
    tables = lookup_tables(file.graph, file.weights)
    return [weight for name, weight in file.running_weights.items() if name not in tables]


def retiled_bytes(file: ModelFile) -> int:
    """The size of the weights that a load copies into another layout. The others run from the file's map."""
    return sum(one.data_bytes for one in _loaded(file) if isinstance(one, GgmlWeight) and one.panels is None)


def check_weights(file: ModelFile, *, interleave: bool) -> None:
    """Weights that run from the map only get slow when they do not fit. Those that are copied cannot run at all."""
    total = sum(weight.data_bytes for weight in _loaded(file))
    copied = retiled_bytes(file)
    if interleave:  # It copies a table too, unless that is re-tiled on demand.
        tables = (file.weights[name] for name in lookup_tables(file.graph, file.weights))
        copied += total + sum(table.data_bytes for table in tables if not isinstance(table, GgmlWeight))
    if copied and (room := free_memory()) and copied > room.nbytes:
        other = "set numa to off" if interleave else "one in ns-quantize's own formats, which run from the disk"
        raise OutOfMemoryError(
            f"{file.path} is too large for memory: its weights need {size_text(copied)}, and {room}. "
            f"Use a smaller file, or {other}."
        )
    if (room := free_memory(physical=True)) and total > room.nbytes:
        _log.warning(
            "%s is too large for memory: its weights take %s, and %s. They may be read from the disk for every token, "
            "which is very slow. Quantize to fewer bits, or use a smaller model.",
            file.path,
            size_text(total),
            room,
        )
