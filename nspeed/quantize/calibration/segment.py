"""Runs a few nodes of a graph by themselves on the native kernels, with rows of floats for their inputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nspeed import _native, ir
from nspeed.formats.source import Floats
from nspeed.formats.weights import Loadable
from nspeed.runtime import hardware
from nspeed.runtime.graph import plan_nodes
from nspeed.runtime.kv_cache import PagePool
from nspeed.runtime.lowering import NativeWeights, lower
from nspeed.runtime.plan import Matmul
from nspeed.runtime.sights import Sights
from nspeed.runtime.states import StatePool
from nspeed.runtime.tracked_sequence import TrackedSequence


class Segment:
    """Computes the values `outputs` from those of `given` that they depend on, which are its `inputs`."""

    def __init__(
        self,
        nodes: Sequence[ir.Node],
        widths: Sequence[int],
        given: Iterable[int],
        outputs: Sequence[int],
        weights: Mapping[str, Loadable],
        threads: int,
    ) -> None:
        given = set(given)
        reached = sorted(ir.ancestors([ir.Node("") if at in given else node for at, node in enumerate(nodes)], outputs))
        self.inputs = [index for index in reached if index in given]
        self._outputs = _side_by_side(outputs, widths)
        own, own_widths = _cut_out(nodes, widths, reached, _side_by_side(self.inputs, widths), outputs)
        native = NativeWeights(weights)
        plan = plan_nodes(own, own_widths, len(own) - 1, lambda name: native.matrix(name).operand)
        # The planner takes the last products for the output head, which costs twice as much.
        steps = tuple(replace(step, is_head=False) if isinstance(step, Matmul) else step for step in plan.steps)
        program = _native.Program(hardware.chosen_isa(), threads, _native.CacheType["f32"], plan.buffer_widths)
        self._pages = PagePool(lower(replace(plan, steps=steps), native, program))
        self._states = StatePool(self._pages) if program.state_bytes else None
        self._sights = Sights.of(nodes)
        self._causal = all(node.attrs.get("causal", True) for node in own)
        self._width = own_widths[-1]

    def run(self, windows: Sequence[Sequence[int]], values: Mapping[int, Floats]) -> dict[int, Floats]:
        """Each value has the rows of all windows in turn."""
        out, start = np.empty((sum(map(len, windows)), self._width), np.float32), 0
        for window in windows:
            ids, rows = list(window), slice(start, start + len(window))
            features = np.concatenate([values[index][rows] for index in self.inputs], axis=1) if self.inputs else None
            sequence = TrackedSequence(self._pages, self._states, self._sights, None)
            sequence.make_room(len(ids))
            request = _native.Request(ids, 0, len(ids), len(ids), sequence.pages, features, sequence.window_pages)
            sequence.complete(request, ids, 0)
            if not self._causal:
                request.set_sights([0] * len(ids), [len(ids)] * len(ids))
            self._pages.program.run([request], out[rows], False)
            sequence.release()
            start = rows.stop
        return {index: out[:, columns] for index, columns in self._outputs.items()}


def _side_by_side(values: Sequence[int], widths: Sequence[int]) -> dict[int, slice]:
    stops = np.cumsum([widths[index] for index in values]).tolist()
    return {index: slice(stop - widths[index], stop) for index, stop in zip(values, stops, strict=True)}


def _cut_out(
    nodes: Sequence[ir.Node],
    widths: Sequence[int],
    reached: Sequence[int],
    inputs: Mapping[int, slice],
    outputs: Sequence[int],
) -> tuple[list[ir.Node], list[int]]:
    """A graph whose inputs are slices of its features, and whose last node joins the outputs."""
    own_widths = [sum(widths[index] for index in inputs)] if inputs else []
    own = [ir.Node("features", attrs={"width": width}) for width in own_widths]
    renamed: dict[int, int] = {}
    for index in reached:
        if index in inputs:
            own.append(ir.Node("slice", (0,), attrs={"start": inputs[index].start, "stop": inputs[index].stop}))
        else:
            own.append(replace(nodes[index], inputs=tuple(renamed[source] for source in nodes[index].inputs)))
        renamed[index] = len(own_widths)
        own_widths.append(widths[index])
    own.append(ir.Node("concat", tuple(renamed[index] for index in outputs)))
    return own, [*own_widths, sum(widths[index] for index in outputs)]
