"""GLM-4.7-Flash: DeepSeek V3 at other sizes, with a list that says which blocks have experts."""

from nspeed.convert.config import Config
from nspeed.convert.layers import decoder, moe, rope
from nspeed.convert.models import deepseek_v2, glm4_moe
from nspeed.convert.tensor_map import TensorMap

ARCHITECTURE = deepseek_v2.ARCHITECTURE
_SIZES = {"vocab": 154880, "length": 202752, "width": 2048, "inner": 10240, "layers": 47, "heads": 20, "head_dim": 64}
_DEFAULTS = {
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "routed_scaling_factor": 1.8,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
}


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(num_local_experts="n_routed_experts", head_dim="qk_rope_head_dim")
    config = config.with_defaults(**glm4_moe.DEFAULTS, **_DEFAULTS).without("mlp_bias")
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    config.require("rope_interleave", True)
    rope.read_settings(config).require("partial_rotary_factor", 1.0)
    sizes = decoder.read_sizes(config, **_SIZES)
    dense = [0]
    if config.has("mlp_layer_types"):
        kinds = config.choices("mlp_layer_types", sizes.layers, ("dense", "sparse"))
        dense = [index for index, kind in enumerate(kinds) if kind == "dense"]
    return deepseek_v2.mla_map(config, sizes, moe.SIGMOID, dense, grouped=True)
