"""Qwen3-Next: Gated DeltaNet in most layers, attention with an output gate in the rest, and Qwen2 MoE's experts."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, gated_delta, mlp, moe, mtp, norms, rope
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.convert.tensors import map_rows
from nspeed.ir import Builder, Value

ARCHITECTURE = "qwen3next"
SIZES = {"length": 32768, "heads": 16, "head_dim": 256}
_PLUS_ONE = map_rows(lambda weight: weight + 1)  # The checkpoint's norms are centred on zero.


def rope_settings(config: Config) -> Config:
    return rope.read_settings(config, partial=0.25)


def _recurrent_layers(config: Config, layers: int) -> list[bool]:
    if config.has("layer_types"):
        kinds = config.choices("layer_types", layers, ("linear_attention", "full_attention"))
        return [kind == "linear_attention" for kind in kinds]
    return [(index + 1) % config.count("full_attention_interval", 4) > 0 for index in range(layers)]


def hybrid_blocks(
    tensor_map: TensorMap,
    config: Config,
    sizes: decoder.Sizes,
    map_delta: Callable[[Layers, gated_delta.DeltaSizes], None],
) -> Iterator[Layers]:
    """Declare the last norm, and each block but for its MLP. The MTP layer's comes last."""
    config.require("attn_output_gate", True)
    blocks, bias = list(tensor_map.blocks("layers", sizes.layers)), config.flag("attention_bias", False)
    delta, recurrent = gated_delta.set_keys(tensor_map, config, sizes.width), _recurrent_layers(config, sizes.layers)
    interval = [*recurrent, False].index(False) + 1  # Earlier builds of llama.cpp know only this key.
    tensor_map.set_keys({"attention.recurrent_layers": np.array(recurrent), "full_attention_interval": interval})
    tensor_map.layer("output_norm", "norm", (sizes.width,), arrange=_PLUS_ONE)
    blocks, recurrent = [*blocks, mtp.map_module(tensor_map, sizes, _PLUS_ONE)], [*recurrent, False]
    assert tensor_map.mtp
    tensor_map.mtp.set_keys({"attention.recurrent_layers": np.array(recurrent)})
    for block, is_recurrent in zip(blocks, recurrent, strict=True):
        block.layer("attn_norm", "input_layernorm", (sizes.width,), arrange=_PLUS_ONE)
        if is_recurrent:
            map_delta(block, delta)
        else:
            attention.map_projections(block, sizes, qkv_bias=bias, output_bias=bias)
            # Each head's query is followed by its gate.
            block.linear("attn_q", "self_attn.q_proj", sizes.width, 2 * sizes.q_width, bias=bias)
            for part in "qk":
                block.layer(f"attn_{part}_norm", f"self_attn.{part}_norm", (sizes.head_dim,), arrange=_PLUS_ONE)
        block.layer("post_attention_norm", "post_attention_layernorm", (sizes.width,), arrange=_PLUS_ONE)
        yield block


def experts_mapper(tensor_map: TensorMap, config: Config, width: int) -> Callable[[Layers], None]:
    """Set the experts' keys, and return what declares a block's."""
    inner, shared = config.count("moe_intermediate_size", 512), config.count("shared_expert_intermediate_size", 512)
    count, used = config.count("num_experts"), config.count("num_experts_per_tok")
    experts = moe.set_keys(tensor_map, config, count, used, width, inner)
    tensor_map.set_keys({"expert_feed_forward_length": inner, "expert_shared_feed_forward_length": shared})

    def map_experts(block: Layers) -> None:
        moe.map_router(block, experts, "mlp.gate")
        moe.map_experts(block, experts)
        moe.map_shared_expert(block, "mlp.shared_expert", width, shared)
        block.linear("ffn_gate_inp_shexp", "mlp.shared_expert_gate", width, 1, bias=False)

    return map_experts


def mapping(config: Config) -> TensorMap:
    config = config.with_defaults(num_experts=512, num_experts_per_tok=10)
    sizes = decoder.read_sizes(config, **SIZES, vocab=151936, width=2048, inner=5632, layers=48, kv_heads=2)
    tensor_map = decoder.llama_map(ARCHITECTURE, config, sizes)
    rope.map_rope(tensor_map, rope_settings(config), sizes.head_dim, sizes.length)
    map_experts = experts_mapper(tensor_map, config, sizes.width)
    tensor_map.set_keys({"expert_weights_norm": config.flag("norm_topk_prob", True)})
    period, dense = config.count("decoder_sparse_step", 1), config.values.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        config.refuse("mlp_only_layers", "it must be a list of layer numbers")
    for index, block in enumerate(hybrid_blocks(tensor_map, config, sizes, gated_delta.map_fused)):
        if index == sizes.layers or (index not in dense and (index + 1) % period == 0):
            map_experts(block)
        else:
            mlp.map_gated(block, sizes)
    return tensor_map


def _gated_attention(g: Builder, x: Value, angles: Value, block: Weights, hparams: HParams) -> Value:
    qkv = attention.project_separately(g, x, block)
    q, gate = gated_delta.split_groups(g, qkv.q, hparams.heads, [hparams.head_dim] * 2)
    qkv = attention.qk_rms_norm(g, qkv._replace(q=q), block, hparams)
    qkv = rope.apply(g, qkv, angles, hparams, interleaved=False)
    mixed = g.attention(*qkv, heads=hparams.heads, kv_heads=hparams.kv_heads, scale=1 / math.sqrt(hparams.head_dim))
    return g.linear(mixed * g.activation(gate, "sigmoid"), *block["attn_output"])


def build(
    g: Builder, hparams: HParams, weights: Weights, *, tiled: bool = False, axes: list[int] | None = None
) -> Value:
    activation = hparams.text("nspeed.activation", "silu")
    hparams.skip("attention.recurrent_layers", "full_attention_interval", "ssm.conv_kernel")
    routed = moe.routed(hparams, normalize=hparams.flag("expert_weights_norm", True))

    def through(x: Value, blocks: Iterable[Weights]) -> Value:
        angles = rope.rope_angles(g, hparams, weights, axes=axes)
        for block in blocks:
            normed = norms.rms_norm(g, x, block["attn_norm"], hparams)
            if "ssm_out" in block:
                x = x + gated_delta.mix(g, normed, block, hparams, activation, tiled=tiled)
            else:
                x = x + _gated_attention(g, normed, angles, block, hparams)
            normed = norms.rms_norm(g, x, block["post_attention_norm"], hparams)
            x = moe.add_with_gated_shared(g, x, normed, block, activation, routed)
        return x

    return mtp.decoder_logits(g, hparams, weights, through)
