"""Gemma 3: Gemma 2 with QK norm. Five blocks in six have a window, and a RoPE of their own.

EmbeddingGemma is the same with bidirectional attention.
"""

from typing import Any

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights, full_key
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, pooling, rope, sliding_window
from nspeed.convert.models import gemma, gemma2
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "gemma3"
ENCODER_ARCHITECTURE = "gemma-embedding"
OTHER_ARCHITECTURES = (ENCODER_ARCHITECTURE,)
_PERIOD = 6
_BIDIRECTIONAL = "use_bidirectional_attention"

map_classifier = pooling.map_score
build_score = pooling.last_token_score


def mapping(config: Config) -> TensorMap:
    config = config.with_defaults(sliding_window=4096)
    sizes = decoder.read_sizes(config, vocab=262208, length=131072, **gemma2.SIZES)
    if config.flag(_BIDIRECTIONAL):
        tensor_map = gemma2.softcap_map(ENCODER_ARCHITECTURE, config.without(_BIDIRECTIONAL), sizes)
        tensor_map.set_keys({"attention.causal": False})
    else:
        tensor_map = gemma2.softcap_map(ARCHITECTURE, config, sizes)
    _map_ropes(tensor_map, config, sizes)
    for block in tensor_map.blocks("layers", sizes.layers):
        gemma2.map_block(block, config, sizes)
        attention.map_qk_norms(block, sizes)
    period = config.count("sliding_window_pattern", _PERIOD)
    sliding = [sliding_window.slides(index, period) for index in range(sizes.layers)]
    sliding_window.set_keys(tensor_map, config, sliding, period=_PERIOD)
    # No published model has this soft cap, and transformers would pass over it.
    config.require("attn_logit_softcapping", None)
    return gemma.with_norms_plus_one(tensor_map)


def _map_ropes(tensor_map: TensorMap, config: Config, sizes: decoder.Sizes) -> None:
    local = config.without("rope_theta").with_aliases(rope_local_base_freq="rope_theta")
    rope.map_sliding_rope(tensor_map, rope.whole_head_settings(local, layer_type="sliding_attention"))
    global_rope = rope.whole_head_settings(config, base=1e6, layer_type="full_attention")
    rope.map_rope(tensor_map, global_rope, sizes.head_dim, sizes.length)
    if global_rope.text("rope_type", "default") == "linear":
        # Unlike other configs, these give the length that the stretched RoPE reaches.
        del tensor_map.metadata[full_key(tensor_map.architecture, rope.ORIGINAL_LENGTH_KEY)]


def _mask(hparams: HParams, sliding: bool) -> dict[str, Any]:
    if hparams.architecture == ENCODER_ARCHITECTURE:
        return {"causal": False, "window": sliding_window.two_way(hparams) if sliding else None}
    return {"spans": True, "window": sliding_window.window_size(hparams) if sliding else None}


def build_states(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "gelu_tanh")
    scale = gemma2.score_scale(hparams, 62)
    global_rope = rope.rope_angles(g, hparams, weights)
    local_rope = rope.sliding_angles(g, hparams, rope.DEFAULT_BASE)
    x = gemma.embed_scaled(g, hparams, weights)
    for block, sliding in sliding_window.sliding_blocks(hparams, weights, period=_PERIOD):
        qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
        qkv = attention.qk_rms_norm(g, qkv, block, hparams)
        qkv = rope.apply(g, qkv, local_rope if sliding else global_rope, hparams, interleaved=False)
        attended = g.attention(
            *qkv, heads=hparams.heads, kv_heads=hparams.kv_heads, scale=scale, **_mask(hparams, sliding)
        )
        x = x + norms.rms_norm(g, g.linear(attended, *block["attn_output"]), block["post_attention_norm"], hparams)
        mixed = mlp.gated(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation)
        x = x + norms.rms_norm(g, mixed, block["post_ffw_norm"], hparams)
    return norms.rms_norm(g, x, weights["output_norm"], hparams)


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    logits = embeddings.lm_head(g, build_states(g, hparams, weights), weights)
    return g.softcap(logits, cap) if (cap := hparams.number("final_logit_softcapping", 0.0)) else logits
