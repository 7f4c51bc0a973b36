"""The paged KV cache: which sequence uses which page. A page that is shared is copied before it is written.

Layers with a sliding window have pages of their own, which a sequence can give up once the window has passed them.
"""

from __future__ import annotations

import copy
from threading import RLock

from nspeed import _native
from nspeed.errors import Error
from nspeed.utils.forks import after_fork, fork_error, is_orphaned
from nspeed.utils.validation import whole_number

PAGE_TOKENS = _native.PAGE_TOKENS
_GONE = -1


class PagePool:
    """Counts each page's users. Pages are made on demand, and kept for reuse until the model is closed.

    Ctrl-C can land after any call, and a chat goes on afterwards. So a page is counted before a sequence lists it and
    unlisted before it is given back: at worst, it then stays out of use.
    """

    def __init__(self, program: _native.Program, beside: PagePool | None = None) -> None:
        # Also held while the program runs, so programs that share their threads share it.
        self.lock: RLock = beside.lock if beside else RLock()
        self._program: _native.Program | None = program
        self.window = program.window  # The widest of any layer, or 0.
        self._whole = 0
        self._users: dict[int, int] = {}
        self._windowed: dict[int, bool] = {}
        self._free: dict[bool, list[int]] = {False: [], True: []}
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
    def program(self) -> _native.Program:
        if self._program is None:
            raise Error("The model has been closed. Load it again.")
        if self._fork_cause:
            raise fork_error(self._fork_cause)
        return self._program

    @property
    def pages_in_use(self) -> int:
        return len(self._users) - sum(map(len, self._free.values()))

    @property
    def whole_pages_in_use(self) -> int:
        """Without those of the layers with a window. Times the program's `page_bytes`, it bounds the memory of both."""
        return self._whole - len(self._free[False])

    @property
    def spare_pages(self) -> int:
        """Those that can be taken without making any."""
        return len(self._free[False])

    def take(self, windowed: bool = False) -> int:
        free = self._free[windowed]
        page = free.pop() if free else self.program.add_page(windowed)
        self._whole += not windowed and page not in self._users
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

    def make_writable(self, pages: list[int], index: int, tokens: int) -> None:
        """If the page at `index` has other users, replace it with a copy of its first `tokens` tokens."""
        page = pages[index]
        if self._users[page] > 1:
            own = self.take(self._windowed[page])
            self.program.copy_page(page, own, tokens)
            pages[index] = own
            self.give_back([page])

    def close(self) -> None:
        with self.lock:
            self._program = None


class CachedSequence:
    """The keys and values of one sequence's first `length` tokens. Call `release` when it is done with."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.pages: list[int] = []
        self._recent: list[int] = []  # The pages of the layers with a window, but for the first `_passed`.
        self._passed = 0
        self.length = 0

    @property
    def position(self) -> int:
        """How much of the context it has used."""
        return self.length

    @property
    def window_pages(self) -> list[int]:
        return [_GONE] * self._passed + self._recent

    def reach(self, length: int) -> int:
        """How many of the first `length` tokens it can go back to: all, or none if `slide` gave up their window."""
        return length if self._first_needed(length) >= self._passed else 0

    def slid_past(self, other: CachedSequence) -> bool:
        """Whether it has given up pages at the start that the other still has."""
        return self._passed > other._passed

    def fork(self, length: int | None = None) -> CachedSequence:
        """A sequence with the same past, or the `reach` of `length`, which shares its pages with this one."""
        with self.pool.lock:
            child = copy.copy(self)
            child.pages, child._recent = list(self.pages), list(self._recent)
            length = self.length if length is None else whole_number("length", length, 0, self.length)
            self.pool.share(child.pages + child._recent)
            child.truncate(length)
        return child

    def truncate(self, length: int) -> None:
        """Go back to the `reach` of `length`."""
        with self.pool.lock:
            self.length = self.reach(whole_number("length", length, 0, self.length))
            kept = pages_for(self.length)
            self._passed = min(self._passed, kept)
            dropped = self.pages[kept:] + self._recent[kept - self._passed :]
            self.pages, self._recent = self.pages[:kept], self._recent[: kept - self._passed]
            self.pool.give_back(dropped)

    def release(self) -> None:
        self.truncate(0)

    def slide(self) -> None:
        """Give up the pages that the window has passed. A page's worth of tokens can still be taken back."""
        passed = self._first_needed(self.length - PAGE_TOKENS) - self._passed
        if passed > 0:
            with self.pool.lock:
                dropped, self._recent, self._passed = (
                    self._recent[:passed],
                    self._recent[passed:],
                    self._passed + passed,
                )
                self.pool.give_back(dropped)

    def _first_needed(self, length: int) -> int:
        return max(0, length + 1 - self.pool.window) // PAGE_TOKENS if self.pool.window else 0

    def make_room(self, tokens: int) -> None:
        """Make sure that the next tokens have pages of their own. The caller holds the pool's lock."""
        self._extend(self.pages, self.length, tokens, windowed=False)
        if self.pool.window:
            self._extend(self._recent, self.length - self._passed * PAGE_TOKENS, tokens, windowed=True)

    def _extend(self, pages: list[int], length: int, tokens: int, *, windowed: bool) -> None:
        last, filled = divmod(length, PAGE_TOKENS)
        if filled:
            self.pool.make_writable(pages, last, filled)
        while len(pages) < pages_for(length + tokens):
            pages.append(self.pool.take(windowed))


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
