"""What a step has to read and to compute, so that a rate can be held against the hardware's limits."""

import math
from dataclasses import dataclass

from nspeed import ir
from nspeed.formats.model_file import ModelFile

_CACHE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "int8": 1, "fp8_e5m2": 1}


@dataclass(frozen=True)
class Traffic:
    weight_bytes: int  # That a decode step reads.
    cached_token_bytes: int
    prompt_token_operations: int  # In matmuls. A multiply and an add are two.


def traffic(file: ModelFile, memory_dtype: str) -> Traffic:
    decoder = file.graph.entries[ir.DECODER]
    nodes = decoder.nodes
    widths = ir.infer_widths(decoder, {name: weight.shape for name, weight in file.weights.items()})
    attentions = [index for index, node in enumerate(nodes) if node.op == "attention"]
    # A lookup reads one row of its table. A table that is also the output head counts through that use.
    read = {name for node in nodes if node.op != "embed" for name in node.weights.values()}
    cached = sum(widths[source] for index in attentions for source in nodes[index].inputs[1:])
    # What follows the last attention runs only for a prompt's last token.
    linears = [nodes[index] for index in ir.ancestors(nodes, attentions) if nodes[index].op == "linear"]
    return Traffic(
        sum(file.weights[name].data_bytes for name in read),
        cached * _CACHE_BYTES[memory_dtype],
        sum(2 * math.prod(file.weights[node.weights["weight"]].shape) for node in linears),
    )
