"""Phi-1, 1.5 and 2: parallel attention and MLP behind one layer norm, partial RoPE, and a bias on every layer."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "phi2"
ALIASES = ("phi-msft", "mixformer-sequential")


def mapping(config: Config) -> TensorMap:
    if config.has("n_embd"):
        return _first_release(config)
    sizes = decoder.read_sizes(config, vocab=51200, length=2048, width=2048, inner=8192, layers=24, heads=32)
    eps, activation = config.number("layer_norm_eps", 1e-5), config.activation("hidden_act", "gelu_new")
    tensor_map = decoder.gpt_map(ARCHITECTURE, sizes, base_prefix="model.", eps=eps, activation=activation)
    rope.map_rope(tensor_map, rope.read_settings(config, partial=0.5), sizes.head_dim, sizes.length)
    embeddings.map_biased_head(tensor_map, config, sizes, "embed_tokens", "lm_head")
    for block in tensor_map.blocks("layers", sizes.layers):
        block.norm("attn_norm", "input_layernorm", sizes.width, bias=True)
        attention.map_qkv(block, sizes, bias=True)
        if config.flag("qk_layernorm", False):
            block.norm("attn_q_norm", "self_attn.q_layernorm", sizes.head_dim, bias=True)
            block.norm("attn_k_norm", "self_attn.k_layernorm", sizes.head_dim, bias=True)
        attention.map_output(block, sizes, "self_attn.dense", bias=True)
        mlp.map_plain(block, sizes, "mlp.fc1", "mlp.fc2", bias=True)
    tensor_map.norm("output_norm", "final_layernorm", sizes.width, bias=True)
    return tensor_map


def _first_release(config: Config) -> TensorMap:
    """Before transformers had Phi, Q, K and V were one matrix. At the very first, all layers were in one list."""
    config = config.with_old_names(**decoder.GPT_NAMES, n_head_kv="num_key_value_heads")
    sizes = decoder.read_sizes(config, vocab=50304, length=2048, layers=20, heads=16)
    eps, activation = config.number("layer_norm_epsilon", 1e-5), config.activation("activation_function", "gelu_new")
    tensor_map = decoder.gpt_map(ARCHITECTURE, sizes, base_prefix="transformer.", eps=eps, activation=activation)
    rotary_dims = min(config.count("rotary_dim", 32), sizes.head_dim)
    rope.map_rope(tensor_map, rope.fixed_settings(config, rotary_dims, sizes.head_dim), sizes.head_dim, sizes.length)
    if config.text("model_type") == "mixformer-sequential":
        embedding, blocks, head = "layers.0", tensor_map.blocks("layers", sizes.layers, 1), f"layers.{sizes.layers + 1}"
    else:
        embedding, blocks, head = "embd", tensor_map.blocks("h", sizes.layers), "lm_head"
    embeddings.map_biased_head(tensor_map, config, sizes, f"{embedding}.wte", f"{head}.linear")
    for block in blocks:
        block.norm("attn_norm", "ln", sizes.width, bias=True)
        attention.map_fused_qkv(block, sizes, "mixer.Wqkv", bias=True)
        attention.map_output(block, sizes, "mixer.out_proj", bias=True)
        mlp.map_plain(block, sizes, "mlp.fc1", "mlp.fc2", bias=True)
    tensor_map.norm("output_norm", f"{head}.ln", sizes.width, bias=True)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "gelu_tanh")
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block in weights.blocks(hparams.block_count):
        normed = norms.layer_norm(g, x, block["attn_norm"], hparams)
        qkv = attention.project_qkv(g, normed, block, hparams)
        if "attn_q_norm" in block:
            qkv = attention.qk_layer_norm(g, qkv, block, hparams)
        x = x + attention.attend(g, rope.apply(g, qkv, angles, hparams, interleaved=False), block, hparams)
        x = x + mlp.plain(g, normed, block, activation)
    return embeddings.lm_head(g, norms.layer_norm(g, x, weights["output_norm"], hparams), weights)
