"""Estimates work from shapes alone. The unit is the time of one multiply-add in a large product of f32 matrices."""

import math
from collections.abc import Iterable, Mapping
from typing import Protocol

from nspeed import ir
from nspeed.formats.weights.stored import Loadable
from nspeed.formats.weights.weight_format import Plain
from nspeed.quantize.calibration.hessian import WIDEST_BLOCK, hessian_blocks

QUANTIZED = 0.45  # A multiply-add with quantized weights, with its share of attention.
_PRODUCT = 0.31  # One in the int8 products of a Hessian and of error feedback.
# For each weight: reading it as a float, rounding it to nearest, the search of error feedback, and writing it.
READ, NEAREST, _FEEDBACK, WRITE = 70, 400, 750, 30
_HESSIAN_INPUT, _HESSIAN_ENTRY = 70, 250  # The passes over each input value, and over each entry.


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
    sizes = [block.stop - block.start for block in hessian_blocks(width)]
    entries = sum(size * size * (tokens / 2 * _PRODUCT + size / 5 + _HESSIAN_ENTRY) for size in sizes)
    return tokens * width * _HESSIAN_INPUT + entries


def rounding(shape: tuple[int, ...], *, error_feedback: bool) -> float:
    feedback = _FEEDBACK + min(shape[-1], WIDEST_BLOCK) / 2 * _PRODUCT
    return math.prod(shape) * (READ + (feedback if error_feedback else NEAREST))
