"""Model files with hand-made graphs, and a direct float64 reading of any graph."""

import numpy as np
import torch

from nspeed import ir
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import save_model
from nspeed.formats.source import ModelSource, Tensor
from nspeed.runtime.engine import Engine


def engine_for(path, graph, tensors, **options):
    lazy = {name: Tensor(x.shape, lambda start, stop, x=x: x[start:stop]) for name, x in tensors.items()}
    save_model(path, ModelSource({ir.GRAPH_KEY: ir.to_json(graph)}, lazy), {})
    with ModelFile(path) as file:
        return Engine(file, **options)


def _rope(x, angles, head_dim, interleaved):
    heads, pairs = x.reshape(len(x), -1, head_dim).copy(), angles.shape[1] // 2
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = (heads[..., first] + 1j * heads[..., second]) * (angles[:, None, :pairs] + 1j * angles[:, None, pairs:])
    heads[..., first], heads[..., second] = turned.real, turned.imag
    return heads.reshape(x.shape)


def _attention(q, k, v, heads, kv_heads, scale):
    dim = q.shape[1] // heads
    q, k, v = (torch.tensor(x).reshape(1, len(x), -1, dim).transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1).flatten(1).numpy()


def _norm(x, weight, eps, center, bias=0):
    x = x - x.mean(1, keepdims=True) * center
    return x / np.sqrt((x * x).mean(1, keepdims=True) + eps) * weight + bias


def _angles(positions, frequencies, magnitude):
    turns = np.outer(positions, frequencies)
    return np.concatenate([np.cos(turns), np.sin(turns)], axis=1) * magnitude


def interpret(graph, tensors, tokens):
    """Node by node, for all tokens, with no fusion."""
    ops = {
        "tokens": lambda: np.array(tokens),
        "positions": lambda: np.arange(len(tokens)),
        "embed": lambda indices, weight: weight[indices],
        "linear": lambda x, weight, bias=0: x @ weight.T + bias,
        "norm": _norm,
        "slice": lambda x, start, stop: x[:, start:stop],
        "rope_angles": _angles,
        "rope": _rope,
        "attention": _attention,
        "activation": lambda x, kind: {"relu": np.maximum(x, 0), "silu": x * (1 + np.tanh(x / 2)) / 2}[kind],
        "add": np.add,
        "mul": np.multiply,
    }
    entry, values = graph.entries[ir.DECODER], []
    for node in entry.nodes:
        weights = {role: tensors[name].astype(np.float64) for role, name in node.weights.items()}
        values.append(ops[node.op](*(values[source] for source in node.inputs), **weights, **node.attrs))
    return values[entry.outputs[ir.LOGITS]]
