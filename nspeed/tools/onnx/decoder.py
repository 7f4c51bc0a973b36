"""Lowers a decoder's nodes to ONNX one by one, or refuses it with the names of the ops that have no lowering."""

from collections.abc import Mapping

from nspeed import ir
from nspeed.errors import ModelFileError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Floats
from nspeed.runtime.onnx import layout
from nspeed.tools.onnx import ops
from nspeed.tools.onnx.builder import Builder
from nspeed.tools.onnx.matrices import Matrices

# The attributes and weights that each lowering reads. One that an op gains later is then refused, and not dropped.
_LOWERED: Mapping[str, str] = {
    "activation": "kind",
    "add": "",
    "attention": "heads kv_heads scale window softcap alibi",
    "clamp": "limit",
    "concat": "",
    "embed": "weight factor",
    "experts": "router bias gate up down kind used scoring normalize groups groups_used group_top",
    "head_linear": "weight",
    "linear": "weight bias",
    "mul": "",
    "norm": "weight bias eps center head_dim",
    "positions": "",
    "rope": "head_dim interleaved",
    "rope_angles": "frequencies magnitude long_after long_frequencies dynamic_factor",
    "scale": "factor",
    "slice": "start stop",
    "softcap": "limit",
    "tokens": "",
}


def _unlowered(node: ir.Node) -> list[str]:
    if node.op not in _LOWERED:
        return [node.op]
    names = [name for name in (*node.attrs, *node.weights) if name not in _LOWERED[node.op].split()]
    if "kind" in node.attrs and node.attrs["kind"] not in ops.ACTIVATIONS:
        names.append(node.attrs["kind"])
    return [f"{node.op} with {name}" for name in names if (name, node.attrs.get(name)) != ("causal", True)]


class Decoder:
    """Making one adds the whole decoder to the graph."""

    def __init__(self, graph: Builder, file: ModelFile, *, int8_inputs: bool) -> None:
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
        self._batch = ops.Batch(graph)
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
            case "embed":
                rows = self.matrices.look_up(x, node.weights["weight"])
                return g("Mul", rows, float(attrs["factor"])) if "factor" in attrs else rows
            case "linear":
                # The head's input has the largest outliers, which one int8 term would not hold.
                product = self.matrices.multiply(x, node.weights["weight"], precise=is_head)
                return product if (bias := self._vector(node, "bias")) is None else g("Add", product, bias)
            case "norm":
                weight = self._weights[node.weights["weight"]].read()
                return ops.norm(g, x, widths[0], weight, self._vector(node, "bias"), attrs)
            case "rope_angles":
                return ops.rope_angles(g, x, lambda: batch.final_lengths, attrs)
            case "rope":
                return ops.rope(g, x, inputs[1], widths, attrs)
            case "attention":
                return batch.attention(x, inputs[1], inputs[2], widths, attrs)
            case "experts":
                return ops.experts(g, self.matrices, self._weights, node, x, self._widths[index])
            case "head_linear":
                return self._head_linear(x, widths[0], node.weights["weight"])
            case "activation":
                return ops.ACTIVATIONS[attrs["kind"]](g, x)
            case "slice":
                return g.columns(x, attrs["start"], attrs["stop"])
            case "concat":
                return g("Concat", *inputs, axis=1)
            case "scale":
                return g("Mul", x, float(attrs["factor"]))
            case "softcap":
                return ops.softcap(g, x, attrs["limit"])
            case "clamp":
                return g("Clip", x, -float(attrs["limit"]), float(attrs["limit"]))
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
