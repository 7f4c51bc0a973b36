"""Qwen2 (Qwen1.5, Qwen2.5, QwQ): a Llama with biases on Q, K and V, whose later blocks may have a window."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope, sliding_window
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "qwen2"
SIZES = {"vocab": 151936, "length": 32768, "width": 4096, "inner": 22016, "layers": 32, "heads": 32, "kv_heads": 32}


def mapping(config: Config) -> TensorMap:
    sizes = decoder.read_sizes(config, **SIZES)
    tensor_map = decoder.llama_map(ARCHITECTURE, config, sizes)
    rope.map_rope(tensor_map, rope.whole_head_settings(config), sizes.head_dim, sizes.length)
    for block in tensor_map.blocks("layers", sizes.layers):
        norms.map_block_norms(block, sizes)
        attention.map_projections(block, sizes, qkv_bias=True, output_bias=False)
        mlp.map_gated(block, sizes)
    map_late_windows(tensor_map, config, sizes)
    return tensor_map


def map_late_windows(tensor_map: TensorMap, config: Config, sizes: decoder.Sizes) -> None:
    if config.flag("use_sliding_window", False):
        first = config.number("max_window_layers", 28)
        sliding = [index >= first for index in range(sizes.layers)]
        sliding_window.set_keys(tensor_map, config.with_defaults(sliding_window=4096), sliding)


def build(g: Builder, hparams: HParams, weights: Weights, feed_forward: mlp.FeedForward = mlp.gated) -> Value:
    activation = hparams.text("nspeed.activation", "silu")
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block, window in sliding_window.blocks(hparams, weights):
        qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
        qkv = rope.apply(g, qkv, angles, hparams, interleaved=False)
        x = x + attention.attend(g, qkv, block, hparams, window=window)
        x = x + feed_forward(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation)
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
