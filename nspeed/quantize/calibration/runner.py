"""Runs all calibration windows through a model, a few nodes at a time, and keeps only what later nodes read."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nspeed import _native, ir
from nspeed.errors import ModelFileError
from nspeed.formats.source import Floats
from nspeed.formats.weights.stored import Loadable
from nspeed.quantize.calibration.graph import CalibrationGraph
from nspeed.runtime.graph import plan_nodes
from nspeed.runtime.lowering import NativeWeights, lower
from nspeed.runtime.runner import Runner
from nspeed.utils import system


class Subgraph:
    """Computes the values `outputs` from those of `given` that they depend on."""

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
        self._inputs = [index for index in reached if index in given]
        self._outputs = _side_by_side(outputs, widths)
        own, own_widths = _cut_out(nodes, widths, reached, _side_by_side(self._inputs, widths), outputs)
        native = NativeWeights(weights)
        plan = plan_nodes(own, own_widths, len(own) - 1, lambda name: native.matrix(name).operand, has_head=False)
        program = _native.Program(system.chosen_isa(), threads, _native.CacheType["f32"], plan.buffer_widths)
        self._runner = Runner(plan, lower(plan, native, program), mask_nodes=nodes)

    def run(self, windows: Sequence[Sequence[int]], values: Mapping[int, Floats]) -> dict[int, Floats]:
        """Each value has the rows of all windows in turn. They run one by one, which keeps the buffers small."""
        out, start = np.empty((sum(map(len, windows)), self._runner.width), np.float32), 0
        for window in windows:
            rows = slice(start, start + len(window))
            features = np.concatenate([values[index][rows] for index in self._inputs], axis=1) if self._inputs else None
            self._runner.run_whole([(window, features)], out[rows])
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
        self, graph: CalibrationGraph, windows: Sequence[Sequence[int]], weights: Mapping[str, Loadable], threads: int
    ) -> None:
        self.graph, self.windows, self.weights, self.threads = graph, windows, weights, threads
        self.position = 0  # The first node that has not run.
        self.values: dict[int, Floats] = {}  # [tokens of all windows, width]

    def fork(self, changed: Mapping[str, Loadable]) -> "LayerwiseRunner":
        """A runner that goes on from here with some weights changed."""
        other = copy.copy(self)
        other.weights = {**self.weights, **changed}
        return other

    def advance(self, stop: int) -> None:
        """Run the nodes before `stop`."""
        for end in [*(cut for cut in self.graph.cuts if self.position < cut < stop), stop]:
            self._run(end)

    def logits(self) -> Floats:
        self.advance(len(self.graph.nodes))
        return self.values[self.graph.logits]

    def compute(self, wanted: Sequence[int]) -> dict[int, Floats]:
        """The values of these nodes, with no cut before them. The runner stays where it is."""
        subgraph = Subgraph(self.graph.nodes, self.graph.widths, self.values, wanted, self.weights, self.threads)
        return subgraph.run([self.graph.tokens_at(self.position, window) for window in self.windows], self.values)

    def _run(self, stop: int) -> None:
        graph = self.graph
        live = [index for index in range(stop) if graph.last_reads.get(index, -1) >= stop]
        new = (index for index in live if index >= self.position)
        # A value that follows from the tokens alone is made anew wherever it is read.
        wanted = [index for index in new if not graph.nodes[index].definition.follows_from_tokens]
        made = self.compute(wanted) if wanted else {}
        for index, rows in made.items():
            if not (np.isfinite(rows.min()) and np.isfinite(rows.max())):
                near = next(name for node in graph.nodes[index::-1] for name in node.weights.values())
                raise ModelFileError(f"The model gives NaN or infinity after {near}, so it is damaged. Fetch it again.")
        self.values = {index: self.values[index] for index in live if index in self.values} | made
        self.position = stop
