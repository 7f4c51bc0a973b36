"""Qwen3 MoE: Qwen3 with many small experts."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import (
    attend,
    embed_tokens,
    gated_mlp,
    output_head,
    project_qkv,
    rms_norm,
    rms_norm_heads,
    rotate,
)
from nspeed.convert.layers.moe import routed_mlp
from nspeed.convert.layers.parts import attention_layers, head_norm_layers, llama_layout, read_sizes
from nspeed.convert.layers.rope import rope_angles
from nspeed.convert.layers.sliding_window import map_one_window, windowed_blocks
from nspeed.convert.models import qwen2_moe
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "qwen3moe"


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(num_local_experts="num_experts")
    config = config.with_defaults(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
    sizes = read_sizes(config, **qwen2_moe.SIZES, inner=6144, heads=32, kv_heads=4)
    bias = config.flag("attention_bias", False)
    layout = llama_layout(ARCHITECTURE, config, sizes)
    for block, _ in qwen2_moe.sparse_blocks(layout, config, sizes):
        attention_layers(block, sizes, qkv_bias=bias, output_bias=bias)
        head_norm_layers(block, sizes)
    if config.flag("use_sliding_window", False):
        map_one_window(layout, config.with_defaults(sliding_window=4096))
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation, normalize = shape.text("nspeed.activation", "silu"), shape.flag("expert_weights_norm", True)
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block, window in windowed_blocks(shape, weights):
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        qkv = rotate(g, rms_norm_heads(g, qkv, block, shape), angles, shape, interleaved=False)
        x = x + attend(g, qkv, block, shape, window=window)
        normed = rms_norm(g, x, block["ffn_norm"], shape)
        if "ffn_gate_inp" in block:
            x = x + routed_mlp(g, normed, block, shape, normalize=normalize)
        else:
            x = x + gated_mlp(g, normed, block, activation)
    return output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
