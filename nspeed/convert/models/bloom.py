"""BLOOM (BLOOMZ): ALiBi in place of positions, and a norm on the embedding."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.convert.tensors import groups_to_qkv
from nspeed.ir import Builder, Value

ARCHITECTURE = "bloom"


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(n_embed="hidden_size", seq_length="max_position_embeddings")
    config = config.with_old_names(n_layer="num_hidden_layers", n_head="num_attention_heads")
    sizes = decoder.read_gpt_sizes(config, vocab=250880, length=2048, width=64, layers=2, heads=8)
    if config.flag("slow_but_exact", False) and config.count("pretraining_tp", 1) > 1:
        config.refuse("slow_but_exact", "transformers then leaves out two biases of each block")
    eps = config.number("layer_norm_epsilon", 1e-5)
    tensor_map = decoder.gpt_map(ARCHITECTURE, sizes, base_prefix="transformer.", eps=eps, activation="gelu_tanh")
    tensor_map.set_keys({"nspeed.residual_from_norm": config.flag("apply_residual_connection_post_layernorm", False)})
    embeddings.map_embedding(tensor_map, config, sizes, "word_embeddings", tied=True)
    tensor_map.norm("token_embd_norm", "word_embeddings_layernorm", sizes.width, bias=True)
    for block in tensor_map.blocks("h", sizes.layers):
        norms.map_block_norms(block, sizes, bias=True)
        map_matrices(block, sizes, bias=True)
    tensor_map.norm("output_norm", "ln_f", sizes.width, bias=True)
    return tensor_map


def map_matrices(block: Layers, sizes: decoder.Sizes, *, bias: bool) -> None:
    order = groups_to_qkv(sizes.kv_heads, sizes.head_dim)
    attention.map_fused_qkv(block, sizes, "self_attention.query_key_value", bias=bias, arrange=order)
    attention.map_output(block, sizes, "self_attention.dense", bias=bias)
    mlp.map_plain(block, sizes, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h", bias=bias)


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "gelu_tanh")
    from_norm = hparams.flag("nspeed.residual_from_norm", False)
    slopes = attention.alibi_slopes(hparams.heads)
    x = norms.layer_norm(g, embeddings.embed_tokens(g, weights), weights["token_embd_norm"], hparams)
    for block in weights.blocks(hparams.block_count):
        normed = norms.layer_norm(g, x, block["attn_norm"], hparams)
        qkv = attention.project_qkv(g, normed, block, hparams)
        x = (normed if from_norm else x) + attention.attend(g, qkv, block, hparams, alibi=slopes)
        normed = norms.layer_norm(g, x, block["ffn_norm"], hparams)
        x = (normed if from_norm else x) + mlp.plain(g, normed, block, activation)
    return embeddings.lm_head(g, norms.layer_norm(g, x, weights["output_norm"], hparams), weights)
