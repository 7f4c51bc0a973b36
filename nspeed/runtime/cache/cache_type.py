"""The types of the KV cache, and the one that a model gets by default."""

import math
from collections.abc import Sequence

import numpy as np

from nspeed import ir
from nspeed.formats.model_file import ModelFile
from nspeed.formats.weights.format_metadata import EXACT_KEY
from nspeed.formats.weights.weight_format import Plain, Tiled
from nspeed.utils.validation import choose

CACHE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "int8": 1, "int8_rotated": 1, "fp8_e5m2": 1}  # Of a number.
CACHE_TYPES = tuple(CACHE_BYTES)

# Beside wider weights, the 8-bit cache's error would be more than a few percent of the file's.
_WIDEST_BITS = 4
# The narrowest rotation with which that was measured. A head is rotated in blocks of a power of two that divides it.
_LEAST_ROTATION = 64
# A key's rounding error is in proportion to its length, and a score's to that times the query's. Up to this product
# of their root mean squares and of the scale's ratio to the usual one, scores are off by under 0.05.
_LARGEST_GAIN = 8.0


def choose_cache_type(memory_dtype: object, file: ModelFile) -> str:
    name = choose("memory_dtype", memory_dtype, ("auto", *CACHE_TYPES))
    if name != "auto":
        return name
    # A pooled entry holds one layer's keys and values at a time, and floats are the quickest to read.
    is_exact = EXACT_KEY in file.metadata or all(one.format == Plain("f32") for one in file.weights.values())
    if is_exact or file.graph.pooled:
        return "f32"
    return "int8_rotated" if _has_narrow_weights(file) and _has_modest_keys(file) else "f16"


def _has_narrow_weights(file: ModelFile) -> bool:
    sizes = {True: 0, False: 0}
    for weight in file.weights.values():
        sizes[isinstance(weight.format, Tiled) and weight.format.bits <= _WIDEST_BITS] += math.prod(weight.shape)
    return sizes[True] > sizes[False]


def _has_modest_keys(file: ModelFile) -> bool:
    """Whether no layer is of a kind whose keys are known to grow so long that 8 bits blur their scores."""
    if file.graph.decoder and ir.is_built_for_images(file.graph.decoder.nodes):
        return False  # Its towers get the same type, and may be in a file that is not open yet.
    shapes = {name: weight.shape for name, weight in file.weights.items()}
    widths = ir.check_graph(file.graph, shapes)
    gains = [
        _gain(file, entry.nodes, widths[name], node)
        for name, entry in file.graph.entries.items()
        for node in entry.nodes
        if node.op in ("attention", "cross_attention") and name != ir.MTP
    ]
    return bool(gains) and all(gain <= _LARGEST_GAIN for gain in gains)


def _gain(file: ModelFile, nodes: Sequence[ir.Node], widths: Sequence[int], attention: ir.Node) -> float:
    query, key = attention.inputs[:2]
    dim = widths[query] // int(attention.attrs["heads"])
    if attention.op != "attention":
        return math.inf
    value_dim = widths[attention.inputs[2]] // int(attention.attrs["kv_heads"])
    if dim % _LEAST_ROTATION or value_dim % _LEAST_ROTATION:
        return math.inf
    scale = abs(float(attention.attrs["scale"]))
    return _size(file, nodes, query, dim) * _size(file, nodes, key, dim) * scale * math.sqrt(dim)


def _size(file: ModelFile, nodes: Sequence[ir.Node], index: int, dim: int) -> float:
    """The root mean square of the largest head, as far as the graph tells it."""
    node = nodes[index]
    while node.op in ("rope", "slice"):
        node = nodes[node.inputs[0]]
    if "bias" in node.weights:  # Such as those of Qwen2 and Pythia, which reach hundreds.
        return math.inf
    if node.op == "norm":
        weight = file.weights[node.weights["weight"]].read() if "weight" in node.weights else np.ones(dim)
        squares = np.square(weight, dtype=np.float64)
        return math.sqrt(squares.reshape(-1, math.gcd(squares.size, dim)).mean(axis=1).max())
    if node.op != "linear":
        return math.inf
    # Llama's kind of layer stands at about half of the limit. GPT-J's, with a LayerNorm, has far larger scores.
    before = nodes[node.inputs[0]]
    return 2.0 if before.op == "norm" and not before.attrs["center"] else math.inf
