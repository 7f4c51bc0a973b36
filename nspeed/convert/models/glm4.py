"""GLM-4-0414 and GLM-Z1: rope turns half of each head, and a norm follows attention and the MLP."""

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
from nspeed.convert.layers.parts import attention_layers, joint_gated_mlp_layers, llama_layout, norm_layers, read_sizes
from nspeed.convert.layers.rope import map_rope, rope_angles, rope_settings
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "glm4"


def mapping(config: Config) -> TensorMap:
    layout = glm_layout(ARCHITECTURE, config)
    shape = HParams(layout.metadata)
    for block in layout.blocks("layers", shape.block_count):
        block.norm("post_attention_norm", "post_self_attn_layernorm", shape.width, bias=False)
        block.norm("post_ffw_norm", "post_mlp_layernorm", shape.width, bias=False)
    return layout


def glm_layout(architecture: str, config: Config) -> TensorMap:
    """All but the norms that follow attention and the MLP."""
    sizes = read_sizes(
        config, vocab=151552, length=131072, width=4096, inner=13696, layers=40, heads=32, kv_heads=2, head_dim=128
    )
    layout = llama_layout(architecture, config.with_defaults(rms_norm_eps=1.5625e-7), sizes)
    map_rope(layout, rope_settings(config, share=0.5), sizes.head_dim, sizes.length)
    for block in layout.blocks("layers", sizes.layers):
        norm_layers(block, sizes)
        attention_layers(block, sizes, qkv_bias=config.flag("attention_bias", True), output_bias=False)
        joint_gated_mlp_layers(block, sizes)
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "silu")
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block in weights.blocks(shape.block_count):
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        attended = attend(g, rotate(g, qkv, angles, shape, interleaved=True), block, shape)
        x = x + rms_norm(g, attended, block["post_attention_norm"], shape)
        mixed = joint_gated_mlp(g, rms_norm(g, x, block["ffn_norm"], shape), block, activation)
        x = x + rms_norm(g, mixed, block["post_ffw_norm"], shape)
    return output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
