"""SmolLM3: a Llama in which every fourth block has no RoPE (NoPE)."""

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope, sliding_window
from nspeed.convert.models import llama
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "smollm3"
_SIZES = {"vocab": 128256, "length": 32768, "width": 2048, "inner": 11008, "layers": 36, "heads": 16, "kv_heads": 4}
_ROPE_PATTERN = "attention.rope_pattern"
_PERIOD = 4


def mapping(config: Config) -> TensorMap:
    config = config.with_defaults(tie_word_embeddings=True)
    sizes = decoder.read_sizes(config, **_SIZES)
    tensor_map = llama.dense_map(ARCHITECTURE, config, sizes, rope.whole_head_settings(config, base=2e6))
    rotating = _blocks_with_rope(config, sizes.layers)
    tensor_map.set_keys({_ROPE_PATTERN: np.array(rotating)})
    slides = config.flag("use_sliding_window", False)
    sliding_window.set_keys(tensor_map, config, [slides and not rotates for rotates in rotating])
    return tensor_map


def _blocks_with_rope(config: Config, layers: int) -> list[bool]:
    if not config.has("no_rope_layers"):
        return _all_but_every(config.count("no_rope_layer_interval", _PERIOD), layers)
    listed = config.values["no_rope_layers"]  # Despite its name, a 1 stands for RoPE.
    if not isinstance(listed, list) or len(listed) < layers or any(flag not in (0, 1) for flag in listed):
        config.refuse("no_rope_layers", f"it must have a 0 or a 1 for each of the {layers} layers")
    return [bool(flag) for flag in listed[:layers]]


def _all_but_every(period: int, layers: int) -> list[bool]:
    return [(index + 1) % period != 0 for index in range(layers)]


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "silu")
    rotating = hparams.block_flags(_ROPE_PATTERN) or _all_but_every(_PERIOD, hparams.block_count)
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for (block, window), rotates in zip(sliding_window.blocks(hparams, weights), rotating, strict=True):
        qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
        if rotates:
            qkv = rope.apply(g, qkv, angles, hparams, interleaved=True)
        x = x + attention.attend(g, qkv, block, hparams, window=window)
        x = x + mlp.gated(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation)
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
