"""Compiles a graph into a plan: drops what no output needs, fuses the rest, and reuses buffers."""

import bisect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nspeed import ir
from nspeed.ir import Node
from nspeed.runtime.fusion import ATTENTION_OPS, FusedOp, Matmul, Operand, fuse, memory_owners, split_joint_gates

# Several times what any model has. It keeps a graph with very many live values quick to compile.
_MAX_BUFFERS_TRIED = 64


@dataclass(frozen=True)
class BufferView:
    """The columns of a buffer that hold a value. A temporary between row steps has a negative buffer number."""

    buffer: int
    offset: int
    width: int


@dataclass(frozen=True)
class Plan:
    """Values are numbered as `nodes`. Buffer 0 is the output."""

    nodes: tuple[Node, ...]
    fused_ops: tuple[FusedOp, ...]
    selected: frozenset[int]  # The values that have a row only for each token whose logits are wanted.
    views: Mapping[int, BufferView]
    buffer_widths: tuple[int, ...]

    @property
    def labels(self) -> list[str]:
        """For each fused op, a name that it has in every layer, such as "matmul attn_q+attn_k+attn_v"."""
        return [op.label for op in self.fused_ops]

    @property
    def head(self) -> Matmul | None:
        """The product that gives the logits. Its input keeps its buffer to the end of the step."""
        return _output_head(self.fused_ops)


def _output_head(fused_ops: Sequence[FusedOp]) -> Matmul | None:
    return next((op for op in reversed(fused_ops) if isinstance(op, Matmul) and op.is_head), None)


@dataclass
class _RowSelection:
    """A copy of the graph in which "select" nodes keep only the rows whose logits are wanted. Its result is last."""

    selector: Node  # What keeps them, less its input.
    nodes: list[Node] = field(default_factory=list)
    widths: list[int] = field(default_factory=list)
    selected: set[int] = field(default_factory=set)
    _selections: dict[int, int] = field(default_factory=dict)

    def add(self, node: Node, width: int, is_selected: bool) -> int:
        if is_selected:
            self.selected.add(len(self.nodes))
        self.nodes.append(node)
        self.widths.append(width)
        return len(self.nodes) - 1

    def selection(self, value: int) -> int:
        if value not in self.selected and value not in self._selections:
            self._selections[value] = self.add(replace(self.selector, inputs=(value,)), self.widths[value], True)
        return self._selections.get(value, value)


def _select_rows(nodes: Sequence[Node], widths: Sequence[int], output: int) -> _RowSelection:
    """What follows the last op with state runs only for the tokens whose logits are wanted.

    That is above all the head, and the layers that read an earlier layer's cache. A pool that takes one row selects in
    the same way, so the last layer's MLP runs for that row alone.
    """
    live = ir.ancestors(nodes, [output, *(index for index, node in enumerate(nodes) if node.op == "store")])
    nodes = list(nodes)
    owners = ir.cache_owners(nodes, live)
    for index, owner in owners.items():
        node = nodes[index]
        nodes[index] = Node("shared_attention", node.inputs[:1], node.weights, {**node.attrs, "owner": owner})
    pools = [nodes[index] for index in live if nodes[index].op == "pool"]
    selects = len(pools) == 1 and pools[0].attrs["kind"] in ("cls", "last") and not owners
    stateful = [index for index in live if nodes[index].definition.needs_every_token]
    for_all = ir.ancestors(nodes, stateful if selects else [*stateful, *(pool.inputs[0] for pool in pools)])
    graph = _RowSelection(pools[0] if selects else Node("select"))
    renamed: dict[int, int] = {}
    for index in sorted(live):
        node = nodes[index]
        inputs = [renamed[source] for source in node.inputs]
        if node.op == "pool" and selects:
            renamed[index] = graph.selection(inputs[0])
            continue
        if index not in for_all and node.op != "pool":
            inputs = [graph.selection(source) for source in inputs]
        if pools and node.op == "attention" and index not in owners.values() and "spans" not in node.attrs:
            # No later step reads its keys and values, so all such layers can use the same room.
            node = replace(node, attrs={**node.attrs, "whole": True})
        if node.op in ATTENTION_OPS:
            node = replace(node, attrs={**node.attrs, "head_dim": widths[node.inputs[0]] // node.attrs["heads"]})
        if node.op == "shared_attention":
            node = replace(node, attrs={**node.attrs, "owner": renamed[node.attrs["owner"]]})
        renamed[index] = graph.add(replace(node, inputs=tuple(inputs)), widths[index], index not in for_all)
    result = graph.selection(renamed[output])
    if graph.nodes[result].op == "slice":  # A view cannot be the output buffer.
        graph.add(Node("activation", (result,), attrs={"kind": "none"}), widths[output], True)
    return graph


@dataclass
class _Buffer:
    width: int
    lifetimes: list[tuple[int, int]] = field(default_factory=list)  # Each value's first and last fused op, in order.

    def is_free(self, first: int, last: int) -> bool:
        earlier = bisect.bisect_left(self.lifetimes, (last + 1, 0))
        return not earlier or self.lifetimes[earlier - 1][1] < first


def _assign_buffers(
    nodes: Sequence[Node], widths: Sequence[int], selected: Collection[int], fused_ops: Sequence[FusedOp]
) -> tuple[dict[int, BufferView], list[int]]:
    """Give each value a buffer, from the fused op that writes it to the last that reads it or a slice of it."""
    owners = memory_owners(nodes)
    last_reads = {owners[value][0]: at for at, op in enumerate(fused_ops) for value in op.reads}
    if head := _output_head(fused_ops):
        last_reads[owners[head.x][0]] = len(fused_ops)

    writers = {value: at for at, op in enumerate(fused_ops) for value in op.writes if value != len(nodes) - 1}
    pool, buffers = [_Buffer(widths[-1])], {len(nodes) - 1: 0}
    # The widest go first, and the others fill their gaps. Selected values go last: they have few rows, but can be as
    # wide as the logits, and the rows of all tokens must not be spread over that width.
    for value in sorted(writers, key=lambda value: (value in selected, -widths[value])):
        lifetime = writers[value], last_reads.get(value, writers[value])
        if last_reads.get(value) == writers[value]:
            buffers[value] = -1 - value
            continue
        newest = reversed(range(1, len(pool))[-_MAX_BUFFERS_TRIED:])
        number = next((at for at in newest if pool[at].width >= widths[value] and pool[at].is_free(*lifetime)), None)
        if number is None:
            number = len(pool)
            pool.append(_Buffer(widths[value]))
        bisect.insort(pool[number].lifetimes, lifetime)
        buffers[value] = number
    views = {
        index: BufferView(buffers[owner], offset, widths[index])
        for index, (owner, offset) in enumerate(owners)
        if owner in buffers
    }
    return views, [buffer.width for buffer in pool]


def compile_plan(entry: ir.Entry, output: str, shapes: ir.Shapes, operand: Operand) -> Plan:
    return plan_nodes(entry.nodes, ir.infer_widths(entry, shapes), entry.outputs[output], operand)


def plan_nodes(
    nodes: Sequence[Node],
    widths: Sequence[int],
    output: int,
    operand: Operand,
    *,
    has_head: bool = True,
) -> Plan:
    """Without `has_head`, as for a part of a model, the last products are not taken for the output head."""
    graph = _select_rows(split_joint_gates(nodes, output), widths, output)
    fused_ops = fuse(graph.nodes, graph.widths, operand, has_head)
    views, buffer_widths = _assign_buffers(graph.nodes, graph.widths, graph.selected, fused_ops)
    return Plan(tuple(graph.nodes), tuple(fused_ops), frozenset(graph.selected), views, tuple(buffer_widths))
