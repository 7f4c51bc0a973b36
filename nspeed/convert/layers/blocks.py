"""The parts that architectures are composed of. A quirk is another composition, not a flag on one of these."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nspeed.convert.hparams import HParams, LayerWeights, Weights
from nspeed.ir import Builder, Value


class Qkv(NamedTuple):
    q: Value
    k: Value
    v: Value


def embed_tokens(g: Builder, weights: Weights) -> Value:
    return g.embed(g.tokens, weights["token_embd"].weight)


def embed_positions(g: Builder, weights: Weights) -> Value:
    return g.embed(g.positions, weights["position_embd"].weight)


def rms_norm(g: Builder, x: Value, layer: LayerWeights, shape: HParams) -> Value:
    return g.rms_norm(x, layer.weight, eps=shape.number("attention.layer_norm_rms_epsilon"))


def layer_norm(g: Builder, x: Value, layer: LayerWeights, shape: HParams) -> Value:
    return g.layer_norm(x, *layer, eps=shape.number("attention.layer_norm_epsilon"))


def project_qkv(g: Builder, x: Value, block: Weights, shape: HParams) -> Qkv:
    """Queries, keys and values, from one joint matrix or from three, whichever the block has."""
    if "attn_qkv" in block:
        widths = [heads * shape.head_dim for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        return Qkv(*g.split(g.linear(x, *block["attn_qkv"]), widths))
    return Qkv(*(g.linear(x, *block[name]) for name in ("attn_q", "attn_k", "attn_v")))


def rms_norm_heads(g: Builder, qkv: Qkv, block: Weights, shape: HParams) -> Qkv:
    """Normalise each head of the queries and of the keys."""
    eps = shape.number("attention.layer_norm_rms_epsilon")
    q = g.rms_norm(qkv.q, block["attn_q_norm"].weight, eps=eps, head_dim=shape.head_dim)
    k = g.rms_norm(qkv.k, block["attn_k_norm"].weight, eps=eps, head_dim=shape.head_dim)
    return Qkv(q, k, qkv.v)


def layer_norm_heads(g: Builder, qkv: Qkv, block: Weights, shape: HParams) -> Qkv:
    eps = shape.number("attention.layer_norm_epsilon")
    q = g.layer_norm(qkv.q, *block["attn_q_norm"], eps=eps, head_dim=shape.head_dim)
    k = g.layer_norm(qkv.k, *block["attn_k_norm"], eps=eps, head_dim=shape.head_dim)
    return Qkv(q, k, qkv.v)


def alibi_slopes(heads: int, max_bias: float = 8.0) -> list[float]:
    """A geometric series down to 2 ** -max_bias. The heads past a power of two fall between the first slopes."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return [2 ** (-max_bias * step / (2 * whole)) for step in steps]


def rotate(g: Builder, qkv: Qkv, angles: Value, shape: HParams, *, interleaved: bool) -> Qkv:
    q, k = (g.rope(x, angles, head_dim=shape.head_dim, interleaved=interleaved) for x in (qkv.q, qkv.k))
    return Qkv(q, k, qkv.v)


def attend(
    g: Builder,
    qkv: Qkv,
    block: Weights,
    shape: HParams,
    scale: float | None = None,
    *,
    window: int | None = None,
    softcap: float | None = None,
    alibi: Sequence[float] | None = None,
) -> Value:
    """Causal attention and its output projection. The usual scale is 1 / sqrt(head_dim)."""
    if scale is None:
        scale = 1 / math.sqrt(shape.head_dim)
    heads, kv_heads = shape.heads, shape.kv_heads
    mixed = g.attention(*qkv, heads=heads, kv_heads=kv_heads, scale=scale, window=window, softcap=softcap, alibi=alibi)
    return g.linear(mixed, *block["attn_output"])


def mlp(g: Builder, x: Value, block: Weights, activation: str) -> Value:
    return g.linear(g.activation(g.linear(x, *block["ffn_up"]), activation), *block["ffn_down"])


def gated_mlp(g: Builder, x: Value, block: Weights, activation: str, suffix: str = "") -> Value:
    gate, up = g.linear(x, *block[f"ffn_gate{suffix}"]), g.linear(x, *block[f"ffn_up{suffix}"])
    return g.linear(g.activation(gate, activation) * up, *block[f"ffn_down{suffix}"])


def joint_gated_mlp(g: Builder, x: Value, block: Weights, activation: str) -> Value:
    """The gate is the first half of `ffn_up`."""
    gate, up = g.split(g.linear(x, *block["ffn_up"]), [block.outputs("ffn_up") // 2] * 2)
    return g.linear(g.activation(gate, activation) * up, *block["ffn_down"])


def output_head(g: Builder, x: Value, weights: Weights) -> Value:
    """The logits. A model without a head of its own is tied to its embedding."""
    matrix = weights["output" if "output" in weights else "token_embd"].weight
    return g.linear(x, matrix, "output.bias" if "output.bias" in weights.tensors else None)
