"""GPT-J: attention and MLP read one layer norm, and rope turns neighbouring values at the start of each head."""

from collections.abc import Callable

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import attend, embed_tokens, layer_norm, mlp, output_head, project_qkv, rotate
from nspeed.convert.layers.parts import (
    GPT_NAMES,
    Sizes,
    biased_vocabulary,
    gpt_layout,
    mlp_layers,
    qkv_layers,
    read_gpt_sizes,
)
from nspeed.convert.layers.rope import fixed_rope, map_rope, rope_angles
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "gptj"


def mapping(config: Config) -> TensorMap:
    return gptj_layout(config, lambda block, sizes: qkv_layers(block, sizes, bias=False, source="attn"))


def gptj_layout(config: Config, declare_qkv: Callable[[Layers, Sizes], None]) -> TensorMap:
    config = config.with_old_names(**GPT_NAMES).with_defaults(rotary_dim=64)
    sizes = read_gpt_sizes(config, "n_inner", vocab=50400, length=2048, width=4096, layers=28, heads=16)
    eps, activation = config.number("layer_norm_epsilon", 1e-5), config.activation("activation_function", "gelu_new")
    layout = gpt_layout(ARCHITECTURE, sizes, base_prefix="transformer.", eps=eps, activation=activation)
    map_rope(layout, fixed_rope(config, config.count("rotary_dim"), sizes.head_dim), sizes.head_dim, sizes.length)
    biased_vocabulary(layout, config, sizes, "wte", "lm_head")
    for block in layout.blocks("h", sizes.layers):
        block.norm("attn_norm", "ln_1", sizes.width, bias=True)
        declare_qkv(block, sizes)
        block.linear("attn_output", "attn.out_proj", sizes.q_width, sizes.width, bias=False)
        mlp_layers(block, sizes, "mlp.fc_in", "mlp.fc_out", bias=True)
    layout.norm("output_norm", "ln_f", sizes.width, bias=True)
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "gelu_tanh")
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block in weights.blocks(shape.block_count):
        normed = layer_norm(g, x, block["attn_norm"], shape)
        qkv = rotate(g, project_qkv(g, normed, block, shape), angles, shape, interleaved=True)
        x = x + attend(g, qkv, block, shape) + mlp(g, normed, block, activation)
    return output_head(g, layer_norm(g, x, weights["output_norm"], shape), weights)
