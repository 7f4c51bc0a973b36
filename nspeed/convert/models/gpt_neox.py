"""GPT-NeoX (Pythia, Dolly): attention and MLP read the same residual; rope turns part of each head."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import attend, embed_tokens, layer_norm, mlp, output_head, project_qkv, rotate
from nspeed.convert.layers.parts import gpt_layout, mlp_layers, norm_layers, read_sizes
from nspeed.convert.layers.rope import map_rope, rope_angles, rope_settings
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import heads_to_qkv
from nspeed.ir import Builder, Value

ARCHITECTURE = "gptneox"


def mapping(config: Config) -> TensorMap:
    config = config.without("num_key_value_heads")
    sizes = read_sizes(config, vocab=50432, length=2048, width=6144, inner=24576, layers=44, heads=64)
    config.require("head_dim", sizes.width // sizes.heads)
    eps, activation = config.number("layer_norm_eps", 1e-5), config.activation("hidden_act", "gelu")
    bias, tied = config.flag("attention_bias", True), config.flag("tie_word_embeddings", False)
    layout = gpt_layout(ARCHITECTURE, sizes, base_prefix="gpt_neox.", eps=eps, activation=activation)
    layout.set_keys({"use_parallel_residual": config.flag("use_parallel_residual", True)})
    rope = rope_settings(config, base_key="rotary_emb_base", share_key="rotary_pct", share=0.25)
    map_rope(layout, rope, sizes.head_dim, sizes.length)
    layout.vocabulary("embed_in", ("embed_out", "lm_head"), sizes.vocab, sizes.width, tied=tied)
    order = heads_to_qkv(sizes.heads, sizes.head_dim)
    for block in layout.blocks("layers", sizes.layers):
        norm_layers(block, sizes, bias=True)
        block.linear("attn_qkv", "attention.query_key_value", sizes.width, sizes.qkv_width, bias=bias, arrange=order)
        block.linear("attn_output", "attention.dense", sizes.width, sizes.width, bias=bias)
        mlp_layers(block, sizes, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h", bias=True)
    layout.norm("output_norm", "final_layer_norm", sizes.width, bias=True)
    return layout


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "gelu_tanh")
    parallel = shape.flag("use_parallel_residual", True)
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block in weights.blocks(shape.block_count):
        qkv = project_qkv(g, layer_norm(g, x, block["attn_norm"], shape), block, shape)
        attended = x + attend(g, rotate(g, qkv, angles, shape, interleaved=False), block, shape)
        x = attended + mlp(g, layer_norm(g, x if parallel else attended, block["ffn_norm"], shape), block, activation)
    return output_head(g, layer_norm(g, x, weights["output_norm"], shape), weights)
