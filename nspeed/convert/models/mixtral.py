"""Mixtral: a Mistral in which each token goes through two of eight MLPs."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, moe, norms, rope, sliding_window
from nspeed.convert.models import llama, mistral
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = llama.ARCHITECTURE
_EXPERT = "block_sparse_moe.experts.{}"


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(num_experts="num_local_experts").with_defaults(rms_norm_eps=1e-5)
    sizes = decoder.read_sizes(config, **mistral.SIZES)
    tensor_map = decoder.llama_map(ARCHITECTURE, config, sizes)
    rope.map_rope(tensor_map, rope.whole_head_settings(config, base=1e6), sizes.head_dim, sizes.length)
    count, used = config.count("num_local_experts", 8), config.count("num_experts_per_tok", 2)
    experts = moe.set_keys(tensor_map, config, count, used, sizes.width, sizes.inner)
    for block in tensor_map.blocks("layers", sizes.layers):
        norms.map_block_norms(block, sizes)
        attention.map_projections(block, sizes, qkv_bias=False, output_bias=False, interleave=True)
        moe.map_router(block, experts, "block_sparse_moe.gate", "mlp.gate")
        moe.map_experts(block, experts, separate=(f"{_EXPERT}.w1", f"{_EXPERT}.w3", f"{_EXPERT}.w2"))
    sliding_window.set_uniform_keys(tensor_map, config)
    return tensor_map


def claims(hparams: HParams) -> bool:
    return hparams.number("expert_count", 0) > 0


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    return llama.build(g, hparams, weights, moe.routed(hparams, normalize=True))
