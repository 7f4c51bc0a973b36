"""ChatGLM 1: it fills in a blank of a prompt that attends both ways, and each half of a head has its own position.

Its config says "chatglm", as those of its successors do.
"""

import math

import numpy as np
from numpy.typing import NDArray

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import embed_tokens, layer_norm, mlp, output_head, project_qkv, rotate
from nspeed.convert.layers.parts import gpt_layout, mlp_layers, norm_layers, read_sizes
from nspeed.convert.layers.rope import DEFAULT_BASE, base_powers
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import pick_rows
from nspeed.ir import Builder, Value

ARCHITECTURE = "chatglm1"


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(
        inner_hidden_size="intermediate_size",
        num_layers="num_hidden_layers",
        max_sequence_length="max_position_embeddings",
    )
    sizes = read_sizes(config, vocab=150528, length=2048, width=4096, layers=28, heads=32)
    config.require_multiple("hidden_size", sizes.width, of=4 * sizes.heads)
    config.require("position_encoding_2d", True)
    config.require("quantization_bit", 0)
    config.require("pre_seq_len", None)

    def qkv_order(rows: NDArray[np.intp]) -> NDArray[np.intp]:
        """Q, K and V come head by head. Within each half of a head, rope partners become neighbours."""
        q, k, v = rows.reshape(sizes.heads, 3, 2, 2, -1).swapaxes(0, 1)
        return np.concatenate([q.swapaxes(2, 3), k.swapaxes(2, 3), v], axis=None)

    eps = config.number("layernorm_epsilon", 1e-5)
    layout = gpt_layout(ARCHITECTURE, sizes, base_prefix="transformer.", eps=eps, activation="gelu_tanh")
    for name, default in (("mask", 150000), ("gmask", 150001), ("bos", 150004)):
        layout.set_keys({f"nspeed.infill.{name}_token_id": config.token_id(f"{name}_token_id", default)})
    tied = config.flag("tie_word_embeddings", True)
    layout.vocabulary("word_embeddings", ("lm_head",), sizes.vocab, sizes.width, tied=tied)
    for block in layout.blocks("layers", sizes.layers):
        norm_layers(block, sizes, bias=True)
        order = pick_rows(qkv_order)
        block.linear("attn_qkv", "attention.query_key_value", sizes.width, 3 * sizes.width, bias=True, arrange=order)
        block.linear("attn_output", "attention.dense", sizes.width, sizes.width, bias=True)
        mlp_layers(block, sizes, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h", bias=True)
    layout.norm("output_norm", "final_layernorm", sizes.width, bias=True)
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    gmask, mask, bos = (shape.token_id(f"nspeed.infill.{name}_token_id") for name in ("gmask", "mask", "bos"))
    heads, scale, boost = shape.heads, 1 / math.sqrt(shape.head_dim), math.sqrt(2 * shape.block_count)
    # The model keeps its frequencies in half precision.
    frequencies = (1 / base_powers(DEFAULT_BASE, shape.head_dim // 2)).astype(np.float16).tolist()
    in_text, in_blank = g.infill_positions([gmask, mask])
    first_half = g.rope_angles(frequencies, positions=in_text)
    second_half = g.rope_angles([0.0] * len(frequencies) + frequencies, positions=in_blank)
    x = embed_tokens(g, weights)
    for block in weights.blocks(shape.block_count):
        x = layer_norm(g, x, block["attn_norm"], shape)
        qkv = project_qkv(g, x, block, shape)
        for angles in (first_half, second_half):
            qkv = rotate(g, qkv, angles, shape, interleaved=True)
        mixed = g.attention(*qkv, heads=heads, kv_heads=heads, scale=scale, prefix_before=bos)
        x = layer_norm(g, g.scale(x, boost) + g.linear(mixed, *block["attn_output"]), block["ffn_norm"], shape)
        x = g.scale(x, boost) + mlp(g, x, block, shape.text("nspeed.activation", "gelu_tanh"))
    return output_head(g, layer_norm(g, x, weights["output_norm"], shape), weights)
