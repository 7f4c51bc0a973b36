"""The calibration graph: the part of a model that text flows through, as one list of nodes in running order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nspeed import ir
from nspeed.errors import OptionError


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
