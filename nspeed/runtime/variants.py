"""Further decoders, for prompts with images or sounds: with an adapter, or with layers that attend to those.

Each has its own pages, since its keys and values are of no use to another. All share the weights and the threads.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from nspeed import _native, ir
from nspeed.formats.source import Floats
from nspeed.runtime.encoder import plan_both
from nspeed.runtime.graph import compile_plan
from nspeed.runtime.kv_cache import CachedSequence, PagePool
from nspeed.runtime.lowering import NativeWeights, lower, step_label
from nspeed.runtime.plan import Plan

_STORED_AT_ONCE = 512


class Look(NamedTuple):
    """What the tokens of a feed attend to: the first `length` rows of a source."""

    source: CachedSequence
    length: int
    reached: bool  # Whether they come from the first placeholder on.

    def describe(self, request: _native.Request, tokens: int) -> None:
        request.set_source(self.source.pages, self.length)
        request.set_axes([[int(self.reached)] * tokens])


class Variant:
    def __init__(
        self,
        entry: ir.Entry,
        shapes: ir.Shapes,
        operand: Callable[[str], Hashable],
        weights: NativeWeights,
        beside: PagePool,
    ) -> None:
        def pool(plan: Plan, before: PagePool) -> PagePool:
            return PagePool(lower(plan, weights, _native.Program(before.program, plan.buffer_widths)), before)

        self.sources: PagePool | None = None
        self._width = next((node.attrs["width"] for node in entry.nodes if node.op == "source"), 0)
        if self._width:
            # Its encoder only turns given rows into the keys and values of each cross-attention.
            given = ir.Entry((ir.Node("features", attrs={"width": self._width}),), {ir.STATES: 0})
            storing, plan = plan_both(ir.Graph({ir.ENCODER: given, ir.DECODER: entry}, 1), shapes, operand)
            self.sources = pool(storing, beside)
        else:
            plan = compile_plan(entry, ir.LOGITS, shapes, operand)
        self.pages = pool(plan, self.sources or beside)
        self.labels = [step_label(step) for step in plan.steps]

    def store(self, source: CachedSequence, rows: Floats) -> None:
        """Append rows to a sequence in `sources`."""
        for start in range(0, len(rows), _STORED_AT_ONCE):
            part = np.ascontiguousarray(rows[start : start + _STORED_AT_ONCE])
            with source.pool.lock:
                source.make_room(len(part))
                end = source.length + len(part)
                request = _native.Request([0] * len(part), source.length, end, 0, source.pages, part)
                source.pool.program.run([request], np.empty((0, self._width), np.float32), False)
                source.length = end

    def close(self) -> None:
        self.pages.close()
        if self.sources:
            self.sources.close()
