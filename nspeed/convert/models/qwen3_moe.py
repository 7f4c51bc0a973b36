"""Qwen3 MoE: Qwen3 with many small experts."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, mlp, moe, sliding_window
from nspeed.convert.models import qwen2_moe, qwen3
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "qwen3moe"


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(num_local_experts="num_experts")
    config = config.with_defaults(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
    sizes = decoder.read_sizes(config, **qwen2_moe.SIZES, inner=6144, heads=32, kv_heads=4)
    tensor_map = decoder.llama_map(ARCHITECTURE, config, sizes)
    map_blocks(tensor_map, config, sizes)
    if config.flag("use_sliding_window", False):
        sliding_window.set_uniform_keys(tensor_map, config.with_defaults(sliding_window=4096))
    return tensor_map


def map_blocks(tensor_map: TensorMap, config: Config, sizes: decoder.Sizes) -> list[Layers]:
    """Declare RoPE and the blocks, and return those that have experts."""
    bias, sparse = config.flag("attention_bias", False), []
    for block, is_sparse in qwen2_moe.sparse_blocks(tensor_map, config, sizes):
        attention.map_projections(block, sizes, qkv_bias=bias, output_bias=bias)
        attention.map_qk_norms(block, sizes)
        if is_sparse:
            sparse.append(block)
    return sparse


def experts_or_mlp(hparams: HParams) -> mlp.FeedForward:
    return moe.or_dense(moe.routed(hparams, normalize=hparams.flag("expert_weights_norm", True)))


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    return qwen3.build(g, hparams, weights, experts_or_mlp(hparams))
