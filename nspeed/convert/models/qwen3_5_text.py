"""Qwen3.5: a dense Qwen3-Next. Its M-RoPE has three positions for each token, which for text are all the same."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import decoder, gated_delta, mlp, rope
from nspeed.convert.models import qwen3_next
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "qwen35"
SIZES = qwen3_next.SIZES | {"vocab": 248320}
_SECTIONS = (11, 11, 10)


def text_map(architecture: str, config: Config, sizes: decoder.Sizes) -> TensorMap:
    """Still without its blocks."""
    tensor_map = decoder.llama_map(architecture, config, sizes)
    # transformers saves a text model under the names that it has in the multimodal one.
    tensor_map.other_prefixes = ("model.language_model.", "language_model.model.", "language_model.")
    tensor_map.left_out = ("model.visual.", "visual.")
    settings = rope.map_sections(tensor_map, qwen3_next.rope_settings(config), _SECTIONS)
    rope.map_rope(tensor_map, settings, sizes.head_dim, sizes.length)
    return tensor_map


def mapping(config: Config) -> TensorMap:
    sizes = decoder.read_sizes(config, **SIZES, width=4096, inner=12288, layers=32, kv_heads=4)
    tensor_map = text_map(ARCHITECTURE, config, sizes)
    for block in qwen3_next.hybrid_blocks(tensor_map, config, sizes, gated_delta.map_separate):
        mlp.map_gated(block, sizes)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    return qwen3_next.build(g, hparams, weights, tiled=True, axes=rope.interleaved_axes(hparams, _SECTIONS))
