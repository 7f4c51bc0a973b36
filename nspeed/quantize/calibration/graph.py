"""The calibration graph, which is the part of a model that text flows through, and its layer-wise runner.

The runner compiles the nodes up to each stop as a `Subgraph`, and keeps only the values that later nodes read.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nspeed import _native, ir
from nspeed.errors import ModelFileError, OptionError
from nspeed.formats.source import Floats
from nspeed.formats.weights.stored import Loadable
from nspeed.runtime.graph import plan_nodes
from nspeed.runtime.lowering import NativeWeights, lower
from nspeed.runtime.runner import Runner
from nspeed.utils import system


def reads_text(graph: ir.Graph) -> bool:
    entries = filter(None, (graph.encoder, graph.decoder))
    return graph.decoder is not None and not any(ir.find(entry.nodes, "features") for entry in entries)


@dataclass(frozen=True)
class CalibrationGraph:
    """An encoder's nodes come first. Its decoder then gets the same text, shifted by the start token.

    Both have as many rows, so cross-attention becomes bidirectional self-attention.
    """

    nodes: tuple[ir.Node, ...]
    widths: tuple[int, ...]
    logits: int
    context_length: int
    vocab_size: int
    decoder_start: int = 0
    start_token: int | None = None

    @staticmethod
    def of(graph: ir.Graph, shapes: ir.Shapes, entry_widths: Mapping[str, Sequence[int]]) -> "CalibrationGraph":
        decoder, encoder = graph.decoder, graph.encoder
        if not decoder or not reads_text(graph):
            raise OptionError("Calibration needs a model that reads text, and this one does not. Use method rtn.")
        widths = (*entry_widths.get(ir.ENCODER, ()), *entry_widths[ir.DECODER])
        positions, tokens = (
            [size for entry in (encoder, decoder) if entry for size in ir.table_sizes(entry.nodes, shapes, index_op)]
            for index_op in ("positions", "tokens")
        )
        limits = min([graph.context_length, *positions]), min(tokens, default=0)
        if encoder is None:
            return CalibrationGraph(decoder.nodes, widths, decoder.outputs[ir.LOGITS], *limits)
        shift, start_token, nodes = len(encoder.nodes), None, list(encoder.nodes)
        for node in decoder.nodes:
            node = replace(node, inputs=tuple(shift + source for source in node.inputs))
            if node.op == "source":
                start_token, whole = node.attrs["start_token"], {"start": 0, "stop": node.attrs["width"]}
                node = ir.Node("slice", (encoder.outputs[ir.STATES],), attrs=whole)
            elif node.op == "cross_attention":
                node = replace(node, op="attention", attrs={**node.attrs, "causal": False})
            elif node.definition.state is ir.State.CROSS_KV_CACHE:
                raise OptionError(f"Calibration cannot run this model's op {node.op}. Use method rtn.")
            nodes.append(node)
        return CalibrationGraph(tuple(nodes), widths, shift + decoder.outputs[ir.LOGITS], *limits, shift, start_token)

    @cached_property
    def last_reads(self) -> dict[int, int]:
        """For each value that the logits depend on, the last node that reads it."""
        needed = sorted(ir.ancestors(self.nodes, [self.logits]))
        reads = {source: index for index in needed for source in self.nodes[index].inputs}
        return reads | {self.logits: len(self.nodes)}

    @cached_property
    def cuts(self) -> list[int]:
        """The nodes before which a subgraph must end, since all of it has one attention mask and one text.

        A lookup runs alone, because a subgraph's input rows would take the place of its tokens.
        """
        cuts, causal = {self.decoder_start}, None
        for index, node in enumerate(self.nodes):
            if ir.WeightUse.TABLE in node.definition.weights.values():
                cuts.update((index, index + 1))
            elif node.definition.state is ir.State.KV_CACHE:
                if causal not in (None, node.attrs.get("causal", True)):
                    cuts.add(index)
                causal = node.attrs.get("causal", True)
        return sorted(cuts)

    def tokens_at(self, index: int, window: Sequence[int]) -> list[int]:
        """The tokens that this node sees for a window of text."""
        if self.start_token is None or index < self.decoder_start:
            return list(window)
        return [self.start_token, *window[:-1]]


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
