"""Adds up what a graph asks of memory. Its nodes can reuse weights and double widths, so its size alone says little."""

import math
from collections.abc import Iterator, Mapping, Sequence

from nspeed import limits
from nspeed.errors import ModelFileError
from nspeed.ir.analysis import ancestors
from nspeed.ir.graph import Entry, Graph, Node
from nspeed.ir.rules import Shapes

_LANES = 16  # The native code pads to whole vectors.


def _running(entry: Entry) -> Iterator[int]:
    """Each node, and again for each cross-attention those that make its keys and values, as it gets its own."""
    yield from range(len(entry.nodes))
    for node in entry.nodes:
        if node.op == "cross_attention":
            yield from ancestors(entry.nodes, node.inputs[1:])


def _kept(node: Node, widths: Sequence[int], shapes: Shapes) -> int:
    """The numbers that a token takes beside the node's value: in the cache, or on their way through the experts."""
    if node.op in ("attention", "cross_attention"):
        return widths[node.inputs[1]] + widths[node.inputs[2]] + _LANES * int(node.attrs["kv_heads"])
    if node.op == "experts":
        inner, inputs = shapes[node.weights["down"]][-1], widths[node.inputs[0]]
        return 2 * int(node.attrs["used"]) * (inner + inputs + 8 * _LANES) + shapes[node.weights["router"]][0]
    return 0


def _copied(node: Node, width: int, shapes: Shapes) -> int:
    """The numbers that are made of its weights at load. Matrices are not among them: they stay where they are."""
    if node.op == "norm":
        return width * len(node.weights)
    if node.op == "conv":
        return width + math.prod(shapes[node.weights["weight"]])
    if node.op == "scan":
        return (width + _LANES) * (shapes[node.weights["rates"]][1] + 1)
    bias = math.prod(shapes[node.weights["bias"]]) if "bias" in node.weights else 0
    if "buckets" in node.attrs:
        return bias + 2 * int(node.attrs["heads"]) * (len(node.attrs["buckets"]) + _LANES)
    return bias


def _require(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ModelFileError(f"The model's graph is too large: it has more than the limit of {limit:,} {what}.")


def check_demands(graph: Graph, widths: Mapping[str, Sequence[int]], shapes: Shapes) -> None:
    """The nodes have been checked one by one, which gave the `widths` of each entry."""
    nodes = per_token = copied = 0
    for name, entry in graph.entries.items():
        for index in _running(entry):
            node, width = entry.nodes[index], widths[name][index]
            _require(nodes := nodes + 1, limits.MAX_NODES, "nodes")
            if node.op != "slice":  # That is a view.
                per_token += width + _kept(node, widths[name], shapes)
                copied += _copied(node, width, shapes)
    allowed = limits.FREE_NUMBERS + sum(map(math.prod, shapes.values()))
    _require(per_token, min(allowed, limits.MAX_NUMBERS_PER_TOKEN), "numbers for each token")
    _require(copied, min(allowed, limits.MAX_COPIED_NUMBERS), "numbers in its norms, biases and other vectors")
