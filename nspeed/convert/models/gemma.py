"""Gemma (CodeGemma): a Llama with a scaled embedding, a GELU gate, and norms that are stored less one."""

import math
from dataclasses import replace

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import attend, gated_mlp, output_head, project_qkv, rms_norm, rotate
from nspeed.convert.layers.parts import Sizes, attention_layers, gated_mlp_layers, llama_layout, norm_layers, read_sizes
from nspeed.convert.layers.rope import map_rope, rope_angles, whole_head_rope
from nspeed.convert.tensor_map import Source, TensorMap
from nspeed.convert.tensors import CheckpointTensor
from nspeed.formats.source import Tensor
from nspeed.ir import Builder, Value

ARCHITECTURE = "gemma"


def mapping(config: Config) -> TensorMap:
    sizes = read_sizes(
        config, vocab=256000, length=8192, width=3072, inner=24576, layers=28, heads=16, kv_heads=16, head_dim=256
    )
    layout = gemma_layout(ARCHITECTURE, config, sizes)
    # The first configs say "gelu", although the models were trained with the tanh form.
    if config.text("hidden_act", "gelu") == "gelu":
        layout.set_keys({"nspeed.activation": "gelu_tanh"})
    map_rope(layout, whole_head_rope(config), sizes.head_dim, sizes.length)
    bias = config.flag("attention_bias", False)
    for block in layout.blocks("layers", sizes.layers):
        norm_layers(block, sizes)
        attention_layers(block, sizes, qkv_bias=bias, output_bias=bias)
        gated_mlp_layers(block, sizes)
    return with_whole_norms(layout)


def gemma_layout(architecture: str, config: Config, sizes: Sizes) -> TensorMap:
    config.require("use_bidirectional_attention", False)
    return llama_layout(architecture, config.with_defaults(tie_word_embeddings=True), sizes)


def with_whole_norms(layout: TensorMap) -> TensorMap:
    """Add the 1 to the weights of every norm, as llama.cpp's files do."""

    def plus_one(tensor: CheckpointTensor) -> Tensor:
        return Tensor(tensor.shape, lambda start, stop: tensor.rows(start, stop) + np.float32(1))

    for name, source in layout.tensors.items():
        if name.endswith("norm.weight") and isinstance(source, Source):
            layout.tensors[name] = replace(source, arrange=plus_one)
    return layout


def embed_scaled(g: Builder, shape: HParams, weights: Weights) -> Value:
    return g.embed(g.tokens, weights["token_embd"].weight, factor=math.sqrt(shape.width))


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "gelu_tanh")
    angles = rope_angles(g, shape, weights)
    x = embed_scaled(g, shape, weights)
    for block in weights.blocks(shape.block_count):
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        x = x + attend(g, rotate(g, qkv, angles, shape, interleaved=False), block, shape)
        x = x + gated_mlp(g, rms_norm(g, x, block["ffn_norm"], shape), block, activation)
    return output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
