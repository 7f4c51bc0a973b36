"""MPT (Replit Code, SEA-LION), as its publisher's code reads the config: transformers passes over most of the keys."""

from dataclasses import replace

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import (
    Qkv,
    alibi_slopes,
    attend,
    embed_positions,
    embed_tokens,
    layer_norm,
    mlp,
    output_head,
    project_qkv,
)
from nspeed.convert.layers.parts import Sizes, gpt_layout, mlp_layers, read_gpt_sizes
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "mpt"


def mapping(config: Config) -> TensorMap:
    config = config.with_old_names(d_model="hidden_size", n_heads="num_attention_heads", n_layers="num_hidden_layers")
    config = config.with_aliases(max_seq_len="max_position_embeddings")
    attention = config.section("attn_config")
    _refuse_other_designs(config, attention)
    sizes = _read_sizes(config, attention)
    bias, alibi = not config.flag("no_bias", True), attention.flag("alibi", True)
    eps = config.number("norm_eps", config.number("layer_norm_epsilon", 1e-5))
    layout = gpt_layout(ARCHITECTURE, sizes, base_prefix="transformer.", eps=eps, activation="gelu")
    layout.set_keys(
        {
            "attention.max_alibi_bias": attention.positive("alibi_bias_max", 8) if alibi else 0.0,
            "attention.clamp_kqv": attention.number("clip_qkv", 0),
            "attention.scale": attention.positive("softmax_scale", sizes.head_dim**-0.5),
        }
    )
    layout.vocabulary("wte", ("lm_head",), sizes.vocab, sizes.width, tied=config.flag("tie_word_embeddings", True))
    if not alibi and config.flag("learned_pos_emb", True):
        layout.layer("position_embd", "wpe", (sizes.length, sizes.width))
    for block in layout.blocks("blocks", sizes.layers):
        block.norm("attn_norm", "norm_1", sizes.width, bias=bias)
        block.linear("attn_qkv", "attn.Wqkv", sizes.width, sizes.qkv_width, bias=bias)
        if attention.flag("qk_ln", False):
            block.norm("attn_q_norm", "attn.q_ln", sizes.q_width, bias=bias)
            block.norm("attn_k_norm", "attn.k_ln", sizes.kv_width, bias=bias)
        block.linear("attn_output", "attn.out_proj", sizes.q_width, sizes.width, bias=bias)
        block.norm("ffn_norm", "norm_2", sizes.width, bias=bias)
        mlp_layers(block, sizes, "ffn.up_proj", "ffn.down_proj", bias=bias)
    layout.norm("output_norm", "norm_f", sizes.width, bias=bias)
    return layout


def _read_sizes(config: Config, attention: Config) -> Sizes:
    sizes = read_gpt_sizes(config, vocab=50368, length=2048, width=2048, layers=24, heads=16)
    kv_heads = {
        "multihead_attention": sizes.heads,
        "multiquery_attention": 1,
        "grouped_query_attention": attention.count("kv_n_heads", sizes.heads),
    }
    if (kind := attention.text("attn_type", "multihead_attention")) not in kv_heads:
        attention.refuse("attn_type", f"nspeed has {', '.join(kv_heads)}")
    config.require_multiple("num_attention_heads", sizes.heads, of=kv_heads[kind])
    return replace(sizes, kv_heads=kv_heads[kind], inner=int(config.positive("expansion_ratio", 4) * sizes.width))


def _refuse_other_designs(config: Config, attention: Config) -> None:
    if not config.text("norm_type", "layernorm").endswith("layernorm"):
        config.refuse("norm_type", "nspeed has only MPT's layer norms")
    for key in ("logit_scale", "final_logit_softcapping", "block_overrides"):
        config.require(key, None)
    for key in ("prefix_lm", "rope", "qk_gn", "attn_logit_softcapping"):
        attention.require(key, False)
    attention.require("sliding_window_size", -1)
    config.section("ffn_config").require("ffn_type", "mptmlp")
    config.section("ffn_config").require("ffn_act_fn", {"name": "gelu", "approximate": "none"})


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "gelu_tanh")
    max_bias, limit = shape.number("attention.max_alibi_bias", 0.0), shape.number("attention.clamp_kqv", 0.0)
    slopes = alibi_slopes(shape.heads, max_bias) if max_bias else None
    scale = shape.number("attention.scale", 0.0) or None
    x = embed_tokens(g, weights)
    if "position_embd" in weights:
        x = x + embed_positions(g, weights)
    for block in weights.blocks(shape.block_count):
        q, k, v = project_qkv(g, layer_norm(g, x, block["attn_norm"], shape), block, shape)
        if limit:
            q, k, v = (g.clamp(part, limit) for part in (q, k, v))
        if "attn_q_norm" in block:
            q, k = layer_norm(g, q, block["attn_q_norm"], shape), layer_norm(g, k, block["attn_k_norm"], shape)
        x = x + attend(g, Qkv(q, k, v), block, shape, scale, alibi=slopes)
        x = x + mlp(g, layer_norm(g, x, block["ffn_norm"], shape), block, activation)
    return output_head(g, layer_norm(g, x, weights["output_norm"], shape), weights)
