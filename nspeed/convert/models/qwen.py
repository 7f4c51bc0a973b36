"""Qwen 1: a Llama with a fused QKV that has a bias."""

import logging

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "qwen"

log = logging.getLogger("nspeed")


def _context_length(config: Config) -> int:
    """Its dynamic NTK and log-n attention are not built. Neither does anything within `seq_length`."""
    longest = config.count("max_position_embeddings", 8192)
    if not (config.flag("use_dynamic_ntk", True) or config.flag("use_logn_attn", True)):
        return longest
    trained = config.count("seq_length")
    if trained < longest:
        log.info(
            "The context is limited to seq_length, %d tokens: nspeed lacks Qwen's dynamic NTK and log-n attention, "
            "which begin there.",
            trained,
        )
    return min(trained, longest)


def mapping(config: Config) -> TensorMap:
    vocab, width = config.count("vocab_size", 151936), config.count("hidden_size", 4096)
    heads, both_inner = config.count("num_attention_heads", 32), config.count("intermediate_size", 22016)
    layers, bias = config.count("num_hidden_layers", 32), not config.flag("no_bias", True)
    config.require_multiple("hidden_size", width, of=heads)
    config.require("kv_channels", width // heads)
    config.require("scale_attn_weights", True)
    config.require("rope_scaling", None)

    sizes = decoder.Sizes(vocab, _context_length(config), width, both_inner // 2, layers, heads, heads, width // heads)
    tensor_map = TensorMap(ARCHITECTURE, base_prefix="transformer.", buffers=("rotary_emb.inv_freq",))
    tensor_map.set_keys(
        {
            "embedding_length": width,
            "feed_forward_length": both_inner,
            "attention.head_count": heads,
            "attention.layer_norm_rms_epsilon": config.number("layer_norm_epsilon", 1e-6),
        }
    )
    settings = rope.read_settings(config, base_key="rotary_emb_base", partial_key="rotary_pct")
    rope.map_rope(tensor_map, settings, sizes.head_dim, sizes.length)
    embeddings.map_embedding(tensor_map, config, sizes, "wte", tied=False)
    for block in tensor_map.blocks("h", layers):
        block.norm("attn_norm", "ln_1", width, bias=False)
        attention.map_fused_qkv(block, sizes, "attn.c_attn", bias=True)
        attention.map_output(block, sizes, "attn.c_proj", bias=bias)
        block.norm("ffn_norm", "ln_2", width, bias=False)
        mlp.map_gated(block, sizes, bias=bias, sources=("mlp.w2", "mlp.w1", "mlp.c_proj"))
    tensor_map.norm("output_norm", "ln_f", width, bias=False)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block in weights.blocks(hparams.block_count):
        qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
        x = x + attention.attend(g, rope.apply(g, qkv, angles, hparams, interleaved=False), block, hparams)
        x = x + mlp.gated(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, "silu")
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
