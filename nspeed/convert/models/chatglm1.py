"""ChatGLM 1: a prefix-LM that fills in a blank of its prompt, with 2D RoPE: each half of a head has its own position.

Its config says "chatglm", as those of its successors do.
"""

import math

import numpy as np
from numpy.typing import NDArray

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope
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
    sizes = decoder.read_sizes(config, vocab=150528, length=2048, width=4096, layers=28, heads=32)
    config.require_multiple("hidden_size", sizes.width, of=4 * sizes.heads)
    config.require("position_encoding_2d", True)
    config.require("quantization_bit", 0)
    config.require("pre_seq_len", None)

    def qkv_order(rows: NDArray[np.intp]) -> NDArray[np.intp]:
        """Q, K and V come head by head. Within each half of a head, RoPE partners become neighbours."""
        q, k, v = rows.reshape(sizes.heads, 3, 2, 2, -1).swapaxes(0, 1)
        return np.concatenate([q.swapaxes(2, 3), k.swapaxes(2, 3), v], axis=None)

    eps = config.number("layernorm_epsilon", 1e-5)
    tensor_map = decoder.gpt_map(ARCHITECTURE, sizes, base_prefix="transformer.", eps=eps, activation="gelu_tanh")
    for name, default in (("mask", 150000), ("gmask", 150001), ("bos", 150004)):
        tensor_map.set_keys({f"nspeed.infill.{name}_token_id": config.token_id(f"{name}_token_id", default)})
    embeddings.map_embedding(tensor_map, config, sizes, "word_embeddings", tied=True)
    for block in tensor_map.blocks("layers", sizes.layers):
        norms.map_block_norms(block, sizes, bias=True)
        order = pick_rows(qkv_order)
        block.linear("attn_qkv", "attention.query_key_value", sizes.width, 3 * sizes.width, bias=True, arrange=order)
        block.linear("attn_output", "attention.dense", sizes.width, sizes.width, bias=True)
        mlp.map_plain(block, sizes, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h", bias=True)
    tensor_map.norm("output_norm", "final_layernorm", sizes.width, bias=True)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    gmask, mask, bos = (hparams.token_id(f"nspeed.infill.{name}_token_id") for name in ("gmask", "mask", "bos"))
    heads, scale = hparams.heads, 1 / math.sqrt(hparams.head_dim)
    alpha = math.sqrt(2 * hparams.block_count)  # DeepNorm scales the residual by it.
    # The model keeps its frequencies in half precision.
    frequencies = (1 / rope.base_powers(rope.DEFAULT_BASE, hparams.head_dim // 2)).astype(np.float16).tolist()
    in_text, in_blank = g.infill_positions([gmask, mask])
    first_half = g.rope_angles(frequencies, positions=in_text)
    second_half = g.rope_angles([0.0] * len(frequencies) + frequencies, positions=in_blank)
    x = embeddings.embed_tokens(g, weights)
    for block in weights.blocks(hparams.block_count):
        x = norms.layer_norm(g, x, block["attn_norm"], hparams)
        qkv = attention.project_qkv(g, x, block, hparams)
        for angles in (first_half, second_half):
            qkv = rope.apply(g, qkv, angles, hparams, interleaved=True)
        mixed = g.attention(*qkv, heads=heads, kv_heads=heads, scale=scale, prefix_before=bos)
        x = norms.layer_norm(g, g.scale(x, alpha) + g.linear(mixed, *block["attn_output"]), block["ffn_norm"], hparams)
        x = g.scale(x, alpha) + mlp.plain(g, x, block, hparams.text("nspeed.activation", "gelu_tanh"))
    return embeddings.lm_head(g, norms.layer_norm(g, x, weights["output_norm"], hparams), weights)
