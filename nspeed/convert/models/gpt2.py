"""GPT-2 (DistilGPT2, Cerebras-GPT): learned positions, layer norms, and matrices stored as [inputs, outputs]."""

import math

from nspeed.convert.blocks import attend, embed_tokens, layer_norm, mlp, output_head, project_qkv
from nspeed.convert.config import Config
from nspeed.convert.layout import Layout
from nspeed.convert.shape import Shape, Weights
from nspeed.convert.tensors import transposed
from nspeed.ir import Builder, Value

ARCHITECTURE = "gpt2"


def mapping(config: Config) -> Layout:
    config = config.with_aliases(
        hidden_size="n_embd",
        max_position_embeddings="n_positions",
        num_attention_heads="n_head",
        num_hidden_layers="n_layer",
    )
    vocab, length = config.count("vocab_size", 50257), config.count("n_positions", 1024)
    width, heads = config.count("n_embd", 768), config.count("n_head", 12)
    inner = config.count("n_inner", 4 * width)
    config.require_multiple("n_embd", width, of=heads)
    config.require("add_cross_attention", False)

    layout = Layout(ARCHITECTURE, base_prefix="transformer.", buffers=(".attn.bias", ".attn.masked_bias"))
    layout.set_keys(
        {
            "context_length": length,
            "embedding_length": width,
            "feed_forward_length": inner,
            "attention.head_count": heads,
            "attention.layer_norm_epsilon": config.number("layer_norm_epsilon", 1e-5),
            "nspeed.activation": config.activation("activation_function", "gelu_new"),
            "nspeed.attention.scale_by_head_dim": config.flag("scale_attn_weights", True),
            "nspeed.attention.scale_by_depth": config.flag("scale_attn_by_inverse_layer_idx", False),
        }
    )
    layout.vocabulary("wte", ("lm_head",), vocab, width, tied=config.flag("tie_word_embeddings", True))
    layout.layer("position_embd", "wpe", (length, width))
    for block in layout.blocks("h", config.count("n_layer", 12)):
        block.norm("attn_norm", "ln_1", width, bias=True)
        block.layer("attn_qkv", "attn.c_attn", (width, 3 * width), 3 * width, transposed)
        block.layer("attn_output", "attn.c_proj", (width, width), width, transposed)
        block.norm("ffn_norm", "ln_2", width, bias=True)
        block.layer("ffn_up", "mlp.c_fc", (width, inner), inner, transposed)
        block.layer("ffn_down", "mlp.c_proj", (inner, width), width, transposed)
    layout.norm("output_norm", "ln_f", width, bias=True)
    return layout


def build(g: Builder, shape: Shape, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "gelu_tanh")
    scale = 1 / math.sqrt(shape.head_dim) if shape.flag("nspeed.attention.scale_by_head_dim", True) else 1.0
    by_depth = shape.flag("nspeed.attention.scale_by_depth", False)
    x = embed_tokens(g, weights) + g.embed(g.positions, weights["position_embd"].weight)
    for depth, block in enumerate(weights.blocks(shape.block_count), start=1):
        qkv = project_qkv(g, layer_norm(g, x, block["attn_norm"], shape), block, shape)
        x = x + attend(g, qkv, block, shape, scale / depth if by_depth else scale)
        x = x + mlp(g, layer_norm(g, x, block["ffn_norm"], shape), block, activation)
    return output_head(g, layer_norm(g, x, weights["output_norm"], shape), weights)
