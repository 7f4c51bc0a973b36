"""A plan as plain data: the steps that one forward pass takes, and where each value lives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from nspeed.ir import Node, Shapes

CURVES = ("activation", "softcap", "clamp")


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


@dataclass(frozen=True)
class Attention(Single):
    """Attention that normalises and turns Q and K itself. With rope, its node has the angles as a fourth input."""

    interleaved: bool | None  # None without rope.
    q_norm: Node | None
    k_norm: Node | None


@dataclass(frozen=True)
class Experts(Single):
    """out = experts(norm(x)) * scale + addend. The addend, if there is one, is its node's second input."""

    norm: Node | None
    scale: float


@dataclass(frozen=True)
class Product:
    """out = curve(linear(x)) * scale * factor(x) + addend"""

    linear: Node
    out: int
    curve: Node | None = None  # One of CURVES.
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


Step: TypeAlias = Single | Matmul


@dataclass(frozen=True)
class Place:
    buffer: int
    offset: int
    width: int


@dataclass(frozen=True)
class Plan:
    """Values are numbered as `nodes`. Buffer 0 is the output."""

    nodes: tuple[Node, ...]
    steps: tuple[Step, ...]
    selected: frozenset[int]  # The values that have a row only for each token whose logits are wanted.
    places: Mapping[int, Place]
    buffer_widths: tuple[int, ...]

    @property
    def head(self) -> Matmul | None:
        """The product that gives the logits. Its input keeps its buffer to the end of the step."""
        return output_head(self.steps)

    def table_sizes(self, shapes: Shapes, index_op: str, axis: int = 0) -> list[int]:
        return table_sizes(self.nodes, shapes, index_op, axis)


def table_sizes(nodes: Sequence[Node], shapes: Shapes, index_op: str, axis: int = 0) -> list[int]:
    """The rows, or the columns, of each table that tokens or positions are looked up in."""
    return [
        shapes[node.attrs.get("table", node.weights["weight"])][axis]  # A rank holds a part of the "table".
        for node in nodes
        if node.op == "embed" and nodes[node.inputs[0]].op == index_op
    ]


def output_head(steps: Sequence[Step]) -> Matmul | None:
    return next((step for step in reversed(steps) if isinstance(step, Matmul) and step.is_head), None)
