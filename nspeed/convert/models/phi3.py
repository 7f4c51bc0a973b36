"""Phi-3, 3.5 and 4: a Llama with Q, K and V in one matrix, the gate and the MLP's input in another, and long rope."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import (
    attend,
    embed_tokens,
    joint_gated_mlp,
    output_head,
    project_qkv,
    rms_norm,
    rotate,
)
from nspeed.convert.layers.parts import joint_gated_mlp_layers, llama_layout, norm_layers, read_sizes
from nspeed.convert.layers.rope import map_rope, rope_angles, rope_settings
from nspeed.convert.layers.sliding_window import map_one_window, windowed_blocks
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "phi3"


def mapping(config: Config) -> TensorMap:
    config = config.with_defaults(rms_norm_eps=1e-5)
    sizes = read_sizes(config, vocab=32064, length=4096, width=3072, inner=8192, layers=32, heads=32)
    layout = llama_layout(ARCHITECTURE, config, sizes)
    rope = rope_settings(config, synonyms={"su": "longrope", "yarn": "longrope"})  # Long rope's first names.
    map_rope(layout, rope.with_defaults(original_max_position_embeddings=4096), sizes.head_dim, sizes.length)
    for block in layout.blocks("layers", sizes.layers):
        norm_layers(block, sizes)
        block.linear("attn_qkv", "self_attn.qkv_proj", sizes.width, sizes.qkv_width, bias=False)
        block.linear("attn_output", "self_attn.o_proj", sizes.q_width, sizes.width, bias=False)
        joint_gated_mlp_layers(block, sizes)
    map_one_window(layout, config)
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "silu")
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block, window in windowed_blocks(shape, weights):
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        x = x + attend(g, rotate(g, qkv, angles, shape, interleaved=False), block, shape, window=window)
        x = x + joint_gated_mlp(g, rms_norm(g, x, block["ffn_norm"], shape), block, activation)
    return output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
