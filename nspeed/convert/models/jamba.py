"""Jamba: Mamba layers with attention in every few, no positions, and experts in place of every other MLP."""

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, moe, norms
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.convert.tensors import kernel_as_matrix, map_rows
from nspeed.ir import Builder, Value

ARCHITECTURE = "jamba"
_SIZES = {"vocab": 65536, "length": 262144, "width": 4096, "inner": 14336, "layers": 32, "heads": 32, "kv_heads": 8}

_MLP = ("feed_forward.gate_proj", "feed_forward.up_proj", "feed_forward.down_proj")
_SEPARATE = tuple(f"feed_forward.experts.{{}}.{role}_proj" for role in ("gate", "up", "down"))
_FUSED = (("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"),)


def _layers_with(config: Config, kind: str, period: int, offset: int, layers: int) -> list[bool]:
    period, first = config.count(f"{kind}_layer_period", period), config.number(f"{kind}_layer_offset", offset)
    if first not in range(period):
        config.refuse(f"{kind}_layer_offset", f"it must be a whole number below the period of {period}")
    return [index % period == first for index in range(layers)]


def _map_mamba(tensor_map: TensorMap, block: Layers, config: Config, width: int) -> None:
    inner, taps = config.count("mamba_expand", 2) * width, config.count("mamba_d_conv", 4)
    size, bias = config.count("mamba_d_state", 16), config.flag("mamba_proj_bias", False)
    rank = -(-width // 16) if config.values.get("mamba_dt_rank", "auto") == "auto" else config.count("mamba_dt_rank")
    tensor_map.set_keys(
        {"ssm.inner_size": inner, "ssm.conv_kernel": taps, "ssm.state_size": size, "ssm.time_step_rank": rank}
    )
    block.linear("ssm_in", "mamba.in_proj", width, 2 * inner, bias=bias)
    conv_bias = inner if config.flag("mamba_conv_bias", True) else None
    block.layer("ssm_conv1d", "mamba.conv1d", (inner, 1, taps), conv_bias, kernel_as_matrix)
    block.linear("ssm_x", "mamba.x_proj", inner, rank + 2 * size, bias=False)
    for part, part_width in (("dt", rank), ("b", size), ("c", size)):
        block.norm(f"ssm_{part}_norm", f"mamba.{part}_layernorm", part_width, bias=False)
    block.linear("ssm_dt", "mamba.dt_proj", rank, inner, bias=True)
    block["ssm_a"] = block.source("mamba.A_log", (inner, size), map_rows(lambda logs: -np.exp(logs)))
    block["ssm_d"] = block.source("mamba.D", (inner,))
    block.linear("ssm_out", "mamba.out_proj", inner, width, bias=bias)


def mapping(config: Config) -> TensorMap:
    sizes = decoder.read_sizes(config, **_SIZES)
    config.require("sliding_window", None)
    count = config.with_aliases(num_local_experts="num_experts").count("num_experts", 16)
    tensor_map = decoder.llama_map(ARCHITECTURE, config, sizes)
    blocks = tensor_map.blocks("layers", sizes.layers)
    attending = _layers_with(config, "attn", 8, 4, sizes.layers)
    routing = _layers_with(config, "expert", 2, 1, sizes.layers)
    tensor_map.set_keys({"attention.head_count_kv": np.array(attending, np.int32) * sizes.kv_heads})
    used = config.count("num_experts_per_tok", 2) if count > 1 else 1
    experts = moe.set_keys(tensor_map, config, count, used, sizes.width, sizes.inner)
    for block, attends, routes in zip(blocks, attending, routing, strict=True):
        block.norm("attn_norm", "input_layernorm", sizes.width, bias=False)
        if attends:
            attention.map_projections(block, sizes, qkv_bias=False, output_bias=False)
        else:
            _map_mamba(tensor_map, block, config, sizes.width)
        block.norm("ffn_norm", "pre_ff_layernorm", sizes.width, bias=False)
        if routes and count > 1:
            moe.map_router(block, experts, "feed_forward.router")
            moe.map_experts(block, experts, separate=_SEPARATE, fused=_FUSED)
        else:
            mlp.map_gated(block, sizes, sources=_MLP)
    tensor_map.norm("output_norm", "final_layernorm", sizes.width, bias=False)
    return tensor_map


def _mamba(g: Builder, x: Value, block: Weights, hparams: HParams, activation: str) -> Value:
    inner, size, rank = (hparams.count(f"ssm.{key}") for key in ("inner_size", "state_size", "time_step_rank"))
    x, gate = g.split(g.linear(x, *block["ssm_in"]), [inner, inner])
    x = g.activation(g.conv(x, *block["ssm_conv1d"]), activation)
    parts = zip(("dt", "b", "c"), g.split(g.linear(x, *block["ssm_x"]), [rank, size, size]), strict=True)
    dt, b, c = (norms.rms_norm(g, part, block[f"ssm_{name}_norm"], hparams) for name, part in parts)
    y = g.scan(x, g.linear(dt, *block["ssm_dt"]), b, c, rates=f"{block.prefix}ssm_a", skip=f"{block.prefix}ssm_d")
    return g.linear(y * g.activation(gate, "silu"), *block["ssm_out"])


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "silu")
    attending = hparams.block_flags("attention.head_count_kv") or [True] * hparams.block_count
    hparams.skip("ssm.conv_kernel")
    # A model with one expert has plain MLPs.
    has_experts = max(hparams.number(key, 0) for key in ("expert_count", "expert_used_count")) > 1
    x = embeddings.embed_tokens(g, weights)
    for block, attends in zip(weights.blocks(hparams.block_count), attending, strict=True):
        normed = norms.rms_norm(g, x, block["attn_norm"], hparams)
        if attends:
            x = x + attention.attend(g, attention.project_separately(g, normed, block), block, hparams)
        else:
            x = x + _mamba(g, normed, block, hparams, activation)
        normed = norms.rms_norm(g, x, block["ffn_norm"], hparams)
        if has_experts and "ffn_gate_inp" in block:
            x = x + moe.routed(hparams, normalize=False)(g, normed, block, activation)
        else:
            x = x + mlp.gated(g, normed, block, activation)
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
