"""The states of recurrent layers: which positions of a sequence have one.

A state cannot be run backwards, and is far larger than a token's keys and values. So a sequence keeps a few, and one
that is cut back resumes from the latest that is left. A step writes new states and never changes old ones, so forks
share them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from nspeed import _native
from nspeed.runtime.cache.kv_cache import PAGE_TOKENS, PagePool

# A step that wants at most this many logits may be speculative decoding, which can cut the sequence after any of them.
_MOST_DRAFT_TOKENS = 8
_WIDEST_SPACING = 4096
_WORKING_STATES = 3  # Those before and after a step, and the bookmark.


class State:
    """A native state, which is free for reuse as soon as no sequence refers to it."""

    def __init__(self, index: int, free: list[int]) -> None:
        self.index, self._free = index, free

    def __del__(self) -> None:
        self._free.append(self.index)


class StatePool:
    def __init__(self, pages: PagePool[_native.Program]) -> None:
        self._pages = pages
        self._made = 0
        self._free: list[int] = []
        # At this spacing, the states that are kept for good take no more memory than the pages between them.
        program = pages.program
        self.spacing = min(PAGE_TOKENS * -(-program.state_bytes // max(1, program.page_bytes)), _WIDEST_SPACING)
        self._pages_each = program.state_bytes / pages.page_bytes

    @property
    def states_in_use(self) -> int:
        return self._made - len(self._free)

    @property
    def spare_states(self) -> int:
        return len(self._free)

    @property
    def pages_in_use(self) -> float:
        """The memory of the states in use, in pages of the KV cache."""
        return self.states_in_use * self._pages_each

    def pages_for(self, tokens: int) -> float:
        """The most that the states of a sequence of this length take without speculation, in pages."""
        return (_WORKING_STATES + tokens // self.spacing) * self._pages_each

    def pages_for_step(self, tokens: int) -> float:
        """The most that a step of this many tokens adds to that."""
        return min(tokens, _WORKING_STATES + tokens // self.spacing) * self._pages_each

    def take(self) -> State:
        """The caller holds the pages' lock."""
        if not self._free:
            self._free.append(self._pages.program.add_state())
            self._made += 1
        return State(self._free.pop(), self._free)


@dataclass(frozen=True)
class Snapshots:
    """A sequence's states, by the number of tokens that each has seen."""

    states: Mapping[int, State] = field(default_factory=dict)
    bookmark: int = 0  # Before the last token of the latest prompt: the same prompt, or a longer one, resumes here.

    def latest(self, length: int) -> int:
        return max((seen for seen in self.states if seen <= length), default=0)

    def up_to(self, length: int) -> Snapshots:
        return Snapshots({seen: state for seen, state in self.states.items() if seen <= length}, self.bookmark)

    def around_step(self, spacing: int, past: int, tokens: int, logits: int) -> tuple[Snapshots, list[int]]:
        """Those that outlast a step, and the lengths at which it saves more. The one at `past` stays, to undo it."""
        end = past + tokens
        bookmark = end - 1 if logits == 1 and tokens > 1 else self.bookmark
        new = {end, *range(past - past % spacing + spacing, end, spacing)}
        if logits == 1 and tokens > 1:
            new.add(bookmark)
        elif logits <= _MOST_DRAFT_TOKENS:
            new.update(range(end + 1 - logits, end))
        earlier = self.up_to(past).states
        kept = {seen: state for seen, state in earlier.items() if seen in (past, bookmark) or seen % spacing == 0}
        return Snapshots(kept, bookmark), sorted(new)
