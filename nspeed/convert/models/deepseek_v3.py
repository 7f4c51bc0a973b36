"""DeepSeek V3 (R1, V3.1): V2 with sigmoid routing, and a bias that changes only which experts are chosen."""

from nspeed.convert.config import Config
from nspeed.convert.layers import decoder, moe
from nspeed.convert.models import deepseek_v2
from nspeed.convert.tensor_map import TensorMap

ARCHITECTURE = deepseek_v2.ARCHITECTURE
_DEFAULTS = {
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(num_local_experts="n_routed_experts").with_defaults(**_DEFAULTS)
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    config.require("rope_interleave", True)
    sizes = decoder.read_sizes(config, vocab=129280, length=4096, width=7168, inner=18432, layers=61, heads=128)
    return deepseek_v2.mla_map(config, sizes, moe.SIGMOID, deepseek_v2.dense_blocks(config, sizes), grouped=True)
