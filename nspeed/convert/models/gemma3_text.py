"""Gemma 3: Gemma 2 with norms on the heads of Q and K. Five blocks in six have a window, and a rope of their own."""

import math

from nspeed.convert.blocks import attend, gated_mlp, output_head, project_qkv, rms_norm, rms_norm_heads, rotate
from nspeed.convert.config import Config
from nspeed.convert.layout import Layout
from nspeed.convert.models import gemma, gemma2
from nspeed.convert.parts import Sizes, head_norm_layers, read_sizes
from nspeed.convert.rope import base_powers, rope_angles
from nspeed.convert.rope_config import map_rope, whole_head_rope
from nspeed.convert.shape import Shape, Weights
from nspeed.convert.windows import map_windows, slides, sliding_blocks, window_size
from nspeed.ir import Builder, Value

ARCHITECTURE = "gemma3"
_PERIOD = 6


def mapping(config: Config) -> Layout:
    config = config.with_defaults(sliding_window=4096)
    sizes = read_sizes(config, vocab=262208, length=131072, **gemma2.SIZES)
    layout = gemma2.capped_layout(ARCHITECTURE, config, sizes)
    _map_ropes(layout, config, sizes)
    for block in layout.blocks("layers", sizes.layers):
        gemma2.block_layers(block, config, sizes)
        head_norm_layers(block, sizes)
    period = config.count("sliding_window_pattern", _PERIOD)
    map_windows(layout, config, [slides(index, period) for index in range(sizes.layers)], period=_PERIOD)
    # No published model has one, and transformers would pass over it.
    config.require("attn_logit_softcapping", None)
    return gemma.with_whole_norms(layout)


def _map_ropes(layout: Layout, config: Config, sizes: Sizes) -> None:
    by_kind = config.section("rope_parameters")
    local = by_kind.section("sliding_attention")
    local.require("rope_type", "default")
    layout.set_keys({"rope.freq_base_swa": local.positive("rope_theta", config.positive("rope_local_base_freq", 1e4))})
    scaling = {**by_kind.section("full_attention").values, **config.section("rope_scaling").values}
    whole = Config({**config.values, "rope_scaling": scaling, "rope_parameters": None}, config.origin)
    map_rope(layout, whole_head_rope(whole.with_defaults(rope_theta=1e6)), sizes.head_dim, sizes.length)
    if (shape := Shape(layout.metadata)).text("rope.scaling.type", "") == "linear":
        # Unlike other configs, these give the length that the stretched rope reaches.
        original = math.ceil(sizes.length / shape.number("rope.scaling.factor"))
        layout.set_keys({"rope.scaling.original_context_length": original})


def build(g: Builder, shape: Shape, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "gelu_tanh")
    scale = gemma2.score_scale(shape, 62)
    far = rope_angles(g, shape, weights)
    near = g.rope_angles((1 / base_powers(shape.positive("rope.freq_base_swa", 1e4), shape.head_dim)).tolist())
    x = gemma.embed_scaled(g, shape, weights)
    for block, sliding in sliding_blocks(shape, weights, period=_PERIOD):
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        qkv = rotate(g, rms_norm_heads(g, qkv, block, shape), near if sliding else far, shape, interleaved=False)
        attended = attend(g, qkv, block, shape, scale, window=window_size(shape) if sliding else None)
        x = x + rms_norm(g, attended, block["post_attention_norm"], shape)
        mixed = gated_mlp(g, rms_norm(g, x, block["ffn_norm"], shape), block, activation)
        x = x + rms_norm(g, mixed, block["post_ffw_norm"], shape)
    logits = output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
    return g.softcap(logits, cap) if (cap := shape.number("final_logit_softcapping", 0.0)) else logits
