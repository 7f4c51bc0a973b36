"""The prompt cache on disk, from which a long prefix comes back after a restart.

A sequence is stored in blocks of tokens. A block's files are named by a hash of the model, the user and all tokens up
to its end, so prompts that begin alike share files, and a chat's next turn writes only what is new. Its pages, those of
the layers with a sliding window, and a recurrent state each have a file, since a prefix needs all of the first but
only the last of the others. A block is cut short where a state is inside it.
"""

import hashlib
import logging
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nspeed import __version__, _native
from nspeed.errors import Error, ModelFileError, OptionError
from nspeed.formats.gguf.reader import part_paths
from nspeed.formats.source import Bytes
from nspeed.runtime.cache.demand import Demand
from nspeed.runtime.cache.kv_cache import PAGE_TOKENS, CachedSequence, PagePool, pages_for
from nspeed.runtime.cache.prompt_folder import PromptFolder
from nspeed.runtime.cache.recurrent_state import Snapshot, Snapshots, StatePool
from nspeed.runtime.cache.tracked_sequence import TrackedSequence
from nspeed.utils.forks import after_fork
from nspeed.utils.platform.filesystem import file_state

_BLOCK_PAGES = 4
_BLOCK_TOKENS = _BLOCK_PAGES * PAGE_TOKENS
_SHORTEST = 2 * _BLOCK_TOKENS
_LONGEST_WAIT_S = 30  # For a disk that hangs.
_MOST_PENDING = 16  # Each holds on to its pages. What a slow disk misses is written when the prefix is next kept.

_log = logging.getLogger("nspeed")


class DiskOwner(Protocol):
    """What the disk cache needs of an engine."""

    pages: PagePool[Any]
    states: StatePool | None
    isa: str
    memory_dtype: str

    @property
    def against_disk_cache(self) -> str | None: ...
    def check_room(self, demand: Demand, context: int) -> None: ...
    def new_sequence(self) -> CachedSequence: ...


class _Part(NamedTuple):
    """What one file holds."""

    kind: str  # "pages", "window" or "state".
    stop: int  # The end of its block.

    @property
    def pages(self) -> range:
        return range((self.stop - 1) // _BLOCK_TOKENS * _BLOCK_PAGES, pages_for(self.stop))


def _block_ends(length: int, start: int = 0) -> list[int]:
    return [min(at + _BLOCK_TOKENS, length) for at in range(start, length, _BLOCK_TOKENS)]


def _text_of(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """The keys before the first image or sound, whose rows also depend on a tower, and so on other files."""
    return keys[: int(np.argmax(keys < 0))] if (keys < 0).any() else keys


def _namer(seed: bytes, tokens: NDArray[np.int64], stops: Iterable[int]) -> Callable[[_Part], str]:
    running, digests, start = hashlib.sha256(seed), {}, 0
    for stop in sorted(stops):
        running.update(tokens[start:stop].tobytes())
        digests[stop], start = running.hexdigest()[:32], stop
    return lambda part: f"{part.stop}-{digests[part.stop]}.{part.kind}"


def _snapshots(sequence: CachedSequence) -> Snapshots | None:
    return sequence.snapshots if isinstance(sequence, TrackedSequence) else None


def _pages(sequence: CachedSequence, part: _Part) -> list[int]:
    table = sequence.window_block_table if part.kind == "window" else sequence.block_table
    return table[part.pages.start : part.pages.stop]


def _memory(program: _native.Program, sequence: CachedSequence, part: _Part) -> list[Bytes]:
    if part.kind == "state" and (snapshots := _snapshots(sequence)):
        return [program.state_memory(snapshots.by_length[part.stop].state.index)]
    return [program.page_memory(page) for page in _pages(sequence, part)]


def _stamp(model: Path) -> list[tuple[int, ...]]:
    """A hash would have to read gigabytes."""
    return [file_state(path) for path in part_paths(model) if path.exists()]


def _work(tasks: "SimpleQueue[Callable[[], object] | None]") -> None:
    while task := tasks.get():
        task()
        del task  # An idle thread must not keep the model alive.


def _finish(tasks: "SimpleQueue[Callable[[], object] | None]", thread: threading.Thread) -> None:
    tasks.put(None)
    if thread is not threading.current_thread():
        thread.join()


class DiskCache:
    """Make it before the model is opened, and `attach` it afterwards.

    One thread writes. It takes none of the engine's locks, so it delays no step, and anything may wait for it.
    """

    def __init__(self, folder: PromptFolder, model: Path) -> None:
        self._folder, self._model, self._stamp = folder, model, _stamp(model)
        self._held: deque[tuple[CachedSequence, threading.Event]] = deque()  # Each with whether it is written.
        self._has_warned = False
        self._end: weakref.finalize[Any, Any] | None = None  # Of the thread that writes.

    def attach(self, engine: DiskOwner) -> None:
        if reason := engine.against_disk_cache:
            raise OptionError(f"{reason}, so its prompts cannot be kept on disk. Leave prompt_cache out.")
        if _stamp(self._model) != self._stamp:
            raise ModelFileError(f"{self._model} changed while it was being loaded. Load it again.")
        core = zlib.crc32(Path(_native.__file__).read_bytes())
        self._engine, self._identity = engine, (self._stamp, __version__, core, engine.isa, engine.memory_dtype)
        # Unlike an executor's, this queue may be filled from inside the garbage collector.
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        thread = threading.Thread(target=_work, args=(self._tasks,), name="nspeed-prompt-cache", daemon=True)
        thread.start()
        self._end = weakref.finalize(self, _finish, self._tasks, thread)  # It also runs as the program exits.
        after_fork(self._after_fork)

    def close(self) -> None:
        end, self._end = self._end, None
        if end:
            end()

    def _after_fork(self) -> None:
        """A child reads the cache, and leaves writing to its parent."""
        if self._end:
            self._end.detach()
        self._end, self._held = None, deque()

    def _seed(self, group: Hashable) -> bytes:
        return hashlib.sha256(repr((self._identity, group)).encode()).digest()

    def save(self, keys: NDArray[np.int64], sequence: CachedSequence, group: Hashable) -> None:
        """Have the sequence's first tokens written. The caller holds the pool's lock."""
        self.release_written()
        tokens = _text_of(keys)
        is_busy = len(self._held) >= _MOST_PENDING or not (self._end and self._end.alive)
        if is_busy or len(tokens) < _SHORTEST or sequence.pool is not self._engine.pages:
            return
        with suppress(Error):  # The model has been closed.
            program, held, written = self._engine.pages.program, sequence.fork(len(keys)), threading.Event()
            self._tasks.put(
                partial(self._write, program, tokens, held, self._parts_of(held, len(tokens)), group, written)
            )
            self._held.append((held, written))

    def _write(
        self,
        program: _native.Program,
        tokens: NDArray[np.int64],
        sequence: CachedSequence,
        parts: list[_Part],
        group: Hashable,
        written: threading.Event,
    ) -> None:
        try:
            name = _namer(self._seed(group), tokens, {part.stop for part in parts})
            self._folder.store({name(part): _memory(program, sequence, part) for part in parts})
        except (OSError, MemoryError, Error) as error:
            if not self._has_warned:
                _log.warning("Cannot write the prompt cache in %s: %s. Replies go on.", self._folder.path, error)
            self._has_warned = True
        finally:
            written.set()

    def _parts_of(self, sequence: CachedSequence, length: int) -> list[_Part]:
        snapshots = _snapshots(sequence)
        states = [
            seen
            for seen in (snapshots.checkpoints(sequence.length) if snapshots else ())
            if _SHORTEST <= seen <= length
        ]
        last = max(states, default=0) if snapshots else length
        parts = []
        for stop in sorted({*range(_BLOCK_TOKENS, last + 1, _BLOCK_TOKENS), *states}):
            parts.append(_Part("pages", stop))
            if sequence.pool.window and min(_pages(sequence, window := _Part("window", stop))) >= 0:
                parts.append(window)
            if stop in states:
                parts.append(_Part("state", stop))
        return parts

    def release_written(self, *, wait: bool = False) -> bool:
        """Let go of the sequences that are on disk, and tell if there were any. The caller holds the pool's lock."""
        count = len(self._held)
        while self._held and (self._held[0][1].is_set() or (wait and self._held[0][1].wait(_LONGEST_WAIT_S))):
            self._held.popleft()[0].release()
        return len(self._held) < count

    def longer_than(
        self, found: CachedSequence, keys: NDArray[np.int64], group: Hashable, make_room: Callable[[float], None]
    ) -> CachedSequence | None:
        """A new sequence with more of the first keys than `found` has, if there is one. `make_room` takes pages."""
        tokens, least = _text_of(keys), max(_SHORTEST, found.length + _BLOCK_TOKENS)
        if len(tokens) < least:
            return None
        names, ends = self._folder.names(), set(range(_BLOCK_TOKENS, len(tokens) + 1, _BLOCK_TOKENS))
        saved = {int(name.partition("-")[0]) for name in names if name.endswith(".state")}
        stops = sorted(stop for stop in (saved if self._engine.states else ends) if least <= stop <= len(tokens))
        name = _namer(self._seed(group), tokens, {*ends, *stops})
        shared = found.block_table[: found.length // _BLOCK_TOKENS * _BLOCK_PAGES]
        start = len(shared) * PAGE_TOKENS
        for stop in reversed(stops):
            if name(_Part("pages", stop)) not in names:
                continue
            first = found.first_needed(stop) // _BLOCK_PAGES * _BLOCK_TOKENS if found.pool.window else stop
            parts = [_Part("pages", end) for end in _block_ends(stop, start)]
            parts += [_Part("window", end) for end in _block_ends(stop, first)]
            parts += [_Part("state", stop)] if self._engine.states else []
            if not names.issuperset(map(name, parts)):
                continue
            sequence = self._engine.new_sequence()
            try:
                self._allocate(sequence, stop, shared, first, make_room)
                if not (unread := self._fill(sequence, parts, name)):
                    return sequence
            except BaseException as error:
                sequence.release()
                if isinstance(error, MemoryError):  # Running the prompt will say what is wrong.
                    return None
                raise
            sequence.release()
            # The files after a damaged one go too. If they were damaged as well, each would cost another restart.
            _log.info("A prompt in %s is damaged, and is dropped.", self._folder.path)
            for lost in map(name, unread):
                self._folder.remove(lost)
                names.discard(lost)
        return None

    def _allocate(
        self, sequence: CachedSequence, length: int, shared: list[int], first: int, make_room: Callable[[float], None]
    ) -> None:
        pool, states = self._engine.pages, self._engine.states
        pages = pages_for(length)
        demand = Demand(pool, states, pages - len(shared), pages - first // PAGE_TOKENS, states=1)
        with pool.lock:
            make_room(demand.nbytes / pool.page_bytes)
            self._engine.check_room(demand, length)
            sequence.allocate(length, shared, first // PAGE_TOKENS)
            if isinstance(sequence, TrackedSequence) and (empty := sequence.snapshots):
                sequence.snapshots = replace(empty, by_length={length: Snapshot(empty.pool.take())}, marks=(length,))

    def _fill(self, sequence: CachedSequence, parts: list[_Part], name: Callable[[_Part], str]) -> list[_Part]:
        """Returns the parts from the first that cannot be read."""
        program = self._engine.pages.program
        for index, part in enumerate(parts):
            if not self._folder.read(name(part), _memory(program, sequence, part)):
                return parts[index:]
        with sequence.pool.lock:
            for part in parts:
                if part.kind == "state" and (snapshots := _snapshots(sequence)):
                    program.adopt_state(snapshots.by_length[part.stop].state.index, part.stop)
                    continue
                for number, page in zip(part.pages, _pages(sequence, part), strict=True):
                    program.adopt_page(page, min(PAGE_TOKENS, part.stop - number * PAGE_TOKENS))
        return []
