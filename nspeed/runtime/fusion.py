"""Fuses a graph's nodes into few ops, since all threads wait for each other at the end of every op."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from nspeed import ir
from nspeed.formats.weights.codes import PANEL_ROWS
from nspeed.ir import Node

# Tells, by a weight's name, the form in which its kernel takes its input. Weights that agree can share a matmul.
Operand: TypeAlias = Callable[[str], Hashable]

# The ops that the kernels take as a ScaledActivation.
_ACTIVATION_OPS = ("activation", "softcap", "clamp")
ATTENTION_OPS = ("attention", "shared_attention")
# Each task of a matmul searches the products for its own, so their number must stay small.
_MAX_PRODUCTS = 64
# The ops that the kernels take as row steps: a row of the result needs only that row of each input.
_ROW_OPS = (*_ACTIVATION_OPS, "add", "clip", "concat", "mul", "norm", "rope", "scale")
# Each step has a row in every thread's scratch memory.
_MAX_ROW_STEPS = 16


@dataclass(frozen=True)
class Single:
    """A node that runs by itself, or is one of several row steps."""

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
class RowSteps:
    """Steps that one thread takes in turn on a row. A value that only they read needs no buffer."""

    steps: tuple[Single, ...] = ()

    @property
    def reads(self) -> tuple[int, ...]:
        return tuple(value for step in self.steps for value in step.reads)

    @property
    def writes(self) -> tuple[int, ...]:
        return tuple(step.out for step in self.steps)

    @property
    def label(self) -> str:
        return "+".join(dict.fromkeys(step.label for step in self.steps))


@dataclass(frozen=True)
class Attention(Single):
    """Attention with the norms of its heads and RoPE inside. With RoPE, its node has the angles as a last input.

    If it shares another's cache, its node lacks the inputs K and V.
    """

    interleaved: bool | None  # None without RoPE.
    q_norm: Node | None
    k_norm: Node | None = None
    v_norm: Node | None = None
    values_in_keys: bool = False  # Each value is the end of its key, so the cache holds only the keys.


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
    """Products that share an input, which is normalised and quantized once for all. The prologue computes it."""

    x: int
    norm: Node | None
    products: tuple[Product, ...]
    is_head: bool
    prologue: RowSteps = RowSteps()

    @property
    def addends(self) -> tuple[int, ...]:
        return tuple(product.addend for product in self.products if product.addend is not None)

    @property
    def reads(self) -> tuple[int, ...]:
        return (self.x, *self.addends, *self.prologue.reads)

    @property
    def writes(self) -> tuple[int, ...]:
        return (*(product.out for product in self.products), *self.prologue.writes)

    @property
    def label(self) -> str:
        if self.is_head:
            return "matmul head"
        names = [node.weights["weight"] for one in self.products for node in (one.linear, one.factor) if node]
        return "matmul " + "+".join(dict.fromkeys(name.removesuffix(".weight").rpartition(".")[2] for name in names))


FusedOp: TypeAlias = Single | RowSteps | Matmul


def memory_owners(nodes: Sequence[Node]) -> list[tuple[int, int]]:
    """For each value, the one that owns its memory and its first column in that. Only a slice's owner is another."""
    owners: list[tuple[int, int]] = []
    for index, node in enumerate(nodes):
        owner, offset = owners[node.inputs[0]] if node.op == "slice" else (index, 0)
        owners.append((owner, offset + node.attrs["start"] if node.op == "slice" else 0))
    return owners


def _readers(nodes: Sequence[Node]) -> dict[int, list[int]]:
    readers: dict[int, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        for source in node.inputs:
            readers[source].append(index)
    return readers


def split_joint_gates(nodes: Sequence[Node], output: int) -> list[Node]:
    """The halves of a joint gate and up matrix become linear nodes with the attribute `rows`, which fuse as usual."""
    readers, result = _readers(nodes), list(nodes)
    for mul in (node for node in nodes if node.op == "mul"):
        for activated, up in (mul.inputs, mul.inputs[::-1]):
            if nodes[activated].op != "activation":
                continue
            halves = nodes[activated].inputs[0], up
            if not all(nodes[half].op == "slice" and nodes[half].attrs["start"] % PANEL_ROWS == 0 for half in halves):
                continue
            joint = nodes[up].inputs[0]
            if nodes[joint].op == "linear" and joint != output and readers[joint] == sorted(halves):
                for half in halves:
                    cut = nodes[half].attrs
                    result[half] = replace(nodes[joint], attrs={"rows": range(cut["start"], cut["stop"])})
    return result


class _Fuser:
    def __init__(self, nodes: Sequence[Node], widths: Sequence[int], operand: Operand) -> None:
        self.nodes, self.widths = nodes, widths
        self.operand = operand
        self.absorbed: set[int] = set()
        self.readers = _readers(nodes)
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
        """Attention with RoPE inside, if Q and K have the same RoPE, and with the norms of the heads before that."""
        node = self.nodes[index]
        qk, v, head_dim = node.inputs[:2], node.inputs[2:], node.attrs["head_dim"]
        angles, interleaved = [], None
        self.absorbed.add(index)
        if self.have_same_rope(qk, head_dim):
            self.absorbed.update(qk)
            rope = self.nodes[qk[0]]
            angles, interleaved = [rope.inputs[1]], rope.attrs["interleaved"]
            qk = tuple(self.nodes[value].inputs[0] for value in qk)
        if v and node.attrs["kv_heads"] == 1 and self.ends_with(qk[1], v[0], after=sum(self.widths[x] for x in angles)):
            q, q_norm = self.head_norm(qk[0], head_dim)
            node = replace(node, inputs=(q, qk[1], *v, *angles))
            return Attention(node, index, interleaved, q_norm, values_in_keys=True)
        sizes = head_dim, head_dim, self.widths[index] // node.attrs["heads"]
        qkv, (q_norm, *kv_norms) = zip(*map(self.head_norm, (*qk, *v), sizes), strict=True)
        return Attention(replace(node, inputs=(*qkv, *angles)), index, interleaved, q_norm, *kv_norms)

    def ends_with(self, k: int, v: int, *, after: int) -> bool:
        """Whether V is the last part of K, as MLA's latent is, and starts after the columns that RoPE turns."""
        key = self.nodes[k]
        return key.op == "concat" and key.inputs[-1] == v and self.widths[k] - self.widths[v] >= after

    def activated_conv(self, index: int) -> FusedOp | None:
        """A convolution whose node gains the `kind` of the activation after it."""
        if (activation := self.absorb_reader(index, "activation")) is None:
            return None
        self.absorbed.add(index)
        return Single(replace(self.nodes[index], attrs=self.nodes[activation].attrs), activation)


def _group_row_steps(nodes: Sequence[Node], fused_ops: Sequence[FusedOp]) -> list[FusedOp]:
    """Row steps wait for the first other op that needs them. They become its prologue, or else one op before it."""
    owners = memory_owners(nodes)
    waiting: dict[int, Single] = {}
    grouped: list[FusedOp] = []

    def take_steps_for(values: Iterable[int]) -> tuple[Single, ...]:
        wanted, steps = list(values), []
        while wanted:
            if step := waiting.pop(owners[wanted.pop()][0], None):
                steps.append(step)
                wanted += step.reads
        return tuple(sorted(steps, key=lambda step: step.out))

    def emit(steps: tuple[Single, ...]) -> None:
        grouped.extend(RowSteps(steps[at : at + _MAX_ROW_STEPS]) for at in range(0, len(steps), _MAX_ROW_STEPS))

    for op in fused_ops:
        if isinstance(op, Single) and op.node.op in _ROW_OPS:
            waiting[op.out] = op
        elif isinstance(op, Matmul):
            # One thread stores the prologue's results while others already multiply, so none can be an addend.
            before, steps = take_steps_for(op.addends), take_steps_for([op.x])
            emit(before + steps[:-_MAX_ROW_STEPS])
            grouped.append(replace(op, prologue=RowSteps(steps[-_MAX_ROW_STEPS:])))
        else:
            emit(take_steps_for(op.reads))
            grouped.append(op)
    emit(take_steps_for(waiting))
    return grouped


def fuse(nodes: Sequence[Node], widths: Sequence[int], operand: Operand, has_head: bool) -> list[FusedOp]:
    """The fused ops in running order. A node that fits no pattern runs by itself."""
    fuser = _Fuser(nodes, widths, operand)
    fused = fuser.matmuls(has_head)
    fused += (fuser.experts(index) for index, node in enumerate(nodes) if node.op == "experts")
    fused += (fuser.attention(index) for index, node in enumerate(nodes) if node.op in ATTENTION_OPS)
    fused += filter(None, (fuser.activated_conv(index) for index, node in enumerate(nodes) if node.op == "conv"))
    # Nothing runs for indices, which come with the request, or for a slice, which is a view.
    fused += [
        Single(node, index)
        for index, node in enumerate(nodes)
        if index not in fuser.absorbed and not node.definition.gives_indices and node.op != "slice"
    ]
    return _group_row_steps(nodes, sorted(fused, key=lambda op: min(op.writes)))
