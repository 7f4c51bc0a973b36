"""GLM-4.5 (Air, 4.6, 4.7): DeepSeek V3's experts, and GQA in which RoPE rotates half of each head."""

from collections.abc import Iterable

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, moe, mtp, norms, rope
from nspeed.convert.models import deepseek_v2
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "glm4moe"
DEFAULTS = {"rms_norm_eps": 1e-5, "n_shared_experts": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
_SIZES = {"vocab": 151552, "length": 131072, "width": 4096, "inner": 10944, "layers": 46, "heads": 96, "kv_heads": 8}


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(num_local_experts="n_routed_experts").without("mlp_bias")
    config = config.with_defaults(
        **DEFAULTS, n_routed_experts=128, num_experts_per_tok=8, moe_intermediate_size=1408, first_k_dense_replace=1
    )
    config.require("scoring_func", "sigmoid")
    # The heads need not divide the width.
    head_dim = config.count("hidden_size", _SIZES["width"]) // config.count("num_attention_heads", _SIZES["heads"])
    sizes = decoder.read_sizes(config, **_SIZES, head_dim=head_dim)
    tensor_map = decoder.llama_map(ARCHITECTURE, config, sizes)
    rope.map_rope(tensor_map, rope.read_settings(config, partial=0.5), sizes.head_dim, sizes.length)
    dense = deepseek_v2.dense_blocks(config, sizes)
    for block in deepseek_v2.expert_blocks(tensor_map, config, sizes, moe.SIGMOID, dense, grouped=True):
        block.norm("attn_norm", "input_layernorm", sizes.width, bias=False)
        attention.map_projections(block, sizes, qkv_bias=config.flag("attention_bias", False), output_bias=False)
        if config.flag("use_qk_norm", False):
            attention.map_qk_norms(block, sizes)
        block.norm("post_attention_norm", "post_attention_layernorm", sizes.width, bias=False)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:

    def through(x: Value, blocks: Iterable[Weights]) -> Value:
        angles = rope.rope_angles(g, hparams, weights)
        for block in blocks:
            qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
            if "attn_q_norm" in block:
                qkv = attention.qk_rms_norm(g, qkv, block, hparams)
            x = x + attention.attend(g, rope.apply(g, qkv, angles, hparams, interleaved=False), block, hparams)
            # Despite llama.cpp's name for it, this norm is the MLP's input.
            x = deepseek_v2.add_mlps(g, x, norms.rms_norm(g, x, block["post_attention_norm"], hparams), block, hparams)
        return x

    return mtp.decoder_logits(g, hparams, weights, through)
