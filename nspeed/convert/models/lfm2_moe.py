"""LFM2-MoE: LFM2 with experts after the first blocks, chosen by sigmoid scores and a bias."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import decoder, mlp, moe
from nspeed.convert.models import lfm2
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "lfm2moe"
_SEPARATE = tuple(f"feed_forward.experts.{{}}.{name}" for name in ("w1", "w3", "w2"))
_FUSED = (("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"),)


def mapping(config: Config) -> TensorMap:
    sizes = decoder.read_sizes(config, **lfm2.SIZES, width=2048, inner=7168)
    tensor_map, blocks = lfm2.hybrid_map(ARCHITECTURE, config, sizes)
    count, used = config.count("num_experts", 32), config.count("num_experts_per_tok", 4)
    experts = moe.set_keys(tensor_map, config, count, used, sizes.width, config.count("moe_intermediate_size", 1792))
    dense = min(int(config.number("num_dense_layers", 2)), sizes.layers)
    tensor_map.set_keys(
        {
            "leading_dense_block_count": dense,
            "expert_feed_forward_length": experts.inner,
            "expert_gating_func": moe.SIGMOID,
            "expert_weights_norm": config.flag("norm_topk_prob", True),
            "expert_weights_scale": config.positive("routed_scaling_factor", 1.0),
        }
    )
    for block in blocks[:dense]:
        mlp.map_gated(block, sizes, sources=lfm2.MLP)
    for block in blocks[dense:]:
        moe.map_router(block, experts, "feed_forward.gate")
        if config.flag("use_expert_bias", True):
            block[moe.ROUTER_BIAS] = block.source("feed_forward.expert_bias", (count,))
        moe.map_experts(block, experts, separate=_SEPARATE, fused=_FUSED)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    hparams.skip("leading_dense_block_count")
    return lfm2.build(g, hparams, weights, moe.or_dense(moe.routed_by_keys(hparams, normalize=True)))
