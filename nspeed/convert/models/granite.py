"""Granite 3: a Llama that multiplies its embedding, scores, residual branches and logits by constants."""

from collections.abc import Callable

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import attend, embed_tokens, gated_mlp, output_head, project_qkv, rms_norm, rotate
from nspeed.convert.layers.parts import read_sizes
from nspeed.convert.layers.rope import rope_angles
from nspeed.convert.models import llama
from nspeed.convert.tensor_map import TensorMap
from nspeed.errors import ModelFileError
from nspeed.ir import Builder, Value

ARCHITECTURE = "granite"


def mapping(config: Config) -> TensorMap:
    layout = llama.dense_layout(ARCHITECTURE, config, read_sizes(config, **llama.SIZES))
    map_multipliers(layout, config)
    return layout


def map_multipliers(layout: TensorMap, config: Config) -> None:
    # A null leaves the scale to PyTorch's attention, which takes the usual one.
    config, usual = config.with_defaults(attention_multiplier=1.0), HParams(layout.metadata).head_dim ** -0.5
    layout.set_keys(
        {
            "embedding_scale": config.positive("embedding_multiplier", 1.0),
            "attention.scale": config.positive("attention_multiplier", usual),
            "residual_scale": config.positive("residual_multiplier", 1.0),
            "logit_scale": config.positive("logits_scaling", 1.0),
        }
    )


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "silu")
    return scaled_decoder(g, shape, weights, lambda x, block: gated_mlp(g, x, block, activation))


def scaled_decoder(
    g: Builder, shape: HParams, weights: Weights, feed_forward: Callable[[Value, Weights], Value]
) -> Value:
    if not shape.flag("rope.scaling.finetuned", True):  # llama.cpp's way to say so, for Granite alone.
        raise ModelFileError("The model is a Granite without rope. This variant is not supported.")
    # In llama.cpp, 0 turns each of these off.
    branch, scale = shape.number("residual_scale", 0.0) or 1.0, shape.number("attention.scale", 0.0) or None
    angles = rope_angles(g, shape, weights)
    x = g.scale(embed_tokens(g, weights), shape.number("embedding_scale", 0.0) or 1.0)
    for block in weights.blocks(shape.block_count):
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        x = x + g.scale(attend(g, rotate(g, qkv, angles, shape, interleaved=True), block, shape, scale), branch)
        x = x + g.scale(feed_forward(rms_norm(g, x, block["ffn_norm"], shape), block), branch)
    logits = output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
    return g.scale(logits, 1 / shape.positive("logit_scale", 1.0))
