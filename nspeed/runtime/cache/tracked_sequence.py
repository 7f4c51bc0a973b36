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

    def complete(self, request: _native.Request, ids: Sequence[int], logits: int) -> None:
        """Add the source, the mask and the states to a request. The new marks and states count once `length` grows."""
        past = self.length
        if self._source:
            request.set_source(self._source.block_table, self._source.length)
        if self._attention_mask:
            self._marks = (*(mark for mark in self._marks if mark[0] < past), *self._attention_mask.marks(ids, past))
            self._attention_mask.apply(request, self._marks, range(past, past + len(ids)))
        if self._states:
            self.snapshots = self.snapshots.up_to(past).after(self._states, past, len(ids), logits)
            states = self.snapshots.states
            saves = [(seen - past, states[seen].index) for seen in sorted(states) if seen > past]
            request.set_states(states[past].index if past else -1, saves)
