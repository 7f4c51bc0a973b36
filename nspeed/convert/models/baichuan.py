"""Baichuan 1 and 2: Llamas with packed Q, K and V. The 13B models have ALiBi for rope, and version 2 a unit head.

All four share a model_type and no key tells them apart, so `alibi` and `norm_head` default to what the sizes imply.
"""

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import (
    alibi_slopes,
    attend,
    embed_tokens,
    gated_mlp,
    output_head,
    project_qkv,
    rms_norm,
    rotate,
)
from nspeed.convert.layers.rope import map_rope, rope_angles, rope_settings
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import Arrangement, CheckpointTensor, as_stored, pick_rows
from nspeed.formats.source import Floats, Tensor
from nspeed.ir import Builder, Value

ARCHITECTURE = "baichuan"

_WIDTH_7B, _WIDTH_13B, _BLOCKS_13B = 4096, 5120, 40
_VOCAB_OF_VERSION_2 = 125696
_ALIBI_BIAS = 8.0


def _third(index: int, head_dim: int) -> Arrangement:
    """Q, K or V. llama.cpp makes rope's partners neighbours in Q and K, under ALiBi too, where it changes nothing."""
    halves = 2 if index < 2 else 1
    return pick_rows(lambda rows: rows.reshape(3, -1, halves, head_dim // halves)[index].swapaxes(1, 2).ravel())


def _unit_rows(tensor: CheckpointTensor) -> Tensor:
    def rows(start: int, stop: int) -> Floats:
        values = tensor.rows(start, stop)
        values /= np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)
        return values

    return Tensor(tensor.shape, rows)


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

    layout = TensorMap(ARCHITECTURE, base_prefix="model.", buffers=("rotary_emb.inv_freq",))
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
    for block in layout.blocks("layers", config.count("num_hidden_layers", 32)):
        block.norm("attn_norm", "input_layernorm", width, bias=False)
        for index, name in enumerate(("attn_q", "attn_k", "attn_v")):
            block.linear(name, "self_attn.W_pack", width, 3 * width, bias=False, arrange=_third(index, width // heads))
        block.linear("attn_output", "self_attn.o_proj", width, width, bias=False)
        block.norm("ffn_norm", "post_attention_layernorm", width, bias=False)
        block.linear("ffn_gate", "mlp.gate_proj", width, inner, bias=False)
        block.linear("ffn_up", "mlp.up_proj", width, inner, bias=False)
        block.linear("ffn_down", "mlp.down_proj", inner, width, bias=False)
    layout.norm("output_norm", "norm", width, bias=False)
    layout.linear("output", "lm_head", width, vocab, bias=False, arrange=_unit_rows if norm_head else as_stored)
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "silu")
    # llama.cpp's files have no key for it: it knows the 13B model by its depth.
    bias = shape.number("attention.max_alibi_bias", _ALIBI_BIAS if shape.block_count == _BLOCKS_13B else 0.0)
    shape.count("rope.dimension_count", shape.head_dim)  # Read under ALiBi too, for which those files also set it.
    angles = None if bias else rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block in weights.blocks(shape.block_count):
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        if angles is None:
            x = x + attend(g, qkv, block, shape, alibi=alibi_slopes(shape.heads, bias))
        else:
            x = x + attend(g, rotate(g, qkv, angles, shape, interleaved=True), block, shape)
        x = x + gated_mlp(g, rms_norm(g, x, block["ffn_norm"], shape), block, activation)
    return output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
