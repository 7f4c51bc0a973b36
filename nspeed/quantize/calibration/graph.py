"""The calibration graph, which is the part of a model that text flows through, and its layer-wise runner.

The runner compiles the nodes up to each stop as a `Subgraph`, and keeps only the values that later nodes read.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nspeed import ir
from nspeed.errors import ModelFileError, OptionError
from nspeed.formats.source import Floats
from nspeed.formats.weights.stored import Loadable
from nspeed.quantize.calibration import work
from nspeed.quantize.calibration.floats import FloatWeight, look_up, run_experts
from nspeed.quantize.calibration.subgraph import Subgraph

# A subgraph holds all of its weights. So once it has this many, it ends at the next sublayer.
_SUBGRAPH_WEIGHTS = 1 << 23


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
        if graph.pooled:
            raise OptionError("nspeed does not calibrate embedders and rerankers. Use method rtn.")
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
    """Nodes run with whatever `weights` holds at that time, so each layer can see what the quantized ones give.

    `count` hears of the work that is done, in the units of work.py.
    """

    def __init__(
        self,
        graph: CalibrationGraph,
        windows: Sequence[Sequence[int]],
        weights: Mapping[str, Loadable],
        threads: int,
        count: Callable[[float], None] = lambda _: None,
    ) -> None:
        self.graph, self.windows, self.weights, self.threads, self._count = graph, windows, weights, threads, count
        self.position = 0  # The first node that has not run.
        self.values: dict[int, Floats] = {}  # [tokens of all windows, width]

    def fork(self, changed: Mapping[str, Loadable]) -> "LayerwiseRunner":
        """A runner that goes on from here with some weights changed."""
        other = copy.copy(self)
        other.weights = {**self.weights, **changed}
        return other

    def advance(self, stop: int) -> None:
        """Run the nodes before `stop`."""
        cuts = {*self.graph.cuts, *self._cuts_for_memory(stop)}
        for end in [*sorted(cut for cut in cuts if self.position < cut < stop), stop]:
            self._run(end)

    def logits(self) -> Floats:
        self.advance(len(self.graph.nodes))
        return self.values[self.graph.logits]

    def compute(self, wanted: Sequence[int], *, has_head: bool = False) -> dict[int, Floats]:
        """The values of these nodes, with no cut before them. The runner stays where it is."""
        graph, node = self.graph, self.graph.nodes[wanted[0]]
        windows = [graph.tokens_at(self.position, window) for window in self.windows]
        if len(wanted) == 1 and self._is_read_in_parts(node):
            if node.op == "embed":
                return {wanted[0]: look_up(node, windows, self.weights)}
            if self.values.keys() >= set(node.inputs):
                inputs = [self.values[source] for source in node.inputs]
                return {wanted[0]: run_experts(node, inputs, self.weights, self.threads, self._count)}
        parts = graph.nodes, graph.widths, self.values, wanted, self.weights, self.threads
        subgraph = Subgraph(*parts, has_head=has_head)
        each = work.forward(subgraph.nodes, self.weights)
        return subgraph.run(windows, self.values, lambda tokens: self._count(tokens * each))

    def _is_read_in_parts(self, node: ir.Node) -> bool:
        """A table of tokens or a stack of experts can take gigabytes as floats."""
        is_stack = node.op == "experts" and len(self.weights[node.weights["down"]].shape) > 2
        is_large = is_stack or (node.op == "embed" and self.graph.nodes[node.inputs[0]].op == "tokens")
        return is_large and all(
            isinstance(self.weights[name], FloatWeight)
            for name, use in node.weight_uses
            if use.is_linear or use is ir.WeightUse.TABLE
        )

    def _cuts_for_memory(self, stop: int) -> Iterator[int]:
        nodes, held, seen = self.graph.nodes, 0, set()
        for index, node in enumerate(nodes[self.position : stop], self.position):
            size = sum(math.prod(self.weights[name].shape) for name, use in node.weight_uses if use.is_linear)
            if self._is_read_in_parts(node):
                yield from (index, index + 1)
            elif size and nodes[node.inputs[0]].op == "norm" and node.inputs[0] not in seen:
                seen.add(node.inputs[0])
                if held >= _SUBGRAPH_WEIGHTS:
                    held = 0
                    yield index
            held += size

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
