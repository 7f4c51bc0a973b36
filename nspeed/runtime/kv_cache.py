"""The paged KV cache: which sequence uses which page. A page that is shared is copied before it is written."""

from __future__ import annotations

from threading import RLock

from nspeed import _native
from nspeed.errors import Error
from nspeed.runtime.checks import whole_number

PAGE_TOKENS = _native.PAGE_TOKENS


class PagePool:
    """Counts each page's users. Pages are made on demand, and kept for reuse until the model is closed."""

    def __init__(self, program: _native.Program) -> None:
        self.lock = RLock()  # Also held while the program runs.
        self._program: _native.Program | None = program
        self._users: list[int] = []
        self._free: list[int] = []

    @property
    def program(self) -> _native.Program:
        if self._program is None:
            raise Error("The model has been closed. Load it again.")
        return self._program

    @property
    def pages_in_use(self) -> int:
        return len(self._users) - len(self._free)

    def take(self) -> int:
        if not self._free:
            self._free.append(self.program.add_page())
            self._users.append(0)
        page = self._free.pop()
        self._users[page] = 1
        return page

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._users[page] += 1

    def give_back(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)

    def writable(self, page: int, tokens: int) -> int:
        """A page that has the first `tokens` tokens of this one, and no other user."""
        if self._users[page] == 1:
            return page
        copy = self.take()
        self.program.copy_page(page, copy, tokens)
        self.give_back([page])
        return copy

    def close(self) -> None:
        with self.lock:
            self._program = None


class CachedSequence:
    """The keys and values of one sequence's first `length` tokens. Call `release` when it is done with."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.pages: list[int] = []
        self.length = 0

    def fork(self, length: int | None = None) -> CachedSequence:
        """A sequence with the same past, or its first `length` tokens, which shares its pages with this one."""
        child = CachedSequence(self.pool)
        with self.pool.lock:
            length = self.length if length is None else whole_number("length", length, 0, self.length)
            child.pages, child.length = self.pages[: pages_for(length)], length
            self.pool.share(child.pages)
        return child

    def truncate(self, length: int) -> None:
        with self.pool.lock:
            self.length = whole_number("length", length, 0, self.length)
            kept = pages_for(length)
            dropped, self.pages = self.pages[kept:], self.pages[:kept]
            self.pool.give_back(dropped)

    def release(self) -> None:
        self.truncate(0)

    def make_room(self, tokens: int) -> None:
        """Make sure that the next tokens have pages of their own. The caller holds the pool's lock."""
        if self.length % PAGE_TOKENS:
            partly_filled = self.length // PAGE_TOKENS
            self.pages[partly_filled] = self.pool.writable(self.pages[partly_filled], self.length % PAGE_TOKENS)
        while len(self.pages) < pages_for(self.length + tokens):
            self.pages.append(self.pool.take())


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
