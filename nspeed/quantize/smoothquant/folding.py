"""Finds the weights before a matrix that can take its input's scales, which then cost nothing to apply."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nspeed import ir
from nspeed.formats.source import Floats, Tensor
from nspeed.quantize.calibration.input_groups import InputGroup
from nspeed.quantize.calibration.session import FloatModel


@dataclass(frozen=True)
class Fold:
    """Scaling the rows of the weights `producers`, from `first_row` on, scales the input."""

    producers: tuple[str, ...]
    first_row: int = 0
    routers: tuple[str, ...] = ()  # They read the input too, so their columns must make up for its scales.


class ScaleFuser:
    def __init__(self, model: FloatModel) -> None:
        self._nodes, self._widths = model.calibration_graph.nodes, model.calibration_graph.widths
        self._tensors = model.tensors
        nodes = (node for entry in model.graph.entries.values() for node in entry.nodes)
        self._uses = Counter(name for node in nodes for name in node.weights.values())
        self._readers: dict[int, list[ir.Node]] = defaultdict(list)
        for node in self._nodes:
            for source in node.inputs:
                self._readers[source].append(node)

    def fold(self, group: InputGroup) -> Fold | None:
        """Possible if nothing else reads the group's input, and no weight that changes serves another node."""
        if group.use not in (ir.WeightUse.MATRIX, ir.WeightUse.EXPERT_IN):
            return None
        value = self._nodes[group.at].inputs[0]
        readers = self._readers[value]
        if any(node.op != self._nodes[group.at].op or value in node.inputs[1:] for node in readers):
            return None
        uses = [pair for node in readers for pair in node.weight_uses]
        matrices = {name for name, use in uses if use is group.use}
        scored = (pair for node in readers if node.inputs[-1] == value for pair in node.weight_uses)
        routers = tuple(name for name, use in scored if use is ir.WeightUse.ROUTER)
        if matrices != set(group.names) or not self._are_private([*matrices, *routers]):
            return None
        found = self._fold_into(value)
        return found and Fold(found.producers, found.first_row, routers)

    def _are_private(self, names: Iterable[str]) -> bool:
        return all(self._uses[name] == 1 for name in names)

    def _fold_into(self, value: int) -> Fold | None:
        node = self._nodes[value]
        if node.definition.absorbs_scales:
            names = tuple(node.weights.values())
            is_per_channel = all(self._tensors[name].shape[0] == self._widths[value] for name in names)
            return Fold(names) if "weight" in node.weights and is_per_channel and self._are_private(names) else None
        if node.op == "slice":
            found = self._fold_into(node.inputs[0]) if self._is_sole_reader(node) else None
            return found and Fold(found.producers, found.first_row + node.attrs["start"])
        passed = (node.inputs[at] for at in node.definition.passes_scales(node.attrs))
        private = (source for source in passed if len(self._readers[source]) == 1)
        return next(filter(None, map(self._fold_into, private)), None)

    def _is_sole_reader(self, part: ir.Node) -> bool:
        start, stop = part.attrs["start"], part.attrs["stop"]
        others = [node for node in self._readers[part.inputs[0]] if node is not part]
        return all(one.op == "slice" and (one.attrs["stop"] <= start or one.attrs["start"] >= stop) for one in others)


def with_scaled_rows(tensor: Tensor, first_row: int, scales: Floats) -> Tensor:
    factors = np.ones(tensor.shape[0], np.float32)
    factors[first_row : first_row + len(scales)] = scales
    factors = factors.reshape(-1, *[1] * (len(tensor.shape) - 1))
    return Tensor(tensor.shape, lambda start, stop: tensor.rows(start, stop) * factors[start:stop])


def with_divided_columns(tensor: Tensor, scales: Floats) -> Tensor:
    return Tensor.from_matrix(tensor.shape, lambda start, stop: tensor.matrix().rows(start, stop) / scales)
