"""OLMoE: OLMo 2's attention in blocks with Llama's norms, and many small experts."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, moe, norms, rope
from nspeed.convert.models import olmo2
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "olmoe"


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(num_local_experts="num_experts").with_defaults(rms_norm_eps=1e-5)
    config.require("sliding_window", None)
    sizes = decoder.read_sizes(config, vocab=50304, length=4096, width=2048, inner=2048, layers=16, heads=16)
    tensor_map = decoder.llama_map(ARCHITECTURE, config, sizes)
    rope.map_rope(tensor_map, rope.whole_head_settings(config), sizes.head_dim, sizes.length)
    count, used = config.count("num_experts", 64), config.count("num_experts_per_tok", 8)
    experts = moe.set_keys(tensor_map, config, count, used, sizes.width, sizes.inner)
    tensor_map.set_keys({"expert_weights_norm": config.flag("norm_topk_prob", False)})
    if config.has("clip_qkv"):
        tensor_map.set_keys({"attention.clamp_kqv": config.positive("clip_qkv")})
    for block in tensor_map.blocks("layers", sizes.layers):
        norms.map_block_norms(block, sizes)
        olmo2.map_attention(block, config, sizes)
        moe.map_router(block, experts, "mlp.gate")
        moe.map_experts(block, experts)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "silu")
    routed = moe.routed(hparams, normalize=hparams.flag("expert_weights_norm", False))
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block in weights.blocks(hparams.block_count):
        qkv = olmo2.normed_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
        if limit := hparams.number("attention.clamp_kqv", 0.0):
            qkv = attention.Qkv(*(g.clamp(part, limit) for part in qkv))
        x = x + attention.attend(g, rope.apply(g, qkv, angles, hparams, interleaved=False), block, hparams)
        x = x + routed(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation)
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
