"""StableLM 3B and 2: a Llama with layer norms and partial RoPE. The 12B has a norm per head and a parallel MLP."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "stablelm"
ALIASES = ("stablelm_epoch",)
_SIZES = {"vocab": 50304, "length": 4096, "width": 2560, "inner": 6912, "layers": 32, "heads": 32, "kv_heads": 32}


def mapping(config: Config) -> TensorMap:
    if config.text("model_type") in ALIASES:  # transformers' own StableLM ignores these.
        config = config.with_old_names(norm_eps="layer_norm_eps", rope_pct="partial_rotary_factor")
        config.require("rotary_scaling_factor", 1.0)
    sizes = decoder.read_sizes(config, **_SIZES)
    eps, activation = config.number("layer_norm_eps", 1e-5), config.activation("hidden_act", "silu")
    parallel = config.flag("use_parallel_residual", False)
    tensor_map = decoder.gpt_map(ARCHITECTURE, sizes, base_prefix="model.", eps=eps, activation=activation)
    rope.map_rope(tensor_map, rope.read_settings(config, partial=0.25), sizes.head_dim, sizes.length)
    embeddings.map_embedding(tensor_map, config, sizes, "embed_tokens", tied=False)
    for block in tensor_map.blocks("layers", sizes.layers):
        block.norm("attn_norm", "input_layernorm", sizes.width, bias=True)
        attention.map_projections(block, sizes, qkv_bias=config.flag("use_qkv_bias", False), output_bias=False)
        if config.flag("qk_layernorm", False):
            for part, heads in (("q", sizes.heads), ("k", sizes.kv_heads)):
                per_head = (f"self_attn.{part}_layernorm.norms.{head}" for head in range(heads))
                block[f"attn_{part}_norm.weight"] = block.stack(per_head, (sizes.head_dim,))
        if not parallel:
            block.norm("ffn_norm", "post_attention_layernorm", sizes.width, bias=True)
        mlp.map_gated(block, sizes)
    tensor_map.norm("output_norm", "norm", sizes.width, bias=True)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "silu")
    hparams.skip("use_parallel_residual")  # A parallel block is one without ffn_norm.
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block in weights.blocks(hparams.block_count):
        normed = norms.layer_norm(g, x, block["attn_norm"], hparams)
        qkv = attention.project_qkv(g, normed, block, hparams)
        if "attn_q_norm" in block:
            qkv = attention.qk_layer_norm(g, qkv, block, hparams)
        x = x + attention.attend(g, rope.apply(g, qkv, angles, hparams, interleaved=False), block, hparams)
        if "ffn_norm" in block:
            normed = norms.layer_norm(g, x, block["ffn_norm"], hparams)
        x = x + mlp.gated(g, normed, block, activation)
    return embeddings.lm_head(g, norms.layer_norm(g, x, weights["output_norm"], hparams), weights)
