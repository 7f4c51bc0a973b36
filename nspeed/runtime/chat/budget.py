"""The time and memory that one rendering may take. Both grow with the conversation."""

import sys
import time
from collections.abc import ItemsView, Iterable, KeysView, ValuesView
from itertools import chain
from types import MappingProxyType, MethodType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

SECONDS, SECONDS_PER_CHARACTER = 2.0, 1e-5
# For each message, the templates of Gemma 4, Command R and DeepSeek V3.2 look through all the others.
SECONDS_PER_PAIR, MOST_SECONDS_FOR_PAIRS = 2e-4, 60.0
CHARACTERS, CHARACTERS_PER_CHARACTER = 1 << 21, 16  # Of one value.
ITEM = 8  # What an item of a list counts as, besides its own text.
MOST_BITS = 1 << 14  # Python prints no longer number.

_BYTES_PER_CHARACTER = 16  # All values together may take as much as four of the largest, in the widest characters.
# Python hashes tuples and frees generators by a recursion that it does not check. JSON data is never this deep.
_DEEPEST = 1024
_ENTRY_BYTES = 160
_FIRST_SWEEP_BYTES = 1 << 20
_COLLECTIONS = (list, tuple, set, frozenset, KeysView, ValuesView, ItemsView)


class OverBudgetError(Exception):
    """Its text completes "The template ..."."""


class Extent(NamedTuple):
    size: int  # About the characters that it prints as. What it holds twice counts twice.
    depth: int


class Budget:
    """Jinja cannot be interrupted from outside without a signal, so the template reports here as it goes."""

    def __init__(self, given: object, messages: int) -> None:
        # By id: each value that the template was given or has made, its extent, and the bytes that it alone takes.
        self._held: dict[int, tuple[object, Extent, int]] = {}
        self._bytes, self._next_sweep = 0, sys.maxsize
        self._check_at = float("inf")
        self.given_size = self.extent(given).size
        self.most = CHARACTERS + CHARACTERS_PER_CHARACTER * self.given_size
        self._next_sweep = self._bytes + _FIRST_SWEEP_BYTES
        self._seconds = SECONDS + SECONDS_PER_CHARACTER * self.given_size
        self._seconds += min(SECONDS_PER_PAIR * messages**2, MOST_SECONDS_FOR_PAIRS)
        self._deadline, self._check_at = time.thread_time() + self._seconds, time.monotonic() + self._seconds

    def tick(self) -> None:
        """Only this thread's own time counts, so a busy machine fails no chat. That clock is the slower one to read."""
        if time.monotonic() > self._check_at:
            if (left := self._deadline - time.thread_time()) <= 0:
                raise OverBudgetError(f"ran for more than {self._seconds:.0f} s")
            self._check_at = time.monotonic() + left

    def allow(self, size: float) -> None:
        if size > self.most:
            raise OverBudgetError(f"asked for a value of more than {self.most:,} characters")

    def made(self, value: T, sources: Iterable[object] = ()) -> T:
        """Account for a result. One that cannot be looked into, such as a generator, may hold all its `sources`."""
        self.tick()
        if isinstance(value, int) and value.bit_length() > MOST_BITS:
            raise OverBudgetError(f"made a number of more than {MOST_BITS:,} bits")
        if value is None or type(value) in (bool, int):  # Most results, and each round of a loop.
            return value
        self.allow(self.extent(value, sources).size)
        if self._bytes > self._next_sweep:
            self._sweep()
        return value

    def size(self, value: object) -> int:
        return len(value) if isinstance(value, str) else self.extent(value).size

    def extent(self, value: Any, sources: Iterable[object] = ()) -> Extent:
        if held := self._held.get(id(value)):
            return held[1]
        if value is None or isinstance(value, int | float):
            return Extent(value.bit_length() // 3 if isinstance(value, int) else ITEM, 0)
        own = sys.getsizeof(value) + _ENTRY_BYTES
        if isinstance(value, str | bytes):
            extent = Extent(len(value), 0)
        elif isinstance(value, range):
            extent = Extent(len(value) * (ITEM + self.size(max(abs(value.start), abs(value.stop)))), 0)
        elif isinstance(value, dict | MappingProxyType):
            extent = self._around(chain(value, value.values()))
        elif isinstance(value, _COLLECTIONS):
            extent = self._around(value)
        elif isinstance(value, MethodType):  # It prints with its object.
            extent = self._around([value.__self__])
        else:
            sources = list(sources)
            own += sum(map(sys.getsizeof, sources))
            extent = Extent(ITEM * ITEM, self._around(sources).depth)
        self._held[id(value)] = value, extent, own
        self._bytes += own
        return extent

    def _around(self, items: Iterable[object]) -> Extent:
        size = depth = 0
        for item in items:
            inner = self.extent(item)
            size, depth = size + ITEM + inner.size, max(depth, inner.depth)
        if depth >= _DEEPEST:
            raise OverBudgetError(f"nested values more than {_DEEPEST:,} deep")
        return Extent(size, depth + 1)

    def _sweep(self) -> None:
        """Forget what only this table still refers to. Many templates rebuild one long text for each message."""
        unused = (object(), None)
        alone = sys.getrefcount(unused[0])
        for key in reversed(list(self._held)):  # A list goes before its items.
            if sys.getrefcount(self._held[key][0]) <= alone:
                self._bytes -= self._held.pop(key)[2]
        most = _BYTES_PER_CHARACTER * self.most
        if self._bytes > most:
            raise OverBudgetError(f"took more than {most / 1e6:,.0f} MB")
        self._next_sweep = self._bytes + max(_FIRST_SWEEP_BYTES, self._bytes // 2)
