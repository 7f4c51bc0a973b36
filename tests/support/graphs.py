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


def attention(q, k, v, heads, kv_heads, scale, window=None, softcap=None, alibi=None):
    q = q.astype(np.float64).reshape(len(q), heads, -1)
    k, v = (x.astype(np.float64).reshape(len(x), kv_heads, -1).repeat(heads // kv_heads, axis=1) for x in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * scale
    distance = np.subtract.outer(np.arange(len(q)), np.arange(len(q)))
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if alibi:
        scores -= np.multiply.outer(alibi, distance)
    scores[:, (distance < 0) | (distance >= (window or len(q)))] = -np.inf
    weights = torch.tensor(scores).softmax(-1).numpy()
    return (weights @ v.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(len(q), -1)


def _norm(x, weight, eps, center, bias=0, head_dim=None):
    heads = x.reshape(len(x), -1, head_dim or x.shape[1])
    heads = heads - heads.mean(2, keepdims=True) * center
    heads = heads / np.sqrt((heads * heads).mean(2, keepdims=True) + eps)
    return heads.reshape(x.shape) * np.resize(weight, x.shape[1]) + np.resize(bias, x.shape[1])


def experts(
    x, router, gate, down, kind, used, scoring, normalize, up=None, bias=0, groups=1, groups_used=1, group_top=1
):
    """Every expert runs on every token, and those that were not chosen count with a weight of zero."""
    gate, up = np.split(gate, 2, axis=1) if up is None else (gate, up)
    logits = torch.tensor(x @ router.T)
    scores = (logits.sigmoid() if scoring == "sigmoid" else logits.softmax(1)).numpy()
    merits = (scores + bias).reshape(len(x), groups, -1)
    group_ranks = (-np.sort(merits)[..., -group_top:].sum(2)).argsort(kind="stable").argsort()
    merits = np.where(group_ranks[..., None] < groups_used, merits, -np.inf).reshape(len(x), -1)
    shares = scores * ((-merits).argsort(kind="stable").argsort() < used)
    if normalize:
        shares /= shares.sum(1, keepdims=True)
    hidden = _activation(x @ gate.transpose(0, 2, 1), kind) * (x @ up.transpose(0, 2, 1))
    return np.einsum("te,eto->to", shares, hidden @ down.transpose(0, 2, 1))


def head_linear(x, weight):
    heads, inputs = x.reshape(len(x), len(weight), -1), weight.shape[2]
    products = np.einsum("thi,hoi->tho", heads[..., :inputs], weight)
    return np.concatenate([heads[..., inputs:], products], axis=2).reshape(len(x), -1)


def _activation(x, kind):
    return {"relu": np.maximum(x, 0), "silu": x * (1 + np.tanh(x / 2)) / 2}[kind]


def _angles(positions, frequencies, magnitude):
    turns = np.outer(positions, frequencies)
    return np.concatenate([np.cos(turns), np.sin(turns)], axis=1) * magnitude


def interpret(graph, tensors, tokens):
    """Node by node, for all tokens, with no fusion."""
    ops = {
        "tokens": lambda: np.array(tokens),
        "positions": lambda: np.arange(len(tokens)),
        "embed": lambda indices, weight, factor=1: weight[indices] * factor,
        "linear": lambda x, weight, bias=0: x @ weight.T + bias,
        "norm": _norm,
        "slice": lambda x, start, stop: x[:, start:stop],
        "rope_angles": _angles,
        "rope": _rope,
        "attention": attention,
        "scale": lambda x, factor: x * factor,
        "softcap": lambda x, limit: limit * np.tanh(x / limit),
        "clamp": lambda x, limit: x.clip(-limit, limit),
        "activation": _activation,
        "experts": experts,
        "head_linear": head_linear,
        "concat": lambda *parts: np.concatenate(parts, axis=1),
        "add": np.add,
        "mul": np.multiply,
    }
    entry, values = graph.entries[ir.DECODER], []
    for node in entry.nodes:
        weights = {role: tensors[name].astype(np.float64) for role, name in node.weights.items()}
        values.append(ops[node.op](*(values[source] for source in node.inputs), **weights, **node.attrs))
    return values[entry.outputs[ir.LOGITS]]
