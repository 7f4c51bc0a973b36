"""Gemma 2: a norm on each side of attention and of the MLP, a window in every other block, and soft caps."""

import math

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import attend, gated_mlp, output_head, project_qkv, rms_norm, rotate
from nspeed.convert.layers.parts import Sizes, attention_layers, gated_mlp_layers, read_sizes
from nspeed.convert.layers.rope import DEFAULT_BASE, map_rope, rope_angles, whole_head_rope
from nspeed.convert.layers.sliding_window import map_windows, sliding_blocks, window_size
from nspeed.convert.models import gemma
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "gemma2"
SIZES = {"width": 2304, "inner": 9216, "layers": 26, "heads": 8, "kv_heads": 4, "head_dim": 256}
_PERIOD = 2
_WINDOW = 4096


def mapping(config: Config) -> TensorMap:
    config = config.with_defaults(sliding_window=_WINDOW, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    sizes = read_sizes(config, vocab=256000, length=8192, **SIZES)
    layout = capped_layout(ARCHITECTURE, config, sizes)
    map_rope(layout, whole_head_rope(config), sizes.head_dim, sizes.length)
    for block in layout.blocks("layers", sizes.layers):
        block_layers(block, config, sizes)
    map_windows(layout, config, period=_PERIOD)
    return gemma.with_whole_norms(layout)


def capped_layout(architecture: str, config: Config, sizes: Sizes) -> TensorMap:
    layout = gemma.gemma_layout(architecture, config, sizes)
    layout.set_keys(
        {
            "attention.scale": config.positive("query_pre_attn_scalar", 256) ** -0.5,
            "attn_logit_softcapping": config.number("attn_logit_softcapping", 0),
            "final_logit_softcapping": config.number("final_logit_softcapping", 0),
            "nspeed.activation": config.activation("hidden_activation", "gelu_pytorch_tanh"),
        }
    )
    return layout


def block_layers(block: Layers, config: Config, sizes: Sizes) -> None:
    bias = config.flag("attention_bias", False)
    block.norm("attn_norm", "input_layernorm", sizes.width, bias=False)
    attention_layers(block, sizes, qkv_bias=bias, output_bias=bias)
    block.norm("post_attention_norm", "post_attention_layernorm", sizes.width, bias=False)
    block.norm("ffn_norm", "pre_feedforward_layernorm", sizes.width, bias=False)
    gated_mlp_layers(block, sizes)
    block.norm("post_ffw_norm", "post_feedforward_layernorm", sizes.width, bias=False)


def score_scale(shape: HParams, blocks_of_27b: int) -> float:
    """llama.cpp's files lack the key. It knows the one model with an unusual scale by its depth."""
    span = shape.width // shape.heads if shape.block_count == blocks_of_27b else shape.head_dim
    return shape.number("attention.scale", 0.0) or 1 / math.sqrt(span)


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "gelu_tanh")
    scale, softcap = score_scale(shape, 46), shape.number("attn_logit_softcapping", 50.0) or None
    far = near = rope_angles(g, shape, weights)
    if shape.has("rope.freq_base_swa"):
        near = rope_angles(g, shape, weights, base=shape.positive("rope.freq_base_swa", DEFAULT_BASE))
    x = gemma.embed_scaled(g, shape, weights)
    for block, sliding in sliding_blocks(shape, weights, period=_PERIOD, size=_WINDOW):
        window = window_size(shape, _WINDOW) if sliding else None
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        qkv = rotate(g, qkv, near if sliding else far, shape, interleaved=False)
        attended = attend(g, qkv, block, shape, scale, window=window, softcap=softcap)
        x = x + rms_norm(g, attended, block["post_attention_norm"], shape)
        mixed = gated_mlp(g, rms_norm(g, x, block["ffn_norm"], shape), block, activation)
        x = x + rms_norm(g, mixed, block["post_ffw_norm"], shape)
    logits = output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
    return g.softcap(logits, cap) if (cap := shape.number("final_logit_softcapping", 30.0)) else logits
