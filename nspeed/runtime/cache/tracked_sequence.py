"""A sequence that needs more than its keys and values: recurrent states, an attention mask or an encoded source."""

from collections.abc import Sequence

from nspeed import _native
from nspeed.runtime.attention_mask import AttentionMask, Marks
from nspeed.runtime.cache.kv_cache import CachedSequence, PagePool
from nspeed.runtime.cache.recurrent_state import Snapshots, StatePool


class TrackedSequence(CachedSequence):
    """Its marks and snapshots are immutable, so forks can share them. Whoever made the source releases it."""

    def __init__(
        self,
        pool: PagePool[_native.Program],
        states: StatePool | None,
        attention_mask: AttentionMask | None,
        source: CachedSequence | None,
    ) -> None:
        super().__init__(pool)
        self._states, self._attention_mask, self._source = states, attention_mask, source
        self._marks: Marks = ()
        self.snapshots = Snapshots()

    @property
    def position(self) -> int:
        return max(0, self.length - self._attention_mask.leading(self._marks)) if self._attention_mask else self.length

    def reach(self, length: int) -> int:
        if self._states:
            length = self.snapshots.latest(length)
        if self._attention_mask:
            length = self._attention_mask.reach(self._marks, length)
        return super().reach(length)

    def truncate(self, length: int) -> None:
        with self.pool.lock:
            super().truncate(length)
            self.snapshots = self.snapshots.up_to(self.length)

    def free_states(self, tokens: int, logits: int) -> list[int]:
        """Give up the states that the next step outdates, for it to reuse. Returns where it saves new ones."""
        if not self._states:
            return []
        self.snapshots, lengths = self.snapshots.around_step(self._states.spacing, self.length, tokens, logits)
        return lengths

    def complete(self, request: _native.Request, ids: Sequence[int], logits: int) -> None:
        """Add the source, the mask and the states to a request. The new marks and states count once `length` grows."""
        past = self.length
        if self._source:
            request.set_source(self._source.block_table, self._source.length)
        if self._attention_mask:
            self._marks = (*(mark for mark in self._marks if mark[0] < past), *self._attention_mask.marks(ids, past))
            self._attention_mask.apply(request, self._marks, range(past, past + len(ids)))
        if self._states:
            new = {seen: self._states.take() for seen in self.free_states(len(ids), logits)}
            self.snapshots = Snapshots({**self.snapshots.states, **new}, self.snapshots.bookmark)
            saves = [(seen - past, state.index) for seen, state in new.items()]
            request.set_states(self.snapshots.states[past].index if past else -1, saves)
