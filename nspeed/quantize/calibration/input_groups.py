"""Input groups: the matrices that read one input, such as Q, K and V, and so share a Hessian or smoothing scales."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nspeed import ir
from nspeed.errors import OptionError
from nspeed.formats.save import check_finite
from nspeed.formats.source import Floats, Tensor
from nspeed.formats.weights.codes import ceil_div
from nspeed.quantize.calibration.floats import routing
from nspeed.quantize.calibration.graph import CalibrationGraph, LayerwiseRunner
from nspeed.quantize.calibration.subgraph import Subgraph

# The other experts' tokens may say nothing about one that fewer reach. It keeps to its own, and so close to RTN.
_RARE_EXPERT_TOKENS = 32
_MOST_EXPERT_TOKENS = 1024
_LEAST_RANGE_TOKENS = _STEP_TOKENS = 256


@dataclass(frozen=True)
class InputGroup:
    names: tuple[str, ...]
    at: int  # The first node that uses one of them.
    use: ir.WeightUse  # A table that is only looked up is a group too.

    @property
    def takes_transform(self) -> bool:
        return self.use not in (ir.WeightUse.TABLE, ir.WeightUse.PER_HEAD)


def find_input_groups(graph: CalibrationGraph, names: Collection[str]) -> list[InputGroup]:
    """The groups of these matrices, in running order. A table that is also the head counts as the head."""
    uses = [(index, name, use) for index in sorted(graph.last_reads) for name, use in graph.nodes[index].weight_uses]
    multiplied = {name for _, name, use in uses if use.is_linear}
    found: dict[tuple[int, ir.WeightUse], tuple[int, list[str]]] = {}
    left = set(names)
    for index, name, use in uses:
        if name in left and (use.is_linear or (use is ir.WeightUse.TABLE and name not in multiplied)):
            left.remove(name)
            shared = graph.nodes[index].inputs[0] if use is ir.WeightUse.MATRIX else index
            found.setdefault((shared, use), (index, []))[1].append(name)
    return [InputGroup(tuple(names), at, use) for (_, use), (at, names) in found.items()]


def group_inputs(
    group: InputGroup, runner: LayerwiseRunner, tensors: Mapping[str, Tensor], *, for_ranges: bool = False
) -> list[Floats]:
    """Runs the model up to the group. A stack may have other inputs for each of its matrices, and a table has none.

    An expert has the tokens that reach it. `for_ranges` adds the near misses, since a range must cover a rare one too.
    """
    runner.advance(group.at)
    node = runner.graph.nodes[group.at]
    if group.use is ir.WeightUse.TABLE:
        return []
    x = runner.values[node.inputs[0]]
    if group.use is ir.WeightUse.MATRIX:
        return [x]
    if group.use is ir.WeightUse.PER_HEAD:
        heads, _, inputs = tensors[group.names[0]].shape
        return list(x.reshape(len(x), heads, -1)[:, :, :inputs].transpose(1, 0, 2))
    if not has_known_inputs(node, group.use):
        raise OptionError(
            f"Calibration cannot find the inputs of {group.names[0]} in the op {node.op}. Use method rtn."
        )
    if for_ranges and group.use is ir.WeightUse.EXPERT_IN:
        return [x]
    scored = runner.values[node.inputs[-1]]
    if for_ranges:
        return list(_inner_values(node, x, _highest_scoring(node, scored, tensors), tensors))
    routed = [np.flatnonzero(shares) for shares in routing(node, scored, runner.weights, runner.threads).T]
    if group.use is ir.WeightUse.EXPERT_IN:
        return [x[tokens] if len(tokens) < _RARE_EXPERT_TOKENS else x for tokens in routed]
    most = max(_MOST_EXPERT_TOKENS, tensors[group.names[0]].shape[-1])
    return list(_inner_values(node, x, [tokens[:: 1 + len(tokens) // (most + 1)] for tokens in routed], tensors))


def has_known_inputs(node: ir.Node, use: ir.WeightUse) -> bool:
    return use not in (ir.WeightUse.EXPERT_IN, ir.WeightUse.EXPERT_OUT) or node.op == "experts"


def row_runs(rows: int, each: int, step: int) -> list[tuple[int, int, int]]:
    """Cuts a stack, whose parts of `each` rows have inputs of their own, into runs: (part, start, stop)."""
    starts = ((part, start) for part in range(rows // each) for start in range(part * each, (part + 1) * each, step))
    return [(part, start, min(start + step, (part + 1) * each)) for part, start in starts]


def _highest_scoring(node: ir.Node, x: Floats, tensors: Mapping[str, Tensor]) -> list[NDArray[np.intp]]:
    scores = x @ tensors[node.weights["router"]].read().reshape(-1, x.shape[1]).T
    if "router_bias" in node.weights:
        scores += tensors[node.weights["router_bias"]].read()
    scores -= scores.max(axis=1, keepdims=True)
    count = max(_LEAST_RANGE_TOKENS, len(x) * node.attrs["used"] // scores.shape[1])
    return [np.argsort(-column, kind="stable")[:count] for column in scores.T]


def _inner_values(
    node: ir.Node, x: Floats, routed: Sequence[NDArray[np.intp]], tensors: Mapping[str, Tensor]
) -> Iterator[Floats]:
    """The inputs of each expert's down matrix, for its tokens in `routed`."""
    inner = tensors[node.weights["down"]].shape[-1]
    activation = ir.Node("activation", (0,), attrs={"kind": node.attrs["kind"]})
    activate = Subgraph([ir.Node("features"), activation], [inner, inner], [0], [1], {}, 1)
    roles = [role for role in ("gate", "up") if role in node.weights]
    stacks = [tensors[node.weights[role]].matrix() for role in roles]
    each = stacks[0].shape[0] // len(routed)
    biases = np.zeros((len(routed), len(roles), each), np.float32)
    for at, role in enumerate(roles):
        if name := node.weights.get(f"{role}_bias"):
            biases[:, at] = tensors[name].read()
    limit, alpha = np.float32(node.attrs.get("limit", np.inf)), np.float32(node.attrs.get("alpha", 1))
    for expert, tokens in enumerate(routed):
        if not len(tokens):
            yield np.empty((0, inner), np.float32)
            continue
        rows = x[tokens]
        both = np.concatenate([rows @ stack.rows(expert * each, (expert + 1) * each).T for stack in stacks], axis=1)
        both += biases[expert].ravel()
        steps = [[0] * len(part) for part in np.array_split(rows, ceil_div(len(rows), _STEP_TOKENS))]
        values = activate.run(steps, {0: np.minimum(both[:, :inner], limit) * alpha})[1] / alpha
        if "gate" in roles:
            values *= both[:, inner:].clip(-limit, limit) + np.float32(node.attrs.get("up_offset", 0))
        check_finite(node.weights[roles[0]], values)
        yield values
