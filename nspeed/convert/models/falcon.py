"""Falcon. In the 7B, attention and MLP read one norm; in the 40B, one each; the ALiBi models run them in turn."""

import math
from dataclasses import replace

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import (
    alibi_slopes,
    attend,
    embed_tokens,
    layer_norm,
    mlp,
    output_head,
    project_qkv,
    rotate,
)
from nspeed.convert.layers.parts import gpt_layout, norm_layers, read_gpt_sizes
from nspeed.convert.layers.rope import map_rope, rope_angles, whole_head_rope
from nspeed.convert.models import bloom
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "falcon"
ALIASES = ("RefinedWeb", "RefinedWebModel")  # The first configs of the 40B, and of the others.


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(n_embed="hidden_size")
    config = config.with_old_names(n_layer="num_hidden_layers", n_head="num_attention_heads", n_head_kv="num_kv_heads")
    sizes = read_gpt_sizes(config, "ffn_hidden_size", vocab=65024, length=2048, width=4544, layers=32, heads=71)
    grouped = config.flag("new_decoder_architecture", config.text("model_type") == "RefinedWeb")
    if grouped:
        config.require("parallel_attn", True)
        sizes = replace(sizes, kv_heads=config.count("num_kv_heads", sizes.heads))
        config.require_multiple("num_attention_heads", sizes.heads, of=sizes.kv_heads)
    else:
        sizes = replace(sizes, kv_heads=1 if config.flag("multi_query", True) else sizes.heads)
    eps, activation = config.number("layer_norm_epsilon", 1e-5), config.activation("activation", "gelu")
    layout = gpt_layout(ARCHITECTURE, sizes, base_prefix="transformer.", eps=eps, activation=activation)
    if config.flag("alibi", False):
        layout.set_keys({"attention.max_alibi_bias": 8.0})
    else:
        map_rope(layout, whole_head_rope(config), sizes.head_dim, sizes.length)
    tied = config.flag("tie_word_embeddings", True)
    layout.vocabulary("word_embeddings", ("lm_head",), sizes.vocab, sizes.width, tied=tied)
    for block in layout.blocks("h", sizes.layers):
        if grouped and config.count("num_ln_in_parallel_attn", 2) == 2:
            block.norm("attn_norm", "ln_mlp", sizes.width, bias=True)
            block.norm("attn_norm_2", "ln_attn", sizes.width, bias=True)
        elif config.flag("parallel_attn", True):
            block.norm("attn_norm", "input_layernorm", sizes.width, bias=True)
        else:
            norm_layers(block, sizes, bias=True)
        bloom.block_matrices(block, sizes, bias=config.flag("bias", False))
    layout.norm("output_norm", "ln_f", sizes.width, bias=True)
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation, max_bias = shape.text("nspeed.activation", "gelu_tanh"), shape.number("attention.max_alibi_bias", 0.0)
    # Falcon adds the bias before it scales the scores.
    slopes = [slope / math.sqrt(shape.head_dim) for slope in alibi_slopes(shape.heads, max_bias)] if max_bias else None
    angles = None if slopes else rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block in weights.blocks(shape.block_count):
        normed = layer_norm(g, x, block["attn_norm"], shape)
        own = layer_norm(g, x, block["attn_norm_2"], shape) if "attn_norm_2" in block else normed
        qkv = project_qkv(g, own, block, shape)
        if angles:
            qkv = rotate(g, qkv, angles, shape, interleaved=False)
        x = x + attend(g, qkv, block, shape, alibi=slopes)
        if "ffn_norm" in block:
            normed = layer_norm(g, x, block["ffn_norm"], shape)
        x = x + mlp(g, normed, block, activation)
    return output_head(g, layer_norm(g, x, weights["output_norm"], shape), weights)
