"""Qwen3-VL: Qwen3 with M-RoPE, and with DeepStack, which adds the tower's inner states after the first blocks."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import decoder, embeddings, mlp, norms, rope
from nspeed.convert.models import qwen3
from nspeed.convert.models.qwen3_vl import vision
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "qwen3vl"
TOWERS, build_towers = vision.TOWERS, vision.build_towers
PROJECTORS, from_mmproj = {"qwen3vl_merger": (ARCHITECTURE, "qwen3vlmoe", "qwen35", "qwen35moe")}, vision.from_mmproj
SIZES = {"vocab": 151936, "length": 128000}
_SECTIONS = (24, 20, 20)
_TOKENS = {"image_token_id": 151655, "vision_start_token_id": 151652, "vision_end_token_id": 151653}


def text_config(config: Config) -> Config:
    text = config.section("text_config")
    text.require("is_causal", True)
    text.require("per_layer_config", {})
    return text


def stem_map(architecture: str, config: Config, sizes: decoder.Sizes) -> tuple[TensorMap, Config]:
    """All but the decoder's blocks and its RoPE, whose settings come with it."""
    text = text_config(config)
    tensor_map = decoder.llama_map(architecture, text, sizes)
    tensor_map.base_prefix = "model.language_model."
    tensor_map.other_prefixes = ("language_model.", "language_model.model.", "model.")
    tensor_map.tied = config.flag("tie_word_embeddings", False)
    tensor_map.left_out = vision.PREFIXES
    # A file without the tower is ready for an mmproj with the published number of mergers.
    deepstack = vision.deepstack_mergers(config, sizes.layers)
    tensor_map.set_keys({vision.DEEPSTACK_KEY: len(deepstack)})
    if config.has("vision_config"):
        vision.map_tower(tensor_map, config, _TOKENS, deepstack)
    return tensor_map, rope.map_sections(tensor_map, rope.whole_head_settings(text, base=500000.0), _SECTIONS)


def mapping(config: Config) -> TensorMap:
    text = text_config(config)
    sizes = decoder.read_sizes(text, **SIZES, width=4096, inner=22016, layers=32, heads=32, kv_heads=32, head_dim=128)
    tensor_map, settings = stem_map(ARCHITECTURE, config, sizes)
    rope.map_rope(tensor_map, settings, sizes.head_dim, sizes.length)
    qwen3.map_blocks(tensor_map, text, sizes)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights, feed_forward: mlp.FeedForward = mlp.gated) -> Value:
    width, deepstack = hparams.width, hparams.number(vision.DEEPSTACK_KEY, 0)
    angles = rope.rope_angles(g, hparams, weights, axes=rope.interleaved_axes(hparams, _SECTIONS))
    x = embeddings.embed_tokens(g, weights)
    for index, block in enumerate(weights.blocks(hparams.block_count)):
        x = qwen3.build_block(g, x, angles, block, hparams, feed_forward)
        if index < deepstack:
            x = x + g.extras(index * width, (index + 1) * width)
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
