"""Baichuan 1 and 2: Llamas with packed Q, K and V. The 13B models have ALiBi for rope, and version 2 a unit head.

All four share a model_type and no key tells them apart, so `alibi` and `norm_head` default to what the sizes imply.
"""

from dataclasses import replace

import numpy as np

from nspeed.convert.blocks import attend, embed_tokens, gated_mlp, output_head, project_qkv, rms_norm, rotate
from nspeed.convert.config import Config
from nspeed.convert.layout import Layout
from nspeed.convert.rope import rope_angles
from nspeed.convert.rope_config import map_rope, rope_settings
from nspeed.convert.shape import Shape, Weights
from nspeed.convert.tensors import Arrangement, CheckpointTensor, as_stored, halves_to_pairs
from nspeed.formats.source import Floats, Tensor
from nspeed.ir import Builder, Value

ARCHITECTURE = "baichuan"

_WIDTH_7B, _WIDTH_13B, _BLOCKS_13B = 4096, 5120, 40
_VOCAB_OF_VERSION_2 = 125696
_ALIBI_BIAS = 8.0


def _third(index: int, arrange: Arrangement) -> Arrangement:
    def cut(tensor: CheckpointTensor) -> Tensor:
        width = tensor.shape[1]
        first = index * width
        return arrange(replace(tensor, shape=(width, width), rows=lambda a, b: tensor.rows(first + a, first + b)))

    return cut


def _unit_rows(tensor: CheckpointTensor) -> Tensor:
    def rows(start: int, stop: int) -> Floats:
        values = tensor.rows(start, stop)
        values /= np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)
        return values

    return Tensor(tensor.shape, rows)


def _slopes(heads: int, bias: float) -> list[float]:
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return [2 ** (-bias * step / (2 * whole)) for step in steps]


def mapping(config: Config) -> Layout:
    vocab, heads = config.count("vocab_size", 64000), config.count("num_attention_heads", 32)
    width, inner = config.count("hidden_size", _WIDTH_7B), config.count("intermediate_size", 11008)
    has_positions = width == _WIDTH_7B or (width != _WIDTH_13B and config.has("max_position_embeddings"))
    alibi = config.flag("alibi", not has_positions)
    norm_head = config.flag("norm_head", config.has("z_loss_weight") or vocab >= _VOCAB_OF_VERSION_2)
    config.require_multiple("hidden_size", width, of=heads)
    config.require("num_key_value_heads", heads)
    config.require("tie_word_embeddings", False)
    config.require("rope_scaling", None)

    layout = Layout(ARCHITECTURE, base_prefix="model.", buffers=("rotary_emb.inv_freq",))
    layout.set_keys(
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
        layout.set_keys({"context_length": config.count("model_max_length", 4096)})
    else:
        map_rope(layout, rope_settings(config), width // heads, config.count("max_position_embeddings", 4096))
    layout.layer("token_embd", "embed_tokens", (vocab, width))
    pairs = halves_to_pairs(width // heads)  # llama.cpp reorders them under ALiBi too, where it changes nothing.
    for block in layout.blocks("layers", config.count("num_hidden_layers", 32)):
        block.norm("attn_norm", "input_layernorm", width, bias=False)
        for index, (name, order) in enumerate((("attn_q", pairs), ("attn_k", pairs), ("attn_v", as_stored))):
            block.linear(name, "self_attn.W_pack", width, 3 * width, bias=False, arrange=_third(index, order))
        block.linear("attn_output", "self_attn.o_proj", width, width, bias=False)
        block.norm("ffn_norm", "post_attention_layernorm", width, bias=False)
        block.linear("ffn_gate", "mlp.gate_proj", width, inner, bias=False)
        block.linear("ffn_up", "mlp.up_proj", width, inner, bias=False)
        block.linear("ffn_down", "mlp.down_proj", inner, width, bias=False)
    layout.norm("output_norm", "norm", width, bias=False)
    layout.linear("output", "lm_head", width, vocab, bias=False, arrange=_unit_rows if norm_head else as_stored)
    return layout


def build(g: Builder, shape: Shape, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "silu")
    # llama.cpp's files have no key for it: it knows the 13B model by its depth.
    bias = shape.number("attention.max_alibi_bias", _ALIBI_BIAS if shape.block_count == _BLOCKS_13B else 0.0)
    angles = None if bias else rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block in weights.blocks(shape.block_count):
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        if angles is None:
            heads, scale = shape.heads, shape.head_dim**-0.5
            attended = g.attention(*qkv, heads=heads, kv_heads=heads, scale=scale, alibi=_slopes(heads, bias))
            x = x + g.linear(attended, *block["attn_output"])
        else:
            x = x + attend(g, rotate(g, qkv, angles, shape, interleaved=True), block, shape)
        x = x + gated_mlp(g, rms_norm(g, x, block["ffn_norm"], shape), block, activation)
    return output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
