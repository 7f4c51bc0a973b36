"""DeepSeek V2 (V2-Lite, V2.5, Coder V2): latent attention, shared experts, and routed ones chosen by groups."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights, full_key
from nspeed.convert.layers.blocks import embed_tokens, gated_mlp, output_head, rms_norm
from nspeed.convert.layers.mla import Latent, latent_attention, latent_layers, map_latent
from nspeed.convert.layers.moe import expert_layers, expert_weights, map_experts, router_layer, shared_expert_layers
from nspeed.convert.layers.parts import Sizes, gated_mlp_layers, llama_layout, norm_layers, read_sizes
from nspeed.convert.layers.rope import (
    map_rope,
    rope_angles,
    rope_magnitude,
    scaling_factor,
    whole_head_rope,
    yarn_magnitude,
)
from nspeed.convert.models import llama
from nspeed.convert.tensor_map import Source, TensorMap
from nspeed.errors import ModelFileError
from nspeed.ir import Builder, Value

ARCHITECTURE = "deepseek2"
SOFTMAX, SIGMOID = 1, 2  # llama.cpp's values of expert_gating_func.
_SHARPENING = "rope.scaling.yarn_log_multiplier"
_MAGNITUDE = "nspeed.rope.magnitude"
_ROUTER_BIAS = "exp_probs_b.bias"


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(num_experts="n_routed_experts")
    config = config.with_defaults(
        n_routed_experts=64, num_experts_per_tok=6, moe_intermediate_size=1407, n_shared_experts=2
    )
    config.require("scoring_func", "softmax")
    config.require("norm_topk_prob", False)  # The publisher's code and transformers disagree on what it means.
    method = config.text("topk_method", "greedy")
    if method not in ("greedy", "group_limited_greedy"):
        config.refuse("topk_method", "DeepSeek V2 has greedy and group_limited_greedy")
    return latent_layout(
        config, read_sizes(config, **llama.SIZES | {"vocab": 102400}), SOFTMAX, grouped=method != "greedy"
    )


def latent_layout(config: Config, sizes: Sizes, gating: int, *, grouped: bool) -> TensorMap:
    config = config.with_defaults(
        q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128
    )
    config.require("moe_layer_freq", 1)
    config.require("num_key_value_heads", sizes.heads)
    dims = map(config.count, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    latent = Latent(sizes.width, sizes.heads, config.count("q_lora_rank", 0), *dims)
    layout = llama_layout(ARCHITECTURE, config, sizes)
    map_latent(layout, latent)
    _map_rope(layout, whole_head_rope(config), latent.rope_dim, sizes.length)
    count, inner, shared = map(config.count, ("n_routed_experts", "moe_intermediate_size", "n_shared_experts"))
    experts = map_experts(layout, config, count, config.count("num_experts_per_tok", 6), sizes.width, inner)
    dense, bias = int(config.number("first_k_dense_replace", 0)), config.flag("mlp_bias", False)
    layout.set_keys(
        {
            "leading_dense_block_count": dense,
            "expert_feed_forward_length": inner,
            "expert_shared_count": shared,
            "expert_gating_func": gating,
            "expert_weights_norm": config.flag("norm_topk_prob", False),
            "expert_weights_scale": config.positive("routed_scaling_factor", 1.0),
        }
    )
    if grouped and config.count("topk_group") != config.count("n_group"):
        layout.set_keys(
            {"expert_group_count": config.count("n_group"), "expert_group_used_count": config.count("topk_group")}
        )
    for index, block in enumerate(layout.blocks("layers", sizes.layers)):
        norm_layers(block, sizes)
        latent_layers(block, latent, bias=config.flag("attention_bias", False))
        if index < dense:
            gated_mlp_layers(block, sizes, bias=bias)
            continue
        router_layer(block, experts, "mlp.gate")
        if gating == SIGMOID:
            layout.tensors[block.gguf_prefix + _ROUTER_BIAS] = Source(
                f"{block.source_prefix}mlp.gate.e_score_correction_bias", (count,)
            )
        expert_layers(block, experts)
        shared_expert_layers(block, "mlp.shared_experts", sizes.width, shared * inner, bias=bias)
    return layout


def _map_rope(layout: TensorMap, settings: Config, dims: int, length: int) -> None:
    map_rope(layout, settings, dims, length)
    shape, strength = HParams(layout.metadata), settings.number("mscale_all_dim", 0)
    if not strength or settings.text("rope_type", "default") == "default":
        return
    if not shape.has("rope.scaling.factor"):
        settings.refuse("mscale_all_dim", "it goes with yarn and linear scaling only")
    layout.set_keys({_SHARPENING: 0.1 * strength, _MAGNITUDE: rope_magnitude(shape)})
    # Given the multiplier, llama.cpp takes yarn's magnitude out of the angles by itself.
    layout.metadata.pop(full_key(ARCHITECTURE, "rope.scaling.attn_factor"), None)


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "silu")
    magnitude, sharpness = None, 1.0
    # yarn's magnitude goes to the whole score, not just to rope's part.
    if strength := 10 * shape.number(_SHARPENING, 0):
        extra = shape.number("rope.scaling.attn_factor", 1.0)
        magnitude = shape.number(_MAGNITUDE, extra)
        sharpness = (extra * yarn_magnitude(scaling_factor(shape), strength)) ** 2
    angles = rope_angles(g, shape, weights, magnitude=magnitude)
    x = embed_tokens(g, weights)
    for block in weights.blocks(_blocks_that_run(shape, weights)):
        x = x + latent_attention(g, rms_norm(g, x, block["attn_norm"], shape), angles, block, shape, sharpness)
        normed = rms_norm(g, x, block["ffn_norm"], shape)
        if "ffn_gate_inp" in block:
            x = x + gated_mlp(g, normed, block, activation, suffix="_shexp")
            x = x + _routed_mlp(g, normed, block, shape, activation)
        else:
            x = x + gated_mlp(g, normed, block, activation)
    return output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)


def _blocks_that_run(shape: HParams, weights: Weights) -> int:
    """The last may only guess later tokens, and the next token does not depend on those."""
    count, guessing = shape.block_count, int(shape.number("nextn_predict_layers", 0))
    if not 0 <= guessing < count:
        raise ModelFileError(f"The model's nextn_predict_layers is {guessing}, and it has {count} blocks.")
    skipped = {("blk", str(index)) for index in range(count - guessing, count)}
    weights.folded.update(name for name in weights.tensors if tuple(name.split(".")[:2]) in skipped)
    return count - guessing


def _routed_mlp(g: Builder, x: Value, block: Weights, shape: HParams, activation: str) -> Value:
    names, bias = expert_weights(block), block.prefix + _ROUTER_BIAS
    if bias in block.tensors:
        names["bias"] = bias
    gating = shape.number("expert_gating_func", 0) or (SIGMOID if "bias" in names else SOFTMAX)
    if gating not in (SOFTMAX, SIGMOID):
        raise ModelFileError(f"The model's expert_gating_func is {gating:g}. This variant is not supported.")
    groups, kept = (int(shape.number(f"expert_group_{key}", 0)) for key in ("count", "used_count"))
    mixed = g.experts(
        x,
        names,
        activation=activation,
        used=shape.count("expert_used_count"),
        scoring="sigmoid" if gating == SIGMOID else "softmax",
        normalize=shape.flag("expert_weights_norm", False),
        # V2 judges a group by its best expert, and V3 by its best two.
        groups=(groups, kept, 2 if gating == SIGMOID else 1) if groups > 1 else None,
    )
    return g.scale(mixed, shape.number("expert_weights_scale", 0) or 1.0)
