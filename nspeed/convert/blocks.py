"""The parts that architectures are composed of. A quirk is another composition, not a flag on one of these."""

import math
from typing import NamedTuple

from nspeed.convert.shape import Layer, Shape, Weights
from nspeed.ir import Builder, Value


class Qkv(NamedTuple):
    q: Value
    k: Value
    v: Value


def embed_tokens(g: Builder, weights: Weights) -> Value:
    return g.embed(g.tokens, weights["token_embd"].weight)


def rms_norm(g: Builder, x: Value, layer: Layer, shape: Shape) -> Value:
    return g.rms_norm(x, layer.weight, eps=shape.number("attention.layer_norm_rms_epsilon"))


def layer_norm(g: Builder, x: Value, layer: Layer, shape: Shape) -> Value:
    return g.layer_norm(x, *layer, eps=shape.number("attention.layer_norm_epsilon"))


def project_qkv(g: Builder, x: Value, block: Weights, shape: Shape) -> Qkv:
    """Queries, keys and values, from one joint matrix or from three, whichever the block has."""
    if "attn_qkv" in block:
        widths = [heads * shape.head_dim for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        return Qkv(*g.split(g.linear(x, *block["attn_qkv"]), widths))
    return Qkv(*(g.linear(x, *block[name]) for name in ("attn_q", "attn_k", "attn_v")))


def rotate(g: Builder, qkv: Qkv, angles: Value, shape: Shape, *, interleaved: bool) -> Qkv:
    q, k = (g.rope(x, angles, head_dim=shape.head_dim, interleaved=interleaved) for x in (qkv.q, qkv.k))
    return Qkv(q, k, qkv.v)


def attend(g: Builder, qkv: Qkv, block: Weights, shape: Shape, scale: float | None = None) -> Value:
    """Causal attention and its output projection. The usual scale is 1 / sqrt(head_dim)."""
    if scale is None:
        scale = shape.number("attention.scale", 0.0) or 1 / math.sqrt(shape.head_dim)
    return g.linear(g.attention(*qkv, heads=shape.heads, kv_heads=shape.kv_heads, scale=scale), *block["attn_output"])


def mlp(g: Builder, x: Value, block: Weights, activation: str) -> Value:
    return g.linear(g.activation(g.linear(x, *block["ffn_up"]), activation), *block["ffn_down"])


def gated_mlp(g: Builder, x: Value, block: Weights, activation: str) -> Value:
    gate, up = g.linear(x, *block["ffn_gate"]), g.linear(x, *block["ffn_up"])
    return g.linear(g.activation(gate, activation) * up, *block["ffn_down"])


def output_head(g: Builder, x: Value, weights: Weights) -> Value:
    """The logits. A model without a head of its own is tied to its embedding."""
    return g.linear(x, *weights["output" if "output" in weights else "token_embd"])
