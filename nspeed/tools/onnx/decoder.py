"""Lowers a decoder's nodes to ONNX one by one, or refuses it with the names of the ops that have no lowering."""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from nspeed import ir
from nspeed.errors import ModelFileError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Floats, matrix_shape
from nspeed.formats.weights.stored import Weight
from nspeed.ir.ops import Attrs
from nspeed.runtime.onnx import layout
from nspeed.tools.onnx.builder import FLOAT, INT64, Builder, Operand
from nspeed.tools.onnx.matrices import Matrices

_MASKED = -1e30  # Not -inf, which would make NaN of a padding token whose keys are all masked.
_END = 2**62

ACTIVATIONS: Mapping[str, Callable[[Builder, str], str]] = {
    "gelu": lambda g, x: g("Gelu", x),
    "gelu_tanh": lambda g, x: g("Gelu", x, approximate="tanh"),
    "quick_gelu": lambda g, x: g("Mul", x, g("Sigmoid", g("Mul", x, 1.702))),
    "relu": lambda g, x: g("Relu", x),
    "relu2": lambda g, x: g("Mul", x, g("Relu", x)),
    "sigmoid": lambda g, x: g("Sigmoid", x),
    "silu": lambda g, x: g("Mul", x, g("Sigmoid", x)),
    "tanh": lambda g, x: g("Tanh", x),
}


def softcap(g: Builder, x: str, limit: float) -> str:
    return g("Mul", g("Tanh", g("Div", x, float(limit))), float(limit))


def norm(g: Builder, x: str, width: int, weight: Floats, bias: Floats | None, attrs: Attrs) -> str:
    size, eps = attrs.get("head_dim", width), float(attrs["eps"])
    if size == width and attrs["center"]:
        return g("LayerNormalization", x, weight, *([] if bias is None else [bias]), epsilon=eps)
    if size != width:
        x = g("Reshape", x, [-1, width // size, size])
        weight, bias = weight.reshape(-1, size), None if bias is None else bias.reshape(-1, size)
    if attrs["center"]:
        x = g("Sub", x, g("ReduceMean", x, [-1]))
    x = g("Mul", g("Div", x, g("Sqrt", g("Add", g("ReduceMean", g("Pow", x, 2.0), [-1]), eps))), weight)
    x = x if bias is None else g("Add", x, bias)
    return x if size == width else g("Reshape", x, [-1, width])


def rope_angles(g: Builder, positions: str, lengths: Callable[[], str], attrs: Attrs) -> str:
    usual = np.array(attrs["frequencies"], np.float32)
    frequencies: Operand = usual
    if limit := attrs.get("long_after"):
        long: Operand = np.array(attrs.get("long_frequencies", ()), np.float32)
        if not attrs.get("long_frequencies"):
            factor = float(attrs.get("dynamic_factor", 0))
            stretch = g("Sub", g("Mul", g("Max", lengths(), float(limit)), factor / limit), factor - 1)
            long = g("Mul", usual, g("Pow", stretch, -np.linspace(0, 1, len(usual), dtype=np.float32)))
        frequencies = g("Where", g("Greater", lengths(), float(limit)), long, usual)
    angles = g("Mul", g("Unsqueeze", g("Cast", positions, to=FLOAT), [1]), frequencies)
    return g("Mul", g("Concat", g("Cos", angles), g("Sin", angles), axis=1), float(attrs["magnitude"]))


def rope(g: Builder, x: str, angles: str, widths: list[int], attrs: Attrs) -> str:
    size, rotary_dim = attrs["head_dim"], widths[1]
    heads, pairs = g("Reshape", x, [-1, widths[0] // size, size]), rotary_dim // 2
    cosines, sines = g.several("Split", 2, g("Unsqueeze", angles, [1]), axis=2, num_outputs=2)
    runs = ((0, rotary_dim, 2), (1, rotary_dim, 2)) if attrs["interleaved"] else ((0, pairs), (pairs, rotary_dim))
    first, second = (g.columns(heads, *run) for run in runs)
    parts = [
        g("Sub", g("Mul", first, cosines), g("Mul", second, sines)),
        g("Add", g("Mul", second, cosines), g("Mul", first, sines)),
    ]
    if attrs["interleaved"]:
        parts = [g("Reshape", g("Concat", *(g("Unsqueeze", part, [3]) for part in parts), axis=3), [0, 0, rotary_dim])]
    if rotary_dim < size:
        parts.append(g.columns(heads, rotary_dim, size))
    return g("Reshape", g("Concat", *parts, axis=2), [-1, widths[0]])


def experts(
    g: Builder, matrices: Matrices, weights: Mapping[str, Weight], node: ir.Node, inputs: list[str], width: int
) -> str:
    """A mixture of experts, in which each expert multiplies only the tokens that chose it."""
    names, used = node.weights, node.attrs["used"]
    count = matrix_shape(weights[names["router"]].shape)[0]
    inner = weights[names["down"]].shape[-1]
    vectors = {
        role: weights[name].read()
        for role, name in names.items()
        if node.definition.weights[role] is ir.WeightUse.VECTOR
    }
    logits = matrices.multiply(inputs[-1], names["router"], precise=True)
    if "router_bias" in vectors:
        logits = g("Add", logits, vectors["router_bias"])
    chosen, routing_weights = _route(g, logits, count, vectors.get("bias"), node.attrs)
    if "scales" in vectors:
        routing_weights = g("Mul", routing_weights, g("Gather", vectors["scales"], chosen))

    def product(value: str, role: str, index: int, rows: int) -> str:
        value = matrices.multiply(value, names[role], range(index * rows, (index + 1) * rows))
        bias = vectors.get(f"{role}_bias")
        return value if bias is None else g("Add", value, bias.reshape(-1, rows)[index])

    choices, slots, outputs = g("Reshape", chosen, [-1]), [], []
    for expert in range(count):
        slots.append(g("Squeeze", g("NonZero", g("Equal", choices, [expert])), [0]))
        own = g("Gather", inputs[0], g("Div", slots[-1], [used]))
        if "gate" not in names:
            hidden = ACTIVATIONS[node.attrs["kind"]](g, product(own, "up", expert, inner))
        elif "up" in names:
            hidden = _gated(g, product(own, "gate", expert, inner), product(own, "up", expert, inner), node.attrs)
        else:
            gate, up = product(own, "gate", 2 * expert, inner), product(own, "gate", 2 * expert + 1, inner)
            hidden = _gated(g, gate, up, node.attrs)
        outputs.append(product(hidden, "down", expert, width))
    by_expert = g("Concat", *outputs, axis=0)
    by_slot = g("ScatterND", by_expert, g("Unsqueeze", g("Concat", *slots, axis=0), [1]), by_expert)
    weighted = g("Mul", g("Reshape", by_slot, [-1, used, width]), g("Unsqueeze", routing_weights, [2]))
    return g("ReduceSum", weighted, [1], keepdims=0)


def _gated(g: Builder, gate: str, up: str, attrs: Attrs) -> str:
    activate = ACTIVATIONS[attrs["kind"]]
    if limit := float(attrs.get("limit", 0)):
        gate, up = g("Min", gate, limit), g("Clip", up, -limit, limit)
    if "up_offset" in attrs:
        up = g("Add", up, float(attrs["up_offset"]))
    if alpha := float(attrs.get("alpha", 0)):
        return g("Mul", g("Div", activate(g, g("Mul", gate, alpha)), alpha), up)
    return g("Mul", activate(g, gate), up)


def _route(g: Builder, logits: str, count: int, bias: Floats | None, attrs: Attrs) -> tuple[str, str]:
    """Each token's top-k experts and their routing weights, as [tokens, used]."""
    scores = g("Sigmoid" if attrs["scoring"] == "sigmoid" else "Softmax", logits)
    merits = scores if bias is None else g("Add", scores, bias)
    if (groups := attrs.get("groups", 1)) > 1:
        grouped = g("Reshape", merits, [-1, groups, count // groups])
        totals = g("ReduceSum", g.several("TopK", 2, grouped, [attrs.get("group_top", 1)])[0], [2], keepdims=0)
        best = g("Unsqueeze", g.several("TopK", 2, totals, [attrs.get("groups_used", 1)])[1], [1])
        stays = g("ReduceMax", g("Equal", best, np.arange(groups, dtype=np.int64)[:, None]), [2])
        merits = g("Reshape", g("Where", stays, grouped, -np.inf), [-1, count])
    chosen = g.several("TopK", 2, merits, [attrs["used"]])[1]
    routing_weights = g("GatherElements", scores, chosen, axis=1)
    if attrs["normalize"]:
        routing_weights = g("Div", routing_weights, g("Add", g("ReduceSum", routing_weights, [1]), 1e-20))
    return chosen, routing_weights


class Batch:
    """The inputs that all layers share, and attention over the KV cache. A value is [batch x tokens, width]."""

    def __init__(self, graph: Builder) -> None:
        g = self._graph = graph
        tokens = g.input(layout.TOKENS, INT64, ["batch", "tokens"])
        self._mask = g.input(layout.MASK, INT64, ["batch", "total"])
        self._kept = g.input(layout.KEPT_ROWS, INT64, [1])
        self._shape, self._batch = g("Shape", tokens), g("Shape", tokens, end=1)
        # Positions count the places that the mask lets through, so padding may lie anywhere.
        self._key_positions = g("Sub", g("CumSum", self._mask, np.array(1, np.int64)), [1])
        self._positions = g("Slice", self._key_positions, g("Neg", g("Shape", tokens, start=1)), [_END], [1])
        self.tokens, self.positions = g("Reshape", tokens, [-1]), g("Reshape", self._positions, [-1])
        self._masks: dict[int | None, str] = {}
        self._layers = 0

    @cached_property
    def final_lengths(self) -> str:
        """[batch x tokens, 1]: how long each token's sequence will be once its prompt is in."""
        g = self._graph
        lengths = g("Unsqueeze", g.input(layout.FINAL_LENGTH, INT64, ["batch"]), [1])
        return g("Cast", g("Reshape", g("Expand", lengths, self._shape), [-1, 1]), to=FLOAT)

    def by_sequence(self, x: str, *sizes: int) -> str:
        """[batch, tokens, *sizes]"""
        return self._graph("Reshape", x, self._graph("Concat", self._batch, [-1, *sizes], axis=0))

    def kept_rows(self, x: str, width: int) -> str:
        g = self._graph
        return g("Reshape", g("Slice", self.by_sequence(x, width), g("Neg", self._kept), [_END], [1]), [-1, width])

    @cached_property
    def _distance(self) -> str:
        """[batch, 1, 1, tokens, total]: how far each key lies before each query."""
        g = self._graph
        queries, keys = g("Unsqueeze", self._positions, [1, 2, 4]), g("Unsqueeze", self._key_positions, [1, 2, 3])
        return g("Cast", g("Sub", queries, keys), to=FLOAT)

    def _attention_mask(self, window: int | None) -> str:
        g = self._graph
        if window not in self._masks:
            if window:
                self._masks[window] = g("And", self._attention_mask(None), g("Less", self._distance, float(window)))
            else:
                present = g("Unsqueeze", g("Greater", self._mask, [0]), [1, 2, 3])
                self._masks[window] = g("And", present, g("GreaterOrEqual", self._distance, 0.0))
        return self._masks[window]

    def _cached(self, x: str, part: str, heads: int, size: int) -> str:
        g, name = self._graph, f"{self._layers}.{part}"
        past = g.input(layout.PAST + name, FLOAT, ["batch", heads, "past", size])
        present = g("Concat", past, g("Transpose", self.by_sequence(x, heads, size), perm=[0, 2, 1, 3]), axis=2)
        g.output(layout.PRESENT + name, present, ["batch", heads, "total", size])
        return present

    def attention(self, q: str, k: str, v: str, widths: list[int], attrs: Attrs, sinks: Floats | None) -> str:
        """In standard ops, since a fused one would tie the export to the few providers that have it."""
        g, heads, kv_heads = self._graph, attrs["heads"], attrs["kv_heads"]
        group, size, value_size = heads // kv_heads, widths[1] // kv_heads, widths[2] // kv_heads
        keys, values = self._cached(k, "key", kv_heads, size), self._cached(v, "value", kv_heads, value_size)
        self._layers += 1
        # With GQA, the heads that share a KV head become more rows of queries, so that the cache is not repeated.
        queries = g("Transpose", self.by_sequence(g("Mul", q, float(attrs["scale"])), heads, size), perm=[0, 2, 1, 3])
        stacked = g("MatMul", g("Reshape", queries, [0, kv_heads, -1, size]), g("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = g("Reshape", stacked, g("Concat", [0, kv_heads, group, -1], g("Shape", keys, start=2, end=3), axis=0))
        if attrs.get("softcap"):
            scores = softcap(g, scores, attrs["softcap"])
        if attrs.get("alibi"):
            slopes = np.array(attrs["alibi"], np.float32).reshape(kv_heads, group, 1, 1)
            scores = g("Sub", scores, g("Mul", self._distance, slopes))
        scores = g("Where", self._attention_mask(attrs.get("window")), scores, _MASKED)
        probabilities = g("Softmax", scores, axis=-1)
        if sinks is not None:
            # The keys' share of a softmax that also has the sink.
            lead = g("Sub", g("ReduceLogSumExp", scores, [-1]), sinks.reshape(kv_heads, group, 1, 1))
            probabilities = g("Mul", probabilities, g("Sigmoid", lead))
        mixed = g("MatMul", g("Reshape", probabilities, g("Shape", stacked)), values)
        by_token = g("Transpose", g("Reshape", mixed, [0, heads, -1, value_size]), perm=[0, 2, 1, 3])
        return g("Reshape", by_token, [-1, heads * value_size])


# The attributes and weights that each lowering reads. One that an op gains later is then refused, and not dropped.
# An export reads only text, which has no spans or extras, and its position on all axes.
_LOWERED: Mapping[str, str] = {
    "activation": "kind",
    "add": "",
    "attention": "heads kv_heads scale window softcap alibi sinks spans",
    "clamp": "limit",
    "clip": "low high",
    "concat": "",
    "embed": "weight factor ids_only",
    "experts": "router bias gate up down kind used scoring normalize groups groups_used group_top "
    "router_bias scales gate_bias up_bias down_bias limit alpha up_offset",
    "extras": "start stop",
    "head_linear": "weight",
    "linear": "weight bias",
    "mul": "",
    "norm": "weight bias eps center head_dim",
    "positions": "",
    "rope": "head_dim interleaved",
    "rope_angles": "frequencies magnitude long_after long_frequencies dynamic_factor axes",
    "scale": "factor",
    "slice": "start stop",
    "softcap": "limit",
    "tokens": "",
}


def _unlowered(node: ir.Node) -> list[str]:
    if node.op not in _LOWERED:
        return [node.op]
    names = [name for name in (*node.attrs, *node.weights) if name not in _LOWERED[node.op].split()]
    if "kind" in node.attrs and node.attrs["kind"] not in ACTIVATIONS:
        names.append(node.attrs["kind"])
    return [f"{node.op} with {name}" for name in names if (name, node.attrs.get(name)) != ("causal", True)]


class Decoder:
    """Making one adds the whole decoder to the graph."""

    def __init__(self, graph: Builder, file: ModelFile, *, int8_inputs: bool) -> None:
        if file.graph.pooled:
            raise ModelFileError(f"{file.path} is an embedder or a reranker, and only a decoder can be exported.")
        if (entry := file.graph.decoder) is None:
            raise ModelFileError(f"{file.path} has no decoder that gives logits, so there is nothing to export.")
        shapes = {name: weight.shape for name, weight in file.weights.items()}
        self._widths = ir.check_graph(file.graph, shapes)[ir.DECODER]
        last = entry.outputs[ir.LOGITS]
        self._nodes = {index: entry.nodes[index] for index in sorted(ir.ancestors(entry.nodes, [last]))}
        if missing := sorted({name for node in self._nodes.values() for name in _unlowered(node)}):
            raise ModelFileError(
                f"{file.path} cannot be exported, because these ops cannot be lowered to ONNX: {', '.join(missing)}. "
                "ns-run runs the file itself."
            )
        self._graph, self._weights, self._entry = graph, file.weights, entry
        self._batch = Batch(graph)
        self.matrices = Matrices(graph, file.weights, int8_inputs=int8_inputs)
        self.vocab_size = self._widths[last]
        self._lower_all(last)

    def table_sizes(self, index_op: str, axis: int = 0) -> list[int]:
        """The rows, or the columns, of each table that tokens or positions are looked up in."""
        tables = (node for node in ir.lookups(self._entry.nodes, index_op) if node in self._nodes.values())
        return [self._weights[node.weights["weight"]].shape[axis] for node in tables]

    def _lower_all(self, last: int) -> None:
        """The head, and what follows it, runs only on the rows whose logits are wanted."""
        batch, widths = self._batch, self._widths
        head = last
        while self._nodes[head].definition.sharding is ir.Sharding.ELEMENTWISE and len(self._nodes[head].inputs) == 1:
            head = self._nodes[head].inputs[0]
        has_head = self._nodes[head].op == "linear"
        cut = self._nodes[head].inputs[0] if has_head else last
        values: dict[int, str] = {}
        for index, node in self._nodes.items():
            values[index] = self._lower(index, [values[source] for source in node.inputs], has_head and index == head)
            if index == cut:
                values[index] = batch.kept_rows(values[index], widths[index])
        for name, index in ((layout.LOGITS, last), (layout.HIDDEN, cut)):
            self._graph.output(name, batch.by_sequence(values[index], widths[index]), ["batch", "kept", widths[index]])

    def _vector(self, node: ir.Node, role: str) -> Floats | None:
        return self._weights[node.weights[role]].read() if role in node.weights else None

    def _lower(self, index: int, inputs: list[str], is_head: bool) -> str:
        g, node, batch = self._graph, self._nodes[index], self._batch
        attrs, widths, x = node.attrs, [self._widths[source] for source in node.inputs], next(iter(inputs), "")
        match node.op:
            case "tokens":
                return batch.tokens
            case "positions":
                return batch.positions
            case "extras":
                zeros = np.zeros((1, self._widths[index]), np.float32)
                return g("Expand", zeros, g("Concat", g("Shape", batch.tokens), [self._widths[index]], axis=0))
            case "embed":
                rows = self.matrices.look_up(x, node.weights["weight"])
                return g("Mul", rows, float(attrs["factor"])) if "factor" in attrs else rows
            case "linear":
                # The head's input has the largest outliers, which one int8 term would not hold.
                product = self.matrices.multiply(x, node.weights["weight"], precise=is_head)
                return product if (bias := self._vector(node, "bias")) is None else g("Add", product, bias)
            case "norm":
                if (weight := self._vector(node, "weight")) is None:
                    weight = np.ones(widths[0], np.float32)
                return norm(g, x, widths[0], weight, self._vector(node, "bias"), attrs)
            case "rope_angles":
                return rope_angles(g, x, lambda: batch.final_lengths, attrs)
            case "rope":
                return rope(g, x, inputs[1], widths, attrs)
            case "attention":
                return batch.attention(x, inputs[1], inputs[2], widths, attrs, self._vector(node, "sinks"))
            case "experts":
                return experts(g, self.matrices, self._weights, node, inputs, self._widths[index])
            case "head_linear":
                return self._head_linear(x, widths[0], node.weights["weight"])
            case "activation":
                return ACTIVATIONS[attrs["kind"]](g, x)
            case "slice":
                return g.columns(x, attrs["start"], attrs["stop"])
            case "concat":
                return g("Concat", *inputs, axis=1)
            case "scale":
                return g("Mul", x, float(attrs["factor"]))
            case "softcap":
                return softcap(g, x, attrs["limit"])
            case "clamp":
                return g("Clip", x, -float(attrs["limit"]), float(attrs["limit"]))
            case "clip":
                return g("Clip", x, float(attrs["low"]), float(attrs["high"]))
            case "add":
                return g("Add", *inputs)
            case "mul":
                return g("Mul", *inputs)
        raise AssertionError(f"_LOWERED lists {node.op}, which has no case here")

    def _head_linear(self, x: str, width: int, name: str) -> str:
        g, (heads, outputs, inputs), parts = self._graph, self._weights[name].shape, []
        size = width // heads
        for head in range(heads):
            start, rows = head * size, range(head * outputs, (head + 1) * outputs)
            if size > inputs:
                parts.append(g.columns(x, start + inputs, start + size))
            parts.append(self.matrices.multiply(g.columns(x, start, start + inputs), name, rows))
        return g("Concat", *parts, axis=1)
