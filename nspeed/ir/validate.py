"""Checks that span many nodes: what layers must agree on, how entries fit together, and their memory."""

import math
from collections.abc import Iterator, Mapping, Sequence

from nspeed import limits
from nspeed.errors import ModelFileError
from nspeed.ir.graph import DECODER, ENCODER, LOGITS, ROWS, STATES, Entry, Graph, Node, ancestors
from nspeed.ir.ops import Shapes, infer_widths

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


def _require_within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ModelFileError(f"The model's graph is too large: it has more than the limit of {limit:,} {what}.")


def check_demands(graph: Graph, widths: Mapping[str, Sequence[int]], shapes: Shapes) -> None:
    """The nodes have been checked one by one, which gave the `widths` of each entry."""
    nodes = per_token = copied = 0
    for name, entry in graph.entries.items():
        for index in _running(entry):
            node, width = entry.nodes[index], widths[name][index]
            _require_within(nodes := nodes + 1, limits.MAX_NODES, "nodes")
            if node.op != "slice":  # That is a view.
                per_token += width + _kept(node, widths[name], shapes)
                copied += _copied(node, width, shapes)
    allowed = limits.FREE_NUMBERS + sum(map(math.prod, shapes.values()))
    _require_within(per_token, min(allowed, limits.MAX_NUMBERS_PER_TOKEN), "numbers for each token")
    _require_within(copied, min(allowed, limits.MAX_COPIED_NUMBERS), "numbers in its norms, biases and other vectors")


# These say what a token attends to, which is one thing for all layers.
MASK_ATTRIBUTES = ("causal", "prefix_before", "restart_after", "prefix_of", "blanks")
RECURRENT_OPS = ("unfold", "conv", "scan")

# Each row of their value needs only the same row of their inputs, so they can work on the source's rows too.
_ROWWISE_OPS = ("linear", "norm", "slice", "activation", "scale", "softcap", "clamp", "add", "mul")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ModelFileError(f"The model's graph is not valid: {problem}.")


def _check_sights(name: str, nodes: Sequence[Node]) -> None:
    attentions = [node.attrs for node in nodes if node.op == "attention"]
    infills = [node.attrs for node in nodes if node.op == "infill_positions"]
    tokens = ("prefix_before", "restart_after", "prefix_of")
    rules = {(one.get("causal", True), *map(one.get, tokens)) for one in attentions}
    _require(len(rules) <= 1, f"the layers of its {name} disagree on what a token attends to")
    causal, opener, boundary, leader = rules.pop() if rules else (True, None, None, None)
    _require(leader is None or (name, opener, boundary) == (DECODER, None, None), "prefix_of is for a plain decoder")
    _require(leader is not None or all(node.op != "prefix_positions" for node in nodes), "it lacks prefix_of")
    _require(not infills or opener is not None, "infill positions need attention with a prefix")
    _require(all(one["blanks"] == infills[0]["blanks"] for one in infills), "its infill positions differ in blanks")
    if name == DECODER:
        _require(bool(causal), "its decoder's attention is not causal")
    elif name == ENCODER:
        has_past = any(node.op in RECURRENT_OPS or "window" in node.attrs for node in nodes)
        _require(not has_past and opener is None and boundary is None, "its encoder has parts of a decoder")


def _check_inputs(name: str, entry: Entry, widths: Sequence[int], shapes: Shapes, context_length: int) -> None:
    """A token brings at most one row, and every kind of position must stay inside its table."""
    given = {width for node, width in zip(entry.nodes, widths, strict=True) if node.op == "features"}
    for index, node in enumerate(entry.nodes):
        if node.op != "embed":
            continue
        source = entry.nodes[node.inputs[0]]
        if source.op == "tokens":
            given.add(widths[index])
        elif source.op != "positions":  # Those shorten the context.
            is_flag = source.op == "source_reached" or (source.op, source.attrs["axis"]) == ("prefix_positions", 1)
            rows = 2 if is_flag else context_length
            _require(shapes[node.weights["weight"]][0] >= rows, f"the table of node {index} has fewer than {rows} rows")
    _require(len(given) <= 1, f"the token tables and the features of its {name} differ in width")


def _check_source(entry: Entry, width: int | None) -> None:
    """`width` is that of the encoder's states, if this entry can read them."""
    of_source: set[int] = set()
    for index, node in enumerate(entry.nodes):
        kinds = [source in of_source for source in node.inputs]
        if node.op == "source":
            _require(node.attrs["width"] == width, f"node {index} reads a source that no encoder gives")
            of_source.add(index)
        elif node.op == "cross_attention":
            _require(kinds == [False, True, True], f"node {index} does not attend from the tokens to the source")
        elif any(kinds):
            _require(all(kinds) and node.op in _ROWWISE_OPS, f"node {index} ({node.op}) cannot read the source")
            of_source.add(index)
    _require(of_source.isdisjoint(entry.outputs.values()), "an output has the source's rows")
    _require(width is None or bool(of_source), "its decoder does not read its encoder")


def _check_variant(graph: Graph, name: str, widths: Mapping[str, list[int]]) -> None:
    entry, decoder = graph.entries[name], graph.entries.get(DECODER)
    if decoder is None or LOGITS not in decoder.outputs:
        return  # Such a graph is refused when it is loaded.
    nodes = (*entry.nodes, *decoder.nodes)
    is_plain = all(node.op not in RECURRENT_OPS and node.attrs.keys().isdisjoint(MASK_ATTRIBUTES) for node in nodes)
    _require(is_plain and ENCODER not in graph.entries, f"only a plain decoder can have a variant such as {name}")
    logits = widths[name][entry.outputs[LOGITS]]
    _require(logits == widths[DECODER][decoder.outputs[LOGITS]], f"{name} has another vocabulary than its decoder")
    _check_source(entry, next((node.attrs["width"] for node in entry.nodes if node.op == "source"), None))


def check_graph(graph: Graph, shapes: Shapes) -> dict[str, list[int]]:
    """A graph that passes is safe to plan. Returns the widths of each entry's values."""
    widths = {name: infer_widths(entry, shapes) for name, entry in graph.entries.items()}
    encoder = graph.entries.get(ENCODER)
    _require(encoder is None or STATES in encoder.outputs, "its encoder gives no states")
    for name, entry in graph.entries.items():
        _require(len(entry.outputs.keys() & {LOGITS, STATES, ROWS}) <= 1, f"its {name} has outputs of several kinds")
        _check_sights(name, entry.nodes)
        # A plan has only the nodes that an output needs, so no other can be what makes them fit.
        _check_sights(name, [entry.nodes[index] for index in ancestors(entry.nodes, entry.outputs.values())])
        _check_inputs(name, entry, widths[name], shapes, graph.context_length)
        if name in graph.variants:
            _check_variant(graph, name, widths)
            continue
        has_start = all("start_token" in node.attrs for node in entry.nodes if node.op == "source")
        _require(has_start, "its source lacks a start token")
        _require(all(node.op != "source_reached" for node in entry.nodes), "source_reached is for a variant")
        _check_source(entry, widths[ENCODER][encoder.outputs[STATES]] if encoder and name == DECODER else None)
    check_demands(graph, widths, shapes)
    return widths
