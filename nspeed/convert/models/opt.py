"""OPT (Galactica): learned positions and a ReLU MLP. The 350m has norms after each sum, and a narrower embedding."""

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import (
    attend,
    embed_positions,
    embed_tokens,
    layer_norm,
    mlp,
    output_head,
    project_qkv,
)
from nspeed.convert.layers.parts import gpt_layout, mlp_layers, qkv_layers, read_gpt_sizes
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.convert.tensors import constant, pick_rows
from nspeed.ir import Builder, Value

ARCHITECTURE = "opt"
_UNUSED_POSITIONS = 2  # The table starts with rows for padding.


def mapping(config: Config) -> TensorMap:
    sizes = read_gpt_sizes(config, "ffn_dim", vocab=50272, length=2048, width=768, inner=3072, layers=12, heads=12)
    narrow, bias = config.count("word_embed_proj_dim", sizes.width), config.flag("enable_bias", True)
    norm_first, activation = config.flag("do_layer_norm_before", True), config.activation("activation_function", "relu")

    def norm(layers: Layers, name: str, source: str) -> None:
        if config.flag("layer_norm_elementwise_affine", True):
            layers.norm(name, source, sizes.width, bias=True)
        else:
            layers.tensors[f"{layers.gguf_prefix}{name}.weight"] = constant(np.ones(sizes.width))

    layout = gpt_layout(ARCHITECTURE, sizes, base_prefix="model.decoder.", eps=1e-5, activation=activation)
    layout.other_prefixes = ("decoder.",)
    layout.buffers += ("decoder.version",)
    layout.set_keys({"nspeed.norm_first": norm_first})
    layout.vocabulary("embed_tokens", ("lm_head",), sizes.vocab, narrow, tied=config.flag("tie_word_embeddings", True))
    positions = pick_rows(lambda rows: rows[_UNUSED_POSITIONS:])
    layout.layer("position_embd", "embed_positions", (sizes.length + _UNUSED_POSITIONS, sizes.width), None, positions)
    if narrow != sizes.width:
        layout.linear("project_in", "project_in", narrow, sizes.width, bias=False)
        layout.linear("project_out", "project_out", sizes.width, narrow, bias=False)
    for block in layout.blocks("layers", sizes.layers):
        norm(block, "attn_norm", "self_attn_layer_norm")
        qkv_layers(block, sizes, bias=bias)
        block.linear("attn_output", "self_attn.out_proj", sizes.q_width, sizes.width, bias=bias)
        norm(block, "ffn_norm", "final_layer_norm")
        mlp_layers(block, sizes, "fc1", "fc2", bias=bias)
    if norm_first and not config.flag("_remove_final_layer_norm", False):
        norm(layout, "output_norm", "final_layer_norm")
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation, norm_first = shape.text("nspeed.activation", "relu"), shape.flag("nspeed.norm_first", True)
    x = embed_tokens(g, weights)
    if "project_in" in weights:
        x = g.linear(x, *weights["project_in"])
    x = x + embed_positions(g, weights)
    for block in weights.blocks(shape.block_count):
        if norm_first:
            x = x + attend(g, project_qkv(g, layer_norm(g, x, block["attn_norm"], shape), block, shape), block, shape)
            x = x + mlp(g, layer_norm(g, x, block["ffn_norm"], shape), block, activation)
        else:
            x = layer_norm(g, x + attend(g, project_qkv(g, x, block, shape), block, shape), block["attn_norm"], shape)
            x = layer_norm(g, x + mlp(g, x, block, activation), block["ffn_norm"], shape)
    if "output_norm" in weights:
        x = layer_norm(g, x, weights["output_norm"], shape)
    if "project_out" in weights:
        x = g.linear(x, *weights["project_out"])
    return output_head(g, x, weights)
