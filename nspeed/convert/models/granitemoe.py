"""Granite MoE: a Granite whose MLPs are mixtures of experts."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, mlp, moe, norms, rope
from nspeed.convert.models import granite, llama
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "granitemoe"
_FUSED = (
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
    ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
)


def mapping(config: Config) -> TensorMap:
    sizes = decoder.read_sizes(config, **llama.SIZES)
    tensor_map = decoder.llama_map(ARCHITECTURE, config, sizes)
    rope.map_rope(tensor_map, rope.whole_head_settings(config), sizes.head_dim, sizes.length)
    granite.map_multipliers(tensor_map, config)
    bias = config.flag("attention_bias", False)
    for block in tensor_map.blocks("layers", sizes.layers):
        norms.map_block_norms(block, sizes)
        attention.map_projections(block, sizes, qkv_bias=bias, output_bias=bias, interleave=True)
        map_experts(tensor_map, block, config, sizes)
    return tensor_map


def map_experts(tensor_map: TensorMap, block: Layers, config: Config, sizes: decoder.Sizes) -> None:
    count, used = config.count("num_local_experts", 8), config.count("num_experts_per_tok", 2)
    experts = moe.set_keys(tensor_map, config, count, used, sizes.width, sizes.inner)
    moe.map_router(block, experts, "block_sparse_moe.router.layer", "block_sparse_moe.router")
    moe.map_experts(block, experts, separate=(), fused=_FUSED)


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    def feed_forward(g: Builder, x: Value, block: Weights, activation: str) -> Value:
        """Granite 4 has a shared expert too, or only that."""
        if "ffn_gate_inp" not in block:
            hparams.skip("expert_used_count")
            return mlp.gated(g, x, block, activation)
        mixed = moe.routed(hparams, normalize=True)(g, x, block, activation)
        return mixed + mlp.gated(g, x, block, activation, "_shexp") if "ffn_up_shexp" in block else mixed

    return granite.build(g, hparams, weights, feed_forward)
