"""Unquantized weights for the kernels. A table and a stack of experts are too large to hold, and are read in parts."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np

from nspeed import ir
from nspeed.formats.save import QuantizedTensor, check_finite, encode_plain
from nspeed.formats.source import Bytes, Floats, Tensor
from nspeed.formats.weights.codes import pack
from nspeed.formats.weights.stored import HeldWeight, Loadable
from nspeed.formats.weights.weight_format import Plain, numpy_type
from nspeed.quantize.calibration import work
from nspeed.quantize.calibration.subgraph import Subgraph

_F32 = Plain("f32")
_STEP_TOKENS = 512
_STACKS = ("gate", "up", "down")
_GATING = ("limit", "alpha", "up_offset")


@dataclass(frozen=True, kw_only=True)
class FloatWeight(HeldWeight):
    """It is read from the model anew for each use."""

    name: str
    tensor: Tensor

    @classmethod
    def of(cls, name: str, tensor: Tensor, form: Plain = _F32) -> Self:
        def read() -> Floats:
            values = np.ascontiguousarray(tensor.read())
            check_finite(name, values)
            return values

        def data() -> Bytes:
            # Block by block, so that the reader's temporaries stay small.
            matrix = tensor.matrix()
            values = np.empty(matrix.shape, numpy_type(form.number))
            for start, stop in matrix.blocks():
                check_finite(name, rows := matrix.rows(start, stop))
                values[start:stop] = encode_plain(name, form, rows)
            return values.reshape(-1).view(np.uint8)

        return cls(tensor.shape, form, data, read, name=name, tensor=tensor)

    def part(self, start: int, stop: int) -> HeldWeight:
        """This run of the first axis."""
        assert isinstance(self.format, Plain)
        matrix = self.tensor.matrix()
        skipped = start * (matrix.shape[0] // self.shape[0])
        shape = (stop - start, *self.shape[1:])
        tensor = Tensor.from_matrix(shape, lambda first, last: matrix.rows(skipped + first, skipped + last))
        return FloatWeight.of(self.name, tensor, self.format)


class KeptWeight(FloatWeight):
    """A stack that keeps its published codes. Its parts run on those, as they will in the file, and sooner."""

    def part(self, start: int, stop: int) -> HeldWeight:
        tensor, floats, each = self.tensor, super().part(start, stop), math.prod(self.shape[1:-1])
        assert isinstance(tensor, QuantizedTensor)

        def data() -> Bytes:
            return pack(tensor.format, tensor.codes(start * each, stop * each)).reshape(-1)

        return HeldWeight(floats.shape, tensor.format, data, floats.read)


def look_up(node: ir.Node, windows: Sequence[Sequence[int]], weights: Mapping[str, Loadable]) -> Floats:
    """The value of an embed node, for which only the rows of these tokens are read."""
    table = weights[node.weights["weight"]]
    assert isinstance(table, FloatWeight)
    assert isinstance(table.format, Plain)
    tokens, places = np.unique(list(chain.from_iterable(windows)), return_inverse=True)
    rows = np.concatenate([table.tensor.rows(token, token + 1) for token in tokens.tolist()])
    check_finite(table.name, rows)
    values: Floats = encode_plain(table.name, table.format, rows).astype(np.float32)[places]
    values *= np.float32(node.attrs.get("factor", 1.0))
    return values


def routing(node: ir.Node, x: Floats, weights: Mapping[str, Loadable], threads: int) -> Floats:
    """[tokens, experts]: the weight that an experts node gives each expert, which is 0 unless it is chosen.

    `x` is the router's input. The kernel itself decides. It runs on stand-ins, each of which passes a constant input on
    to a column of its own.
    """
    experts, width = math.prod(weights[node.weights["down"]].shape[:-2]), x.shape[1]
    router = np.pad(weights[node.weights["router"]].read().reshape(experts, width), ((0, 0), (0, 1)))
    constant = np.zeros((experts, 1, width + 1), np.float32)
    constant[..., -1] = 1
    arrays = {"router": router, "up": constant, "down": np.eye(experts, dtype=np.float32)[..., None]}
    own: dict[str, Loadable] = {role: _held(values) for role, values in arrays.items()}
    own |= {role: weights[node.weights[role]] for role in ("bias", "router_bias", "scales") if role in node.weights}
    attrs = {name: value for name, value in node.attrs.items() if name not in _GATING}
    inputs = np.pad(x, ((0, 0), (0, 1)), constant_values=1)
    return _run_alone(replace(node, attrs={**attrs, "kind": "none"}), own, inputs, threads)


def run_experts(
    node: ir.Node,
    inputs: Sequence[Floats],
    weights: Mapping[str, Loadable],
    threads: int,
    count: Callable[[float], None],
) -> Floats:
    """The value of an experts node, with one expert in memory at a time. `count` hears of the work."""
    x, shares = inputs[0], routing(node, inputs[-1], weights, threads)
    stacks = {role: weights[node.weights[role]] for role in _STACKS if role in node.weights}
    biases = {
        role: weights[node.weights[role]].read().reshape(shares.shape[1], 1, -1)
        for role in (f"{stack}_bias" for stack in stacks)
        if role in node.weights
    }
    attrs = {name: value for name, value in node.attrs.items() if name in ("kind", *_GATING)}
    alone = ir.Node(node.op, attrs={**attrs, "used": 1, "scoring": "softmax", "normalize": True})
    router = _held(np.zeros((1, x.shape[1]), np.float32))
    total = np.zeros((len(x), stacks["down"].shape[1]), np.float32)
    for expert in np.flatnonzero(shares.any(axis=0)).tolist():
        own: dict[str, Loadable] = {role: _held(rows[expert]) for role, rows in biases.items()}
        own |= {role: one.part(expert, expert + 1) for role, one in stacks.items() if isinstance(one, FloatWeight)}
        tokens = np.flatnonzero(shares[:, expert])
        total[tokens] += shares[tokens, expert, None] * _run_alone(alone, {**own, "router": router}, x[tokens], threads)
        count(len(tokens) * work.forward([replace(alone, weights={role: role for role in own})], own))
    return total


def _run_alone(node: ir.Node, weights: Mapping[str, Loadable], x: Floats, threads: int) -> Floats:
    """Runs an experts node on weights that are named by their roles."""
    nodes = [ir.Node("features"), replace(node, inputs=(0,), weights={role: role for role in weights})]
    subgraph = Subgraph(nodes, [x.shape[1], weights["down"].shape[1]], [0], [1], weights, threads)
    steps = [[0] * min(_STEP_TOKENS, len(x) - start) for start in range(0, len(x), _STEP_TOKENS)]
    return subgraph.run(steps, {0: x})[1]


def _held(values: Floats) -> HeldWeight:
    return HeldWeight(values.shape, _F32, lambda: values.reshape(-1).view(np.uint8), lambda: values)
