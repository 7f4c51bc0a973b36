"""The pass that turns a graph into one rank's graph.

Matrices are cut by output rows, so each number is computed by one rank exactly as a lone process would. A value that
one node reads stays in parts, and that node asks for the columns it needs. Any other value is made whole, by an
all-gather if it was computed in parts. An op that is not named here gets whole inputs, and runs on every rank.

Only the cuts depend on the rank. So all ranks come to the same gathers, in the same order.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

from nspeed import ir
from nspeed.formats.weights.sharding import Columns, Rows
from nspeed.formats.weights.tiles import PANEL_ROWS, ceil_div

# One run for each rank. Neighbours' runs either touch or, where there are more ranks than parts, are the same.
Spans: TypeAlias = tuple[range, ...]


def dealt(count: int, ranks: int) -> Spans:
    """As evenly as can be. Rank 0 also picks the tokens, so it never gets more than another."""
    borders = [count * rank // ranks for rank in range(ranks + 1)]
    return tuple(range(start, max(stop, start + 1)) for start, stop in pairwise(borders))


def scaled(spans: Spans, factor: int) -> Spans:
    return tuple(range(span.start * factor, span.stop * factor) for span in spans)


def shifted(spans: Spans, offset: int) -> Spans:
    return tuple(range(span.start + offset, span.stop + offset) for span in spans)


def in_units(spans: Spans, unit: int) -> Spans | None:
    """None if a border falls inside a unit."""
    units = tuple(range(span.start // unit, span.stop // unit) for span in spans)
    return units if scaled(units, unit) == spans else None


def by_panels(rows: int, ranks: int) -> Spans | None:
    """A matrix's rows in whole panels, or None if there are too few for all ranks."""
    panels = ceil_div(rows, PANEL_ROWS)
    if panels < ranks:
        return None
    return tuple(range(span.start, min(span.stop, rows)) for span in scaled(dealt(panels, ranks), PANEL_ROWS))


def by_heads(heads: int, kv_heads: int, ranks: int) -> tuple[Spans, Spans]:
    """Each rank's query heads and KV heads. With too few KV heads, several ranks keep one and divide its queries."""
    group, kv_spans = heads // kv_heads, dealt(kv_heads, ranks)
    if kv_heads >= ranks:
        return scaled(kv_spans, group), kv_spans
    queries = (shifted(dealt(group, kv_spans.count(range(kv, kv + 1))), kv * group) for kv in range(kv_heads))
    return tuple(span for spans in queries for span in spans), kv_spans


def given_widths(spans: Spans) -> list[int]:
    """What each rank gives to an all-gather: nothing, if it repeats the rank before it."""
    return [0 if span == before else len(span) for before, span in zip((None, *spans), spans, strict=False)]


_BY_COLUMN = ("activation", "scale", "softcap", "clamp", "add", "mul")
_BY_HEAD = ("rope", "norm")
_ATTENTIONS = ("attention", "cross_attention")
_DIVISIBLE = ("linear", "slice", "experts", "head_linear", *_ATTENTIONS, *_BY_HEAD, *_BY_COLUMN)
# Enough for a joint matrix of Q, K and V. With many more slices, one gather of the whole is cheaper than one for each.
_MOST_SLICES = 4
# No model comes near this many nodes in a row that stay in parts. It bounds the recursion.
_LONGEST_CHAIN = 32


class Split:
    """`nodes`, `widths` and `output` are the rank's graph, which reads the weights in `shares` beside the file's."""

    def __init__(
        self, nodes: Sequence[ir.Node], widths: Sequence[int], output: int, shapes: ir.Shapes, rank: int, ranks: int
    ) -> None:
        self._nodes, self._widths, self._shapes, self._rank, self._ranks = nodes, widths, shapes, rank, ranks
        self.nodes: list[ir.Node] = []
        self.widths: list[int] = []
        self.shares: dict[str, Rows | Columns] = {}
        self._wholes: dict[int, int] = {}
        live = sorted(ir.ancestors(nodes, [output, *(at for at, node in enumerate(nodes) if node.op == "store")]))
        readers = defaultdict(list)
        for index in live:
            for source in nodes[index].inputs:
                readers[source].append(nodes[index])
        self._waiting: dict[int, int] = {}  # Values that are left to their reader, with the length of their chain.
        for index in live:
            chain = 1 + max((self._waiting.get(source, 0) for source in nodes[index].inputs), default=0)
            if index != output and chain < _LONGEST_CHAIN and _can_wait(nodes[index], readers[index]):
                self._waiting[index] = chain
            else:
                self._whole(index)
        self.output = self._wholes[output]

    def _add(self, node: ir.Node, width: int) -> int:
        self.nodes.append(node)
        self.widths.append(width)
        return len(self.nodes) - 1

    def _whole(self, index: int) -> int:
        if index not in self._wholes:
            node, width = self._nodes[index], self._widths[index]
            if spans := self._own_spans(index):
                gather = ir.Node("gather", (self._part(index, spans),), attrs={"widths": given_widths(spans)})
                self._wholes[index] = self._add(gather, width)
            elif node.op == "slice" and node.inputs[0] in self._waiting:
                self._wholes[index] = self._part(index, (range(width),) * self._ranks)
            else:
                self._wholes[index] = self._add(self._undivided(node), width)
        return self._wholes[index]

    def _undivided(self, node: ir.Node) -> ir.Node:
        if node.op == "store":
            return self._attention(node)
        node = replace(node, inputs=tuple(map(self._whole, node.inputs)))
        return self._token_table(node) if node.op == "embed" and self.nodes[node.inputs[0]].op == "tokens" else node

    def _token_table(self, node: ir.Node) -> ir.Node:
        """A rank has the same rows of it as of the head, so a table that is both is held once."""
        table = node.weights["weight"]
        if not (spans := by_panels(self._shapes[table][0], self._ranks)):
            return node
        attrs = {**node.attrs, "table": table, "borders": [0, *(span.stop for span in spans)]}
        return replace(node, weights={"weight": self._rows(table, spans[self._rank])}, attrs=attrs)

    def _own_spans(self, index: int) -> Spans | None:
        """The parts in which a value is best computed, or None if every rank should compute all of it."""
        node, width = self._nodes[index], self._widths[index]
        if node.op == "linear":
            return by_panels(width, self._ranks)
        if node.op == "experts":
            return self._inner_spans(node) and by_panels(width, self._ranks)
        if node.op in _ATTENTIONS:
            heads = node.attrs["heads"]
            return scaled(by_heads(heads, node.attrs["kv_heads"], self._ranks)[0], width // heads)
        given = next(filter(None, (self._own_spans(source) for source in node.inputs if source in self._waiting)), None)
        if node.op == "head_linear":
            heads = self._stacked(node.weights["weight"])
            units = in_units(given or (), self._widths[node.inputs[0]] // heads)
            return scaled(units or dealt(heads, self._ranks), width // heads)
        if node.op == "slice":
            return by_panels(width, self._ranks) if given else None
        return given if node.op in _BY_COLUMN else None

    def _inner_spans(self, experts: ir.Node) -> Spans | None:
        return by_panels(self._shapes[experts.weights["down"]][-1], self._ranks)

    def _scales_whole_experts(self, node: ir.Node) -> bool:
        """The plan folds such a scale into the routing. A slice between the two would change the last bits."""
        source = self._nodes[node.inputs[0]]
        return node.op == "scale" and source.op == "experts" and not self._inner_spans(source)

    def _input(self, index: int, spans: Spans) -> int:
        """This rank's span of a value that a node reads."""
        return self._part(index, spans) if index in self._waiting else self._cut(index, spans)

    def _cut(self, index: int, spans: Spans) -> int:
        whole, own = self._whole(index), spans[self._rank]
        if len(own) == self._widths[index]:
            return whole
        return self._add(ir.Node("slice", (whole,), attrs={"start": own.start, "stop": own.stop}), len(own))

    def _part(self, index: int, spans: Spans) -> int:
        """Compute only this rank's span of a value, if its op can."""
        node, width, own = self._nodes[index], self._widths[index], spans[self._rank]
        if node.op == "slice":
            return self._input(node.inputs[0], shifted(spans, node.attrs["start"]))
        if node.op == "linear":
            weights = {role: self._columns(name, own) for role, name in node.weights.items() if role == "bias"}
            weights["weight"] = self._rows(node.weights["weight"], own)
            node = replace(node, inputs=(self._whole(node.inputs[0]),), weights=weights)
        elif node.op in _BY_COLUMN and not self._scales_whole_experts(node):
            node = replace(node, inputs=tuple(self._input(source, spans) for source in node.inputs))
        elif node.op in _BY_HEAD and "head_dim" in node.attrs and in_units(spans, node.attrs["head_dim"]):
            weights = {
                role: self._columns(name, own) if math.prod(self._shapes[name]) > node.attrs["head_dim"] else name
                for role, name in node.weights.items()
            }
            x = self._input(node.inputs[0], spans)
            node = replace(node, inputs=(x, *map(self._whole, node.inputs[1:])), weights=weights)
        elif node.op in _ATTENTIONS and spans == self._own_spans(index):
            node = self._attention(node)
        elif node.op == "experts" and (inner := self._inner_spans(node)):
            node = self._experts(node, inner, own)
        elif node.op == "head_linear" and (heads := in_units(spans, width // self._stacked(node.weights["weight"]))):
            node = self._head_linear(node, heads)
        else:
            return self._cut(index, spans)
        return self._add(node, len(own))

    def _attention(self, node: ir.Node) -> ir.Node:
        """Attention reads Q, K and V. An encoder's `store` has only K and V, and cross-attention only Q."""
        counts = node.attrs["heads"], node.attrs["kv_heads"], node.attrs["kv_heads"]
        queries, keys = by_heads(*counts[:2], self._ranks)
        operands = list(zip((queries, keys, keys), counts, strict=True))[node.op == "store" :]
        inputs = tuple(
            self._input(source, scaled(spans, self._widths[source] // count))
            for source, (spans, count) in zip(node.inputs, operands, strict=False)
        )
        own = queries[self._rank]
        attrs = {**node.attrs, "heads": len(own), "kv_heads": len(keys[self._rank])}
        if "alibi" in attrs:
            attrs["alibi"] = attrs["alibi"][own.start : own.stop]
        weights = {role: self._columns(name, own, flat=False) for role, name in node.weights.items()}
        return ir.Node(node.op, inputs, weights, attrs)

    def _head_linear(self, node: ir.Node, heads: Spans) -> ir.Node:
        name, own = node.weights["weight"], heads[self._rank]
        x = self._input(node.inputs[0], scaled(heads, self._widths[node.inputs[0]] // self._stacked(name)))
        rows, columns = self._shapes[name][-2:]
        share = Rows(name, scaled((own,), rows), (len(own), rows, columns))
        return replace(node, inputs=(x,), weights={"weight": self._named(share)})

    def _experts(self, node: ir.Node, inner: Spans, own: range) -> ir.Node:
        """Every rank has some rows of every expert, so all have the same work whichever experts are chosen."""
        weights = {**node.weights, "down": self._rows(node.weights["down"], own)}
        if "up" in weights:
            weights |= {role: self._rows(weights[role], inner[self._rank]) for role in ("gate", "up")}
        else:
            weights["gate"] = self._rows(weights["gate"], inner[self._rank], shifted(inner, inner[-1].stop)[self._rank])
        attrs = {**node.attrs, "inner_widths": given_widths(inner)}
        return ir.Node(node.op, (self._whole(node.inputs[0]),), weights, attrs)

    def _stacked(self, name: str) -> int:
        return math.prod(self._shapes[name][:-2])

    def _rows(self, name: str, *runs: range) -> str:
        """The name of a share with these rows of each matrix of a weight."""
        *stack, rows, columns = self._shapes[name]
        all_runs = tuple(run for matrix in range(self._stacked(name)) for run in shifted(runs, matrix * rows))
        return self._named(Rows(name, all_runs, (*stack, sum(map(len, runs)), columns)))

    def _columns(self, name: str, run: range, *, flat: bool = True) -> str:
        return self._named(Columns(name, run, flat))

    def _named(self, share: Rows | Columns) -> str:
        """A step's label comes from the end of the name."""
        name = f"{share}.{share.of}"
        self.shares[name] = share
        return name


def _can_wait(node: ir.Node, readers: Sequence[ir.Node]) -> bool:
    """Whether no column of the value is asked for twice."""
    if node.op == "linear" and len(readers) <= _MOST_SLICES and all(reader.op == "slice" for reader in readers):
        cuts = sorted((reader.attrs["start"], reader.attrs["stop"]) for reader in readers)
        return all(stop <= start for (_, stop), (start, _) in pairwise(cuts))
    return len(readers) == 1 and node.op in _DIVISIBLE
