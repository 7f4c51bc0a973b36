"""Phi-3, 3.5 and 4: a Llama with a fused QKV, a fused gate and up projection, and LongRoPE."""

from dataclasses import replace

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, mlp, norms, rope, sliding_window
from nspeed.convert.models import qwen2
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "phi3"


def _with_longrope_named(config: Config) -> Config:
    """The first configs call LongRoPE "su" or "yarn"."""
    values = dict(config.values)
    for key in ("rope_parameters", "rope_scaling"):
        if isinstance(section := values.get(key), dict):
            old = (name for name in ("rope_type", "type") if section.get(name) in ("su", "yarn"))
            values[key] = section | dict.fromkeys(old, "longrope")
    return replace(config, values=values)


def mapping(config: Config) -> TensorMap:
    config = config.with_defaults(rms_norm_eps=1e-5)
    sizes = decoder.read_sizes(config, vocab=32064, length=4096, width=3072, inner=8192, layers=32, heads=32)
    tensor_map = decoder.llama_map(ARCHITECTURE, config, sizes)
    settings = rope.read_settings(_with_longrope_named(config)).with_defaults(original_max_position_embeddings=4096)
    rope.map_rope(tensor_map, settings, sizes.head_dim, sizes.length)
    for block in tensor_map.blocks("layers", sizes.layers):
        norms.map_block_norms(block, sizes)
        attention.map_fused_qkv(block, sizes, "self_attn.qkv_proj", bias=False)
        attention.map_output(block, sizes, "self_attn.o_proj", bias=False)
        mlp.map_fused_gated(block, sizes)
    sliding_window.set_uniform_keys(tensor_map, config)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    return qwen2.build(g, hparams, weights, mlp.fused_gated)
