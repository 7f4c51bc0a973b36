"""GPT-2 (DistilGPT2, Cerebras-GPT): learned positions, layer norms, and matrices stored as [inputs, outputs]."""

import math

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import (
    attend,
    embed_positions,
    embed_tokens,
    layer_norm,
    mlp,
    output_head,
    project_qkv,
)
from nspeed.convert.layers.parts import GPT_NAMES, Sizes, gpt_layout, read_gpt_sizes
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import transposed
from nspeed.ir import Builder, Value

ARCHITECTURE = "gpt2"
SIZES = {"vocab": 50257, "length": 1024, "width": 768, "layers": 12, "heads": 12}


def mapping(config: Config) -> TensorMap:
    config = config.with_old_names(**GPT_NAMES)
    sizes = read_gpt_sizes(config, "n_inner", **SIZES)
    layout = gpt2_layout(ARCHITECTURE, config, sizes)
    layout.set_keys({"nspeed.attention.scale_by_depth": config.flag("scale_attn_by_inverse_layer_idx", False)})
    width, inner = sizes.width, sizes.inner
    for block in layout.blocks("h", sizes.layers):
        block.norm("attn_norm", "ln_1", width, bias=True)
        block.layer("attn_qkv", "attn.c_attn", (width, 3 * width), 3 * width, transposed)
        block.layer("attn_output", "attn.c_proj", (width, width), width, transposed)
        block.norm("ffn_norm", "ln_2", width, bias=True)
        block.layer("ffn_up", "mlp.c_fc", (width, inner), inner, transposed)
        block.layer("ffn_down", "mlp.c_proj", (inner, width), width, transposed)
    return layout


def gpt2_layout(architecture: str, config: Config, sizes: Sizes) -> TensorMap:
    """All but the blocks."""
    config.require("add_cross_attention", False)
    eps, activation = config.number("layer_norm_epsilon", 1e-5), config.activation("activation_function", "gelu_new")
    layout = gpt_layout(architecture, sizes, base_prefix="transformer.", eps=eps, activation=activation)
    layout.set_keys({"nspeed.attention.scale_by_head_dim": config.flag("scale_attn_weights", True)})
    layout.vocabulary("wte", ("lm_head",), sizes.vocab, sizes.width, tied=config.flag("tie_word_embeddings", True))
    layout.layer("position_embd", "wpe", (sizes.length, sizes.width))
    layout.norm("output_norm", "ln_f", sizes.width, bias=True)
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "gelu_tanh")
    scale = 1 / math.sqrt(shape.head_dim) if shape.flag("nspeed.attention.scale_by_head_dim", True) else 1.0
    by_depth = shape.flag("nspeed.attention.scale_by_depth", False)
    x = embed_tokens(g, weights) + embed_positions(g, weights)
    for depth, block in enumerate(weights.blocks(shape.block_count), start=1):
        qkv = project_qkv(g, layer_norm(g, x, block["attn_norm"], shape), block, shape)
        x = x + attend(g, qkv, block, shape, scale / depth if by_depth else scale)
        x = x + mlp(g, layer_norm(g, x, block["ffn_norm"], shape), block, activation)
    return output_head(g, layer_norm(g, x, weights["output_norm"], shape), weights)
