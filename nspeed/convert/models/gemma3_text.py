"""Gemma 3: Gemma 2 with norms on the heads of Q and K. Five blocks in six have a window, and a rope of their own."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights, full_key
from nspeed.convert.layers.blocks import attend, gated_mlp, output_head, project_qkv, rms_norm, rms_norm_heads, rotate
from nspeed.convert.layers.parts import Sizes, head_norm_layers, read_sizes
from nspeed.convert.layers.rope import (
    ORIGINAL_LENGTH_KEY,
    base_powers,
    map_rope,
    rope_angles,
    rotary_dims,
    whole_head_rope,
)
from nspeed.convert.layers.sliding_window import map_windows, slides, sliding_blocks, window_size
from nspeed.convert.models import gemma, gemma2
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "gemma3"
_PERIOD = 6


def mapping(config: Config) -> TensorMap:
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


def _map_ropes(layout: TensorMap, config: Config, sizes: Sizes) -> None:
    local = config.without("rope_theta").with_aliases(rope_local_base_freq="rope_theta")
    near = whole_head_rope(local, layer_type="sliding_attention")
    near.require("rope_type", "default")
    layout.set_keys({"rope.freq_base_swa": near.positive("rope_theta")})
    far = whole_head_rope(config, base=1e6, layer_type="full_attention")
    map_rope(layout, far, sizes.head_dim, sizes.length)
    if far.text("rope_type", "default") == "linear":
        # Unlike other configs, these give the length that the stretched rope reaches.
        del layout.metadata[full_key(ARCHITECTURE, ORIGINAL_LENGTH_KEY)]


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "gelu_tanh")
    scale = gemma2.score_scale(shape, 62)
    far = rope_angles(g, shape, weights)
    near = g.rope_angles((1 / base_powers(shape.positive("rope.freq_base_swa", 1e4), rotary_dims(shape))).tolist())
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
