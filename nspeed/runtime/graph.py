"""Compiles a graph into a plan: drops what no output needs, fuses the rest, and reuses buffers."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from nspeed import ir
from nspeed.ir import Node

# Tells, by a weight's name, the form in which its kernel takes its input. Weights that agree can share a matmul.
Operand: TypeAlias = Callable[[str], Hashable]

# The ops that the kernels take as a ScaledActivation.
_ACTIVATION_OPS = ("activation", "softcap", "clamp")
_ATTENTION_OPS = ("attention", "shared_attention")
# Each task of a matmul searches the products for its own, so their number must stay small.
_MAX_PRODUCTS = 64


@dataclass(frozen=True)
class Single:
    """A node that runs by itself. A norm may have a second input, which is added to its result."""

    node: Node
    out: int

    @property
    def reads(self) -> tuple[int, ...]:
        return self.node.inputs

    @property
    def writes(self) -> tuple[int, ...]:
        return (self.out,)

    @property
    def label(self) -> str:
        return self.node.op


@dataclass(frozen=True)
class Attention(Single):
    """Attention with the QK norm and RoPE inside. With RoPE, its node has the angles as a last input.

    If it shares another's cache, its node lacks the inputs K and V.
    """

    interleaved: bool | None  # None without RoPE.
    q_norm: Node | None
    k_norm: Node | None = None


@dataclass(frozen=True)
class Experts(Single):
    """out = experts(norm(x)) * scale + addend. A router with an input of its own reads that without the norm."""

    norm: Node | None
    scale: float
    addend: int | None

    @property
    def reads(self) -> tuple[int, ...]:
        return self.node.inputs if self.addend is None else (*self.node.inputs, self.addend)


@dataclass(frozen=True)
class Product:
    """out = activation(linear(x)) * scale * factor(x) + addend"""

    linear: Node
    out: int
    activation: Node | None = None
    scale: float = 1.0
    factor: Node | None = None
    addend: int | None = None


@dataclass(frozen=True)
class Matmul:
    """Products that share an input, which is normalised and quantized once for all of them."""

    x: int
    norm: Node | None
    products: tuple[Product, ...]
    is_head: bool

    @property
    def reads(self) -> tuple[int, ...]:
        return (self.x, *(product.addend for product in self.products if product.addend is not None))

    @property
    def writes(self) -> tuple[int, ...]:
        return tuple(product.out for product in self.products)

    @property
    def label(self) -> str:
        if self.is_head:
            return "matmul head"
        names = [node.weights["weight"] for one in self.products for node in (one.linear, one.factor) if node]
        return "matmul " + "+".join(name.removesuffix(".weight").rpartition(".")[2] for name in names)


FusedOp: TypeAlias = Single | Matmul


@dataclass(frozen=True)
class BufferView:
    """The columns of a buffer that hold a value."""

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


class _Fuser:
    def __init__(self, nodes: Sequence[Node], operand: Operand) -> None:
        self.nodes = nodes
        self.operand = operand
        self.absorbed: set[int] = set()
        self.readers: dict[int, list[int]] = defaultdict(list)
        for index, node in enumerate(nodes):
            for source in node.inputs:
                self.readers[source].append(index)
        # A matmul or the experts can normalise their first input themselves. These values have another kind of reader.
        self.must_be_stored = {source for node in nodes for source in node.inputs[node.op in ("linear", "experts") :]}

    def has_one_reader(self, index: int, op: str) -> bool:
        """Whether the node is an `op` that only one other node reads, so that its value need not be stored."""
        return self.nodes[index].op == op and len(self.readers[index]) == 1

    def only_reader(self, index: int, *ops: str) -> int | None:
        """The one node that reads this value, if it is one of `ops` and no other fused op has taken it."""
        readers = self.readers[index]
        is_free = len(readers) == 1 and self.nodes[readers[0]].op in ops and readers[0] not in self.absorbed
        return readers[0] if is_free else None

    def absorb_reader(self, index: int, *ops: str) -> int | None:
        """Like `only_reader`, and takes that node into the fused op under way."""
        if (reader := self.only_reader(index, *ops)) is not None:
            self.absorbed.add(reader)
        return reader

    def other_input(self, binary: int, known: int) -> int:
        first, second = self.nodes[binary].inputs
        return second if first == known else first

    def input_key(self, linear: Node) -> Hashable:
        return linear.inputs[0], self.operand(linear.weights["weight"])

    def product(self, index: int) -> Product:
        """A linear node, with as much of the work after it as its epilogue can do."""
        product = Product(self.nodes[index], index)
        self.absorbed.add(index)
        if (activation := self.absorb_reader(index, *_ACTIVATION_OPS)) is not None:
            product = replace(product, out=activation, activation=self.nodes[activation])
        if (scale := self.absorb_reader(product.out, "scale")) is not None:
            product = replace(product, out=scale, scale=self.nodes[scale].attrs["factor"])
        if (mul := self.only_reader(product.out, "mul")) is not None:
            factor = self.other_input(mul, product.out)
            is_free = self.has_one_reader(factor, "linear") and factor not in self.absorbed
            if is_free and self.input_key(self.nodes[factor]) == self.input_key(product.linear):
                product = replace(product, out=mul, factor=self.nodes[factor])
                self.absorbed.update((mul, factor))
        if (add := self.absorb_reader(product.out, "add")) is not None:
            product = replace(product, out=add, addend=self.other_input(add, product.out))
        return product

    def matmuls(self, has_head: bool) -> list[FusedOp]:
        linears = [index for index, node in enumerate(self.nodes) if node.op == "linear"]
        heads = ir.output_heads(self.nodes) if has_head and not ir.find(self.nodes, "store") else set()
        # Gates go first, so that each finds its up projection still free.
        linears.sort(key=lambda index: self.only_reader(index, "activation") is None)
        groups: dict[tuple[Hashable, bool, int | None], list[Product]] = defaultdict(list)
        for index in linears:
            if index not in self.absorbed:
                product = self.product(index)
                # A product with an addend must wait for it, so it stays alone.
                alone = None if product.addend is None else index
                groups[self.input_key(product.linear), index in heads, alone].append(product)
        return [
            Matmul(*self.before_norm(products[0].linear.inputs[0]), tuple(products[at : at + _MAX_PRODUCTS]), is_head)
            for (_, is_head, _), products in groups.items()
            for at in range(0, len(products), _MAX_PRODUCTS)
        ]

    def before_norm(self, x: int) -> tuple[int, Node | None]:
        """The value before a norm, and that norm, if all that read it can apply it; or else the value itself."""
        if self.nodes[x].op != "norm" or x in self.must_be_stored:
            return x, None
        self.absorbed.add(x)
        return self.nodes[x].inputs[0], self.nodes[x]

    def experts(self, index: int) -> FusedOp:
        node, out, factor = self.nodes[index], index, 1.0
        x, norm = self.before_norm(node.inputs[0])
        node = replace(node, inputs=(x, *node.inputs[1:]))
        self.absorbed.add(index)
        if (scale := self.absorb_reader(out, "scale")) is not None:
            out, factor = scale, self.nodes[scale].attrs["factor"]
        if (add := self.absorb_reader(out, "add")) is None:
            return Experts(node, out, norm, factor, None)
        return Experts(node, add, norm, factor, self.other_input(add, out))

    def have_same_rope(self, values: Sequence[int], head_dim: int) -> bool:
        if not all(self.has_one_reader(value, "rope") for value in values):
            return False
        first, last = self.nodes[values[0]], self.nodes[values[-1]]
        is_same = first.inputs[1] == last.inputs[1] and first.attrs == last.attrs
        return is_same and first.attrs["head_dim"] == head_dim and "sections" not in first.attrs

    def head_norm(self, x: int, head_dim: int) -> tuple[int, Node | None]:
        """The value before a norm of each head, and that norm; or else the value itself."""
        if not self.has_one_reader(x, "norm") or self.nodes[x].attrs.get("head_dim") != head_dim:
            return x, None
        self.absorbed.add(x)
        return self.nodes[x].inputs[0], self.nodes[x]

    def attention(self, index: int) -> FusedOp:
        """Attention with RoPE inside, if Q and K have the same RoPE, and with the QK norm before that."""
        node = self.nodes[index]
        qk, rest, head_dim, interleaved = node.inputs[:2], node.inputs[2:], node.attrs["head_dim"], None
        self.absorbed.add(index)
        if self.have_same_rope(qk, head_dim):
            self.absorbed.update(qk)
            rope = self.nodes[qk[0]]
            interleaved, rest = rope.attrs["interleaved"], (*rest, rope.inputs[1])
            qk = tuple(self.nodes[value].inputs[0] for value in qk)
        qk, norms = zip(*(self.head_norm(value, head_dim) for value in qk), strict=True)
        return Attention(replace(node, inputs=(*qk, *rest)), index, interleaved, *norms)

    def activated_conv(self, index: int) -> FusedOp | None:
        """A convolution whose node gains the `kind` of the activation after it."""
        if (activation := self.absorb_reader(index, "activation")) is None:
            return None
        self.absorbed.add(index)
        return Single(replace(self.nodes[index], attrs=self.nodes[activation].attrs), activation)

    def added_norm(self, index: int) -> FusedOp | None:
        """A norm whose result is added to the residual stream."""
        if (add := self.absorb_reader(index, "add")) is None:
            return None
        self.absorbed.add(index)
        node = self.nodes[index]
        return Single(replace(node, inputs=(node.inputs[0], self.other_input(add, index))), add)


def _fuse(nodes: Sequence[Node], operand: Operand, has_head: bool) -> list[FusedOp]:
    """The fused ops in running order. A node that fits no pattern runs by itself."""
    fuser = _Fuser(nodes, operand)
    fused = fuser.matmuls(has_head)
    fused += (fuser.experts(index) for index, node in enumerate(nodes) if node.op == "experts")
    fused += (fuser.attention(index) for index, node in enumerate(nodes) if node.op in _ATTENTION_OPS)
    fused += filter(None, (fuser.added_norm(index) for index, node in enumerate(nodes) if node.op == "norm"))
    fused += filter(None, (fuser.activated_conv(index) for index, node in enumerate(nodes) if node.op == "conv"))
    # Nothing runs for indices, which come with the request, or for a slice, which is a view.
    fused += [
        Single(node, index)
        for index, node in enumerate(nodes)
        if index not in fuser.absorbed and not node.definition.gives_indices and node.op != "slice"
    ]
    return sorted(fused, key=lambda op: min(op.writes))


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
        if node.op in _ATTENTION_OPS:
            node = replace(node, attrs={**node.attrs, "head_dim": widths[node.inputs[0]] // node.attrs["heads"]})
        if node.op == "shared_attention":
            node = replace(node, attrs={**node.attrs, "owner": renamed[node.attrs["owner"]]})
        renamed[index] = graph.add(replace(node, inputs=tuple(inputs)), widths[index], index not in for_all)
    result = graph.selection(renamed[output])
    if graph.nodes[result].op == "slice":  # A view cannot be the output buffer.
        graph.add(Node("activation", (result,), attrs={"kind": "none"}), widths[output], True)
    return graph


def _assign_buffers(
    nodes: Sequence[Node], widths: Sequence[int], fused_ops: Sequence[FusedOp]
) -> tuple[dict[int, BufferView], list[int]]:
    """Give each value a buffer, from the fused op that writes it to the last that reads it or a slice of it."""
    owners: list[tuple[int, int]] = []  # (the value that owns the memory, the first column within it)
    for index, node in enumerate(nodes):
        owner, offset = owners[node.inputs[0]] if node.op == "slice" else (index, 0)
        owners.append((owner, offset + node.attrs["start"] if node.op == "slice" else 0))
    last_reads = {owners[value][0]: at for at, op in enumerate(fused_ops) for value in op.reads}
    if head := _output_head(fused_ops):
        last_reads[owners[head.x][0]] = len(fused_ops)

    buffer_widths, buffers = [widths[-1]], {len(nodes) - 1: 0}
    free: dict[int, list[int]] = defaultdict(list)
    for at, op in enumerate(fused_ops):
        for value in op.writes:
            if value not in buffers:
                if not free[widths[value]]:
                    free[widths[value]].append(len(buffer_widths))
                    buffer_widths.append(widths[value])
                buffers[value] = free[widths[value]].pop()
        for owner in {owners[value][0] for value in op.reads}:
            if last_reads[owner] == at and owner in buffers:
                free[widths[owner]].append(buffers[owner])
    views = {
        index: BufferView(buffers[owner], offset, widths[index])
        for index, (owner, offset) in enumerate(owners)
        if owner in buffers
    }
    return views, buffer_widths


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
    graph = _select_rows(nodes, widths, output)
    fused_ops = _fuse(graph.nodes, operand, has_head)
    views, buffer_widths = _assign_buffers(graph.nodes, graph.widths, fused_ops)
    return Plan(tuple(graph.nodes), tuple(fused_ops), frozenset(graph.selected), views, tuple(buffer_widths))
