"""Qwen2 MoE (Qwen1.5-MoE): Qwen2 with many small experts, and a shared expert behind a sigmoid gate."""

from collections.abc import Iterator

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, moe, norms, rope, sliding_window
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "qwen2moe"
SIZES = {"vocab": 151936, "length": 32768, "width": 2048, "layers": 24}


def mapping(config: Config) -> TensorMap:
    config = config.with_defaults(num_experts=60, num_experts_per_tok=4, moe_intermediate_size=1408)
    sizes = decoder.read_sizes(config, **SIZES, inner=5632, heads=16, kv_heads=16)
    tensor_map = decoder.llama_map(ARCHITECTURE, config, sizes)
    shared = config.count("shared_expert_intermediate_size", 5632)
    tensor_map.set_keys({"expert_shared_feed_forward_length": shared})
    for block, is_sparse in sparse_blocks(tensor_map, config, sizes):
        attention.map_projections(block, sizes, qkv_bias=config.flag("qkv_bias", True), output_bias=False)
        if is_sparse:
            moe.map_shared_expert(block, "mlp.shared_expert", sizes.width, shared)
            block.linear("ffn_gate_inp_shexp", "mlp.shared_expert_gate", sizes.width, 1, bias=False)
    if config.flag("use_sliding_window", False):
        end = config.number("max_window_layers", 28)
        sliding = [index % 2 == 0 and index < end for index in range(sizes.layers)]
        sliding_window.set_keys(tensor_map, config.with_defaults(sliding_window=4096), sliding)
    return tensor_map


def sparse_blocks(tensor_map: TensorMap, config: Config, sizes: decoder.Sizes) -> Iterator[tuple[Layers, bool]]:
    """Declare RoPE, and each block with its norms and its experts or its one MLP. True stands for experts."""
    rope.map_rope(tensor_map, rope.whole_head_settings(config), sizes.head_dim, sizes.length)
    count, used, inner = map(config.count, ("num_experts", "num_experts_per_tok", "moe_intermediate_size"))
    experts = moe.set_keys(tensor_map, config, count, used, sizes.width, inner)
    normalize = config.flag("norm_topk_prob", False)
    tensor_map.set_keys({"expert_feed_forward_length": inner, "expert_weights_norm": normalize})
    period, dense = config.count("decoder_sparse_step", 1), config.values.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        config.refuse("mlp_only_layers", "it must be a list of layer numbers")
    for index, block in enumerate(tensor_map.blocks("layers", sizes.layers)):
        norms.map_block_norms(block, sizes)
        is_sparse = index not in dense and (index + 1) % period == 0
        if is_sparse:
            moe.map_router(block, experts, "mlp.gate")
            moe.map_experts(block, experts)
        else:
            mlp.map_gated(block, sizes)
        yield block, is_sparse


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "silu")
    routed = moe.routed(hparams, normalize=hparams.flag("expert_weights_norm", False))
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block, window in sliding_window.blocks(hparams, weights):
        qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
        qkv = rope.apply(g, qkv, angles, hparams, interleaved=False)
        x = x + attention.attend(g, qkv, block, hparams, window=window)
        normed = norms.rms_norm(g, x, block["ffn_norm"], hparams)
        x = moe.add_with_gated_shared(g, x, normed, block, activation, routed)
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
