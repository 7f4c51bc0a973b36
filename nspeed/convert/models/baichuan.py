"""Baichuan 1 and 2: Llamas with a fused QKV. The 13B models use ALiBi, and version 2 normalises its LM head's rows.

All four share a model_type and no key tells them apart, so `alibi` and `norm_head` default to what the sizes imply.
"""

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import Arrangement, as_stored, map_rows, pick_rows
from nspeed.ir import Builder, Value

ARCHITECTURE = "baichuan"

_WIDTH_7B, _WIDTH_13B, _BLOCKS_13B = 4096, 5120, 40
_VOCAB_OF_VERSION_2 = 125696
_ALIBI_BIAS = 8.0
_UNIT_ROWS = map_rows(lambda rows: rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12))


def _third(index: int, head_dim: int) -> Arrangement:
    """Q, K or V. llama.cpp makes RoPE's partners neighbours in Q and K, under ALiBi too, where it changes nothing."""
    halves = 2 if index < 2 else 1
    return pick_rows(lambda rows: rows.reshape(3, -1, halves, head_dim // halves)[index].swapaxes(1, 2).ravel())


def mapping(config: Config) -> TensorMap:
    vocab, heads = config.count("vocab_size", 64000), config.count("num_attention_heads", 32)
    width, inner = config.count("hidden_size", _WIDTH_7B), config.count("intermediate_size", 11008)
    has_positions = width == _WIDTH_7B or (width != _WIDTH_13B and config.has("max_position_embeddings"))
    alibi = config.flag("alibi", not has_positions)
    norm_head = config.flag("norm_head", config.has("z_loss_weight") or vocab >= _VOCAB_OF_VERSION_2)
    config.require_multiple("hidden_size", width, of=heads)
    if width // heads % 2:
        config.refuse("num_attention_heads", "the heads must have an even size")
    config.require("num_key_value_heads", heads)
    config.require("tie_word_embeddings", False)
    config.require("rope_scaling", None)

    length = config.count("model_max_length" if alibi else "max_position_embeddings", 4096)
    layers = config.count("num_hidden_layers", 32)
    sizes = decoder.Sizes(vocab, length, width, inner, layers, heads, kv_heads=heads, head_dim=width // heads)
    tensor_map = TensorMap(ARCHITECTURE, base_prefix="model.", buffers=("rotary_emb.inv_freq",))
    tensor_map.set_keys(
        {
            "embedding_length": width,
            "feed_forward_length": inner,
            "attention.head_count": heads,
            "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
            "attention.max_alibi_bias": _ALIBI_BIAS if alibi else 0.0,
            "nspeed.activation": config.activation("hidden_act", "silu"),
        }
    )
    if alibi:
        tensor_map.set_keys({"context_length": length})
    else:
        rope.map_rope(tensor_map, rope.read_settings(config), sizes.head_dim, length)
    tensor_map.layer("token_embd", "embed_tokens", (vocab, width))
    for block in tensor_map.blocks("layers", layers):
        block.norm("attn_norm", "input_layernorm", width, bias=False)
        for index, name in enumerate(("attn_q", "attn_k", "attn_v")):
            block.linear(name, "self_attn.W_pack", width, 3 * width, bias=False, arrange=_third(index, sizes.head_dim))
        attention.map_output(block, sizes, "self_attn.o_proj", bias=False)
        block.norm("ffn_norm", "post_attention_layernorm", width, bias=False)
        mlp.map_gated(block, sizes)
    tensor_map.norm("output_norm", "norm", width, bias=False)
    tensor_map.linear("output", "lm_head", width, vocab, bias=False, arrange=_UNIT_ROWS if norm_head else as_stored)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "silu")
    # llama.cpp's files have no key for it: it knows the 13B model by its depth.
    bias = hparams.number("attention.max_alibi_bias", _ALIBI_BIAS if hparams.block_count == _BLOCKS_13B else 0.0)
    hparams.count("rope.dimension_count", hparams.head_dim)  # Those files set it under ALiBi too.
    angles = None if bias else rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block in weights.blocks(hparams.block_count):
        qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
        if angles is None:
            x = x + attention.attend(g, qkv, block, hparams, alibi=attention.alibi_slopes(hparams.heads, bias))
        else:
            x = x + attention.attend(g, rope.apply(g, qkv, angles, hparams, interleaved=True), block, hparams)
        x = x + mlp.gated(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation)
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
