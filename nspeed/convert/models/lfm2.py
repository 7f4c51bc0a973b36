"""LFM2 and 2.5: gated short convolutions in most blocks, and GQA with QK norm in the others."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.convert.tensors import kernel_as_matrix
from nspeed.ir import Builder, Value

ARCHITECTURE = "lfm2"
SIZES = {"vocab": 65536, "length": 128000, "layers": 32, "heads": 32, "kv_heads": 8}
MLP = ("feed_forward.w1", "feed_forward.w3", "feed_forward.w2")


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(block_ff_dim="intermediate_size")
    sizes = decoder.read_sizes(config, **SIZES, width=2560, inner=12288)
    if config.flag("block_auto_adjust_ff_dim", True):
        sizes = replace(sizes, inner=_adjusted_width(config, sizes.inner))
    tensor_map, blocks = hybrid_map(ARCHITECTURE, config, sizes)
    for block in blocks:
        mlp.map_gated(block, sizes, sources=MLP)
    return tensor_map


def _adjusted_width(config: Config, inner: int) -> int:
    config, inner = config.with_defaults(block_ffn_dim_multiplier=1.0), int(2 * inner / 3)
    if not config.has("block_ffn_dim_multiplier"):
        return inner
    step = config.count("block_multiple_of", 256)
    return step * math.ceil(int(config.positive("block_ffn_dim_multiplier") * inner) / step)


def _attending(config: Config, layers: int) -> list[bool]:
    if config.has("layer_types"):
        return [kind != "conv" for kind in config.choices("layer_types", layers, ("conv", "full_attention"))]
    listed = config.values["full_attn_idxs"] if config.has("full_attn_idxs") else range(layers)
    if not isinstance(listed, list | range):
        config.refuse("full_attn_idxs", "it must be a list of layer numbers")
    return [index in listed for index in range(layers)]


def hybrid_map(architecture: str, config: Config, sizes: decoder.Sizes) -> tuple[TensorMap, list[Layers]]:
    """All but the MLPs, and the blocks to which those go."""
    config = config.without("rms_norm_eps").with_aliases(tie_embedding="tie_word_embeddings")
    tensor_map = start_map(architecture, config, sizes, final_norm="token_embd_norm")
    rope.map_rope(tensor_map, rope.whole_head_settings(config, base=1e6), sizes.head_dim, sizes.length)
    blocks = list(tensor_map.blocks("layers", sizes.layers))
    for block in attention_blocks(tensor_map, config, sizes, _attending(config, sizes.layers), taps=3):
        attention.map_qkv(block, sizes, bias=False)
        attention.map_output(block, sizes, "self_attn.out_proj", bias=False)
        block.norm("attn_q_norm", "self_attn.q_layernorm", sizes.head_dim, bias=False)
        block.norm("attn_k_norm", "self_attn.k_layernorm", sizes.head_dim, bias=False)
    return tensor_map, blocks


def start_map(architecture: str, config: Config, sizes: decoder.Sizes, *, final_norm: str) -> TensorMap:
    config = config.without("hidden_act").with_old_names(norm_eps="rms_norm_eps")
    tensor_map = decoder.llama_map(
        architecture, config.with_defaults(rms_norm_eps=1e-5, tie_word_embeddings=True), sizes
    )
    del tensor_map.tensors["output_norm.weight"]
    tensor_map.norm(final_norm, "embedding_norm", sizes.width, bias=False)
    return tensor_map


def attention_blocks(
    tensor_map: TensorMap, config: Config, sizes: decoder.Sizes, attending: Sequence[bool], *, taps: int
) -> Iterator[Layers]:
    """Declare each block with its norms and its convolution, and yield those that have attention in its place."""
    width, taps, bias = sizes.width, config.count("conv_L_cache", taps), config.flag("conv_bias", False)
    kv_heads = np.array(attending, np.int32) * sizes.kv_heads
    tensor_map.set_keys({"attention.head_count_kv": kv_heads, "shortconv.l_cache": taps})
    for block, attends in zip(tensor_map.blocks("layers", sizes.layers), attending, strict=True):
        block.norm("attn_norm", "operator_norm", width, bias=False)
        block.norm("ffn_norm", "ffn_norm", width, bias=False)
        if attends:
            yield block
            continue
        block.linear("shortconv.in_proj", "conv.in_proj", width, 3 * width, bias=bias)
        block.layer("shortconv.conv", "conv.conv", (width, 1, taps), width if bias else None, kernel_as_matrix)
        block.linear("shortconv.out_proj", "conv.out_proj", width, width, bias=bias)


def short_conv(g: Builder, x: Value, block: Weights, hparams: HParams) -> Value:
    gate_in, gate_out, x = g.split(g.linear(x, *block["shortconv.in_proj"]), [hparams.width] * 3)
    return g.linear(gate_out * g.conv(gate_in * x, *block["shortconv.conv"]), *block["shortconv.out_proj"])


def attention_heads(
    g: Builder, x: Value, angles: Value, block: Weights, hparams: HParams, window: int | None = None
) -> Value:
    """Attention without its output projection."""
    qkv = attention.qk_rms_norm(g, attention.project_separately(g, x, block), block, hparams)
    qkv = rope.apply(g, qkv, angles, hparams, interleaved=False)
    kv_heads, scale = block.outputs("attn_k") // hparams.head_dim, 1 / math.sqrt(hparams.head_dim)
    return g.attention(*qkv, heads=hparams.heads, kv_heads=kv_heads, scale=scale, window=window)


def build(g: Builder, hparams: HParams, weights: Weights, feed_forward: mlp.FeedForward = mlp.gated) -> Value:
    hparams.skip("attention.head_count_kv", "shortconv.l_cache")
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block in weights.blocks(hparams.block_count):
        normed = norms.rms_norm(g, x, block["attn_norm"], hparams)
        if "shortconv.conv" in block:
            x = x + short_conv(g, normed, block, hparams)
        else:
            x = x + g.linear(attention_heads(g, normed, angles, block, hparams), *block["attn_output"])
        x = x + feed_forward(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, "silu")
    # Despite llama.cpp's name for it, this norm is the last.
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["token_embd_norm"], hparams), weights)
