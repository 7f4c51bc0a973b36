"""The model runner: it runs one entry of a graph on a ragged batch of sequences, in one native call.

A decoder, an encoder, a tower and a subgraph of calibration all run this way. Each has a runner with pages of its own,
since its keys and values are of no use to another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nspeed import _native, ir
from nspeed.errors import OutOfMemoryError
from nspeed.formats.source import Floats
from nspeed.formats.weights.lookup_tables import LazyTable
from nspeed.runtime.attention_mask import attention_mask_of
from nspeed.runtime.cache.demand import Demand
from nspeed.runtime.cache.kv_cache import CachedSequence, PagePool, pages_for
from nspeed.runtime.cache.recurrent_state import StatePool
from nspeed.runtime.cache.tracked_sequence import TrackedSequence
from nspeed.runtime.graph import Plan
from nspeed.runtime.memory import MemoryGuard, free_memory
from nspeed.utils.files import size_text

MAX_STEP_TOKENS = 65536
# A tower's step that needs more than this is checked against the free memory, and gives its buffers back.
_SMALL_STEP_BYTES = 16 << 20


class CrossAttentionContext(NamedTuple):
    """What the tokens of an input cross-attend to: the first `length` rows of a source."""

    source: CachedSequence
    length: int
    reached: bool  # Whether the tokens come at or after the first image's placeholder.


@dataclass(frozen=True)
class SequenceInput:
    """A sequence's part of a step."""

    sequence: CachedSequence
    token_ids: Sequence[int]
    logits: int = 1  # How many of the last tokens' output rows are wanted.
    remaining: int = 0  # Prompt tokens that are still to come. RoPE that depends on the length counts them in.
    embeddings: Floats | None = None  # A row for each token, to use in place of the token table's.
    cross_attention: CrossAttentionContext | None = None  # For a modality decoder that attends to images.
    coordinates: NDArray[np.integer] | None = None  # [axes, tokens], for M-RoPE. Otherwise each is the position.
    extras: Floats | None = None  # A further row for each token, as for DeepStack.
    spans: Sequence[tuple[int, int]] = ()  # Runs of positions that may attend both ways. No step can end inside one.
    token_types: Sequence[int] | None = None  # For a model that has them. Otherwise each is 0.
    pool_start: int = 0  # The first token that is pooled.
    guesses: int = 0  # How many of the last tokens are a draft, which the step may leave out. Each has an output row.

    def without_last(self, count: int) -> "SequenceInput":
        """With so many fewer of its guesses."""
        if not count:
            return self
        places = None if self.coordinates is None else self.coordinates[:, :-count]
        fewer = replace(self, logits=self.logits - count, guesses=self.guesses - count)
        return replace(fewer, token_ids=self.token_ids[:-count], coordinates=places)


class Runner:
    def __init__(
        self,
        plan: Plan,
        program: _native.Program,
        beside: "Runner | None" = None,
        *,
        name: str = "",
        mask_nodes: Sequence[ir.Node] | None = None,
    ) -> None:
        """`beside` is a runner whose threads the program shares, and `name` starts the labels in a profile.

        `mask_nodes` is the whole graph, if the plan has only a part of it.
        """
        self.plan, self.name = plan, name
        self.width = plan.buffer_widths[0]  # Of an output row.
        self.pages: PagePool[_native.Program] = PagePool(program, beside.pages if beside else None)
        self.states = StatePool(self.pages) if program.state_bytes else None
        self.attention_mask = attention_mask_of(plan.nodes, mask_nodes)
        self.guard: MemoryGuard | None = None
        self.lazy_tables: list[LazyTable] = []
        self._has_token_types = bool(ir.find(plan.nodes, "token_types"))

    def new_sequence(self, source: CachedSequence | None = None) -> CachedSequence:
        """`source` is the encoded sequence that it cross-attends to."""
        if self.states or self.attention_mask or source:
            return TrackedSequence(self.pages, self.states, self.attention_mask, source)
        return CachedSequence(self.pages)

    def run(
        self,
        inputs: Sequence[SequenceInput],
        out: Floats | None = None,
        hidden: Floats | None = None,
        profile: dict[str, float] | None = None,
    ) -> Floats:
        """Append each input's tokens to its sequence, and return the wanted output rows in order.

        It adds the seconds of each kind of fused op to `profile`. It raises ValueError for an input of the wrong kind.
        """
        with self.pages.lock:
            program = self.pages.program
            if self.guard:
                self._check_memory(self.guard, inputs)
            for table in self.lazy_tables:
                table.load_rows(token for one in inputs for token in one.token_ids)
            requests = [self._request(one) for one in inputs]
            if out is None:
                out = np.empty((sum(one.logits for one in inputs), self.width), np.float32)
            seconds = program.run(requests, out, profile is not None, hidden)
            for one in inputs:
                one.sequence.length += len(one.token_ids)
            if profile is not None:
                # The last native op only hands out hidden states, and is not in the plan.
                for fused_op, spent in zip(self.plan.labels, seconds, strict=False):
                    label = f"{self.name} {fused_op}".lstrip()
                    profile[label] = profile.get(label, 0.0) + spent
        return out

    def run_whole(
        self,
        batch: Sequence[tuple[Sequence[int], Floats | None]],
        out: Floats | None = None,
        profile: dict[str, float] | None = None,
        coordinates: Sequence[NDArray[np.integer] | None] | None = None,
    ) -> Floats:
        """Run each pair of ids and features as a sequence that is not kept, and return a row for every token."""
        inputs = [
            SequenceInput(self.new_sequence(), ids, len(ids), embeddings=features, coordinates=places)
            for (ids, features), places in zip(batch, coordinates or [None] * len(batch), strict=True)
        ]
        try:
            return self.run(inputs, out, profile=profile)
        finally:
            for one in inputs:
                one.sequence.release()

    def _check_memory(self, guard: MemoryGuard, inputs: Sequence[SequenceInput]) -> None:
        tokens = context = pages = window_pages = states = logs = 0
        for one in inputs:
            # A prompt that cannot fit fails at its first chunk. A sliding window frees its pages on the way.
            count = len(one.token_ids)
            pages += one.sequence.pages_to_take(count + one.remaining)
            window_pages += one.sequence.pages_to_take(count)
            tokens, context = tokens + count, context + one.sequence.length + count + one.remaining
            if isinstance(one.sequence, TrackedSequence):
                own_states, own_logs = one.sequence.free_states(count, one.logits)
                states, logs = states + own_states, logs + own_logs
        if states or logs or self.pages.bytes_to_make(pages, window_pages) or tokens > guard.widest_step:
            demand = Demand(self.pages, self.states, pages, window_pages, states, logs)
            guard.check_step(demand, tokens, context, len(inputs))

    def _request(self, one: SequenceInput) -> _native.Request:
        sequence, ids = one.sequence, one.token_ids
        self._make_room(sequence, len(ids))
        past, final_length = sequence.length, sequence.length + len(ids) + one.remaining
        request = _native.Request(
            ids, past, final_length, one.logits, sequence.block_table, one.embeddings, sequence.window_block_table
        )
        if isinstance(sequence, TrackedSequence):
            sequence.complete(request, ids, one.logits)
        if one.coordinates is not None:
            request.set_coordinates(one.coordinates.tolist())
        if one.extras is not None:
            request.set_extras(one.extras)
        if one.spans:
            request.set_spans(one.spans)
        if self._has_token_types:
            request.set_axes([one.token_types or [0] * len(ids)])
        if one.pool_start:
            request.set_pool_start(one.pool_start)
        if context := one.cross_attention:
            request.set_source(context.source.block_table, context.length)
            request.set_axes([[int(context.reached)] * len(ids)])
        return request

    def _make_room(self, sequence: CachedSequence, tokens: int) -> None:
        """The system may refuse a page that the guard allowed. Then too, the prefix cache gives way first."""
        while True:
            try:
                return sequence.make_room(tokens)
            except MemoryError:
                if not (self.guard and self.guard.reclaim()):
                    raise


class Tower(Runner):
    """It takes a whole image or sound in one step, and runs seldom, so it does not keep large buffers."""

    def run(
        self,
        inputs: Sequence[SequenceInput],
        out: Floats | None = None,
        hidden: Floats | None = None,
        profile: dict[str, float] | None = None,
    ) -> Floats:
        rows = sum(len(one.token_ids) for one in inputs)
        pages = max(0, sum(pages_for(len(one.token_ids)) for one in inputs) - self.pages.spare_pages)
        nbytes = 4 * rows * sum(self.plan.buffer_widths) + pages * self.pages.page_bytes
        if nbytes <= _SMALL_STEP_BYTES:
            return super().run(inputs, out, hidden, profile)
        with self.pages.lock:
            program = self.pages.program
            if (room := free_memory()) and nbytes > room.nbytes:
                raise OutOfMemoryError(
                    f"An image or sound of {rows:,} patches is too large for memory: it needs {size_text(nbytes)}, "
                    f"and {room}. Use a smaller image_size, or a shorter sound."
                )
            try:
                return super().run(inputs, out, hidden, profile)
            finally:
                program.free_buffers()
