"""The paged KV cache. A *page* is vLLM's block, and a sequence lists its pages in its *block table*.

Sequences share pages, copy-on-write. Layers with a sliding window have pages of their own, which a sequence can give
up once the window has passed them.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from threading import RLock
from typing import Any, Generic, Protocol, Self, TypeVar

from nspeed import _native, ir
from nspeed.errors import Error
from nspeed.utils.forks import after_fork, fork_error, is_orphaned
from nspeed.utils.validation import whole_number

PAGE_TOKENS = _native.PAGE_TOKENS
_GONE = -1


class PageStorage(Protocol):
    """What holds the pages' memory: a native program, or the ONNX engine's arrays."""

    @property
    def window(self) -> int: ...
    @property
    def page_bytes(self) -> int: ...
    @property
    def window_page_bytes(self) -> int: ...
    @property
    def state_bytes(self) -> int: ...
    def add_page(self, windowed: bool, /) -> int: ...
    def copy_page(self, source: int, target: int, tokens: int, /) -> None: ...


Storage = TypeVar("Storage", bound=PageStorage)


class PagePool(Generic[Storage]):
    """The block allocator. It counts references to pages, makes them on demand, and keeps free ones for reuse.

    Ctrl-C can land after any call, and a chat goes on afterwards. So a page is counted before a sequence lists it and
    unlisted before it is given back: at worst, it then stays out of use.
    """

    def __init__(self, program: Storage, beside: PagePool[Any] | None = None) -> None:
        # Also held while the program runs, so programs that share their threads share it.
        self.lock: RLock = beside.lock if beside else RLock()
        self._program: Storage | None = program
        self.window = program.window  # The widest of any layer, or 0.
        # Of both kinds together. It is never 0, even without attention, since it is the unit of budgets.
        self.page_bytes = max(1, program.page_bytes)
        self._bytes = {False: self.page_bytes - program.window_page_bytes, True: program.window_page_bytes}
        self._made = {False: 0, True: 0}  # By whether they are for the layers with a window.
        self._free: dict[bool, list[int]] = {False: [], True: []}
        self._users: dict[int, int] = {}
        self._windowed: dict[int, bool] = {}
        self._fork_cause: str | None = None
        after_fork(self._after_fork)

    def _after_fork(self) -> None:
        if is_orphaned(self.lock):
            self.lock = RLock()
            self.abandon("while another thread was in a step of the model")

    def abandon(self, cause: str) -> None:
        """In a forked child, refuse every later step."""
        self._fork_cause = cause

    @property
    def program(self) -> Storage:
        if self._program is None:
            raise Error("The model has been closed. Load it again.")
        if self._fork_cause:
            raise fork_error(self._fork_cause)
        return self._program

    @property
    def is_closed(self) -> bool:
        return self._program is None

    @property
    def pages_in_use(self) -> int:
        return sum(self._made.values()) - sum(map(len, self._free.values()))

    @property
    def bytes_in_use(self) -> int:
        return self.bytes_made - self.bytes_of(len(self._free[False]), len(self._free[True]))

    @property
    def bytes_made(self) -> int:
        return self.bytes_of(self._made[False], self._made[True])

    @property
    def spare_pages(self) -> int:
        """How many pages can be taken without making a new one."""
        return len(self._free[False])

    def bytes_of(self, pages: int, window_pages: int) -> int:
        return pages * self._bytes[False] + window_pages * self._bytes[True]

    def bytes_to_make(self, pages: int, window_pages: int) -> int:
        """The new memory that taking these needs."""
        return self.bytes_of(max(0, pages - self.spare_pages), max(0, window_pages - len(self._free[True])))

    def remove_spare(self: PagePool[_native.Program], pages: int, window_pages: int) -> None:
        """Give the free pages back to the system, but for so many. The caller holds the lock."""
        for windowed, kept in ((False, pages), (True, window_pages)):
            while len(self._free[windowed]) > kept:
                self.program.remove_page(self._free[windowed].pop())
                self._made[windowed] -= 1

    def take(self, windowed: bool = False) -> int:
        free = self._free[windowed]
        if not free:
            free.append(self.program.add_page(windowed))
            self._made[windowed] += 1
        page = free.pop()
        self._users[page], self._windowed[page] = 1, windowed
        return page

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._users[page] += 1

    def give_back(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._free[self._windowed[page]].append(page)

    def is_shared(self, page: int) -> bool:
        return self._users[page] > 1

    def make_writable(self, pages: list[int], index: int, tokens: int) -> None:
        """If the page at `index` has other users, replace it with a copy of its first `tokens` tokens."""
        page = pages[index]
        if self.is_shared(page):
            own = self.take(self._windowed[page])
            self.program.copy_page(page, own, tokens)
            pages[index] = own
            self.give_back([page])

    def close(self) -> None:
        with self.lock:
            self._program = None


class CachedSequence:
    """The keys and values of one sequence's first `length` tokens. Call `release`, or use a `with` block."""

    def __init__(self, pool: PagePool[Any]) -> None:
        self.pool = pool
        self.block_table: list[int] = []
        self.window_pages: list[int] = []  # The pages of the sliding-window layers, without the passed ones.
        self._passed = 0  # How many pages at the start the window has passed and given up.
        self.length = 0

    @property
    def position(self) -> int:
        """How much of the context it has used."""
        return self.length

    @property
    def window_block_table(self) -> list[int]:
        return [_GONE] * self._passed + self.window_pages

    @property
    def lasting_length(self) -> int:
        """How many of its first tokens another sequence can share at no cost to its later steps."""
        return self.length // PAGE_TOKENS * PAGE_TOKENS

    def freeze(self) -> None:
        """Keep later steps from changing its recurrent states in place, so that it can be cut back to here."""

    def mark(self, positions: Iterable[int], last: int, length: int) -> None:
        """Have recurrent states saved at `last`, and at the best earlier positions, on the way to this length."""

    def reach(self, length: int) -> int:
        """The length that truncating to `length` leaves: that, or 0 if `slide` freed the sliding window there."""
        return length if self.first_needed(length) >= self._passed else 0

    def slid_past(self, other: CachedSequence) -> bool:
        """Whether it has given up pages at the start that the other still has."""
        return self._passed > other._passed

    def fork(self, length: int | None = None) -> CachedSequence:
        """A copy that shares this sequence's pages, truncated to `length` if that is given."""
        with self.pool.lock:
            child = copy.copy(self)
            child.block_table, child.window_pages = list(self.block_table), list(self.window_pages)
            length = self.length if length is None else whole_number("length", length, 0, self.length)
            self.pool.share(child.block_table + child.window_pages)
            child.truncate(length)
            child.freeze()
        return child

    def truncate(self, length: int) -> None:
        """Cut it back to `length` tokens, or further if it cannot resume from there. `reach` tells how far."""
        with self.pool.lock:
            self.length = self.reach(whole_number("length", length, 0, self.length))
            kept = pages_for(self.length)
            self._passed = min(self._passed, kept)
            dropped = self.block_table[kept:] + self.window_pages[kept - self._passed :]
            self.block_table, self.window_pages = self.block_table[:kept], self.window_pages[: kept - self._passed]
            self.pool.give_back(dropped)

    def release(self) -> None:
        self.truncate(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def slide(self) -> None:
        """Give up the pages that the window has passed. A page's worth of tokens can still be taken back."""
        passed = self.first_needed(self.length - PAGE_TOKENS) - self._passed
        if passed > 0:
            with self.pool.lock:
                dropped, kept = self.window_pages[:passed], self.window_pages[passed:]
                self.window_pages, self._passed = kept, self._passed + passed
                self.pool.give_back(dropped)

    def first_needed(self, length: int) -> int:
        """The first page that the sliding window reaches from a sequence of this length."""
        return max(0, length + 1 - self.pool.window) // PAGE_TOKENS if self.pool.window else 0

    def pages_to_take(self, tokens: int) -> int:
        """How many pages of one kind `make_room` takes, with the copy of a last one that is shared."""
        last, filled = divmod(self.length, PAGE_TOKENS)
        is_copied = bool(filled) and self.pool.is_shared(self.block_table[last])
        return max(0, pages_for(self.length + tokens) - len(self.block_table)) + is_copied

    def make_room(self, tokens: int) -> None:
        """Make sure that the next tokens have pages of their own. The caller holds the pool's lock."""
        self._extend(self.block_table, self.length, tokens, windowed=False)
        if self.pool.window:
            self._extend(self.window_pages, self.length - self._passed * PAGE_TOKENS, tokens, windowed=True)

    def allocate(self, length: int, shared: list[int], passed: int) -> None:
        """Give an empty sequence this length. The caller holds the pool's lock, and fills the pages after `shared`.

        The layers with a sliding window get none of the first `passed` pages.
        """
        self.pool.share(shared)
        self.block_table = list(shared)
        self._extend(self.block_table, 0, length, windowed=False)
        if self.pool.window:
            self._passed = passed
            self._extend(self.window_pages, 0, length - passed * PAGE_TOKENS, windowed=True)
        self.length = length

    def _extend(self, pages: list[int], length: int, tokens: int, *, windowed: bool) -> None:
        last, filled = divmod(length, PAGE_TOKENS)
        if filled:
            self.pool.make_writable(pages, last, filled)
        while len(pages) < pages_for(length + tokens):
            pages.append(self.pool.take(windowed))


@dataclass(frozen=True)
class RopeLengths:
    """The lengths past which a model's RoPE changes its frequencies, and so which cached keys suit which sequence.

    LongRoPE has one set of frequencies up to its threshold and another past it, so a sequence that crosses is run
    again. Dynamic NTK scaling has a new set for every length past its threshold. Running everything again for each
    token would make the cache useless, so there a token keeps the frequencies of its first run, as in transformers.
    """

    long: frozenset[int] = frozenset()
    dynamic: frozenset[int] = frozenset()

    @classmethod
    def of(cls, nodes: Sequence[ir.Node]) -> Self:
        scaled = [node.attrs for node in nodes if node.op == "rope_angles" and node.attrs.get("long_after")]
        return cls(
            frozenset(attrs["long_after"] for attrs in scaled if attrs.get("long_frequencies")),
            frozenset(attrs["long_after"] for attrs in scaled if not attrs.get("long_frequencies")),
        )

    def __bool__(self) -> bool:
        """Whether the frequencies depend on the length at all."""
        return bool(self.long or self.dynamic)

    def valid_until(self, length: int) -> float:
        """The greatest length that has this one's frequencies. Lengths that agree in it can share keys and steps."""
        return min([self.next_switch(length), *(max(length, threshold) for threshold in self.dynamic)])

    def next_switch(self, length: int) -> float:
        """How long a sequence of this length can grow before LongRoPE makes it run again."""
        return min((threshold for threshold in self.long if threshold >= length), default=math.inf)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
