"""Qwen3: Qwen2 with QK norm in place of the biases."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, pooling, rope, sliding_window
from nspeed.convert.models import qwen2
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "qwen3"

map_classifier = pooling.map_score
build_score = pooling.last_token_score


def mapping(config: Config) -> TensorMap:
    sizes = decoder.read_sizes(config, **qwen2.SIZES, head_dim=128)
    tensor_map = decoder.llama_map(ARCHITECTURE, config, sizes)
    rope.map_rope(tensor_map, rope.whole_head_settings(config), sizes.head_dim, sizes.length)
    map_blocks(tensor_map, config, sizes)
    qwen2.map_late_windows(tensor_map, config, sizes)
    return tensor_map


def map_blocks(tensor_map: TensorMap, config: Config, sizes: decoder.Sizes) -> None:
    bias = config.flag("attention_bias", False)
    for block in tensor_map.blocks("layers", sizes.layers):
        norms.map_block_norms(block, sizes)
        attention.map_projections(block, sizes, qkv_bias=bias, output_bias=bias)
        attention.map_qk_norms(block, sizes)
        mlp.map_gated(block, sizes)


def build_block(
    g: Builder,
    x: Value,
    angles: Value,
    block: Weights,
    hparams: HParams,
    feed_forward: mlp.FeedForward,
    window: int | None = None,
) -> Value:
    activation = hparams.text("nspeed.activation", "silu")
    qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
    qkv = rope.apply(g, attention.qk_rms_norm(g, qkv, block, hparams), angles, hparams, interleaved=False)
    x = x + attention.attend(g, qkv, block, hparams, window=window)
    return x + feed_forward(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation)


def build_states(g: Builder, hparams: HParams, weights: Weights, feed_forward: mlp.FeedForward = mlp.gated) -> Value:
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block, window in sliding_window.blocks(hparams, weights):
        x = build_block(g, x, angles, block, hparams, feed_forward, window)
    return norms.rms_norm(g, x, weights["output_norm"], hparams)


def build(g: Builder, hparams: HParams, weights: Weights, feed_forward: mlp.FeedForward = mlp.gated) -> Value:
    return embeddings.lm_head(g, build_states(g, hparams, weights, feed_forward), weights)
