"""Multi-head attention (MHA, GQA and MQA) with its projections, QK norms and ALiBi."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.decoder import Sizes
from nspeed.convert.tensor_map import Layers
from nspeed.convert.tensors import Arrangement, as_stored, halves_to_pairs
from nspeed.ir import Builder, Value


class Qkv(NamedTuple):
    q: Value
    k: Value
    v: Value


def map_qkv(
    block: Layers, sizes: Sizes, *, bias: bool, source: str = "self_attn", arrange: Arrangement = as_stored
) -> None:
    """Three separate projections. `arrange` reorders the rows of Q and K, which RoPE rotates."""
    block.linear("attn_q", f"{source}.q_proj", sizes.width, sizes.q_width, bias=bias, arrange=arrange)
    block.linear("attn_k", f"{source}.k_proj", sizes.width, sizes.kv_width, bias=bias, arrange=arrange)
    block.linear("attn_v", f"{source}.v_proj", sizes.width, sizes.kv_width, bias=bias)


def map_fused_qkv(block: Layers, sizes: Sizes, source: str, *, bias: bool, arrange: Arrangement = as_stored) -> None:
    """One projection. `arrange` must bring its rows into the order: all of Q, all of K, all of V."""
    block.linear("attn_qkv", source, sizes.width, sizes.qkv_width, bias=bias, arrange=arrange)


def map_output(block: Layers, sizes: Sizes, source: str, *, bias: bool) -> None:
    block.linear("attn_output", source, sizes.q_width, sizes.width, bias=bias)


def map_projections(
    block: Layers, sizes: Sizes, *, qkv_bias: bool, output_bias: bool, interleave: bool = False
) -> None:
    """Q, K, V and the output, by Llama's names. `interleave` reorders the rows of Q and K for interleaved RoPE."""
    map_qkv(block, sizes, bias=qkv_bias, arrange=halves_to_pairs(sizes.head_dim) if interleave else as_stored)
    map_output(block, sizes, "self_attn.o_proj", bias=output_bias)


def map_qk_norms(block: Layers, sizes: Sizes) -> None:
    block.norm("attn_q_norm", "self_attn.q_norm", sizes.head_dim, bias=False)
    block.norm("attn_k_norm", "self_attn.k_norm", sizes.head_dim, bias=False)


def project_qkv(g: Builder, x: Value, block: Weights, hparams: HParams) -> Qkv:
    """Queries, keys and values, from one fused matrix or from three, whichever the block has."""
    if "attn_qkv" in block:
        widths = [heads * hparams.head_dim for heads in (hparams.heads, hparams.kv_heads, hparams.kv_heads)]
        return Qkv(*g.split(g.linear(x, *block["attn_qkv"]), widths))
    return project_separately(g, x, block)


def project_separately(g: Builder, x: Value, block: Weights) -> Qkv:
    return Qkv(*(g.linear(x, *block[name]) for name in ("attn_q", "attn_k", "attn_v")))


def qk_rms_norm(g: Builder, qkv: Qkv, block: Weights, hparams: HParams) -> Qkv:
    """QK norm: normalise each head of the queries and of the keys."""
    eps = hparams.number("attention.layer_norm_rms_epsilon")
    q = g.rms_norm(qkv.q, block["attn_q_norm"].weight, eps=eps, head_dim=hparams.head_dim)
    k = g.rms_norm(qkv.k, block["attn_k_norm"].weight, eps=eps, head_dim=hparams.head_dim)
    return Qkv(q, k, qkv.v)


def qk_layer_norm(g: Builder, qkv: Qkv, block: Weights, hparams: HParams) -> Qkv:
    eps = hparams.number("attention.layer_norm_epsilon")
    q = g.layer_norm(qkv.q, *block["attn_q_norm"], eps=eps, head_dim=hparams.head_dim)
    k = g.layer_norm(qkv.k, *block["attn_k_norm"], eps=eps, head_dim=hparams.head_dim)
    return Qkv(q, k, qkv.v)


def alibi_slopes(heads: int, max_bias: float = 8.0) -> list[float]:
    """A geometric series down to 2 ** -max_bias. The heads past a power of two fall between the first slopes."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return [2 ** (-max_bias * step / (2 * whole)) for step in steps]


def attend(
    g: Builder,
    qkv: Qkv,
    block: Weights,
    hparams: HParams,
    scale: float | None = None,
    *,
    window: int | None = None,
    softcap: float | None = None,
    alibi: Sequence[float] | None = None,
    sinks: str | None = None,
) -> Value:
    """Causal attention and its output projection. The usual scale is 1 / sqrt(head_dim)."""
    if scale is None:
        scale = 1 / math.sqrt(hparams.head_dim)
    options: dict[str, Any] = {"window": window, "softcap": softcap, "alibi": alibi, "sinks": sinks}
    mixed = g.attention(*qkv, heads=hparams.heads, kv_heads=hparams.kv_heads, scale=scale, **options)
    return g.linear(mixed, *block["attn_output"])
