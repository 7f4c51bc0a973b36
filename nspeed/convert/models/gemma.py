"""Gemma (CodeGemma): a Llama with a scaled embedding, a GELU gate, and norms that multiply by 1 + weight."""

import math
from dataclasses import replace

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope
from nspeed.convert.tensor_map import Source, TensorMap
from nspeed.convert.tensors import map_rows
from nspeed.ir import Builder, Value

ARCHITECTURE = "gemma"


def mapping(config: Config) -> TensorMap:
    sizes = decoder.read_sizes(
        config, vocab=256000, length=8192, width=3072, inner=24576, layers=28, heads=16, kv_heads=16, head_dim=256
    )
    tensor_map = gemma_map(ARCHITECTURE, config, sizes)
    # The first configs say "gelu", although the models were trained with the tanh form.
    if config.text("hidden_act", "gelu") == "gelu":
        tensor_map.set_keys({"nspeed.activation": "gelu_tanh"})
    rope.map_rope(tensor_map, rope.whole_head_settings(config), sizes.head_dim, sizes.length)
    bias = config.flag("attention_bias", False)
    for block in tensor_map.blocks("layers", sizes.layers):
        norms.map_block_norms(block, sizes)
        attention.map_projections(block, sizes, qkv_bias=bias, output_bias=bias)
        mlp.map_gated(block, sizes)
    return with_norms_plus_one(tensor_map)


def gemma_map(architecture: str, config: Config, sizes: decoder.Sizes) -> TensorMap:
    config.require("use_bidirectional_attention", False)
    return decoder.llama_map(architecture, config.with_defaults(tie_word_embeddings=True), sizes)


def with_norms_plus_one(tensor_map: TensorMap) -> TensorMap:
    """Add the 1 to the weights of every norm, as llama.cpp's files do."""
    for name, source in tensor_map.tensors.items():
        if name.endswith("norm.weight") and isinstance(source, Source):
            tensor_map[name] = replace(source, arrange=map_rows(lambda weights: weights + np.float32(1)))
    return tensor_map


def embed_scaled(g: Builder, hparams: HParams, weights: Weights) -> Value:
    return g.embed(g.tokens, weights["token_embd"].weight, factor=math.sqrt(hparams.width))


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "gelu_tanh")
    angles = rope.rope_angles(g, hparams, weights)
    x = embed_scaled(g, hparams, weights)
    for block in weights.blocks(hparams.block_count):
        qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
        x = x + attention.attend(g, rope.apply(g, qkv, angles, hparams, interleaved=False), block, hparams)
        x = x + mlp.gated(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation)
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
