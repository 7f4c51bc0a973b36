"""GLM-4-0414 and GLM-Z1: RoPE rotates half of each head, and a norm follows attention and the MLP."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "glm4"


def mapping(config: Config) -> TensorMap:
    tensor_map = glm_map(ARCHITECTURE, config)
    hparams = HParams(tensor_map.metadata)
    for block in tensor_map.blocks("layers", hparams.block_count):
        block.norm("post_attention_norm", "post_self_attn_layernorm", hparams.width, bias=False)
        block.norm("post_ffw_norm", "post_mlp_layernorm", hparams.width, bias=False)
    return tensor_map


def glm_map(architecture: str, config: Config) -> TensorMap:
    """All but the norms that follow attention and the MLP."""
    sizes = decoder.read_sizes(
        config, vocab=151552, length=131072, width=4096, inner=13696, layers=40, heads=32, kv_heads=2, head_dim=128
    )
    tensor_map = decoder.llama_map(architecture, config.with_defaults(rms_norm_eps=1.5625e-7), sizes)
    rope.map_rope(tensor_map, rope.read_settings(config, partial=0.5), sizes.head_dim, sizes.length)
    for block in tensor_map.blocks("layers", sizes.layers):
        norms.map_block_norms(block, sizes)
        attention.map_projections(block, sizes, qkv_bias=config.flag("attention_bias", True), output_bias=False)
        mlp.map_fused_gated(block, sizes)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "silu")
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block in weights.blocks(hparams.block_count):
        qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
        attended = attention.attend(g, rope.apply(g, qkv, angles, hparams, interleaved=True), block, hparams)
        x = x + norms.rms_norm(g, attended, block["post_attention_norm"], hparams)
        mixed = mlp.fused_gated(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation)
        x = x + norms.rms_norm(g, mixed, block["post_ffw_norm"], hparams)
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
