"""Qwen 1: a Llama with one biased matrix for Q, K and V."""

import logging

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import attend, embed_tokens, gated_mlp, output_head, project_qkv, rms_norm, rotate
from nspeed.convert.layers.rope import map_rope, rope_angles, rope_settings
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "qwen"

logger = logging.getLogger("nspeed")


def _context_length(config: Config) -> int:
    """Its dynamic NTK and log-n attention are not built. Neither does anything within `seq_length`."""
    longest = config.count("max_position_embeddings", 8192)
    if not (config.flag("use_dynamic_ntk", True) or config.flag("use_logn_attn", True)):
        return longest
    trained = config.count("seq_length")
    if trained < longest:
        logger.info(
            "The context is limited to seq_length, %d tokens: nspeed lacks Qwen's dynamic NTK and log-n attention, "
            "which begin there.",
            trained,
        )
    return min(trained, longest)


def mapping(config: Config) -> TensorMap:
    vocab, width = config.count("vocab_size", 151936), config.count("hidden_size", 4096)
    heads, both_inner = config.count("num_attention_heads", 32), config.count("intermediate_size", 22016)
    inner, bias = both_inner // 2, not config.flag("no_bias", True)
    config.require_multiple("hidden_size", width, of=heads)
    config.require("kv_channels", width // heads)
    config.require("scale_attn_weights", True)
    config.require("rope_scaling", None)

    layout = TensorMap(ARCHITECTURE, base_prefix="transformer.", buffers=("rotary_emb.inv_freq",))
    layout.set_keys(
        {
            "embedding_length": width,
            "feed_forward_length": both_inner,
            "attention.head_count": heads,
            "attention.layer_norm_rms_epsilon": config.number("layer_norm_epsilon", 1e-6),
        }
    )
    rope = rope_settings(config, base_key="rotary_emb_base", share_key="rotary_pct")
    map_rope(layout, rope, width // heads, _context_length(config))
    layout.vocabulary("wte", ("lm_head",), vocab, width, tied=config.flag("tie_word_embeddings", False))
    for block in layout.blocks("h", config.count("num_hidden_layers", 32)):
        block.norm("attn_norm", "ln_1", width, bias=False)
        block.linear("attn_qkv", "attn.c_attn", width, 3 * width, bias=True)
        block.linear("attn_output", "attn.c_proj", width, width, bias=bias)
        block.norm("ffn_norm", "ln_2", width, bias=False)
        block.linear("ffn_gate", "mlp.w2", width, inner, bias=bias)
        block.linear("ffn_up", "mlp.w1", width, inner, bias=bias)
        block.linear("ffn_down", "mlp.c_proj", inner, width, bias=bias)
    layout.norm("output_norm", "ln_f", width, bias=False)
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block in weights.blocks(shape.block_count):
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        x = x + attend(g, rotate(g, qkv, angles, shape, interleaved=False), block, shape)
        x = x + gated_mlp(g, rms_norm(g, x, block["ffn_norm"], shape), block, "silu")
    return output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
