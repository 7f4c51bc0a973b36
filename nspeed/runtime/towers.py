"""The entries that turn the features of an image or a sound into rows. They run on the decoder's threads."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from nspeed import _native, ir
from nspeed.errors import ModelFileError
from nspeed.formats.source import Floats
from nspeed.runtime.graph import compile_plan
from nspeed.runtime.kv_cache import CachedSequence, PagePool
from nspeed.runtime.lowering import NativeWeights, lower, step_label
from nspeed.runtime.plan import Plan

# Not an entry of the file: the decoder's token table alone, for the text that shares a step with given rows.
TOKEN_TABLE = "token table"


class Tower:
    def __init__(self, name: str, plan: Plan, weights: NativeWeights, beside: PagePool) -> None:
        self.pages = PagePool(lower(plan, weights, _native.Program(beside.program, plan.buffer_widths)), beside)
        self.labels = [f"{name} {step_label(step)}" for step in plan.steps]
        self._name, self._width = name, plan.buffer_widths[0]
        self._causal = all(node.attrs.get("causal", True) for node in plan.nodes)
        # A convolution saves its state, though nothing goes on from there.
        self._state = self.pages.program.add_state() if self.pages.program.state_bytes else None

    def run(self, ids: Sequence[int], features: Floats | None, timed: bool) -> tuple[Floats, list[float]]:
        """A row for each token, and the seconds of each step. The caller holds the pages' lock."""
        count, sequence = len(ids), CachedSequence(self.pages)
        rows = np.empty((count, self._width), np.float32)
        try:
            sequence.make_room(count)
            request = _native.Request(list(ids), 0, count, count, sequence.pages, features)
            if not self._causal:
                request.set_sights([0] * count, [count] * count)
            if self._state is not None:
                request.set_states(-1, [(count, self._state)])
            return rows, self.pages.program.run([request], rows, timed)
        except ValueError as error:
            raise ModelFileError(
                f"The model's entry {self._name!r} does not fit its settings: {error}. Convert the checkpoint again."
            ) from None
        finally:
            sequence.release()


def plan_towers(graph: ir.Graph, shapes: ir.Shapes, operand: Callable[[str], Hashable]) -> dict[str, Plan]:
    entries = {name: entry for name, entry in graph.entries.items() if ir.ROWS in entry.outputs}
    nodes = graph.entries[ir.DECODER].nodes
    lookups = [node for node in nodes if node.op == "embed" and nodes[node.inputs[0]].op == "tokens"]
    if entries and lookups:
        table = ir.Node("embed", (0,), lookups[0].weights, lookups[0].attrs)
        entries[TOKEN_TABLE] = ir.Entry((ir.Node("tokens"), table), {ir.ROWS: 1})
    return {name: compile_plan(entry, ir.ROWS, shapes, operand) for name, entry in entries.items()}
