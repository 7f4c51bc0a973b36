"""Tensor parallelism as a graph pass, which turns a graph into one rank's graph.

Matrices are sharded by output rows, so each number is computed by one rank exactly as a lone process would. A value
that only one node reads is deferred: it stays sharded, and its reader asks for the columns that it needs. Any other
value is replicated, by an all-gather if it was computed in shards. Each op's definition names its `Sharding`.

Only the borders of the shards depend on the rank, so all ranks come to the same all-gathers in the same order.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

from nspeed import ir
from nspeed.formats.weights.codes import PANEL_ROWS, ceil_div
from nspeed.formats.weights.sharding import Columns, Rows
from nspeed.ir import Sharding, WeightUse

# One range for each rank. Neighbours' ranges either touch or, where there are more ranks than parts, are the same.
Spans: TypeAlias = tuple[range, ...]

# Enough for a fused QKV matrix. With many more slices, one all-gather of the whole is cheaper than one for each.
_MAX_SLICES = 4
# No model comes near this many deferred nodes in a row. It bounds the recursion.
_MAX_CHAIN = 32


def _partition(count: int, ranks: int) -> Spans:
    """As evenly as can be. Rank 0 also samples, so it never gets more than another."""
    borders = [count * rank // ranks for rank in range(ranks + 1)]
    return tuple(range(start, max(stop, start + 1)) for start, stop in pairwise(borders))


def _scaled(spans: Spans, factor: int) -> Spans:
    return tuple(range(span.start * factor, span.stop * factor) for span in spans)


def _shifted(spans: Spans, offset: int) -> Spans:
    return tuple(range(span.start + offset, span.stop + offset) for span in spans)


def _in_units(spans: Spans, unit: int) -> Spans | None:
    """None if a border falls inside a unit."""
    units = tuple(range(span.start // unit, span.stop // unit) for span in spans)
    return units if _scaled(units, unit) == spans else None


def _by_panels(rows: int, ranks: int) -> Spans | None:
    """A matrix's rows in whole panels, or None if there are too few for all ranks."""
    panels = ceil_div(rows, PANEL_ROWS)
    if panels < ranks:
        return None
    return tuple(range(span.start, min(span.stop, rows)) for span in _scaled(_partition(panels, ranks), PANEL_ROWS))


def by_heads(heads: int, kv_heads: int, ranks: int) -> tuple[Spans, Spans]:
    """Each rank's query heads and KV heads. If GQA has too few KV heads, ranks replicate one and divide its queries."""
    group, kv_spans = heads // kv_heads, _partition(kv_heads, ranks)
    if kv_heads >= ranks:
        return _scaled(kv_spans, group), kv_spans
    queries = (_shifted(_partition(group, kv_spans.count(range(kv, kv + 1))), kv * group) for kv in range(kv_heads))
    return tuple(span for spans in queries for span in spans), kv_spans


def given_widths(spans: Spans) -> list[int]:
    """What each rank gives to an all-gather: nothing, if it repeats the rank before it."""
    return [0 if span == before else len(span) for before, span in zip((None, *spans), spans, strict=False)]


class ShardedGraph:
    """`nodes`, `widths` and `output` are the rank's graph, which reads the weights in `shards` beside the file's.

    `transformed` names the weights that are stored with an input transform.
    """

    def __init__(
        self,
        nodes: Sequence[ir.Node],
        widths: Sequence[int],
        output: int,
        shapes: ir.Shapes,
        rank: int,
        ranks: int,
        transformed: Collection[str] = (),
    ) -> None:
        self._transformed = transformed
        self._nodes, self._widths, self._shapes, self._rank, self._ranks = nodes, widths, shapes, rank, ranks
        self.nodes: list[ir.Node] = []
        self.widths: list[int] = []
        self.shards: dict[str, Rows | Columns] = {}
        self._replicated: dict[int, int] = {}
        self._slices: dict[
            tuple[int, range], int
        ] = {}  # Made once, so that layers with the same K and V share a cache.
        live = sorted(ir.ancestors(nodes, [output, *(at for at, node in enumerate(nodes) if node.op == "store")]))
        readers = defaultdict(list)
        for index in live:
            for source in nodes[index].inputs:
                readers[source].append(nodes[index])
        self._deferred: dict[int, int] = {}  # Each with the length of the chain of deferred values that ends in it.
        for index in live:
            chain = 1 + max((self._deferred.get(source, 0) for source in nodes[index].inputs), default=0)
            if index != output and chain < _MAX_CHAIN and _can_defer(nodes[index], readers[index]):
                self._deferred[index] = chain
            else:
                self._replicate(index)
        self.output = self._replicated[output]

    def _add(self, node: ir.Node, width: int) -> int:
        self.nodes.append(node)
        self.widths.append(width)
        return len(self.nodes) - 1

    def _replicate(self, index: int) -> int:
        if index not in self._replicated:
            node, width = self._nodes[index], self._widths[index]
            if spans := self._own_spans(index):
                gather = ir.Node("gather", (self._shard(index, spans),), attrs={"widths": given_widths(spans)})
                self._replicated[index] = self._add(gather, width)
            elif node.definition.sharding is Sharding.VIEW and node.inputs[0] in self._deferred:
                self._replicated[index] = self._shard(index, (range(width),) * self._ranks)
            else:
                self._replicated[index] = self._add(self._unsharded(node), width)
        return self._replicated[index]

    def _unsharded(self, node: ir.Node) -> ir.Node:
        if node.op == "store":
            return self._attention(node)
        node = replace(node, inputs=tuple(map(self._replicate, node.inputs)))
        is_lookup = node.definition.sharding is Sharding.VOCABULARY
        return self._token_table(node) if is_lookup and self.nodes[node.inputs[0]].op == "tokens" else node

    def _token_table(self, node: ir.Node) -> ir.Node:
        """A rank has the same rows of the table as of the head, so tied embeddings are held once."""
        table = node.weights["weight"]
        # Only the lookup in a whole table undoes the input transform of a tied head.
        if table in self._transformed or not (spans := _by_panels(self._shapes[table][0], self._ranks)):
            return node
        attrs = {**node.attrs, "table": table, "borders": [0, *(span.stop for span in spans)]}
        return replace(node, weights={"weight": self._rows(table, spans[self._rank])}, attrs=attrs)

    def _own_spans(self, index: int) -> Spans | None:
        """The shards in which a value is best computed, or None if every rank should compute all of it."""
        node, width = self._nodes[index], self._widths[index]
        of_inputs = filter(None, (self._own_spans(source) for source in node.inputs if source in self._deferred))
        match node.definition.sharding:
            case Sharding.MATRIX_ROWS:
                return _by_panels(width, self._ranks)
            case Sharding.EXPERT_ROWS:
                return self._inner_spans(node) and _by_panels(width, self._ranks)
            case Sharding.ATTENTION_HEADS:
                heads = node.attrs["heads"]
                return _scaled(by_heads(heads, node.attrs["kv_heads"], self._ranks)[0], width // heads)
            case Sharding.STACKED_HEADS:
                heads = self._stacked(node.weights["weight"])
                units = _in_units(next(of_inputs, ()), self._widths[node.inputs[0]] // heads)
                return _scaled(units or _partition(heads, self._ranks), width // heads)
            case Sharding.VIEW:
                return next(of_inputs, None) and _by_panels(width, self._ranks)
            case Sharding.ELEMENTWISE:
                return next(of_inputs, None)
        return None

    def _inner_spans(self, experts: ir.Node) -> Spans | None:
        return _by_panels(self._shapes[experts.weights["down"]][-1], self._ranks)

    def _scales_whole_experts(self, node: ir.Node) -> bool:
        """The plan folds such a scale into the routing. A slice between the two would change the last bits."""
        source = self._nodes[node.inputs[0]]
        return node.op == "scale" and source.op == "experts" and not self._inner_spans(source)

    def _input(self, index: int, spans: Spans) -> int:
        """This rank's span of a value that a node reads."""
        return self._shard(index, spans) if index in self._deferred else self._slice(index, spans)

    def _slice(self, index: int, spans: Spans) -> int:
        whole, own = self._replicate(index), spans[self._rank]
        if len(own) == self._widths[index]:
            return whole
        if (whole, own) not in self._slices:
            node = ir.Node("slice", (whole,), attrs={"start": own.start, "stop": own.stop})
            self._slices[whole, own] = self._add(node, len(own))
        return self._slices[whole, own]

    def _shard(self, index: int, spans: Spans) -> int:
        """Compute only this rank's span of a value. If its op cannot, compute all of it and take a slice."""
        node, width, own = self._nodes[index], self._widths[index], spans[self._rank]
        match node.definition.sharding:
            case Sharding.VIEW:
                return self._input(node.inputs[0], _shifted(spans, node.attrs["start"]))
            case Sharding.MATRIX_ROWS:
                node = replace(
                    node, inputs=tuple(map(self._replicate, node.inputs)), weights=self._for_columns(node, own)
                )
            case Sharding.ELEMENTWISE if not self._scales_whole_experts(node):
                inputs = tuple(self._input(source, spans) for source in node.inputs)
                node = replace(node, inputs=inputs, weights=self._for_columns(node, own))
            case Sharding.WITHIN_HEADS if (head_dim := node.attrs.get("head_dim")) and _in_units(spans, head_dim):
                inputs = (self._input(node.inputs[0], spans), *map(self._replicate, node.inputs[1:]))
                node = replace(node, inputs=inputs, weights=self._for_columns(node, own, shared_size=head_dim))
            case Sharding.ATTENTION_HEADS if spans == self._own_spans(index):
                node = self._attention(node)
            case Sharding.EXPERT_ROWS if inner := self._inner_spans(node):
                node = self._experts(node, inner, own)
            case Sharding.STACKED_HEADS if heads := _in_units(spans, width // self._stacked(node.weights["weight"])):
                node = self._head_linear(node, heads)
            case _:
                return self._slice(index, spans)
        return self._add(node, len(own))

    def _for_columns(self, node: ir.Node, own: range, shared_size: int = 0) -> dict[str, str]:
        """The weights that give these columns of a node's value. All heads share a vector of `shared_size`."""
        weights = dict(node.weights)
        for role, name in node.weights.items():
            if node.definition.weights[role] is not WeightUse.VECTOR:
                weights[role] = self._rows(name, own)
            elif math.prod(self._shapes[name]) > shared_size:
                weights[role] = self._columns(name, own)
        return weights

    def _attention(self, node: ir.Node) -> ir.Node:
        """Attention reads Q, K and V. An encoder's `store` has only K and V, and cross-attention only Q."""
        counts = node.attrs["heads"], node.attrs["kv_heads"], node.attrs["kv_heads"]
        queries, keys = by_heads(*counts[:2], self._ranks)
        operands = list(zip((queries, keys, keys), counts, strict=True))[node.op == "store" :]
        inputs = tuple(
            self._input(source, _scaled(spans, self._widths[source] // count))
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
        x = self._input(node.inputs[0], _scaled(heads, self._widths[node.inputs[0]] // self._stacked(name)))
        rows, columns = self._shapes[name][-2:]
        shard = Rows(name, _scaled((own,), rows), (len(own), rows, columns))
        return replace(node, inputs=(x,), weights={"weight": self._named(shard)})

    def _experts(self, node: ir.Node, inner: Spans, own: range) -> ir.Node:
        """Every rank has some rows of every expert, so all have the same work whichever experts are chosen."""
        names, weights, first = node.weights, dict(node.weights), inner[self._rank]
        for role, rows in {"gate": first, "up": first, "down": own}.items():
            if role in names and (role != "gate" or "up" in names):
                weights[role] = self._rows(names[role], rows)
            if (bias := f"{role}_bias") in names:
                weights[bias] = self._columns(names[bias], rows, flat=False)
        if "up" not in names:
            second = _shifted(inner, inner[-1].stop)[self._rank]
            weights["gate"] = self._rows(names["gate"], first, second)
            if "gate_bias" in names:
                weights["up_bias"] = self._columns(names["gate_bias"], second, flat=False)
        attrs = {**node.attrs, "inner_widths": given_widths(inner)}
        return ir.Node(node.op, tuple(map(self._replicate, node.inputs)), weights, attrs)

    def _stacked(self, name: str) -> int:
        return math.prod(self._shapes[name][:-2])

    def _rows(self, name: str, *runs: range) -> str:
        """The name of a shard with these rows of each matrix of a weight."""
        *stack, rows, columns = self._shapes[name]
        all_runs = tuple(run for matrix in range(self._stacked(name)) for run in _shifted(runs, matrix * rows))
        return self._named(Rows(name, all_runs, (*stack, sum(map(len, runs)), columns)))

    def _columns(self, name: str, run: range, *, flat: bool = True) -> str:
        return self._named(Columns(name, run, flat))

    def _named(self, shard: Rows | Columns) -> str:
        """The weight's own name goes last, since a fused op's label comes from the end."""
        name = f"{shard}.{shard.of}"
        self.shards[name] = shard
        return name


def _can_defer(node: ir.Node, readers: Sequence[ir.Node]) -> bool:
    """Whether the op can be sharded, and no column of its value is asked for twice."""
    sharding = node.definition.sharding
    if (
        sharding is Sharding.MATRIX_ROWS
        and len(readers) <= _MAX_SLICES
        and all(reader.op == "slice" for reader in readers)
    ):
        cuts = sorted((reader.attrs["start"], reader.attrs["stop"]) for reader in readers)
        return all(stop <= start for (_, stop), (start, _) in pairwise(cuts))
    return len(readers) == 1 and sharding not in (Sharding.REPLICATED, Sharding.VOCABULARY)
