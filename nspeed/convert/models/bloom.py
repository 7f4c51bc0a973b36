"""BLOOM (BLOOMZ): ALiBi in place of positions, and a norm on the embedding."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import alibi_slopes, attend, embed_tokens, layer_norm, mlp, output_head, project_qkv
from nspeed.convert.layers.parts import Sizes, gpt_layout, mlp_layers, norm_layers, read_gpt_sizes
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.convert.tensors import groups_to_qkv
from nspeed.ir import Builder, Value

ARCHITECTURE = "bloom"


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(n_embed="hidden_size", seq_length="max_position_embeddings")
    config = config.with_old_names(n_layer="num_hidden_layers", n_head="num_attention_heads")
    sizes = read_gpt_sizes(config, vocab=250880, length=2048, width=64, layers=2, heads=8)
    if config.flag("slow_but_exact", False) and config.count("pretraining_tp", 1) > 1:
        config.refuse("slow_but_exact", "transformers then leaves out two biases of each block")
    eps, tied = config.number("layer_norm_epsilon", 1e-5), config.flag("tie_word_embeddings", True)
    layout = gpt_layout(ARCHITECTURE, sizes, base_prefix="transformer.", eps=eps, activation="gelu_tanh")
    layout.set_keys({"nspeed.residual_from_norm": config.flag("apply_residual_connection_post_layernorm", False)})
    layout.vocabulary("word_embeddings", ("lm_head",), sizes.vocab, sizes.width, tied=tied)
    layout.norm("token_embd_norm", "word_embeddings_layernorm", sizes.width, bias=True)
    for block in layout.blocks("h", sizes.layers):
        norm_layers(block, sizes, bias=True)
        block_matrices(block, sizes, bias=True)
    layout.norm("output_norm", "ln_f", sizes.width, bias=True)
    return layout


def block_matrices(block: Layers, sizes: Sizes, *, bias: bool) -> None:
    order = groups_to_qkv(sizes.kv_heads, sizes.head_dim)
    block.linear("attn_qkv", "self_attention.query_key_value", sizes.width, sizes.qkv_width, bias=bias, arrange=order)
    block.linear("attn_output", "self_attention.dense", sizes.q_width, sizes.width, bias=bias)
    mlp_layers(block, sizes, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h", bias=bias)


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    activation, from_norm = shape.text("nspeed.activation", "gelu_tanh"), shape.flag("nspeed.residual_from_norm", False)
    slopes = alibi_slopes(shape.heads)
    x = layer_norm(g, embed_tokens(g, weights), weights["token_embd_norm"], shape)
    for block in weights.blocks(shape.block_count):
        normed = layer_norm(g, x, block["attn_norm"], shape)
        x = (normed if from_norm else x) + attend(g, project_qkv(g, normed, block, shape), block, shape, alibi=slopes)
        normed = layer_norm(g, x, block["ffn_norm"], shape)
        x = (normed if from_norm else x) + mlp(g, normed, block, activation)
    return output_head(g, layer_norm(g, x, weights["output_norm"], shape), weights)
