"""A sequence that needs more than its keys and values: recurrent states, an attention mask or an encoded source."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from nspeed import _native
from nspeed.errors import InputError
from nspeed.runtime.attention_mask import AttentionMask, Marks
from nspeed.runtime.cache.kv_cache import CachedSequence, PagePool
from nspeed.runtime.cache.recurrent_state import Snapshot, Snapshots, StatePool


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
        self._attention_mask, self._source = attention_mask, source
        self._marks: Marks = ()
        self.snapshots = Snapshots(states) if states else None

    @property
    def position(self) -> int:
        return max(0, self.length - self._attention_mask.leading(self._marks)) if self._attention_mask else self.length

    @property
    def lasting_length(self) -> int:
        if not self.snapshots:
            return super().lasting_length
        return max((seen + one.logged for seen, one in self.snapshots.checkpoints(self.length).items()), default=0)

    def reach(self, length: int) -> int:
        if self.snapshots:
            length = self.snapshots.latest(length)
        if self._attention_mask:
            length = self._attention_mask.reach(self._marks, length)
        return super().reach(length)

    def truncate(self, length: int) -> None:
        with self.pool.lock:
            super().truncate(length)
            self.snapshots = self.snapshots and self.snapshots.up_to(self.length)

    def freeze(self) -> None:
        for snapshot in self.snapshots.by_length.values() if self.snapshots else ():
            snapshot.state.is_frozen = True

    def mark(self, positions: Iterable[int], last: int, length: int) -> None:
        self.snapshots = self.snapshots and self.snapshots.marked(positions, last, self.length, length)

    def free_states(self, tokens: int, logits: int) -> tuple[int, int]:
        """Give up the states that the next step outdates, for it to reuse. Returns its new states and logs."""
        if not self.snapshots:
            return 0, 0
        self.snapshots, saves, in_place = self.snapshots.plan(self.length, tokens, logits)
        return len(saves) - in_place, int(saves[-1] < self.length + tokens)

    def complete(self, request: _native.Request, ids: Sequence[int], logits: int) -> None:
        """Add the source, the mask and the states to a request. The new marks and states count once `length` grows."""
        past = self.length
        if self._source:
            request.set_source(self._source.block_table, self._source.length)
        if self._attention_mask:
            self._marks = (*(mark for mark in self._marks if mark[0] < past), *self._attention_mask.marks(ids, past))
            self._attention_mask.apply(request, self._marks, range(past, past + len(ids)))
        if self.snapshots:
            self.snapshots, saves, in_place = self.snapshots.plan(past, len(ids), logits)
            self.snapshots = self._add_states(request, self.snapshots, saves, in_place, past + len(ids))

    def _add_states(
        self, request: _native.Request, kept: Snapshots, saves: list[int], in_place: bool, end: int
    ) -> Snapshots:
        past, start = self.length, max(kept.by_length, default=0)
        first = kept.by_length.get(start)
        if start + (first.logged if first else 0) != past:
            raise InputError("This sequence's last step was interrupted. Truncate it, and run the rest again.")
        states = [first.state] if first and in_place else []
        states += (kept.pool.take() for _ in saves[len(states) :])
        new = {seen: Snapshot(state) for seen, state in zip(saves, states, strict=True)}
        slots = [(seen - past, one.state.index) for seen, one in new.items()]
        if saves[-1] < end:
            log = kept.pool.take(log=True)
            new[saves[-1]] = Snapshot(states[-1], log, end - saves[-1])
            slots.append((end - past, log.index))
        replay = first.log.index if first and first.log else -1
        request.set_states(first.state.index if first else -1, replay, past - start, slots)
        return replace(kept, by_length={**kept.by_length, **new})
