"""Estimates work from shapes alone. The unit is the time of one multiply-add in a large product of f32 matrices."""

import math
from collections.abc import Iterable, Mapping
from typing import Protocol

from nspeed import ir
from nspeed.formats.weights.stored import Loadable
from nspeed.formats.weights.weight_format import Plain

QUANTIZED = 0.4  # A multiply-add with quantized weights.
# For each weight: reading it as a float, rounding it to nearest, the search of error feedback, and writing it.
READ, NEAREST, _FEEDBACK, WRITE = 70, 400, 900, 30
_HESSIAN_ENTRY = 900  # The passes that copy, rotate and reorder a Hessian.


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


def products(nodes: Iterable[ir.Node], tensors: Mapping[str, Shaped]) -> float:
    """The multiply-adds of one token."""
    return sum(size for node in nodes for _, size in _products(node, tensors))


def forward(nodes: Iterable[ir.Node], weights: Mapping[str, Loadable]) -> float:
    """The work of one token."""
    sizes = (pair for node in nodes for pair in _products(node, weights))
    return sum(size * (1 if isinstance(weights[name].format, Plain) else QUANTIZED) for name, size in sizes)


def _products(node: ir.Node, tensors: Mapping[str, Shaped]) -> Iterable[tuple[str, float]]:
    for name, use in node.weight_uses:
        if use.is_linear:
            shape = tensors[name].shape
            yield name, math.prod(shape[-2:]) * node.attrs.get("used", math.prod(shape[:-2]))


def hessian(tokens: float, width: int) -> float:
    """Summing it and factorising it."""
    return width * width * (tokens / 2 + width / 4 + _HESSIAN_ENTRY)


def rounding(shape: tuple[int, ...], *, error_feedback: bool) -> float:
    return math.prod(shape) * (READ + (_FEEDBACK + shape[-1] / 2 if error_feedback else NEAREST))
