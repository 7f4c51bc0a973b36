"""The states of recurrent layers: which positions of a sequence have one.

A state cannot be run backwards, and is far larger than a token's keys and values. So a step changes the newest in
place, a sequence keeps a few older ones as *checkpoints*, and one that is cut back resumes from the latest that is
left. Checkpoints are at a regular spacing, and at *marks*, where a later prompt is likely to branch off.

A step's last few tokens may be in doubt, as a draft's are. They then go into a *log* of the layers' inputs and not into
the state. The next step replays the recurrence alone for those that stayed, which gives the same bits.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from nspeed import _native
from nspeed.errors import Error
from nspeed.runtime.cache.kv_cache import PAGE_TOKENS, PagePool

LOG_TOKENS = _native.LOG_TOKENS
_WIDEST_SPACING = 4096
_MOST_SPACED = 8  # With more, a long context's checkpoints would take gigabytes.
_WORKING_STATES = 2  # Those before and after a step that cannot work in place.
_WORKING_LOGS = 3  # That of the last mark, and those that a speculative step reads and writes.
_MOST_MARKS = 3  # Enough for the end of a system prompt, the last reply, and one between.
_TOKENS_PER_MARK = 128
LEAST_GAIN = 32  # A checkpoint that saves fewer tokens is not worth its memory.


class Slot:
    """A native state or log, which is free for reuse as soon as no sequence refers to it."""

    def __init__(self, index: int, free: list[int]) -> None:
        self.index, self._free = index, free
        self.is_frozen = False  # Set for good once anything else may need it as it is.

    def __del__(self) -> None:
        self._free.append(self.index)


class StatePool:
    def __init__(self, pages: PagePool[_native.Program]) -> None:
        self._pages = pages
        self._bytes = {False: pages.program.state_bytes, True: pages.program.log_bytes}  # By whether it is a log.
        self._made = {False: 0, True: 0}
        self._free: dict[bool, list[int]] = {False: [], True: []}
        self.in_place = True
        # At this spacing, the checkpoints take no more memory than the pages between them.
        self.spacing = min(PAGE_TOKENS * -(-self._bytes[False] // pages.page_bytes), _WIDEST_SPACING)

    def spacing_at(self, length: int) -> int:
        """The spacing doubles as a sequence grows, so that every other checkpoint stays."""
        return self.spacing << (length // self.spacing // (_MOST_SPACED + 1)).bit_length()

    def _most_states(self, tokens: int) -> int:
        return _WORKING_STATES + _most_marks(tokens) + min(_MOST_SPACED, tokens // self.spacing)

    @property
    def states_in_use(self) -> int:
        return self._made[False] - self.spare_states

    @property
    def spare_states(self) -> int:
        return len(self._free[False])

    @property
    def bytes_in_use(self) -> int:
        return self.bytes_made - self.bytes_of(self.spare_states, len(self._free[True]))

    @property
    def bytes_made(self) -> int:
        return self.bytes_of(self._made[False], self._made[True])

    def bytes_of(self, states: int, logs: int) -> int:
        return states * self._bytes[False] + logs * self._bytes[True]

    def bytes_for(self, tokens: int) -> int:
        """The most that the states and logs of a sequence of this length take."""
        return self.bytes_of(self._most_states(tokens), _WORKING_LOGS)

    def pages_for_step(self, tokens: int) -> float:
        """The most that a step of this many tokens adds to that, in pages of the KV cache."""
        return self.bytes_of(min(tokens, self._most_states(tokens)), tokens > 1) / self._pages.page_bytes

    def bytes_to_make(self, states: int, logs: int) -> int:
        """The new memory that taking these needs."""
        return self.bytes_of(max(0, states - self.spare_states), max(0, logs - len(self._free[True])))

    def remove_spare(self, states: int, logs: int) -> None:
        """Give the free ones back to the system, but for so many. The caller holds the pages' lock."""
        for log, kept in ((False, states), (True, logs)):
            while len(self._free[log]) > kept:
                self._pages.program.remove_state(self._free[log].pop())
                self._made[log] -= 1

    def take(self, *, log: bool = False) -> Slot:
        """The caller holds the pages' lock."""
        free = self._free[log]
        if not free:
            free.append(self._pages.program.add_state(log))
            self._made[log] += 1
        return Slot(free.pop(), free)

    def follows(self, state: Slot, length: int) -> bool:
        """Only the native side knows, since Ctrl-C can land between a step and whatever would record it here."""
        try:
            return self._pages.program.state_length(state.index) == length
        except Error:  # The model is closed, and its sequences must still be released.
            return False


def _most_marks(tokens: int) -> int:
    return min(_MOST_MARKS, 1 + tokens // _TOKENS_PER_MARK)


class Snapshot(NamedTuple):
    state: Slot
    log: Slot | None = None
    logged: int = 0  # How many tokens after the state the log has.

    def with_logged(self, most: int) -> Snapshot:
        return self._replace(logged=min(most, self.logged)) if most else Snapshot(self.state)


class StepPlan(NamedTuple):
    kept: Snapshots  # What outlasts the step, and the snapshot that it starts from.
    saves: list[int]  # The lengths after which it saves a state. The tokens after the last go into a log.
    in_place: bool  # Whether the first of these overwrites the state that it starts from.


@dataclass(frozen=True)
class Snapshots:
    """A sequence's snapshots, by the number of tokens that each state has seen, in that order."""

    pool: StatePool
    by_length: Mapping[int, Snapshot] = field(default_factory=dict)
    marks: tuple[int, ...] = ()  # In order. They may lie ahead of the sequence.

    def up_to(self, length: int) -> Snapshots:
        left = {
            seen: one.with_logged(length - seen)
            for seen, one in self.by_length.items()
            if seen <= length and self.pool.follows(one.state, seen)
        }
        return Snapshots(self.pool, left, self.marks)

    def latest(self, length: int) -> int:
        """The greatest length, up to this one, from which the sequence can resume."""
        return max((seen + one.logged for seen, one in self.up_to(length).by_length.items()), default=0)

    def checkpoints(self, length: int) -> dict[int, Snapshot]:
        """Those that the next steps leave as they are."""
        own, spacing = self.up_to(length).by_length, self.pool.spacing_at(length)
        return {seen: own[seen] for seen, stop in pairwise([*own, length + 1]) if self._is_wanted(seen, stop, spacing)}

    def _is_wanted(self, seen: int, stop: int, spacing: int) -> bool:
        """Whether a snapshot, whose successor is at `stop`, is the last before a mark or a multiple of the spacing."""
        return -seen % spacing < stop - seen or any(seen <= mark < stop for mark in self.marks)

    def marked(self, positions: Iterable[int], last: int, past: int, length: int) -> Snapshots:
        """With further marks up to `last`, for a sequence that grows from `past` to `length` tokens.

        Where there are too many, that one goes which saves the least beside the one before it.
        """
        marks = sorted(mark for mark in {*positions, *(old for old in self.marks if old <= past)} if 0 < mark < last)
        while marks:
            gain, mark = min((mark - before, mark) for before, mark in pairwise([0, *marks]))
            if gain >= LEAST_GAIN and len(marks) < _most_marks(length):
                break
            marks.remove(mark)
        return replace(self, marks=(*marks, last))

    def plan(self, past: int, tokens: int, logits: int) -> StepPlan:
        end, spacing, last_mark = past + tokens, self.pool.spacing_at(past + tokens), max(self.marks, default=0)
        # A step that wants a few logits may be speculative decoding, which can cut the sequence after any of them.
        sure = end + 1 - logits if 1 < logits <= LOG_TOKENS + 1 else end
        if logits and max(past + 1, end - LOG_TOKENS) <= last_mark:
            sure = min(sure, last_mark)
        inside = (mark for mark in self.marks if past < mark < sure)
        saves = sorted({sure, *inside, *range(past - past % spacing + spacing, sure, spacing)})
        earlier = self.up_to(past).by_length
        start = max(earlier, default=0)
        kept = {
            seen: earlier[seen] if seen <= last_mark < stop else earlier[seen].with_logged(0)
            for seen, stop in pairwise([*earlier, saves[0]])
            if self._is_wanted(seen, stop, spacing)
        }
        in_place = self.pool.in_place and start > 0 and start not in kept and not earlier[start].state.is_frozen
        if start:
            kept[start] = earlier[start]
        return StepPlan(Snapshots(self.pool, kept, self.marks), saves, in_place)
