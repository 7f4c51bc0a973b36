"""Mixtral: a Mistral in which each token goes through two of eight MLPs."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import attend, embed_tokens, output_head, project_qkv, rms_norm, rotate
from nspeed.convert.layers.moe import expert_layers, map_experts, routed_mlp, router_layer
from nspeed.convert.layers.parts import attention_layers, llama_layout, norm_layers, read_sizes
from nspeed.convert.layers.rope import map_rope, rope_angles, whole_head_rope
from nspeed.convert.layers.sliding_window import map_one_window, windowed_blocks
from nspeed.convert.models import llama
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import halves_to_pairs
from nspeed.ir import Builder, Value

ARCHITECTURE = llama.ARCHITECTURE
_EXPERT = "block_sparse_moe.experts.{}"


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(num_experts="num_local_experts").with_defaults(rms_norm_eps=1e-5)
    sizes = read_sizes(config, vocab=32000, length=131072, width=4096, inner=14336, layers=32, heads=32, kv_heads=8)
    layout = llama_layout(ARCHITECTURE, config, sizes)
    map_rope(layout, whole_head_rope(config, base=1e6), sizes.head_dim, sizes.length)
    count, used = config.count("num_local_experts", 8), config.count("num_experts_per_tok", 2)
    experts = map_experts(layout, config, count, used, sizes.width, sizes.inner)
    for block in layout.blocks("layers", sizes.layers):
        norm_layers(block, sizes)
        attention_layers(block, sizes, qkv_bias=False, output_bias=False, arrange=halves_to_pairs(sizes.head_dim))
        router_layer(block, experts, "block_sparse_moe.gate", "mlp.gate")
        expert_layers(block, experts, separate=(f"{_EXPERT}.w1", f"{_EXPERT}.w3", f"{_EXPERT}.w2"))
    map_one_window(layout, config)
    return layout


def claims(shape: HParams) -> bool:
    return shape.number("expert_count", 0) > 0


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block, window in windowed_blocks(shape, weights):
        qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
        x = x + attend(g, rotate(g, qkv, angles, shape, interleaved=True), block, shape, window=window)
        x = x + routed_mlp(g, rms_norm(g, x, block["ffn_norm"], shape), block, shape, normalize=True)
    return output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)
