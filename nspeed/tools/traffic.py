"""What a step has to read and to compute, so that a rate can be held against the hardware's limits."""

import math
from dataclasses import dataclass

from nspeed import ir
from nspeed.formats.model_file import ModelFile

_CACHE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "int8": 1, "fp8_e5m2": 1}
_PRODUCTS = ("linear", "head_linear", "experts")


@dataclass(frozen=True)
class Traffic:
    weight_bytes: int  # That a decode step reads. Of experts, only one token's count, so a batch reads more.
    caches: tuple[tuple[int, int], ...]  # For each attention layer, a token's bytes and the most tokens that it sees.
    prompt_token_operations: int  # In matmuls. A multiply and an add are two.

    def cache_bytes(self, depth: int, steps: int) -> float:
        """What a sequence reads of its cache in a step, as the mean of the steps that follow `depth` tokens."""
        lengths = range(depth + 1, depth + steps + 1)
        return sum(size * min(length, window) for size, window in self.caches for length in lengths) / max(steps, 1)


def _share(file: ModelFile, node: ir.Node, role: str) -> float:
    """The part of a node's weight that one token goes through."""
    if node.op != "experts" or role in ("router", "bias"):
        return 1.0
    return int(node.attrs["used"]) / math.prod(file.weights[node.weights[role]].shape[:-2])


def traffic(file: ModelFile, memory_dtype: str) -> Traffic:
    decoder = file.graph.entries[ir.DECODER]
    nodes = decoder.nodes
    widths = ir.infer_widths(decoder, {name: weight.shape for name, weight in file.weights.items()})
    # A lookup reads one row of its table. A table that is also the output head counts through that use.
    read = {
        name: _share(file, node, role) for node in nodes if node.op != "embed" for role, name in node.weights.items()
    }
    context, value_bytes = file.graph.context_length, _CACHE_BYTES[memory_dtype]
    caches = tuple(
        (value_bytes * sum(widths[source] for source in node.inputs[1:]), int(node.attrs.get("window", context)))
        for node in nodes
        if node.op == "attention"
    )
    # What follows the last layer that remembers tokens runs only for a prompt's last token.
    remembering = [index for index, node in enumerate(nodes) if node.op in ("attention", *ir.RECURRENT_OPS)]
    products = [nodes[index] for index in ir.ancestors(nodes, remembering) if nodes[index].op in _PRODUCTS]
    matrices = [name for node in products for role, name in node.weights.items() if role != "bias"]
    return Traffic(
        round(sum(file.weights[name].data_bytes * share for name, share in read.items())),
        caches,
        round(sum(2 * math.prod(file.weights[name].shape) * read[name] for name in matrices)),
    )
