"""Phi-1, 1.5 and 2: attention and MLP read one layer norm, rope turns part of each head, and everything has a bias."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import (
    attend,
    embed_tokens,
    layer_norm,
    layer_norm_heads,
    mlp,
    output_head,
    project_qkv,
    rotate,
)
from nspeed.convert.layers.parts import GPT_NAMES, biased_vocabulary, gpt_layout, mlp_layers, qkv_layers, read_sizes
from nspeed.convert.layers.rope import fixed_rope, map_rope, rope_angles, rope_settings
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "phi2"
ALIASES = ("phi-msft", "mixformer-sequential")


def mapping(config: Config) -> TensorMap:
    if config.has("n_embd"):
        return _first_release(config)
    sizes = read_sizes(config, vocab=51200, length=2048, width=2048, inner=8192, layers=24, heads=32)
    eps, activation = config.number("layer_norm_eps", 1e-5), config.activation("hidden_act", "gelu_new")
    layout = gpt_layout(ARCHITECTURE, sizes, base_prefix="model.", eps=eps, activation=activation)
    map_rope(layout, rope_settings(config, share=0.5), sizes.head_dim, sizes.length)
    biased_vocabulary(layout, config, sizes, "embed_tokens", "lm_head")
    for block in layout.blocks("layers", sizes.layers):
        block.norm("attn_norm", "input_layernorm", sizes.width, bias=True)
        qkv_layers(block, sizes, bias=True)
        if config.flag("qk_layernorm", False):
            block.norm("attn_q_norm", "self_attn.q_layernorm", sizes.head_dim, bias=True)
            block.norm("attn_k_norm", "self_attn.k_layernorm", sizes.head_dim, bias=True)
        block.linear("attn_output", "self_attn.dense", sizes.q_width, sizes.width, bias=True)
        mlp_layers(block, sizes, "mlp.fc1", "mlp.fc2", bias=True)
    layout.norm("output_norm", "final_layernorm", sizes.width, bias=True)
    return layout


def _first_release(config: Config) -> TensorMap:
    """Before transformers had Phi, Q, K and V were one matrix. At the very first, all layers were in one list."""
    config = config.with_old_names(**GPT_NAMES, n_head_kv="num_key_value_heads")
    sizes = read_sizes(config, vocab=50304, length=2048, layers=20, heads=16)
    eps, activation = config.number("layer_norm_epsilon", 1e-5), config.activation("activation_function", "gelu_new")
    layout = gpt_layout(ARCHITECTURE, sizes, base_prefix="transformer.", eps=eps, activation=activation)
    turned = min(config.count("rotary_dim", 32), sizes.head_dim)
    map_rope(layout, fixed_rope(config, turned, sizes.head_dim), sizes.head_dim, sizes.length)
    if config.text("model_type") == "mixformer-sequential":
        embedding, blocks, head = "layers.0", layout.blocks("layers", sizes.layers, 1), f"layers.{sizes.layers + 1}"
    else:
        embedding, blocks, head = "embd", layout.blocks("h", sizes.layers), "lm_head"
    biased_vocabulary(layout, config, sizes, f"{embedding}.wte", f"{head}.linear")
    for block in blocks:
        block.norm("attn_norm", "ln", sizes.width, bias=True)
        block.linear("attn_qkv", "mixer.Wqkv", sizes.width, sizes.qkv_width, bias=True)
        block.linear("attn_output", "mixer.out_proj", sizes.q_width, sizes.width, bias=True)
        mlp_layers(block, sizes, "mlp.fc1", "mlp.fc2", bias=True)
    layout.norm("output_norm", f"{head}.ln", sizes.width, bias=True)
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "gelu_tanh")
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block in weights.blocks(shape.block_count):
        normed = layer_norm(g, x, block["attn_norm"], shape)
        qkv = project_qkv(g, normed, block, shape)
        if "attn_q_norm" in block:
            qkv = layer_norm_heads(g, qkv, block, shape)
        x = x + attend(g, rotate(g, qkv, angles, shape, interleaved=False), block, shape)
        x = x + mlp(g, normed, block, activation)
    return output_head(g, layer_norm(g, x, weights["output_norm"], shape), weights)
