"""Granite 3: a Llama that multiplies its embedding, scores, residual branches and logits by constants."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mamba2, mlp, norms, rope
from nspeed.convert.models import llama
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "granite"
HAS_ROPE = "rope.scaling.finetuned"  # llama.cpp's way to say so, for Granite alone.


def mapping(config: Config) -> TensorMap:
    tensor_map = llama.dense_map(ARCHITECTURE, config, decoder.read_sizes(config, **llama.SIZES))
    map_multipliers(tensor_map, config)
    return tensor_map


def map_multipliers(tensor_map: TensorMap, config: Config) -> None:
    # A null leaves the scale to PyTorch's attention, which takes the usual one.
    config, usual = config.with_defaults(attention_multiplier=1.0), HParams(tensor_map.metadata).head_dim ** -0.5
    tensor_map.set_keys(
        {
            "embedding_scale": config.positive("embedding_multiplier", 1.0),
            "attention.scale": config.positive("attention_multiplier", usual),
            "residual_scale": config.positive("residual_multiplier", 1.0),
            "logit_scale": config.positive("logits_scaling", 1.0),
        }
    )


def build(g: Builder, hparams: HParams, weights: Weights, feed_forward: mlp.FeedForward = mlp.gated) -> Value:
    """Granite 4 may have Mamba blocks, and no RoPE."""
    activation = hparams.text("nspeed.activation", "silu")
    # In llama.cpp, 0 turns each of these off.
    branch, scale = hparams.number("residual_scale", 0.0) or 1.0, hparams.number("attention.scale", 0.0) or None
    hparams.skip("embedding_length", "attention.key_length", "rope.freq_base", "rope.dimension_count")
    angles = rope.rope_angles(g, hparams, weights) if hparams.flag(HAS_ROPE, True) else None
    eps = hparams.number("attention.layer_norm_rms_epsilon")
    x = g.scale(embeddings.embed_tokens(g, weights), hparams.number("embedding_scale", 0.0) or 1.0)
    for block in weights.blocks(hparams.block_count):
        normed = norms.rms_norm(g, x, block["attn_norm"], hparams)
        if "ssm_in" in block:
            mixed = mamba2.mix(g, normed, block, hparams, activation, eps)
        else:
            qkv = attention.project_qkv(g, normed, block, hparams)
            qkv = rope.apply(g, qkv, angles, hparams, interleaved=True) if angles else qkv
            mixed = attention.attend(g, qkv, block, hparams, scale)
        x = x + g.scale(mixed, branch)
        x = x + g.scale(feed_forward(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation), branch)
    logits = embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
    return g.scale(logits, 1 / hparams.positive("logit_scale", 1.0))
