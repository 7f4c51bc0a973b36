"""GPT-NeoX (Pythia, Dolly): attention and MLP read the same residual; RoPE rotates part of each head."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import groups_to_qkv
from nspeed.ir import Builder, Value

ARCHITECTURE = "gptneox"


def mapping(config: Config) -> TensorMap:
    config = config.without("num_key_value_heads")
    sizes = decoder.read_sizes(config, vocab=50432, length=2048, width=6144, inner=24576, layers=44, heads=64)
    config.require("head_dim", sizes.width // sizes.heads)
    eps, activation = config.number("layer_norm_eps", 1e-5), config.activation("hidden_act", "gelu")
    bias = config.flag("attention_bias", True)
    tensor_map = decoder.gpt_map(ARCHITECTURE, sizes, base_prefix="gpt_neox.", eps=eps, activation=activation)
    tensor_map.set_keys({"use_parallel_residual": config.flag("use_parallel_residual", True)})
    settings = rope.read_settings(config, base_key="rotary_emb_base", partial_key="rotary_pct", partial=0.25)
    rope.map_rope(tensor_map, settings, sizes.head_dim, sizes.length)
    embeddings.map_embedding(tensor_map, config, sizes, "embed_in", "embed_out", "lm_head", tied=False)
    order = groups_to_qkv(sizes.heads, sizes.head_dim)
    for block in tensor_map.blocks("layers", sizes.layers):
        norms.map_block_norms(block, sizes, bias=True)
        attention.map_fused_qkv(block, sizes, "attention.query_key_value", bias=bias, arrange=order)
        attention.map_output(block, sizes, "attention.dense", bias=bias)
        mlp.map_plain(block, sizes, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h", bias=True)
    tensor_map.norm("output_norm", "final_layer_norm", sizes.width, bias=True)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "gelu_tanh")
    parallel = hparams.flag("use_parallel_residual", True)
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block in weights.blocks(hparams.block_count):
        qkv = attention.project_qkv(g, norms.layer_norm(g, x, block["attn_norm"], hparams), block, hparams)
        attended = x + attention.attend(g, rope.apply(g, qkv, angles, hparams, interleaved=False), block, hparams)
        normed = norms.layer_norm(g, x if parallel else attended, block["ffn_norm"], hparams)
        x = attended + mlp.plain(g, normed, block, activation)
    return embeddings.lm_head(g, norms.layer_norm(g, x, weights["output_norm"], hparams), weights)
