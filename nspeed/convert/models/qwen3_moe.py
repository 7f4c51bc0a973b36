"""Qwen3 MoE: Qwen3 with many small experts."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, mlp, moe, sliding_window
from nspeed.convert.models import qwen2_moe, qwen3
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "qwen3moe"


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(num_local_experts="num_experts")
    config = config.with_defaults(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
    sizes = decoder.read_sizes(config, **qwen2_moe.SIZES, inner=6144, heads=32, kv_heads=4)
    bias = config.flag("attention_bias", False)
    tensor_map = decoder.llama_map(ARCHITECTURE, config, sizes)
    for block, _ in qwen2_moe.sparse_blocks(tensor_map, config, sizes):
        attention.map_projections(block, sizes, qkv_bias=bias, output_bias=bias)
        attention.map_qk_norms(block, sizes)
    if config.flag("use_sliding_window", False):
        sliding_window.set_uniform_keys(tensor_map, config.with_defaults(sliding_window=4096))
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    routed = moe.routed(hparams, normalize=hparams.flag("expert_weights_norm", True))

    def feed_forward(g: Builder, x: Value, block: Weights, activation: str) -> Value:
        return (routed if "ffn_gate_inp" in block else mlp.gated)(g, x, block, activation)

    return qwen3.build(g, hparams, weights, feed_forward)
