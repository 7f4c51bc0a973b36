"""Checks a graph: each node against its op's definition, then what layers and entries must agree on, and memory."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from nspeed import limits
from nspeed.errors import ModelFileError
from nspeed.ir.graph import (
    DECODER,
    ENCODER,
    LOGITS,
    ROWS,
    SCORE,
    STATES,
    Entry,
    EntryKind,
    Graph,
    Node,
    after_pooling,
    ancestors,
    find,
)
from nspeed.ir.ops import INDICES, MASK_ATTRIBUTES, OPS, Shapes, State, require
from nspeed.ir.untrusted import UPGRADE, UnknownError, require_at_most, require_known

_LARGEST_FLOAT = 3.4028235e38  # Of the native code's float32.


def _has_type(value: Any, kind: type) -> bool:
    if kind is list:
        return isinstance(value, list) and all(_has_type(item, float) for item in value)
    if kind is float and type(value) is float:
        return abs(value) <= _LARGEST_FLOAT
    if kind in (int, float):
        return type(value) is int and abs(value) < 2**31
    return type(value) is kind


def _check_names(kind: str, given: Mapping[str, Any], known: Collection[str], optional: tuple[str, ...]) -> None:
    require_known(kind, given, known)
    for name in known:
        if name not in given and name not in optional:
            raise ValueError(f"it lacks the {kind} {name!r}")


def _shapes_by_role(node: Node, shapes: Shapes) -> Shapes:
    return {role: shapes[tensor] for role, tensor in node.weights.items()}


def _node_width(node: Node, earlier: list[int], shapes: Shapes) -> int:
    require_known("op", [node.op], OPS)
    op = OPS[node.op]
    # A later release may give a known op more inputs along with a new attribute, so the names go first.
    _check_names("weight", node.weights, op.weights, op.optional)
    _check_names("attribute", node.attrs, op.attrs, op.optional)
    least = op.inputs
    inputs = (
        max(1, len(node.inputs)) if least is None else min(max(least, len(node.inputs)), least + op.optional_inputs)
    )
    require(len(node.inputs) == inputs, f"it has {len(node.inputs)} inputs, not {inputs}")
    precede = not inputs or 0 <= min(node.inputs) <= max(node.inputs) < len(earlier)
    require(precede, "it reads a node that does not precede it")
    widths = [earlier[source] for source in node.inputs]
    require(widths.count(INDICES) == (inputs if op.reads_indices else 0), "it mixes up indices and activations")
    for name, value in node.attrs.items():
        if not _has_type(value, op.attrs[name]):
            raise ValueError(f"its attribute {name!r} is not a valid {op.attrs[name].__name__}")
    for tensor in node.weights.values():
        require(tensor in shapes, f"there is no tensor {tensor!r}")
    width = op.width(node.attrs, widths, _shapes_by_role(node, shapes))
    require_at_most(width, limits.MAX_WIDTH, "columns")
    return width


def infer_widths(entry: Entry, shapes: Shapes) -> list[int]:
    """Check every node against the tensors' shapes, and return the width of each node's value."""
    widths: list[int] = []
    for index, node in enumerate(entry.nodes):
        try:
            widths.append(_node_width(node, widths, shapes))
        except ValueError as problem:
            where = f"node {index} ({', '.join([node.op, *node.weights.values()]):.300})"
            if isinstance(problem, UnknownError):
                raise ModelFileError(f"The model's graph cannot be read at {where}: {problem}. {UPGRADE}") from None
            raise ModelFileError(f"The model's graph is not valid at {where}: {problem}.") from None
    for name, source in entry.outputs.items():
        if not 0 <= source < len(widths) or widths[source] == INDICES:
            raise ModelFileError(f"The model's graph is not valid: its output {name!r} is no computed value.")
    return widths


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ModelFileError(f"The model's graph is not valid: {problem}.")


def _check_attention_mask(name: str, nodes: Sequence[Node]) -> None:
    attentions = [node.attrs for node in nodes if node.op == "attention"]
    infills = [node.attrs for node in nodes if node.op == "infill_positions"]
    tokens = ("prefix_before", "restart_after", "prefix_of")
    rules = {(one.get("causal", True), *map(one.get, tokens)) for one in attentions}
    _require(len(rules) <= 1, f"the layers of its {name} disagree on what a token attends to")
    causal, prefix_before, restart_after, prefix_of = rules.pop() if rules else (True, None, None, None)
    _require(
        prefix_of is None or (name, prefix_before, restart_after) == (DECODER, None, None),
        "prefix_of is for a plain decoder",
    )
    _require(prefix_of is not None or not find(nodes, "prefix_positions"), "it lacks prefix_of")
    _require(not infills or prefix_before is not None, "infill positions need attention with a prefix")
    _require(all(one["blanks"] == infills[0]["blanks"] for one in infills), "its infill positions differ in blanks")
    if name == DECODER:
        _require(bool(causal), "its decoder's attention is not causal")
    elif name == ENCODER:
        has_past = any(node.definition.state is State.RECURRENT or "window" in node.attrs for node in nodes)
        _require(not has_past and prefix_before is None and restart_after is None, "its encoder has parts of a decoder")


def _check_inputs(name: str, entry: Entry, widths: Sequence[int], shapes: Shapes, context_length: int) -> None:
    """A token brings at most one row, and every kind of position must stay inside its table."""
    given = {width for node, width in zip(entry.nodes, widths, strict=True) if node.op == "features"}
    pooled = after_pooling(entry.nodes)
    for index, node in enumerate(entry.nodes):
        if node.op in ("embed", "linear") and len(shapes[node.weights["weight"]]) == 1:
            may_be_row = index in pooled or entry.nodes[node.inputs[0]].op == "token_types"
            _require(may_be_row, f"the weight of node {index} is no matrix")
        if "axes" in node.attrs:
            _require(entry.nodes[node.inputs[0]].op == "positions", f"node {index} has axes, and reads no positions")
        if node.op != "embed":
            continue
        source = entry.nodes[node.inputs[0]]
        if source.op == "tokens":
            if not node.attrs.get("ids_only"):
                given.add(widths[index])
        elif source.op == "coordinates":
            may = ROWS in entry.outputs or bool(pooled)
            _require(may, f"node {index} looks coordinates up, which only a tower or a pooled entry may")
        # A short table of plain positions only shortens the context, and the kernel checks each token's type.
        elif source.op not in ("positions", "token_types"):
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
            _require(all(kinds) and node.definition.runs_on_source, f"node {index} ({node.op}) cannot read the source")
            of_source.add(index)
    _require(of_source.isdisjoint(entry.outputs.values()), "an output has the source's rows")
    _require(width is None or bool(of_source), "its decoder does not read its encoder")


def _check_pooling(graph: Graph, name: str, widths: Sequence[int]) -> None:
    nodes, outputs = graph.entries[name].nodes, graph.entries[name].outputs
    if graph.kind(name) is not EntryKind.POOLED:
        has_pooled_ops = find(nodes, "pool") or find(nodes, "token_types")
        _require(not has_pooled_ops or graph.kind(name) is None, f"its {name} has ops of a pooled entry")
        return
    _require(len(graph.entries) == 1, "it has other entries beside a pooled one")
    _require(not any("prefix_before" in node.attrs for node in nodes), "its pooled entry has a prefix")
    _require(not find(nodes, "features"), "its pooled entry takes features")
    pooled = after_pooling(nodes)
    for index in pooled:
        node = nodes[index]
        if node.op == "pool":
            _require(node.inputs[0] not in pooled, f"node {index} pools twice")
        else:
            is_rowwise = node.definition.runs_on_source or node.op == "concat"
            _require(is_rowwise and pooled.issuperset(node.inputs), f"node {index} ({node.op}) cannot follow a pool")
    _require(pooled.issuperset(outputs.values()), "its output is not pooled")
    _require(SCORE not in outputs or widths[outputs[SCORE]] == 1, "its score is not one number")


def _check_modality_decoder(graph: Graph, name: str, widths: Mapping[str, list[int]]) -> None:
    entry, decoder = graph.entries[name], graph.decoder
    if decoder is None:
        return  # Such a graph is refused when it is loaded.
    nodes = (*entry.nodes, *decoder.nodes)
    is_plain = not any(
        node.definition.state is State.RECURRENT or node.attrs.keys() & MASK_ATTRIBUTES for node in nodes
    )
    _require(is_plain and ENCODER not in graph.entries, f"only a plain decoder can have a variant such as {name}")
    logits = widths[name][entry.outputs[LOGITS]]
    _require(logits == widths[DECODER][decoder.outputs[LOGITS]], f"{name} has another vocabulary than its decoder")
    source = find(entry.nodes, "source")
    _check_source(entry, source.attrs["width"] if source else None)


def _running(entry: Entry) -> Iterator[int]:
    """The nodes that run. Each cross-attention gets its own copy of those that make its keys and values."""
    yield from range(len(entry.nodes))
    for node in entry.nodes:
        if node.op == "cross_attention":
            yield from ancestors(entry.nodes, node.inputs[1:])


def _require_within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ModelFileError(f"The model's graph is too large: it has more than the limit of {limit:,} {what}.")


def _check_memory(graph: Graph, widths: Mapping[str, Sequence[int]], shapes: Shapes) -> None:
    """The nodes have been checked one by one, which gave the `widths` of each entry."""
    nodes = per_token = copied = 0
    for name, entry in graph.entries.items():
        for index in _running(entry):
            node, width = entry.nodes[index], widths[name][index]
            _require_within(nodes := nodes + 1, limits.MAX_NODES, "nodes")
            if node.op != "slice":  # That is a view.
                inputs = [widths[name][source] for source in node.inputs]
                memory = node.definition.memory(node.attrs, inputs, _shapes_by_role(node, shapes))
                per_token += width + memory.per_token
                copied += memory.copied
    allowed = limits.FREE_NUMBERS + sum(map(math.prod, shapes.values()))
    _require_within(per_token, min(allowed, limits.MAX_NUMBERS_PER_TOKEN), "numbers for each token")
    _require_within(copied, min(allowed, limits.MAX_COPIED_NUMBERS), "numbers in its norms, biases and other vectors")


def check_graph(graph: Graph, shapes: Shapes) -> dict[str, list[int]]:
    """A graph that passes is safe to plan. Returns the widths of each entry's values."""
    widths = {name: infer_widths(entry, shapes) for name, entry in graph.entries.items()}
    encoder = graph.encoder
    _require(encoder is None or STATES in encoder.outputs, "its encoder gives no states")
    for name, entry in graph.entries.items():
        _require(len(entry.outputs.keys() & {LOGITS, STATES, ROWS}) <= 1, f"its {name} has outputs of several kinds")
        _check_attention_mask(name, entry.nodes)
        # A plan drops the nodes that no output needs, so the rest must pass without them.
        _check_attention_mask(name, [entry.nodes[index] for index in ancestors(entry.nodes, entry.outputs.values())])
        _check_inputs(name, entry, widths[name], shapes, graph.context_length)
        _check_pooling(graph, name, widths[name])
        if graph.kind(name) is EntryKind.MODALITY_DECODER:
            _check_modality_decoder(graph, name, widths)
            continue
        has_start = all("start_token" in node.attrs for node in entry.nodes if node.op == "source")
        _require(has_start, "its source lacks a start token")
        _require(not find(entry.nodes, "source_reached"), "source_reached is for a variant")
        _check_source(entry, widths[ENCODER][encoder.outputs[STATES]] if encoder and name == DECODER else None)
    _check_memory(graph, widths, shapes)
    return widths
