"""Qwen3: Qwen2 with a norm on each head of Q and K, in place of the biases."""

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
from nspeed.convert.layers.parts import (
    attention_layers,
    gated_mlp_layers,
    head_norm_layers,
    llama_layout,
    norm_layers,
    read_sizes,
)
from nspeed.convert.layers.rope import map_rope, rope_angles, whole_head_rope
from nspeed.convert.layers.sliding_window import windowed_blocks
from nspeed.convert.models import qwen2
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "qwen3"


def mapping(config: Config) -> TensorMap:
    sizes = read_sizes(config, **qwen2.SIZES, head_dim=128)
    bias = config.flag("attention_bias", False)
    layout = llama_layout(ARCHITECTURE, config, sizes)
    map_rope(layout, whole_head_rope(config), sizes.head_dim, sizes.length)
    for block in layout.blocks("layers", sizes.layers):
        norm_layers(block, sizes)
        attention_layers(block, sizes, qkv_bias=bias, output_bias=bias)
        head_norm_layers(block, sizes)
        gated_mlp_layers(block, sizes)
    qwen2.map_late_windows(layout, config, sizes)
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "silu")
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block, window in windowed_blocks(shape, weights):
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        qkv = rotate(g, rms_norm_heads(g, qkv, block, shape), angles, shape, interleaved=False)
        x = x + attend(g, qkv, block, shape, window=window)
        x = x + gated_mlp(g, rms_norm(g, x, block["ffn_norm"], shape), block, activation)
    return output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
