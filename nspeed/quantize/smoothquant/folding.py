"""Finds the weights before a matrix that can take its input's scales, which then cost nothing to apply."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nspeed import ir
from nspeed.formats.source import Floats, Tensor
from nspeed.quantize.calibration.graph import CalibrationGraph
from nspeed.quantize.calibration.input_groups import InputGroup


@dataclass(frozen=True)
class Fold:
    """The input is scaled if the rows of the `makers` are, from `first_row` on."""

    makers: tuple[str, ...]
    first_row: int = 0
    routers: tuple[str, ...] = ()  # They read it too, so their columns must make up for that.


class ScaleFuser:
    def __init__(self, graph: ir.Graph, route: CalibrationGraph, tensors: Mapping[str, Tensor]) -> None:
        self._nodes, self._widths, self._tensors = route.nodes, route.widths, tensors
        nodes = (node for entry in graph.entries.values() for node in entry.nodes)
        self._uses = Counter(name for node in nodes for name in node.weights.values())
        self._readers: dict[int, list[ir.Node]] = defaultdict(list)
        for node in route.nodes:
            for source in node.inputs:
                self._readers[source].append(node)

    def fold(self, site: InputGroup) -> Fold | None:
        """Possible if nothing else reads the site's input, and no weight that changes serves another node."""
        if site.kind not in ("linear", "experts"):
            return None
        value = self._nodes[site.at].inputs[0]
        readers = self._readers[value]
        if any(node.op != site.kind for node in readers):
            return None
        matrices = {node.weights[role] for node in readers for role in ("weight", "gate", "up") if role in node.weights}
        routers = tuple(node.weights["router"] for node in readers if node.op == "experts")
        if matrices != set(site.names) or not self._are_private([*matrices, *routers]):
            return None
        found = self._made_by(value)
        return found and Fold(found.makers, found.first_row, routers)

    def _are_private(self, names: Iterable[str]) -> bool:
        return all(self._uses[name] == 1 for name in names)

    def _made_by(self, value: int) -> Fold | None:
        node = self._nodes[value]
        if node.op in ("norm", "linear"):
            names = tuple(node.weights.values())
            is_per_channel = all(self._tensors[name].shape[0] == self._widths[value] for name in names)
            return Fold(names) if is_per_channel and self._are_private(names) else None
        if node.op == "slice":
            found = self._made_by(node.inputs[0]) if self._is_sole_reader(node) else None
            return found and Fold(found.makers, found.first_row + node.attrs["start"])
        private = (source for source in _passed_through(node) if len(self._readers[source]) == 1)
        return next(filter(None, map(self._made_by, private)), None)

    def _is_sole_reader(self, part: ir.Node) -> bool:
        start, stop = part.attrs["start"], part.attrs["stop"]
        others = [node for node in self._readers[part.inputs[0]] if node is not part]
        return all(one.op == "slice" and (one.attrs["stop"] <= start or one.attrs["start"] >= stop) for one in others)


def _passed_through(node: ir.Node) -> Sequence[int]:
    """The inputs for which a positive factor on a column comes out as that factor on the same column."""
    if node.op in ("mul", "scale") or (node.op == "activation" and node.attrs["kind"] == "relu"):
        return node.inputs[::-1]  # A gated MLP has its up projection last.
    if node.op == "attention" and node.attrs["heads"] == node.attrs["kv_heads"]:
        return node.inputs[2:3]
    return ()


def with_scaled_rows(tensor: Tensor, first_row: int, scales: Floats) -> Tensor:
    factors = np.ones(tensor.shape[0], np.float32)
    factors[first_row : first_row + len(scales)] = scales
    factors = factors.reshape(-1, *[1] * (len(tensor.shape) - 1))
    return Tensor(tensor.shape, lambda start, stop: tensor.rows(start, stop) * factors[start:stop])


def with_divided_columns(tensor: Tensor, scales: Floats) -> Tensor:
    return Tensor.from_matrix(tensor.shape, lambda start, stop: tensor.matrix().rows(start, stop) / scales)
