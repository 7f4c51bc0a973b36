"""Compiles a graph into a plan: drops what no output needs, fuses the rest, and reuses buffers."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from nspeed import ir
from nspeed.runtime.fusion import fuse
from nspeed.runtime.plan import Place, Plan, Step, output_head

# These need every token: they read the step's inputs, or fill the cache.
_FOR_ALL_TOKENS = ("embed", "features", "rope_angles", "attention", "cross_attention", "store", *ir.RECURRENT_OPS)


@dataclass
class _Narrowed:
    """A copy of the graph in which "select" nodes keep only the rows whose logits are wanted. Its result is last."""

    nodes: list[ir.Node] = field(default_factory=list)
    widths: list[int] = field(default_factory=list)
    selected: set[int] = field(default_factory=set)
    _selections: dict[int, int] = field(default_factory=dict)

    def add(self, node: ir.Node, width: int, is_selected: bool) -> int:
        if is_selected:
            self.selected.add(len(self.nodes))
        self.nodes.append(node)
        self.widths.append(width)
        return len(self.nodes) - 1

    def selection(self, value: int) -> int:
        if value not in self.selected and value not in self._selections:
            self._selections[value] = self.add(ir.Node("select", (value,)), self.widths[value], True)
        return self._selections.get(value, value)


def _narrow(nodes: Sequence[ir.Node], widths: Sequence[int], output: int) -> _Narrowed:
    """Everything after the last attention, the head above all, runs only for the tokens whose logits are wanted."""
    live = ir.ancestors(nodes, [output, *(index for index, node in enumerate(nodes) if node.op == "store")])
    for_all = ir.ancestors(nodes, (index for index in live if nodes[index].op in _FOR_ALL_TOKENS))
    graph = _Narrowed()
    renamed: dict[int, int] = {}
    for index in sorted(live):
        node = nodes[index]
        inputs = [renamed[source] for source in node.inputs]
        if index not in for_all:
            inputs = [graph.selection(source) for source in inputs]
        if node.op == "attention":
            node = replace(node, attrs={**node.attrs, "head_dim": widths[node.inputs[0]] // node.attrs["heads"]})
        renamed[index] = graph.add(replace(node, inputs=tuple(inputs)), widths[index], index not in for_all)
    result = graph.selection(renamed[output])
    if graph.nodes[result].op == "slice":  # A view cannot be the output buffer.
        graph.add(ir.Node("activation", (result,), attrs={"kind": "none"}), widths[output], True)
    return graph


def _place(
    nodes: Sequence[ir.Node], widths: Sequence[int], steps: Sequence[Step]
) -> tuple[dict[int, Place], list[int]]:
    """Give each value a buffer that is free from the step that writes it to the last that reads it or a slice of it."""
    owners: list[tuple[int, int]] = []  # (the value that owns the memory, the first column within it)
    for index, node in enumerate(nodes):
        owner, offset = owners[node.inputs[0]] if node.op == "slice" else (index, 0)
        owners.append((owner, offset + node.attrs["start"] if node.op == "slice" else 0))
    last_reads = {owners[value][0]: at for at, step in enumerate(steps) for value in step.reads}
    if head := output_head(steps):
        last_reads[owners[head.x][0]] = len(steps)

    buffer_widths, buffers = [widths[-1]], {len(nodes) - 1: 0}
    free: dict[int, list[int]] = defaultdict(list)
    for at, step in enumerate(steps):
        for value in step.writes:
            if value not in buffers:
                if not free[widths[value]]:
                    free[widths[value]].append(len(buffer_widths))
                    buffer_widths.append(widths[value])
                buffers[value] = free[widths[value]].pop()
        for owner in {owners[value][0] for value in step.reads}:
            if last_reads[owner] == at and owner in buffers:
                free[widths[owner]].append(buffers[owner])
    places = {
        index: Place(buffers[owner], offset, widths[index])
        for index, (owner, offset) in enumerate(owners)
        if owner in buffers
    }
    return places, buffer_widths


def compile_plan(entry: ir.Entry, output: str, shapes: ir.Shapes, operand: Callable[[str], Hashable]) -> Plan:
    """Plan one output. `operand` tells, by a weight's name, the form in which its kernel takes its input."""
    return plan_nodes(entry.nodes, ir.infer_widths(entry, shapes), entry.outputs[output], operand)


def plan_nodes(
    nodes: Sequence[ir.Node], widths: Sequence[int], output: int, operand: Callable[[str], Hashable]
) -> Plan:
    graph = _narrow(nodes, widths, output)
    steps = fuse(graph.nodes, operand)
    places, buffer_widths = _place(graph.nodes, graph.widths, steps)
    return Plan(tuple(graph.nodes), tuple(steps), frozenset(graph.selected), places, tuple(buffer_widths))
