"""Model files with hand-made graphs, and a direct float64 reading of any graph."""

import numpy as np
from scipy.special import expit, softmax

from nspeed import ir
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import save_model
from nspeed.formats.source import ModelSource, Tensor
from nspeed.runtime.engine import Engine


def write_graph(path, graph, tensors, keys=()):
    lazy = {name: Tensor(x.shape, lambda start, stop, x=x: x[start:stop]) for name, x in tensors.items()}
    save_model(path, ModelSource({ir.GRAPH_KEY: ir.to_json(graph), **dict(keys)}, lazy), {})
    return path


def engine_for(path, graph, tensors, **options):
    with ModelFile(write_graph(path, graph, tensors)) as file:
        return Engine(file, **options)


def _rope(x, angles, head_dim, interleaved, sections=1):
    if sections > 1:
        heads, size = x.reshape(len(x), -1, head_dim).copy(), angles.shape[1] // sections
        for run in (slice(at, at + size) for at in range(0, angles.shape[1], size)):
            turned = _rope(heads[..., run].reshape(len(x), -1), angles[:, run], size, interleaved)
            heads[..., run] = turned.reshape(len(x), -1, size)
        return heads.reshape(x.shape)
    heads, pairs = x.reshape(len(x), -1, head_dim).copy(), angles.shape[1] // 2
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = (heads[..., first] + 1j * heads[..., second]) * (angles[:, None, :pairs] + 1j * angles[:, None, pairs:])
    heads[..., first], heads[..., second] = turned.real, turned.imag
    return heads.reshape(x.shape)


def attention(
    q, k, v, heads, kv_heads, scale, window=None, softcap=None, alibi=None, sinks=None, spans=(), causal=True
):
    q = q.astype(np.float64).reshape(len(q), heads, -1)
    k, v = (x.astype(np.float64).reshape(len(x), kv_heads, -1).repeat(heads // kv_heads, axis=1) for x in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * scale
    distance = np.subtract.outer(np.arange(len(q)), np.arange(len(q)))
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if alibi:
        scores -= np.multiply.outer(alibi, distance)
    ahead = distance < 0 if causal else -distance >= (window or len(q))
    for start, stop in spans:
        ahead[start:stop, start:stop] = False
    scores[:, ahead | (distance >= (window or len(q)))] = -np.inf
    if sinks is not None:
        scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (heads, len(q), 1))], axis=2)
    weights = softmax(scores, axis=-1)[..., : len(q)]
    return (weights @ v.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(len(q), -1)


def _norm(x, eps, center, weight=1, bias=0, head_dim=None):
    heads = x.reshape(len(x), -1, head_dim or x.shape[1])
    heads = heads - heads.mean(2, keepdims=True) * center
    heads = heads / np.sqrt((heads * heads).mean(2, keepdims=True) + eps)
    return heads.reshape(x.shape) * np.resize(weight, x.shape[1]) + np.resize(bias, x.shape[1])


def experts(x, router_input=None, *, router, down, kind, used, scoring, normalize, gate=None, up=None, **options):
    """Every expert runs on every token, and those that were not chosen count with a weight of zero."""
    groups, groups_used, group_top = (options.get(name, 1) for name in ("groups", "groups_used", "group_top"))
    bias, limit, alpha = options.get("bias", 0), options.get("limit", np.inf), options.get("alpha", 1)

    def product(rows, stack, role):
        return rows @ stack.transpose(0, 2, 1) + options.get(f"{role}_bias", np.zeros((1, 1)))[:, None]

    logits = (x if router_input is None else router_input) @ router.T + options.get("router_bias", 0)
    scores = expit(logits) if scoring == "sigmoid" else softmax(logits, axis=1)
    merits = (scores + bias).reshape(len(x), groups, -1)
    group_ranks = (-np.sort(merits)[..., -group_top:].sum(2)).argsort(kind="stable").argsort()
    merits = np.where(group_ranks[..., None] < groups_used, merits, -np.inf).reshape(len(x), -1)
    shares = scores * ((-merits).argsort(kind="stable").argsort() < used)
    if normalize:
        shares /= shares.sum(1, keepdims=True)
    if gate is None:
        hidden = _activation(product(x, up, "up"), kind)
    else:
        gates = product(x, gate, "gate")
        gates, ups = np.split(gates, 2, axis=2) if up is None else (gates, product(x, up, "up"))
        hidden = _activation(alpha * np.minimum(gates, limit), kind) / alpha
        hidden *= ups.clip(-limit, limit) + options.get("up_offset", 0)
    return np.einsum("te,eto->to", shares * options.get("scales", 1), product(hidden, down, "down"))


def head_linear(x, weight):
    heads, inputs = x.reshape(len(x), len(weight), -1), weight.shape[2]
    products = np.einsum("thi,hoi->tho", heads[..., :inputs], weight)
    return np.concatenate([heads[..., inputs:], products], axis=2).reshape(len(x), -1)


def _activation(x, kind):
    return {"relu": np.maximum(x, 0), "relu2": np.maximum(x, 0) ** 2, "silu": x * (1 + np.tanh(x / 2)) / 2}[kind]


def _pool(x, kind, start):
    rows, weights = x[start:], np.arange(start, len(x)) + 1
    pooled = {"cls": rows[0], "last": rows[-1], "mean": rows.mean(0), "max": rows.max(0)}
    pooled |= {"mean_sqrt_len": rows.sum(0) / np.sqrt(len(rows)), "weighted_mean": np.average(rows, 0, weights)}
    return pooled[kind][None]


def interpret(
    graph, tensors, tokens, *, embeddings=None, coordinates=None, extras=None, spans=(), token_types=None, pool_start=0
):
    """Node by node, for all tokens, with no fusion. The options are those of a `SequenceInput`."""
    coordinates = np.tile(np.arange(len(tokens)), (3, 1)) if coordinates is None else coordinates

    def embed(indices, weight, factor=1, ids_only=False):
        return weight[indices] * factor if ids_only or embeddings is None else embeddings.astype(np.float64)

    def angles(positions, frequencies, magnitude, axes=None):
        turns = (positions[:, None] if axes is None else coordinates[axes].T) * np.array(frequencies)
        return np.concatenate([np.cos(turns), np.sin(turns)], axis=1) * magnitude

    ops = {
        "tokens": lambda: np.array(tokens),
        "positions": lambda: np.arange(len(tokens)),
        "coordinates": lambda axis: coordinates[axis],
        "extras": lambda start, stop: (
            np.zeros((len(tokens), stop - start)) if extras is None else extras[:, start:stop]
        ),
        "token_types": lambda: np.array(token_types or [0] * len(tokens)),
        "pool": lambda x, kind: _pool(x, kind, pool_start),
        "embed": embed,
        "linear": lambda x, weight, bias=0: x @ weight.T + bias,
        "norm": _norm,
        "slice": lambda x, start, stop: x[:, start:stop],
        "rope_angles": angles,
        "rope": _rope,
        "attention": lambda *qkv, **attrs: attention(*qkv, **attrs | {"spans": spans if "spans" in attrs else ()}),
        "scale": lambda x, factor: x * factor,
        "softcap": lambda x, limit: limit * np.tanh(x / limit),
        "clamp": lambda x, limit: x.clip(-limit, limit),
        "clip": lambda x, low, high: x.clip(low, high),
        "activation": _activation,
        "experts": experts,
        "head_linear": head_linear,
        "concat": lambda *parts: np.concatenate(parts, axis=1),
        "add": np.add,
        "mul": np.multiply,
    }
    entry, values = graph.decoder or graph.pooled, []
    for node in entry.nodes:
        weights = {role: tensors[name].astype(np.float64) for role, name in node.weights.items()}
        values.append(ops[node.op](*(values[source] for source in node.inputs), **weights, **node.attrs))
    return values[entry.outputs[graph.output]]


MIXED_WIDTH = 32


def mixed_model():
    """A decoder's graph and tensors with every kind of experts, shared caches, and all that an image feeds."""
    rng, g, tensors, width = np.random.default_rng(0), ir.Builder(), {}, MIXED_WIDTH

    def tensor(*shape, spread=0.2):
        tensors[f"t{len(tensors)}"] = rng.normal(0, spread, shape).astype(np.float32)
        return f"t{len(tensors) - 1}"

    def normed(x, head_dim=None):
        return g.rms_norm(x, tensor(head_dim or width, spread=1), eps=0.1, head_dim=head_dim)

    def heads(x, count):
        return g.rope(normed(g.linear(x, tensor(8 * count, width)), 8), angles, head_dim=8, interleaved=False)

    def attend(x, k, v, **options):
        mixed = g.attention(heads(normed(x), 4), k, v, heads=4, kv_heads=2, scale=0.4, **options)
        return x + g.linear(mixed, tensor(width, width))

    def mixture(x, shapes, activation="silu", **options):
        weights = {role: tensor(4, *shape) for role, shape in {"down": (width, 48), **shapes}.items()}
        return g.experts(normed(x), weights, activation=activation, used=2, normalize=True, **options)

    angles = g.rope_angles([1.0, 0.3, 0.1, 0.03], axes=[0, 1, 2, 1])
    x = g.embed(g.tokens, tensor(50, width, spread=1))
    x = x + g.linear(g.embed(g.tokens, tensor(50, 16), ids_only=True), tensor(width, 16))
    local, whole = ((heads(x, 2), g.linear(x, tensor(16, width))) for _ in range(2))
    x = attend(x, *local, window=20, spans=True, sinks=tensor(4, spread=2)) + g.extras(0, width)
    biases = {"router": (width,), "router_bias": (), "down_bias": (width,)}
    apart = {"gate": (48, width), "up": (48, width), "gate_bias": (48,), "up_bias": (48,)}
    x = attend(x + mixture(x, biases | apart, limit=0.8, alpha=1.7, up_offset=1), *whole)
    x = x + mixture(x, biases | {"gate": (96, width), "gate_bias": (96,), "scales": ()}, router_input=normed(x))
    x = attend(x, *local, window=20, spans=True, sinks=tensor(4, spread=2)) + g.extras(width, 2 * width)
    scored = g.clip(g.linear(x, tensor(16, width)), -0.5, 2)
    x = x + mixture(x, {"router": (16,), "up": (48, width), "up_bias": (48,)}, "relu2", router_input=scored)
    return g.decoder(g.linear(normed(attend(x, *whole)), tensor(50, width)), 400), tensors
