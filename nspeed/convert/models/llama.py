"""Llama (SmolLM, TinyLlama, Code Llama, Magicoder): RMS norms, rope over whole heads and a gated MLP."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import attend, embed_tokens, gated_mlp, output_head, project_qkv, rms_norm, rotate
from nspeed.convert.layers.parts import Sizes, attention_layers, gated_mlp_layers, llama_layout, norm_layers, read_sizes
from nspeed.convert.layers.rope import map_rope, rope_angles, whole_head_rope
from nspeed.convert.layers.sliding_window import windowed_blocks
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import halves_to_pairs
from nspeed.ir import Builder, Value

ARCHITECTURE = "llama"
SIZES = {"vocab": 32000, "length": 2048, "width": 4096, "inner": 11008, "layers": 32, "heads": 32}


def mapping(config: Config) -> TensorMap:
    sizes = read_sizes(config, **SIZES)
    # LlamaConfig has no such key, yet transformers' cache drops old tokens by it.
    if config.flag("use_sliding_window", True) and config.count("sliding_window", sizes.length) < sizes.length:
        config.refuse("sliding_window", "a Llama attends to all of its context")
    return dense_layout(ARCHITECTURE, config, sizes)


def dense_layout(architecture: str, config: Config, sizes: Sizes) -> TensorMap:
    layout = llama_layout(architecture, config, sizes)
    map_rope(layout, whole_head_rope(config), sizes.head_dim, sizes.length)
    bias = config.flag("attention_bias", False)
    for block in layout.blocks("layers", sizes.layers):
        norm_layers(block, sizes)
        attention_layers(block, sizes, qkv_bias=bias, output_bias=bias, arrange=halves_to_pairs(sizes.head_dim))
        gated_mlp_layers(block, sizes, bias=config.flag("mlp_bias", False))
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "silu")
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block, window in windowed_blocks(shape, weights):
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        x = x + attend(g, rotate(g, qkv, angles, shape, interleaved=True), block, shape, window=window)
        x = x + gated_mlp(g, rms_norm(g, x, block["ffn_norm"], shape), block, activation)
    return output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
