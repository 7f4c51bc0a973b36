"""StableLM 3B and 2: a Llama with layer norms and partial rope. The 12B has a norm per head and a parallel MLP."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import (
    attend,
    embed_tokens,
    gated_mlp,
    layer_norm,
    layer_norm_heads,
    output_head,
    project_qkv,
    rotate,
)
from nspeed.convert.layers.parts import attention_layers, gated_mlp_layers, gpt_layout, read_sizes
from nspeed.convert.layers.rope import map_rope, rope_angles, rope_settings
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "stablelm"
ALIASES = ("stablelm_epoch",)


def mapping(config: Config) -> TensorMap:
    if config.text("model_type") in ALIASES:  # transformers' own StableLM ignores these.
        config = config.with_old_names(norm_eps="layer_norm_eps", rope_pct="partial_rotary_factor")
        config.require("rotary_scaling_factor", 1.0)
    sizes = read_sizes(config, vocab=50304, length=4096, width=2560, inner=6912, layers=32, heads=32, kv_heads=32)
    eps, activation = config.number("layer_norm_eps", 1e-5), config.activation("hidden_act", "silu")
    parallel, tied = config.flag("use_parallel_residual", False), config.flag("tie_word_embeddings", False)
    layout = gpt_layout(ARCHITECTURE, sizes, base_prefix="model.", eps=eps, activation=activation)
    map_rope(layout, rope_settings(config, share=0.25), sizes.head_dim, sizes.length)
    layout.vocabulary("embed_tokens", ("lm_head",), sizes.vocab, sizes.width, tied=tied)
    for block in layout.blocks("layers", sizes.layers):
        block.norm("attn_norm", "input_layernorm", sizes.width, bias=True)
        attention_layers(block, sizes, qkv_bias=config.flag("use_qkv_bias", False), output_bias=False)
        if config.flag("qk_layernorm", False):
            for part, heads in (("q", sizes.heads), ("k", sizes.kv_heads)):
                norms = (f"self_attn.{part}_layernorm.norms.{head}" for head in range(heads))
                block.stack(f"attn_{part}_norm", norms, (sizes.head_dim,))
        if not parallel:
            block.norm("ffn_norm", "post_attention_layernorm", sizes.width, bias=True)
        gated_mlp_layers(block, sizes)
    layout.norm("output_norm", "norm", sizes.width, bias=True)
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "silu")
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block in weights.blocks(shape.block_count):
        normed = layer_norm(g, x, block["attn_norm"], shape)
        qkv = project_qkv(g, normed, block, shape)
        if "attn_q_norm" in block:
            qkv = layer_norm_heads(g, qkv, block, shape)
        x = x + attend(g, rotate(g, qkv, angles, shape, interleaved=False), block, shape)
        if "ffn_norm" in block:
            normed = layer_norm(g, x, block["ffn_norm"], shape)
        x = x + gated_mlp(g, normed, block, activation)
    return output_head(g, layer_norm(g, x, weights["output_norm"], shape), weights)
