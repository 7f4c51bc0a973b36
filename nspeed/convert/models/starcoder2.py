"""StarCoder2: rope and a sliding window, with layer norms, biases and a plain MLP."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import attend, embed_tokens, layer_norm, mlp, output_head, project_qkv, rotate
from nspeed.convert.layers.parts import attention_layers, gpt_layout, mlp_layers, norm_layers, read_sizes
from nspeed.convert.layers.rope import map_rope, rope_angles, whole_head_rope
from nspeed.convert.layers.sliding_window import map_one_window, windowed_blocks
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "starcoder2"


def mapping(config: Config) -> TensorMap:
    sizes = read_sizes(config, vocab=49152, length=4096, width=3072, inner=12288, layers=30, heads=24, kv_heads=2)
    eps, activation = config.number("norm_epsilon", 1e-5), config.activation("hidden_act", "gelu_pytorch_tanh")
    bias, tied = config.flag("use_bias", True), config.flag("tie_word_embeddings", True)
    layout = gpt_layout(ARCHITECTURE, sizes, base_prefix="model.", eps=eps, activation=activation)
    map_rope(layout, whole_head_rope(config), sizes.head_dim, sizes.length)
    layout.vocabulary("embed_tokens", ("lm_head",), sizes.vocab, sizes.width, tied=tied)
    for block in layout.blocks("layers", sizes.layers):
        norm_layers(block, sizes, bias=True)
        attention_layers(block, sizes, qkv_bias=bias, output_bias=bias)
        mlp_layers(block, sizes, "mlp.c_fc", "mlp.c_proj", bias=bias)
    layout.norm("output_norm", "norm", sizes.width, bias=True)
    map_one_window(layout, config)
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "gelu_tanh")
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block, window in windowed_blocks(shape, weights):
        qkv = project_qkv(g, layer_norm(g, x, block["attn_norm"], shape), block, shape)
        x = x + attend(g, rotate(g, qkv, angles, shape, interleaved=False), block, shape, window=window)
        x = x + mlp(g, layer_norm(g, x, block["ffn_norm"], shape), block, activation)
    return output_head(g, layer_norm(g, x, weights["output_norm"], shape), weights)
