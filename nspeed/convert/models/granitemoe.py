"""Granite MoE: a Granite whose MLPs are mixtures of experts."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.moe import expert_layers, map_experts, routed_mlp, router_layer
from nspeed.convert.layers.parts import attention_layers, llama_layout, norm_layers, read_sizes
from nspeed.convert.layers.rope import map_rope, whole_head_rope
from nspeed.convert.models import granite, llama
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import halves_to_pairs
from nspeed.ir import Builder, Value

ARCHITECTURE = "granitemoe"
_JOINT = (
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
    ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
)


def mapping(config: Config) -> TensorMap:
    sizes = read_sizes(config, **llama.SIZES)
    layout = llama_layout(ARCHITECTURE, config, sizes)
    map_rope(layout, whole_head_rope(config), sizes.head_dim, sizes.length)
    granite.map_multipliers(layout, config)
    count, used = config.count("num_local_experts", 8), config.count("num_experts_per_tok", 2)
    experts = map_experts(layout, config, count, used, sizes.width, sizes.inner)
    bias = config.flag("attention_bias", False)
    for block in layout.blocks("layers", sizes.layers):
        norm_layers(block, sizes)
        attention_layers(block, sizes, qkv_bias=bias, output_bias=bias, arrange=halves_to_pairs(sizes.head_dim))
        router_layer(block, experts, "block_sparse_moe.router.layer", "block_sparse_moe.router")
        expert_layers(block, experts, separate=None, joint=_JOINT)
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    return granite.scaled_decoder(g, shape, weights, lambda x, block: routed_mlp(g, x, block, shape, normalize=True))
