"""The part of a graph that text flows through, as one list of nodes in running order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nspeed import ir
from nspeed.errors import OptionError
from nspeed.utils.validation import token_list

# Their values follow from the tokens alone, so they are made anew wherever they are read.
FROM_TOKENS = ("tokens", "positions", "infill_positions", "rope_angles")


def reads_text(graph: ir.Graph) -> bool:
    decoder, encoder = graph.entries.get(ir.DECODER), graph.entries.get(ir.ENCODER)
    nodes = (node for entry in (encoder, decoder) if entry for node in entry.nodes)
    return decoder is not None and ir.LOGITS in decoder.outputs and all(node.op != "features" for node in nodes)


@dataclass(frozen=True)
class CalibrationGraph:
    """An encoder's nodes come first. Its decoder then gets the same text, shifted by the start token.

    Both have as many rows, so attention across them is plain attention that is not causal.
    """

    nodes: tuple[ir.Node, ...]
    widths: tuple[int, ...]
    logits: int
    context_length: int
    known_tokens: int
    decoder_start: int = 0
    start_token: int | None = None

    @staticmethod
    def of(graph: ir.Graph, shapes: ir.Shapes) -> "CalibrationGraph":
        ir.check_graph(graph, shapes)
        decoder, encoder = graph.entries.get(ir.DECODER), graph.entries.get(ir.ENCODER)
        entries = [entry for entry in (encoder, decoder) if entry]
        if not decoder or not reads_text(graph):
            raise OptionError("Calibration needs a model that reads text, and this one does not. Use method rtn.")
        widths = tuple(width for entry in entries for width in ir.infer_widths(entry, shapes))
        tables: dict[str, list[int]] = {"positions": [graph.context_length], "tokens": []}
        for entry in entries:
            for node in entry.nodes:
                if node.op == "embed":
                    tables.get(entry.nodes[node.inputs[0]].op, []).append(shapes[node.weights["weight"]][0])
        limits = min(tables["positions"]), min(tables["tokens"], default=0)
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
        """The nodes before which a native step must end, since all of it has one kind of attention and one text.

        A lookup runs alone, because the rows that a step is given would take the place of its tokens.
        """
        cuts, causal = {self.decoder_start}, None
        for index, node in enumerate(self.nodes):
            if node.op == "embed":
                cuts.update((index, index + 1))
            elif node.op == "attention":
                if causal not in (None, node.attrs.get("causal", True)):
                    cuts.add(index)
                causal = node.attrs.get("causal", True)
        return sorted(cuts)

    def check_tokens(self, windows: Sequence[Sequence[int]]) -> None:
        for window in windows:
            token_list(window, self.known_tokens)

    def tokens_at(self, index: int, window: Sequence[int]) -> list[int]:
        if self.start_token is None or index < self.decoder_start:
            return list(window)
        return [self.start_token, *window[:-1]]
