"""The places on a route where matrices read an input, and what each of them reads there."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nspeed import ir
from nspeed.formats.save import check_finite
from nspeed.formats.source import Floats, Tensor
from nspeed.quantize.calibration.graph import CalibrationGraph
from nspeed.quantize.calibration.runner import LayerwiseRunner, Subgraph

_LEAST_EXPERT_TOKENS = 256


@dataclass(frozen=True)
class InputGroup:
    """Matrices that share an input. `kind` is linear, head_linear, experts, expert_down, or embed for a table."""

    names: tuple[str, ...]
    at: int  # The first node that uses one of them.
    kind: str

    @property
    def takes_transform(self) -> bool:
        return self.kind not in ("embed", "head_linear")


def find_sites(route: CalibrationGraph, names: Collection[str]) -> list[InputGroup]:
    """In running order. A table that is also the head counts as the head."""
    needed = [(index, route.nodes[index]) for index in sorted(route.last_reads)]
    multiplied = {name for _, node in needed if node.op != "embed" for name in node.weights.values()}
    found: dict[tuple[int, str], tuple[int, list[str]]] = {}
    left = set(names)
    for index, node in needed:
        for role in ("weight", "gate", "up", "down"):
            name = node.weights.get(role)
            if name in left and not (node.op == "embed" and name in multiplied):
                left.remove(name)
                kind = "expert_down" if role == "down" else node.op
                found.setdefault((node.inputs[0] if kind == "linear" else index, kind), (index, []))[1].append(name)
    return [InputGroup(tuple(names), at, kind) for (_, kind), (at, names) in found.items()]


def site_inputs(site: InputGroup, walk: LayerwiseRunner, tensors: Mapping[str, Tensor]) -> list[Floats]:
    """Walk to the site. A stack may have other inputs for each of its matrices, and a table has none."""
    walk.advance(site.at)
    if site.kind == "embed":
        return []
    node = walk.route.nodes[site.at]
    x = walk.values[node.inputs[0]]
    if site.kind == "head_linear":
        heads, _, inputs = tensors[site.names[0]].shape
        return list(x.reshape(len(x), heads, -1)[:, :, :inputs].transpose(1, 0, 2))
    return list(_inner_values(node, x, tensors)) if site.kind == "expert_down" else [x]


def _inner_values(node: ir.Node, x: Floats, tensors: Mapping[str, Tensor]) -> Iterator[Floats]:
    """Each expert takes its fair share of the tokens, those that lean most to it, so that a rare one gets enough."""
    scores = x @ tensors[node.weights["router"]].read().T
    scores -= scores.max(axis=1, keepdims=True)
    experts, inner = scores.shape[1], tensors[node.weights["down"]].shape[-1]
    count = max(_LEAST_EXPERT_TOKENS, len(x) * node.attrs["used"] // experts)
    activation = ir.Node("activation", (0,), attrs={"kind": node.attrs["kind"]})
    curve = Subgraph([ir.Node("features"), activation], [inner, inner], [0], [1], {}, 1)
    stacks = [tensors[node.weights[role]].matrix() for role in ("gate", "up") if role in node.weights]
    for expert in range(experts):
        rows = x[np.argsort(-scores[:, expert], kind="stable")[:count]]
        each = stacks[0].shape[0] // experts
        both = np.concatenate([rows @ stack.rows(expert * each, (expert + 1) * each).T for stack in stacks], axis=1)
        tokens = [[0] * len(part) for part in np.array_split(rows, -(-len(rows) // _LEAST_EXPERT_TOKENS))]
        values = curve.run(tokens, {0: both[:, :inner]})[1] * both[:, inner:]
        check_finite(node.weights["gate"], values)
        yield values
