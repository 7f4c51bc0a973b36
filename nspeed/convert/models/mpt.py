"""MPT (Replit Code, SEA-LION), as its publisher's code reads the config: transformers passes over most of the keys."""

from dataclasses import replace

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "mpt"


def mapping(config: Config) -> TensorMap:
    config = config.with_old_names(d_model="hidden_size", n_heads="num_attention_heads", n_layers="num_hidden_layers")
    config = config.with_aliases(max_seq_len="max_position_embeddings")
    attn_config = config.section("attn_config")
    _refuse_other_designs(config, attn_config)
    sizes = _read_sizes(config, attn_config)
    bias, alibi = not config.flag("no_bias", True), attn_config.flag("alibi", True)
    eps = config.number("norm_eps", config.number("layer_norm_epsilon", 1e-5))
    tensor_map = decoder.gpt_map(ARCHITECTURE, sizes, base_prefix="transformer.", eps=eps, activation="gelu")
    tensor_map.set_keys(
        {
            "attention.max_alibi_bias": attn_config.positive("alibi_bias_max", 8) if alibi else 0.0,
            "attention.clamp_kqv": attn_config.number("clip_qkv", 0),
            "attention.scale": attn_config.positive("softmax_scale", sizes.head_dim**-0.5),
        }
    )
    embeddings.map_embedding(tensor_map, config, sizes, "wte", tied=True)
    if not alibi and config.flag("learned_pos_emb", True):
        tensor_map.layer("position_embd", "wpe", (sizes.length, sizes.width))
    for block in tensor_map.blocks("blocks", sizes.layers):
        block.norm("attn_norm", "norm_1", sizes.width, bias=bias)
        attention.map_fused_qkv(block, sizes, "attn.Wqkv", bias=bias)
        if attn_config.flag("qk_ln", False):
            block.norm("attn_q_norm", "attn.q_ln", sizes.q_width, bias=bias)
            block.norm("attn_k_norm", "attn.k_ln", sizes.kv_width, bias=bias)
        attention.map_output(block, sizes, "attn.out_proj", bias=bias)
        block.norm("ffn_norm", "norm_2", sizes.width, bias=bias)
        mlp.map_plain(block, sizes, "ffn.up_proj", "ffn.down_proj", bias=bias)
    tensor_map.norm("output_norm", "norm_f", sizes.width, bias=bias)
    return tensor_map


def _read_sizes(config: Config, attn_config: Config) -> decoder.Sizes:
    sizes = decoder.read_gpt_sizes(config, vocab=50368, length=2048, width=2048, layers=24, heads=16)
    kv_heads = {
        "multihead_attention": sizes.heads,
        "multiquery_attention": 1,
        "grouped_query_attention": attn_config.count("kv_n_heads", sizes.heads),
    }
    if (kind := attn_config.text("attn_type", "multihead_attention")) not in kv_heads:
        attn_config.refuse("attn_type", f"nspeed has {', '.join(kv_heads)}")
    config.require_multiple("num_attention_heads", sizes.heads, of=kv_heads[kind])
    return replace(sizes, kv_heads=kv_heads[kind], inner=int(config.positive("expansion_ratio", 4) * sizes.width))


def _refuse_other_designs(config: Config, attn_config: Config) -> None:
    if not config.text("norm_type", "layernorm").endswith("layernorm"):
        config.refuse("norm_type", "nspeed has only MPT's layer norms")
    for key in ("logit_scale", "final_logit_softcapping", "block_overrides"):
        config.require(key, None)
    for key in ("prefix_lm", "rope", "qk_gn", "attn_logit_softcapping"):
        attn_config.require(key, False)
    attn_config.require("sliding_window_size", -1)
    config.section("ffn_config").require("ffn_type", "mptmlp")
    config.section("ffn_config").require("ffn_act_fn", {"name": "gelu", "approximate": "none"})


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "gelu_tanh")
    max_bias, limit = hparams.number("attention.max_alibi_bias", 0.0), hparams.number("attention.clamp_kqv", 0.0)
    slopes = attention.alibi_slopes(hparams.heads, max_bias) if max_bias else None
    scale = hparams.number("attention.scale", 0.0) or None
    x = embeddings.embed_tokens(g, weights)
    if "position_embd" in weights:
        x = x + embeddings.embed_positions(g, weights)
    for block in weights.blocks(hparams.block_count):
        q, k, v = attention.project_qkv(g, norms.layer_norm(g, x, block["attn_norm"], hparams), block, hparams)
        if limit:
            q, k, v = (g.clamp(part, limit) for part in (q, k, v))
        if "attn_q_norm" in block:
            q = norms.layer_norm(g, q, block["attn_q_norm"], hparams)
            k = norms.layer_norm(g, k, block["attn_k_norm"], hparams)
        x = x + attention.attend(g, attention.Qkv(q, k, v), block, hparams, scale, alibi=slopes)
        x = x + mlp.plain(g, norms.layer_norm(g, x, block["ffn_norm"], hparams), block, activation)
    return embeddings.lm_head(g, norms.layer_norm(g, x, weights["output_norm"], hparams), weights)
