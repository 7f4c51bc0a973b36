"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with the position (attention temperature)."""

import math

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope, sliding_window
from nspeed.convert.models import llama, mistral
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "mistral3"
_BETA, _PERIOD = "attention.temperature_scale", "attention.temperature_length"
_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_TINY = 2.0**-40


def mapping(config: Config) -> TensorMap:
    config = config.without("attention_bias", "mlp_bias").with_defaults(rms_norm_eps=1e-5)
    if not config.has("rope_parameters") and not config.has("rope_scaling"):
        config = config.without("rope_parameters").with_defaults(rope_parameters=_ROPE)
    sizes = decoder.read_sizes(
        config, **mistral.SIZES | {"vocab": 131072, "length": 262144, "layers": 34}, head_dim=128
    )
    settings = rope.whole_head_settings(config)
    rope_only = settings.without("llama_4_scaling_beta", "max_position_embeddings")
    tensor_map = llama.dense_map(ARCHITECTURE, config, sizes, rope_only)
    if beta := settings.number("llama_4_scaling_beta", 0):
        tensor_map.set_keys({_BETA: beta, _PERIOD: settings.count("original_max_position_embeddings", sizes.length)})
    sliding_window.set_uniform_keys(tensor_map, config)
    return tensor_map


def _query_scales(g: Builder, hparams: HParams) -> Value | None:
    """1 + beta * ln(1 + position // period) in each column of the queries, as a sum with a step for each period.

    A table by position would be a tensor that llama.cpp's files lack, and for which it would refuse ours.
    """
    beta, period = hparams.number(_BETA, 0), hparams.count(_PERIOD, rope.original_length(hparams))
    starts = range(period, rope.context_length(hparams), period)
    if not beta or not starts:
        return None
    # In float32 the cosine of so small an angle is 1, and its sine is the angle, which gives the position as a number.
    one, angle = g.split(g.rope_angles([_TINY]), [1, 1])
    position, total = g.scale(angle, 1 / _TINY), one
    for count, start in enumerate(starts, 1):
        reached = g.clamp(g.activation(position + g.scale(one, 1 - start), "relu"), 1)
        total = total + g.scale(reached, beta * math.log1p(1 / count))
    return g.concat([g.concat([total] * hparams.head_dim)] * hparams.heads)


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "silu")
    magnitude = rope.rope_magnitude(hparams)
    if hparams.text("rope.scaling.type", "none") == "yarn":
        # llama.cpp's converter gives `mscale_all_dim` under this key, and takes `mscale` to be 1.
        mscale_all_dim = hparams.number("rope.scaling.yarn_log_multiplier", 0)
        magnitude /= rope.yarn_magnitude(rope.scaling_factor(hparams), mscale_all_dim)
    angles, scales = rope.rope_angles(g, hparams, weights, magnitude=magnitude), _query_scales(g, hparams)
    x = embeddings.embed_tokens(g, weights)
    for block, window in sliding_window.blocks(hparams, weights):
        qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
        if scales:  # RoPE is linear, so the scale may come first, which lets RoPE fuse with attention.
            qkv = qkv._replace(q=qkv.q * scales)
        qkv = rope.apply(g, qkv, angles, hparams, interleaved=True)
        x = x + attention.attend(g, qkv, block, hparams, window=window)
        x = x + mlp.gated(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation)
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
