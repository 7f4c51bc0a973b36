"""Falcon. In the 7B, attention and MLP read one norm; in the 40B, one each; the ALiBi models run them in turn."""

import math
from dataclasses import replace

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope
from nspeed.convert.models import bloom
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "falcon"
ALIASES = ("RefinedWeb", "RefinedWebModel")  # The first configs of the 40B, and of the others.


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(n_embed="hidden_size")
    config = config.with_old_names(n_layer="num_hidden_layers", n_head="num_attention_heads", n_head_kv="num_kv_heads")
    sizes = decoder.read_gpt_sizes(config, "ffn_hidden_size", vocab=65024, length=2048, width=4544, layers=32, heads=71)
    grouped = config.flag("new_decoder_architecture", config.text("model_type") == "RefinedWeb")
    if grouped:
        config.require("parallel_attn", True)
        sizes = replace(sizes, kv_heads=config.count("num_kv_heads", sizes.heads))
        config.require_multiple("num_attention_heads", sizes.heads, of=sizes.kv_heads)
    else:
        sizes = replace(sizes, kv_heads=1 if config.flag("multi_query", True) else sizes.heads)
    eps, activation = config.number("layer_norm_epsilon", 1e-5), config.activation("activation", "gelu")
    tensor_map = decoder.gpt_map(ARCHITECTURE, sizes, base_prefix="transformer.", eps=eps, activation=activation)
    if config.flag("alibi", False):
        tensor_map.set_keys({"attention.max_alibi_bias": 8.0})
    else:
        rope.map_rope(tensor_map, rope.whole_head_settings(config), sizes.head_dim, sizes.length)
    embeddings.map_embedding(tensor_map, config, sizes, "word_embeddings", tied=True)
    for block in tensor_map.blocks("h", sizes.layers):
        if grouped and config.count("num_ln_in_parallel_attn", 2) == 2:
            block.norm("attn_norm", "ln_mlp", sizes.width, bias=True)
            block.norm("attn_norm_2", "ln_attn", sizes.width, bias=True)
        elif config.flag("parallel_attn", True):
            block.norm("attn_norm", "input_layernorm", sizes.width, bias=True)
        else:
            norms.map_block_norms(block, sizes, bias=True)
        bloom.map_matrices(block, sizes, bias=config.flag("bias", False))
    tensor_map.norm("output_norm", "ln_f", sizes.width, bias=True)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation, slopes = hparams.text("nspeed.activation", "gelu_tanh"), None
    if max_bias := hparams.number("attention.max_alibi_bias", 0.0):
        # Falcon adds the bias before it scales the scores.
        slopes = [slope / math.sqrt(hparams.head_dim) for slope in attention.alibi_slopes(hparams.heads, max_bias)]
    angles = None if slopes else rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block in weights.blocks(hparams.block_count):
        normed = norms.layer_norm(g, x, block["attn_norm"], hparams)
        own = norms.layer_norm(g, x, block["attn_norm_2"], hparams) if "attn_norm_2" in block else normed
        qkv = attention.project_qkv(g, own, block, hparams)
        if angles:
            qkv = rope.apply(g, qkv, angles, hparams, interleaved=False)
        x = x + attention.attend(g, qkv, block, hparams, alibi=slopes)
        if "ffn_norm" in block:
            normed = norms.layer_norm(g, x, block["ffn_norm"], hparams)
        x = x + mlp.plain(g, normed, block, activation)
    return embeddings.lm_head(g, norms.layer_norm(g, x, weights["output_norm"], hparams), weights)
