"""Joins nodes into steps. A typical layer becomes five: QKV, attention, output, gate and up, and down."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from nspeed.ir import Node, output_heads
from nspeed.runtime.plan import CURVES, Attention, Experts, Matmul, Product, Single, Step

# Inputs of the step, and views: nothing runs for them.
_FREE_OPS = ("tokens", "positions", "infill_positions", "prefix_positions", "source_reached", "slice")
# Each task of a matmul searches the products for its own.
_MOST_PRODUCTS = 64


class _Fuser:
    def __init__(self, nodes: Sequence[Node], operand: Callable[[str], Hashable]) -> None:
        self.nodes = nodes
        self.operand = operand
        self.absorbed: set[int] = set()
        self.users: dict[int, list[int]] = defaultdict(list)
        for index, node in enumerate(nodes):
            for source in node.inputs:
                self.users[source].append(index)
        # The values that some reader takes as they are. Matrices can apply a norm on their way.
        self.needed_whole = {source for node in nodes if node.op not in ("linear", "experts") for source in node.inputs}

    def is_private(self, index: int, op: str) -> bool:
        """Whether the node is an `op` that only one other node reads, so that its value need not be stored."""
        return self.nodes[index].op == op and len(self.users[index]) == 1

    def next_node(self, index: int, *ops: str) -> int | None:
        """The one node that reads this value, if it is one of `ops` and no other step has taken it."""
        users = self.users[index]
        return (
            users[0] if len(users) == 1 and self.nodes[users[0]].op in ops and users[0] not in self.absorbed else None
        )

    def other_input(self, binary: int, known: int) -> int:
        first, second = self.nodes[binary].inputs
        return second if first == known else first

    def input_key(self, linear: Node) -> Hashable:
        return linear.inputs[0], self.operand(linear.weights["weight"])

    def product(self, index: int) -> Product:
        """A linear node, with as much of the work after it as its epilogue can do."""
        product = Product(self.nodes[index], index)
        self.absorbed.add(index)
        if (curve := self.next_node(index, *CURVES)) is not None:
            product = replace(product, out=curve, curve=self.nodes[curve])
            self.absorbed.add(curve)
        if (scale := self.next_node(product.out, "scale")) is not None:
            product = replace(product, out=scale, scale=self.nodes[scale].attrs["factor"])
            self.absorbed.add(scale)
        if (mul := self.next_node(product.out, "mul")) is not None:
            factor = self.other_input(mul, product.out)
            is_free = self.is_private(factor, "linear") and factor not in self.absorbed
            if is_free and self.input_key(self.nodes[factor]) == self.input_key(product.linear):
                product = replace(product, out=mul, factor=self.nodes[factor])
                self.absorbed.update((mul, factor))
        if (add := self.next_node(product.out, "add")) is not None:
            product = replace(product, out=add, addend=self.other_input(add, product.out))
            self.absorbed.add(add)
        return product

    def matmuls(self) -> list[Step]:
        linears = [index for index, node in enumerate(self.nodes) if node.op == "linear"]
        heads = set() if any(node.op == "store" for node in self.nodes) else output_heads(self.nodes)
        # Gates go first, so that each finds its up projection still free.
        linears.sort(key=lambda index: self.next_node(index, "activation") is None)
        groups: dict[tuple[Hashable, bool, int | None], list[Product]] = defaultdict(list)
        for index in linears:
            if index not in self.absorbed:
                product = self.product(index)
                # A product with an addend must wait for it, so it stays alone.
                alone = None if product.addend is None else index
                groups[self.input_key(product.linear), index in heads, alone].append(product)
        return [
            self.matmul(products[start : start + _MOST_PRODUCTS], is_head)
            for (_, is_head, _), products in groups.items()
            for start in range(0, len(products), _MOST_PRODUCTS)
        ]

    def matmul(self, products: list[Product], is_head: bool) -> Matmul:
        return Matmul(*self.before_norm(products[0].linear.inputs[0]), tuple(products), is_head)

    def before_norm(self, x: int) -> tuple[int, Node | None]:
        """The value before a norm, and that norm, if all that read it can apply it; or else the value itself."""
        if self.nodes[x].op != "norm" or x in self.needed_whole:
            return x, None
        self.absorbed.add(x)
        return self.nodes[x].inputs[0], self.nodes[x]

    def experts(self, index: int) -> Step:
        node, out, factor = self.nodes[index], index, 1.0
        x, norm = self.before_norm(node.inputs[0])
        self.absorbed.add(index)
        if (scale := self.next_node(out, "scale")) is not None:
            out, factor = scale, self.nodes[scale].attrs["factor"]
            self.absorbed.add(scale)
        if (add := self.next_node(out, "add")) is None:
            return Experts(replace(node, inputs=(x,)), out, norm, factor)
        self.absorbed.add(add)
        return Experts(replace(node, inputs=(x, self.other_input(add, out))), add, norm, factor)

    def turned_alike(self, q: int, k: int, head_dim: int) -> bool:
        if not (self.is_private(q, "rope") and self.is_private(k, "rope")):
            return False
        q_rope, k_rope = self.nodes[q], self.nodes[k]
        is_same = q_rope.inputs[1] == k_rope.inputs[1] and q_rope.attrs == k_rope.attrs
        return is_same and q_rope.attrs["head_dim"] == head_dim

    def head_norm(self, x: int, head_dim: int) -> tuple[int, Node | None]:
        """The value before a norm of each head, and that norm; or else the value itself."""
        if not self.is_private(x, "norm") or self.nodes[x].attrs.get("head_dim") != head_dim:
            return x, None
        self.absorbed.add(x)
        return self.nodes[x].inputs[0], self.nodes[x]

    def attention(self, index: int) -> Step:
        """Attention with the rope of Q and K inside, if they are turned alike, and the norms before that."""
        node = self.nodes[index]
        (q, k, *rest), head_dim, interleaved = node.inputs, node.attrs["head_dim"], None
        self.absorbed.add(index)
        if self.turned_alike(q, k, head_dim):
            self.absorbed.update((q, k))
            interleaved = self.nodes[q].attrs["interleaved"]
            (q, angles), k = self.nodes[q].inputs, self.nodes[k].inputs[0]
            rest.append(angles)
        (q, q_norm), (k, k_norm) = self.head_norm(q, head_dim), self.head_norm(k, head_dim)
        return Attention(replace(node, inputs=(q, k, *rest)), index, interleaved, q_norm, k_norm)

    def added_norm(self, index: int) -> Step | None:
        """A norm whose result goes into the residual."""
        if (add := self.next_node(index, "add")) is None:
            return None
        self.absorbed.update((index, add))
        node = self.nodes[index]
        return Single(replace(node, inputs=(node.inputs[0], self.other_input(add, index))), add)


def fuse(nodes: Sequence[Node], operand: Callable[[str], Hashable]) -> list[Step]:
    """Steps in running order. Weights can share a step if `operand` gives the same for their names."""
    fuser = _Fuser(nodes, operand)
    steps = fuser.matmuls()
    steps += (fuser.experts(index) for index, node in enumerate(nodes) if node.op == "experts")
    steps += (fuser.attention(index) for index, node in enumerate(nodes) if node.op == "attention")
    steps += filter(None, (fuser.added_norm(index) for index, node in enumerate(nodes) if node.op == "norm"))
    steps += [
        Single(node, index)
        for index, node in enumerate(nodes)
        if index not in fuser.absorbed and node.op not in _FREE_OPS
    ]
    return sorted(steps, key=lambda step: min(step.writes))
