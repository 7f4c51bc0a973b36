"""Gemma 2: a norm on each side of attention and of the MLP, a window in every other block, and soft caps."""

import math

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope, sliding_window
from nspeed.convert.models import gemma
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "gemma2"
SIZES = {"width": 2304, "inner": 9216, "layers": 26, "heads": 8, "kv_heads": 4, "head_dim": 256}
_PERIOD = 2
_WINDOW = 4096


def mapping(config: Config) -> TensorMap:
    config = config.with_defaults(sliding_window=_WINDOW, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    sizes = decoder.read_sizes(config, vocab=256000, length=8192, **SIZES)
    tensor_map = softcap_map(ARCHITECTURE, config, sizes)
    rope.map_rope(tensor_map, rope.whole_head_settings(config), sizes.head_dim, sizes.length)
    for block in tensor_map.blocks("layers", sizes.layers):
        map_block(block, config, sizes)
    sliding_window.set_keys(tensor_map, config, period=_PERIOD)
    return gemma.with_norms_plus_one(tensor_map)


def softcap_map(architecture: str, config: Config, sizes: decoder.Sizes) -> TensorMap:
    tensor_map = gemma.gemma_map(architecture, config, sizes)
    tensor_map.set_keys(
        {
            "attention.scale": config.positive("query_pre_attn_scalar", 256) ** -0.5,
            "attn_logit_softcapping": config.number("attn_logit_softcapping", 0),
            "final_logit_softcapping": config.number("final_logit_softcapping", 0),
            "nspeed.activation": config.activation("hidden_activation", "gelu_pytorch_tanh"),
        }
    )
    return tensor_map


def map_block(block: Layers, config: Config, sizes: decoder.Sizes) -> None:
    bias = config.flag("attention_bias", False)
    block.norm("attn_norm", "input_layernorm", sizes.width, bias=False)
    attention.map_projections(block, sizes, qkv_bias=bias, output_bias=bias)
    block.norm("post_attention_norm", "post_attention_layernorm", sizes.width, bias=False)
    block.norm("ffn_norm", "pre_feedforward_layernorm", sizes.width, bias=False)
    mlp.map_gated(block, sizes)
    block.norm("post_ffw_norm", "post_feedforward_layernorm", sizes.width, bias=False)


def score_scale(hparams: HParams, blocks_of_27b: int) -> float:
    """llama.cpp's files lack the key. It knows the one model with an unusual scale by its depth."""
    span = hparams.width // hparams.heads if hparams.block_count == blocks_of_27b else hparams.head_dim
    return hparams.number("attention.scale", 0.0) or 1 / math.sqrt(span)


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "gelu_tanh")
    scale, softcap = score_scale(hparams, 46), hparams.number("attn_logit_softcapping", 50.0) or None
    global_rope = local_rope = rope.rope_angles(g, hparams, weights)
    if hparams.has("rope.freq_base_swa"):
        local_rope = rope.rope_angles(g, hparams, weights, base=hparams.positive("rope.freq_base_swa"))
    x = gemma.embed_scaled(g, hparams, weights)
    for block, sliding in sliding_window.sliding_blocks(hparams, weights, period=_PERIOD, size=_WINDOW):
        window = sliding_window.window_size(hparams, _WINDOW) if sliding else None
        qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
        qkv = rope.apply(g, qkv, local_rope if sliding else global_rope, hparams, interleaved=False)
        attended = attention.attend(g, qkv, block, hparams, scale, window=window, softcap=softcap)
        x = x + norms.rms_norm(g, attended, block["post_attention_norm"], hparams)
        mixed = mlp.gated(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation)
        x = x + norms.rms_norm(g, mixed, block["post_ffw_norm"], hparams)
    logits = embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
    return g.softcap(logits, cap) if (cap := hparams.number("final_logit_softcapping", 30.0)) else logits
