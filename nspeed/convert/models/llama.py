"""Llama (SmolLM, TinyLlama, Code Llama): RMS norms, rope over whole heads, grouped queries and a gated MLP."""

from nspeed.convert.blocks import attend, embed_tokens, gated_mlp, output_head, project_qkv, rms_norm, rotate
from nspeed.convert.config import Config
from nspeed.convert.layout import Layout
from nspeed.convert.rope import rope_angles
from nspeed.convert.rope_config import map_rope, rope_settings
from nspeed.convert.shape import Shape, Weights
from nspeed.convert.tensors import halves_to_pairs
from nspeed.ir import Builder, Value

ARCHITECTURE = "llama"


def mapping(config: Config) -> Layout:
    vocab, length = config.count("vocab_size", 32000), config.count("max_position_embeddings", 2048)
    width, inner = config.count("hidden_size", 4096), config.count("intermediate_size", 11008)
    heads = config.count("num_attention_heads", 32)
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", width // heads)
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    config.require_multiple("num_attention_heads", heads, of=kv_heads)
    # LlamaConfig has no such key, yet transformers' cache drops old tokens by it.
    if config.flag("use_sliding_window", True) and config.count("sliding_window", length) < length:
        config.refuse("sliding_window", "a Llama attends to all of its context")
    rope = rope_settings(config)
    rope.require("partial_rotary_factor", 1.0)

    layout = Layout(ARCHITECTURE, base_prefix="model.", buffers=("rotary_emb.inv_freq",))
    layout.set_keys(
        {
            "vocab_size": vocab,
            "embedding_length": width,
            "feed_forward_length": inner,
            "attention.head_count": heads,
            "attention.head_count_kv": kv_heads,
            "attention.key_length": head_dim,
            "attention.value_length": head_dim,
            "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
            "nspeed.activation": config.activation("hidden_act", "silu"),
        }
    )
    map_rope(layout, rope, head_dim, length)
    layout.vocabulary("embed_tokens", ("lm_head",), vocab, width, tied=config.flag("tie_word_embeddings", False))
    q_width, kv_width = heads * head_dim, kv_heads * head_dim
    pairs = halves_to_pairs(head_dim)
    for block in layout.blocks("layers", config.count("num_hidden_layers", 32)):
        block.norm("attn_norm", "input_layernorm", width, bias=False)
        block.linear("attn_q", "self_attn.q_proj", width, q_width, bias=attention_bias, arrange=pairs)
        block.linear("attn_k", "self_attn.k_proj", width, kv_width, bias=attention_bias, arrange=pairs)
        block.linear("attn_v", "self_attn.v_proj", width, kv_width, bias=attention_bias)
        block.linear("attn_output", "self_attn.o_proj", q_width, width, bias=attention_bias)
        block.norm("ffn_norm", "post_attention_layernorm", width, bias=False)
        block.linear("ffn_gate", "mlp.gate_proj", width, inner, bias=mlp_bias)
        block.linear("ffn_up", "mlp.up_proj", width, inner, bias=mlp_bias)
        block.linear("ffn_down", "mlp.down_proj", inner, width, bias=mlp_bias)
    layout.norm("output_norm", "norm", width, bias=False)
    return layout


def build(g: Builder, shape: Shape, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "silu")
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block in weights.blocks(shape.block_count):
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        x = x + attend(g, rotate(g, qkv, angles, shape, interleaved=True), block, shape)
        x = x + gated_mlp(g, rms_norm(g, x, block["ffn_norm"], shape), block, activation)
    return output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
