"""Qwen2 MoE (Qwen1.5-MoE): Qwen2 with many small experts, and a shared one that each token weighs for itself."""

from collections.abc import Iterator

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import attend, embed_tokens, gated_mlp, output_head, project_qkv, rms_norm, rotate
from nspeed.convert.layers.moe import (
    expert_layers,
    expert_weights,
    map_experts,
    routed_mlp,
    router_layer,
    shared_expert_layers,
)
from nspeed.convert.layers.parts import Sizes, attention_layers, gated_mlp_layers, llama_layout, norm_layers, read_sizes
from nspeed.convert.layers.rope import map_rope, rope_angles, whole_head_rope
from nspeed.convert.layers.sliding_window import map_windows, windowed_blocks
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "qwen2moe"
SIZES = {"vocab": 151936, "length": 32768, "width": 2048, "layers": 24}


def mapping(config: Config) -> TensorMap:
    config = config.with_defaults(num_experts=60, num_experts_per_tok=4, moe_intermediate_size=1408)
    sizes = read_sizes(config, **SIZES, inner=5632, heads=16, kv_heads=16)
    layout = llama_layout(ARCHITECTURE, config, sizes)
    shared = config.count("shared_expert_intermediate_size", 5632)
    layout.set_keys({"expert_shared_feed_forward_length": shared})
    for block, is_sparse in sparse_blocks(layout, config, sizes):
        attention_layers(block, sizes, qkv_bias=config.flag("qkv_bias", True), output_bias=False)
        if is_sparse:
            shared_expert_layers(block, "mlp.shared_expert", sizes.width, shared)
            block.linear("ffn_gate_inp_shexp", "mlp.shared_expert_gate", sizes.width, 1, bias=False)
    if config.flag("use_sliding_window", False):
        end = config.number("max_window_layers", 28)
        map_windows(
            layout, config.with_defaults(sliding_window=4096), [n % 2 == 0 and n < end for n in range(sizes.layers)]
        )
    return layout


def sparse_blocks(layout: TensorMap, config: Config, sizes: Sizes) -> Iterator[tuple[Layers, bool]]:
    """Declare rope, and each block with its norms and its experts or its one MLP. True stands for experts."""
    map_rope(layout, whole_head_rope(config), sizes.head_dim, sizes.length)
    count, used, inner = map(config.count, ("num_experts", "num_experts_per_tok", "moe_intermediate_size"))
    experts = map_experts(layout, config, count, used, sizes.width, inner)
    layout.set_keys({"expert_feed_forward_length": inner, "expert_weights_norm": config.flag("norm_topk_prob", False)})
    step, dense = config.count("decoder_sparse_step", 1), config.values.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        config.refuse("mlp_only_layers", "it must be a list of layer numbers")
    for index, block in enumerate(layout.blocks("layers", sizes.layers)):
        norm_layers(block, sizes)
        is_sparse = index not in dense and (index + 1) % step == 0
        if is_sparse:
            router_layer(block, experts, "mlp.gate")
            expert_layers(block, experts)
        else:
            gated_mlp_layers(block, sizes)
        yield block, is_sparse


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation, normalize = shape.text("nspeed.activation", "silu"), shape.flag("expert_weights_norm", False)
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block, window in windowed_blocks(shape, weights):
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        x = x + attend(g, rotate(g, qkv, angles, shape, interleaved=False), block, shape, window=window)
        normed = rms_norm(g, x, block["ffn_norm"], shape)
        if "ffn_gate_inp" not in block:
            x = x + gated_mlp(g, normed, block, activation)
            continue
        # The shared expert is a mixture of one, whose score is its gate.
        shared = expert_weights(block, "shexp", router="ffn_gate_inp_shexp")
        x = x + g.experts(normed, shared, activation=activation, used=1, scoring="sigmoid", normalize=False)
        x = x + routed_mlp(g, normed, block, shape, normalize=normalize)
    return output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
