"""Llama (SmolLM, TinyLlama, Code Llama, Magicoder): RMS norms, RoPE over whole heads and a gated MLP."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope, sliding_window
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "llama"
SIZES = {"vocab": 32000, "length": 2048, "width": 4096, "inner": 11008, "layers": 32, "heads": 32}


def mapping(config: Config) -> TensorMap:
    sizes = decoder.read_sizes(config, **SIZES)
    # LlamaConfig has no such key, yet transformers' cache drops old tokens by it.
    if config.flag("use_sliding_window", True) and config.count("sliding_window", sizes.length) < sizes.length:
        config.refuse("sliding_window", "a Llama attends to all of its context")
    return dense_map(ARCHITECTURE, config, sizes)


def dense_map(
    architecture: str, config: Config, sizes: decoder.Sizes, rope_settings: Config | None = None
) -> TensorMap:
    tensor_map = decoder.llama_map(architecture, config, sizes)
    rope.map_rope(tensor_map, rope_settings or rope.whole_head_settings(config), sizes.head_dim, sizes.length)
    bias = config.flag("attention_bias", False)
    for block in tensor_map.blocks("layers", sizes.layers):
        norms.map_block_norms(block, sizes)
        attention.map_projections(block, sizes, qkv_bias=bias, output_bias=bias, interleave=True)
        mlp.map_gated(block, sizes, bias=config.flag("mlp_bias", False))
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights, feed_forward: mlp.FeedForward = mlp.gated) -> Value:
    activation = hparams.text("nspeed.activation", "silu")
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block, window in sliding_window.blocks(hparams, weights):
        qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
        qkv = rope.apply(g, qkv, angles, hparams, interleaved=True)
        x = x + attention.attend(g, qkv, block, hparams, window=window)
        x = x + feed_forward(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation)
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
