"""DeepSeek V2 (V2-Lite, V2.5, Coder V2): MLA, shared experts, and routed ones chosen by groups."""

from collections.abc import Iterable, Iterator, Sequence

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights, full_key
from nspeed.convert.layers import decoder, mla, mlp, moe, mtp, norms, rope
from nspeed.convert.models import llama
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "deepseek2"
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_MAGNITUDE = "nspeed.rope.magnitude"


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
    sizes = decoder.read_sizes(config, **llama.SIZES | {"vocab": 102400})
    return mla_map(config, sizes, moe.SOFTMAX, dense_blocks(config, sizes), grouped=method != "greedy")


def dense_blocks(config: Config, sizes: decoder.Sizes) -> range:
    return range(min(int(config.number("first_k_dense_replace", 0)), sizes.layers))


def mla_map(config: Config, sizes: decoder.Sizes, gating: int, dense: Sequence[int], *, grouped: bool) -> TensorMap:
    config = config.with_defaults(
        q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128
    )
    config.require("moe_layer_freq", 1)
    config.require("num_key_value_heads", sizes.heads)
    dims = map(config.count, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    mla_sizes = mla.MlaSizes(sizes.width, sizes.heads, config.count("q_lora_rank", 0), *dims)
    tensor_map = decoder.llama_map(ARCHITECTURE, config, sizes)
    mla.set_keys(tensor_map, mla_sizes)
    _map_rope(tensor_map, rope.whole_head_settings(config), mla_sizes.rope_dim, sizes.length)
    for block in expert_blocks(tensor_map, config, sizes, gating, dense, grouped=grouped):
        norms.map_block_norms(block, sizes)
        mla.map_projections(block, mla_sizes, bias=config.flag("attention_bias", False))
    return tensor_map


def expert_blocks(
    tensor_map: TensorMap, config: Config, sizes: decoder.Sizes, gating: int, dense: Sequence[int], *, grouped: bool
) -> Iterator[Layers]:
    """Declare each block with its shared and routed experts, or with one MLP if its number is in `dense`."""
    count, inner, shared = map(config.count, ("n_routed_experts", "moe_intermediate_size", "n_shared_experts"))
    experts = moe.set_keys(tensor_map, config, count, config.count("num_experts_per_tok", 6), sizes.width, inner)
    bias = config.flag("mlp_bias", False)
    tensor_map.set_keys(
        {
            "leading_dense_block_count": sum(index == number for index, number in enumerate(dense)),
            "expert_feed_forward_length": inner,
            "expert_shared_count": shared,
            "expert_gating_func": gating,
            "expert_weights_norm": config.flag("norm_topk_prob", False),
            "expert_weights_scale": config.positive("routed_scaling_factor", 1.0),
        }
    )
    if grouped and config.count("topk_group") != config.count("n_group"):
        tensor_map.set_keys(
            {"expert_group_count": config.count("n_group"), "expert_group_used_count": config.count("topk_group")}
        )
    blocks = list(tensor_map.blocks("layers", sizes.layers))
    if gating == moe.SIGMOID:  # MTP came with V3, as this routing did.
        blocks += mtp.map_after_layers(tensor_map, config, sizes)
    for index, block in enumerate(blocks):
        yield block
        if index in dense:
            mlp.map_gated(block, sizes, bias=bias)
            continue
        moe.map_router(block, experts, "mlp.gate")
        if gating == moe.SIGMOID:
            block[moe.ROUTER_BIAS] = block.source("mlp.gate.e_score_correction_bias", (count,))
        moe.map_experts(block, experts)
        moe.map_shared_expert(block, "mlp.shared_experts", sizes.width, shared * inner, bias=bias)


def _map_rope(tensor_map: TensorMap, settings: Config, dims: int, length: int) -> None:
    rope.map_rope(tensor_map, settings, dims, length)
    hparams, mscale_all_dim = HParams(tensor_map.metadata), settings.number("mscale_all_dim", 0)
    if not mscale_all_dim or settings.text("rope_type", "default") == "default":
        return
    if not hparams.has("rope.scaling.factor"):
        settings.refuse("mscale_all_dim", "it goes with yarn and linear scaling only")
    tensor_map.set_keys({_LOG_MULTIPLIER: 0.1 * mscale_all_dim, _MAGNITUDE: rope.rope_magnitude(hparams)})
    # Given the multiplier, llama.cpp takes YaRN's magnitude out of the angles by itself.
    tensor_map.metadata.pop(full_key(ARCHITECTURE, "rope.scaling.attn_factor"), None)


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    magnitude, mscale = None, 1.0
    # YaRN's magnitude goes to the whole score, not just to RoPE's part.
    if mscale_all_dim := 10 * hparams.number(_LOG_MULTIPLIER, 0):
        extra = hparams.number("rope.scaling.attn_factor", 1.0)
        magnitude = hparams.number(_MAGNITUDE, extra)
        mscale = (extra * rope.yarn_magnitude(rope.scaling_factor(hparams), mscale_all_dim)) ** 2

    def through(x: Value, blocks: Iterable[Weights]) -> Value:
        angles = rope.rope_angles(g, hparams, weights, magnitude=magnitude)
        for block in blocks:
            x = x + mla.attend(g, norms.rms_norm(g, x, block["attn_norm"], hparams), angles, block, hparams, mscale)
            x = add_mlps(g, x, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, hparams)
        return x

    return mtp.decoder_logits(g, hparams, weights, through)


def add_mlps(g: Builder, x: Value, normed: Value, block: Weights, hparams: HParams) -> Value:
    """Add the block's shared and routed experts to the residual stream, or its one MLP."""
    activation = hparams.text("nspeed.activation", "silu")
    hparams.skip("leading_dense_block_count", "expert_shared_count")
    if "ffn_gate_inp" not in block:
        return x + mlp.gated(g, normed, block, activation)
    x = x + mlp.gated(g, normed, block, activation, suffix="_shexp")
    return x + moe.routed_by_keys(hparams, normalize=False)(g, normed, block, activation)
