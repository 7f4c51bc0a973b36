"""Qwen3.5 with Qwen3-Next's experts in every layer."""

from nspeed.convert.config import Config
from nspeed.convert.layers import decoder, gated_delta
from nspeed.convert.models import qwen3_5_text, qwen3_next
from nspeed.convert.tensor_map import TensorMap

ARCHITECTURE = "qwen35moe"
build = qwen3_5_text.build


def mapping(config: Config) -> TensorMap:
    config = config.with_defaults(num_experts=256, num_experts_per_tok=8)
    sizes = decoder.read_sizes(config, **qwen3_5_text.SIZES, width=2048, layers=40, kv_heads=2)
    tensor_map = qwen3_5_text.text_map(ARCHITECTURE, config, sizes)
    map_experts = qwen3_next.experts_mapper(tensor_map, config, sizes.width)
    for block in qwen3_next.hybrid_blocks(tensor_map, config, sizes, gated_delta.map_separate):
        map_experts(block)
    return tensor_map
