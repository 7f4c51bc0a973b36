"""Prefix caching: keeps the pages of recent sequences, so that a prompt which begins like one skips that part."""

import copy
from collections.abc import Hashable, Sequence
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nspeed.errors import OptionError
from nspeed.runtime.cache.kv_cache import CachedSequence, PagePool, RopeLengths, pages_for
from nspeed.runtime.cache.recurrent_state import LEAST_GAIN, StatePool
from nspeed.runtime.cache.tracked_sequence import TrackedSequence
from nspeed.utils.forks import after_fork
from nspeed.utils.validation import is_integer

if TYPE_CHECKING:
    from nspeed.runtime.cache.disk_cache import DiskCache

_DEFAULT_BYTES = 512 * 10**6
_MOST_ENTRIES = 64  # Each lookup compares the prompt with all of them.


class CacheOwner(Protocol):
    """What the prefix cache needs of an engine."""

    pages: PagePool[Any]
    states: StatePool | None
    rope: RopeLengths
    context_length: int
    shares_scales: bool

    @property
    def encoder(self) -> object: ...
    @property
    def pages_in_use(self) -> float: ...
    def limit_spare(self, most_pages: float) -> None: ...
    def new_sequence(self) -> CachedSequence: ...


class ChatFormat(Protocol):
    """Finds places in a chat's tokens, as `ChatMarks` does."""

    def reply_start(self, tokens: Sequence[int]) -> int: ...
    def system_end(self, tokens: Sequence[int]) -> int: ...


class _Entry(NamedTuple):
    group: Hashable  # Entries of different groups never serve, replace or refresh each other.
    tokens: NDArray[np.int64]
    sequence: CachedSequence


def shared_length(first: ArrayLike, second: ArrayLike) -> int:
    """How many tokens the two have in common from their start."""
    one, other = np.asarray(first), np.asarray(second)
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


def _supersedes(longer: _Entry, shorter: _Entry, shared: int) -> bool:
    """Whether the longer entry serves every prompt that the shorter one does."""
    return longer.sequence.reach(shared) == len(shorter.tokens) and not longer.sequence.slid_past(shorter.sequence)


def _window_of_prompt(new: _Entry, entries: list[_Entry]) -> list[_Entry]:
    """The entry, if any, that serves the most of the new one's tokens where that has given up its sliding window.

    A chat's next turn needs it if the template drops the reply's thought.
    """
    passed = (one for one in entries if one.group == new.group and new.sequence.slid_past(one.sequence))
    matches = ((one.sequence.reach(shared_length(one.tokens, new.tokens)), one) for one in passed)
    length, best = max(matches, key=lambda match: match[0], default=(0, new))
    return [best] if length else []


class _Store:
    """What the `salted` views of a cache share: the entries, and their budget."""

    def __init__(self, most_pages: int) -> None:
        self.most_pages = most_pages
        self.entries: list[_Entry] = []  # The most recently used comes last.
        self.disk: DiskCache | None = None
        self._renew_lock()
        after_fork(self._renew_lock)

    def _renew_lock(self) -> None:
        self.busy = Lock()


class PrefixCache:
    """`budget` is a number of tokens, False for none, or True for the latest sequence and a fixed amount of memory.

    `final_length` is the length of the sequence that keys are made for, on which RoPE may depend.
    """

    def __init__(self, engine: CacheOwner, budget: bool | int, chats: ChatFormat | None = None) -> None:
        self._counts_tokens = budget is not True
        if budget is True:
            # Where tokens share activation scales, reuse changes the output, so it needs an explicit budget.
            self._longest = 0 if engine.shares_scales else engine.context_length
            most_pages = _DEFAULT_BYTES // engine.pages.page_bytes
        elif budget is False or (is_integer(budget) and budget >= 0):
            self._longest, most_pages = int(budget), pages_for(int(budget))
        else:
            raise OptionError(f"prefix_cache cannot be {budget!r}. Use True, False or a number of tokens.")
        if engine.encoder and budget is not True and budget:
            raise OptionError(
                "An encoder reads each prompt as a whole, so this model cannot reuse a prefix. Leave prefix_cache out."
            )
        self._engine, self._pool, self._chats = engine, engine.pages, chats
        self._store = _Store(most_pages)
        self._salt = b""

    def back_with(self, disk: "DiskCache") -> None:
        """Also write what is kept to this cache, and look there for longer prefixes."""
        if not self._longest:
            raise OptionError("prompt_cache writes what prefix_cache keeps, and that is off. Leave one of them out.")
        self._store.disk = disk

    @property
    def salt(self) -> bytes:
        return self._salt

    def salted(self, salt: bytes) -> Self:
        """The same cache, in which only what was kept under this salt can be found."""
        view = copy.copy(self)
        view._salt = salt
        return view

    def _group(self, final_length: int) -> Hashable:
        return self._salt, self._engine.rope.valid_until(final_length)

    def find(self, tokens: Sequence[int], final_length: int = 0) -> CachedSequence:
        """A new sequence that holds as many of the first tokens as are kept, which may be none."""
        wanted, group = np.array(tokens, np.int64), self._group(final_length)
        with self._pool.lock, self._store.busy:
            own = [entry for entry in self._store.entries if entry.group == group]
            matches = [(entry.sequence.reach(shared_length(entry.tokens, wanted)), entry) for entry in own]
            length, best = max(matches, key=lambda match: match[0], default=(0, None))
            found = best.sequence.fork(length) if best and length else self._engine.new_sequence()
        if self._store.disk and found.pool is self._pool:
            with found:
                return self._store.disk.longer_than(found, wanted, group, self._make_room) or found.fork()
        return found

    def _make_room(self, pages: float) -> None:
        while self._engine.pages_in_use + pages > self._store.most_pages and self.drop_oldest():
            pass
        self._engine.limit_spare(self._store.most_pages - pages)

    def marks(self, tokens: Sequence[int], found: int) -> tuple[list[int], int]:
        """Where later prompts may leave this one, whose first `found` tokens were kept.

        That is where it leaves a kept one, and after a system prompt. The second value is the start of a chat's reply.
        """
        if not self._longest:
            return [], len(tokens)
        wanted, group = np.array(tokens, np.int64), self._group(len(tokens))
        branch = max(
            (shared_length(one.tokens, wanted) for one in self._store.entries if one.group == group), default=0
        )
        system, reply = (
            (self._chats.system_end(tokens), self._chats.reply_start(tokens)) if self._chats else (0, len(tokens))
        )
        return [mark for mark in (branch, system) if mark >= found + LEAST_GAIN], reply

    def keep(self, tokens: Sequence[int], sequence: CachedSequence, final_length: int = 0) -> None:
        """Remember that the sequence begins with these tokens. It stays the caller's to release."""
        kept = np.array(tokens[: sequence.reach(min(len(tokens), self._longest))], np.int64)
        if not len(kept):
            return
        with self._pool.lock:
            # This thread may be inside already: the garbage collector can end a dropped stream at any line.
            if not self._store.busy.locked():
                with self._store.busy:
                    self._add(_Entry(self._group(final_length), kept, sequence.fork(len(kept))))
                    if self._store.disk:
                        self._store.disk.save(kept, sequence, self._group(final_length))

    def _add(self, new: _Entry) -> None:
        entries: list[_Entry] = []
        dropped: list[_Entry] = []
        for entry in self._store.entries:
            if entry.group != new.group:
                entries.append(entry)
                continue
            shared = shared_length(entry.tokens, new.tokens)
            if _supersedes(entry, new, shared):
                dropped.append(new)
                new = entry
            else:
                (dropped if _supersedes(new, entry, shared) else entries).append(entry)
        latest = [new] if self._counts_tokens else [*_window_of_prompt(new, entries), new]
        entries = [entry for entry in entries if entry is not latest[0]] + latest
        while len(entries) > _MOST_ENTRIES or (len(entries) > len(latest) and not self._fit(entries)):
            dropped.append(entries.pop(0))
        self._store.entries = entries
        for entry in dropped:
            entry.sequence.release()

    def _fit(self, entries: list[_Entry]) -> bool:
        sequences, most_pages = [entry.sequence for entry in entries], self._store.most_pages
        pages = {(one.pool, page) for one in sequences for page in one.block_table}
        window_pages = {(one.pool, page) for one in sequences for page in one.window_pages}
        tracked = (one.snapshots for one in sequences if isinstance(one, TrackedSequence))
        snapshots = [one for own in tracked if own for one in own.by_length.values()]
        states, logs = {one.state for one in snapshots}, {one.log for one in snapshots if one.log}
        state_bytes = self._engine.states.bytes_of(len(states), len(logs)) if self._engine.states else 0
        most_bytes = most_pages * self._pool.page_bytes
        if self._counts_tokens:  # Short prompts have few tokens and large states, so those need a limit of their own.
            return len(pages) <= most_pages and state_bytes <= max(most_bytes, _DEFAULT_BYTES)
        return self._pool.bytes_of(len(pages), len(window_pages)) + state_bytes <= most_bytes

    def resize(self, most_pages: int) -> None:
        """Change the budget, from the next `keep` on."""
        self._store.most_pages = most_pages

    def drop_oldest(self) -> bool:
        """Forget the least recently used sequence, and tell whether there was one."""
        with self._pool.lock:
            disk = self._store.disk
            if disk and disk.release_written(wait=not self._store.entries):
                return True
            if not self._store.entries:
                return False
            self._store.entries.pop(0).sequence.release()
            return True

    def clear(self) -> None:
        """Forget all that is in memory, once what is on its way to the disk has arrived."""
        with self._pool.lock:
            while self.drop_oldest():
                pass
        if self._store.disk and self._pool.is_closed:
            self._store.disk.close()
