"""All calibration windows on their way through a model. Only the values that later nodes read are held."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from nspeed import _native, ir
from nspeed.errors import ModelFileError
from nspeed.formats.source import Floats
from nspeed.formats.weights.stored import Loadable
from nspeed.quantize.calibration.graph import FROM_TOKENS, CalibrationGraph
from nspeed.runtime.attention_mask import AttentionMask
from nspeed.runtime.cache.kv_cache import PagePool
from nspeed.runtime.cache.recurrent_state import StatePool
from nspeed.runtime.cache.tracked_sequence import TrackedSequence
from nspeed.runtime.graph import Matmul, plan_nodes
from nspeed.runtime.lowering import NativeWeights, lower
from nspeed.utils import system


class Subgraph:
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
        program = _native.Program(system.chosen_isa(), threads, _native.CacheType["f32"], plan.buffer_widths)
        self._pages = PagePool(lower(replace(plan, steps=steps), native, program))
        self._states = StatePool(self._pages) if program.state_bytes else None
        self._attention_mask = AttentionMask.of(nodes)
        self._causal = all(node.attrs.get("causal", True) for node in own)
        self._width = own_widths[-1]

    def run(self, windows: Sequence[Sequence[int]], values: Mapping[int, Floats]) -> dict[int, Floats]:
        """Each value has the rows of all windows in turn."""
        out, start = np.empty((sum(map(len, windows)), self._width), np.float32), 0
        for window in windows:
            ids, rows = list(window), slice(start, start + len(window))
            features = np.concatenate([values[index][rows] for index in self.inputs], axis=1) if self.inputs else None
            sequence = TrackedSequence(self._pages, self._states, self._attention_mask, None)
            sequence.make_room(len(ids))
            request = _native.Request(ids, 0, len(ids), len(ids), sequence.pages, features, sequence.window_pages)
            sequence.complete(request, ids, 0)
            if not self._causal:
                request.set_key_ranges([0] * len(ids), [len(ids)] * len(ids))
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


class LayerwiseRunner:
    """Nodes run with whatever `weights` holds at that time, so each layer can see what the quantized ones give."""

    def __init__(
        self, route: CalibrationGraph, windows: Sequence[Sequence[int]], weights: Mapping[str, Loadable], threads: int
    ) -> None:
        self.route, self.windows, self.weights, self.threads = route, windows, weights, threads
        self.position = 0  # The first node that has not run.
        self.values: dict[int, Floats] = {}  # [tokens of all windows, width]

    def fork(self, weights: Mapping[str, Loadable]) -> "LayerwiseRunner":
        """A walk that goes on from here with other weights."""
        other = copy.copy(self)
        other.weights = weights
        return other

    def advance(self, stop: int) -> None:
        """Run the nodes before `stop`."""
        cuts = [cut for cut in self.route.cuts if self.position < cut < stop]
        for start, end in pairwise([self.position, *cuts, stop]):
            self._run(start, end)

    def logits(self) -> Floats:
        self.advance(len(self.route.nodes))
        return self.values[self.route.logits]

    def _run(self, start: int, stop: int) -> None:
        route = self.route
        live = [index for index in range(stop) if route.last_reads.get(index, -1) >= stop]
        wanted = [index for index in live if index >= start and route.nodes[index].op not in FROM_TOKENS]
        made: dict[int, Floats] = {}
        if wanted:
            segment = Subgraph(route.nodes, route.widths, self.values, wanted, self.weights, self.threads)
            made = segment.run([route.tokens_at(start, window) for window in self.windows], self.values)
        for index, rows in made.items():
            if not (np.isfinite(rows.min()) and np.isfinite(rows.max())):
                near = next(name for node in route.nodes[index::-1] for name in node.weights.values())
                raise ModelFileError(f"The model gives NaN or infinity after {near}, so it is damaged. Fetch it again.")
        self.values = {index: self.values[index] for index in live if index in self.values} | made
        self.position = stop
