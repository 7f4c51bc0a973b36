"""Granite 4: a Granite with Mamba-2 in place of attention in any blocks, and experts, if any, beside a shared MLP."""

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, mamba2, norms, rope
from nspeed.convert.models import granite, granitemoe, llama
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.convert.tensors import pick_rows
from nspeed.ir import Builder, Value

ARCHITECTURE = "granitehybrid"
_ATTENDS = {"linear_attention": False, "mamba": False, "full_attention": True, "attention": True}


def _mamba_sizes(config: Config, width: int) -> mamba2.Mamba2Sizes:
    inner, heads = config.count("mamba_expand", 2) * width, config.count("mamba_n_heads", 128)
    groups = config.count("mamba_n_groups", 1)
    config.require_multiple("mamba_expand times hidden_size", inner, of=heads)
    config.require_multiple("mamba_n_heads", heads, of=groups)
    if config.values.get("mamba_d_head") != "auto":
        config.require("mamba_d_head", inner // heads)
    state, taps = config.count("mamba_d_state", 256), config.count("mamba_d_conv", 4)
    biases = config.flag("mamba_proj_bias", False), config.flag("mamba_conv_bias", True)
    return mamba2.Mamba2Sizes(width, inner, heads, groups, state, taps, *biases)


def _map_shared_mlp(block: Layers, width: int, inner: int, suffix: str) -> None:
    halves = {"gate": pick_rows(lambda rows: rows[:inner]), "up": pick_rows(lambda rows: rows[inner:])}
    for role, half in halves.items():
        block.linear(f"ffn_{role}{suffix}", "shared_mlp.input_linear", width, 2 * inner, bias=False, arrange=half)
    block.linear(f"ffn_down{suffix}", "shared_mlp.output_linear", inner, width, bias=False)


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(layers_block_type="layer_types")
    sizes = decoder.read_sizes(config, **llama.SIZES)
    kinds = config.choices("layer_types", sizes.layers, tuple(_ATTENDS)) if config.has("layer_types") else None
    is_hybrid = not kinds or not all(map(_ATTENDS.get, kinds))
    has_experts, shared = config.number("num_local_experts", 8) > 0, config.count("shared_intermediate_size", 1024)
    # Without Mamba, llama.cpp takes it for a Granite 3.
    plain = granitemoe.ARCHITECTURE if has_experts else granite.ARCHITECTURE
    tensor_map = decoder.llama_map(ARCHITECTURE if is_hybrid else plain, config, sizes)
    granite.map_multipliers(tensor_map, config)
    if has_rope := config.text("position_embedding_type", "nope") == "rope":
        rope.map_rope(tensor_map, rope.whole_head_settings(config), sizes.head_dim, sizes.length)
    tensor_map.set_keys({granite.HAS_ROPE: has_rope})
    tensor_map.set_keys({"expert_shared_feed_forward_length" if has_experts else "feed_forward_length": shared})
    blocks, bias = tensor_map.blocks("layers", sizes.layers), config.flag("attention_bias", False)
    attending = [_ATTENDS[kind] for kind in kinds] if kinds else [False] * sizes.layers
    if is_hybrid:
        mamba2.set_keys(tensor_map, config, _mamba_sizes(config, sizes.width))
        tensor_map.set_keys({"attention.head_count_kv": np.array(attending, np.int32) * sizes.kv_heads})
    for block, attends in zip(blocks, attending, strict=True):
        norms.map_block_norms(block, sizes)
        if attends:
            attention.map_projections(block, sizes, qkv_bias=bias, output_bias=bias, interleave=True)
        else:
            mamba2.map_layer(block, "mamba", _mamba_sizes(config, sizes.width))
        _map_shared_mlp(block, sizes.width, shared, "_shexp" if has_experts else "")
        if has_experts:
            granitemoe.map_experts(tensor_map, block, config, sizes)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    hparams.skip("attention.head_count_kv")
    return granitemoe.build(g, hparams, weights)
