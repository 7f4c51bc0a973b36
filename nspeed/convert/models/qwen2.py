"""Qwen2 (Qwen1.5, Qwen2.5, QwQ): a Llama with biases on Q, K and V, whose later blocks may have a window."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import attend, embed_tokens, gated_mlp, output_head, project_qkv, rms_norm, rotate
from nspeed.convert.layers.parts import Sizes, attention_layers, gated_mlp_layers, llama_layout, norm_layers, read_sizes
from nspeed.convert.layers.rope import map_rope, rope_angles, whole_head_rope
from nspeed.convert.layers.sliding_window import map_windows, windowed_blocks
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "qwen2"
SIZES = {"vocab": 151936, "length": 32768, "width": 4096, "inner": 22016, "layers": 32, "heads": 32, "kv_heads": 32}


def mapping(config: Config) -> TensorMap:
    sizes = read_sizes(config, **SIZES)
    layout = llama_layout(ARCHITECTURE, config, sizes)
    map_rope(layout, whole_head_rope(config), sizes.head_dim, sizes.length)
    for block in layout.blocks("layers", sizes.layers):
        norm_layers(block, sizes)
        attention_layers(block, sizes, qkv_bias=True, output_bias=False)
        gated_mlp_layers(block, sizes)
    map_late_windows(layout, config, sizes)
    return layout


def map_late_windows(layout: TensorMap, config: Config, sizes: Sizes) -> None:
    if config.flag("use_sliding_window", False):
        first = config.number("max_window_layers", 28)
        map_windows(layout, config.with_defaults(sliding_window=4096), [n >= first for n in range(sizes.layers)])


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "silu")
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block, window in windowed_blocks(shape, weights):
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        x = x + attend(g, rotate(g, qkv, angles, shape, interleaved=False), block, shape, window=window)
        x = x + gated_mlp(g, rms_norm(g, x, block["ffn_norm"], shape), block, activation)
    return output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
