"""Idefics 3 (SmolVLM): SigLIP sees an image tile by tile, and each block of patches becomes one row of the prompt."""

from typing import Any

from nspeed.convert.config import Config
from nspeed.convert.families import text_model_map
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.vit import SIGLIP, Vit, map_projector, project, vision_norm, vision_states, with_towers
from nspeed.convert.processors import HALF_COLORS, image_processor, patch_settings
from nspeed.convert.tensor_map import TensorMap
from nspeed.errors import CheckpointError
from nspeed.ir import Builder
from nspeed.media.pixels import PROJECTOR, TOWER

TOWERS = "idefics3"
ALIASES = ("smolvlm",)

_VISION = {**SIGLIP, "hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_AROUND = "<fake_token_around_image>"
_TEXTS = {
    "before_tile": _AROUND + "<row_{row}_col_{column}>",
    "after_row": "\n",
    "after_grid": "\n",
    "before_whole": _AROUND + "<global-img>",
    "after_whole": _AROUND,
}
_LANCZOS = 1


def mapping(config: Config) -> TensorMap:
    text = config.section("text_config") if config.has("text_config") else Config({"rms_norm_eps": 1e-5}, config.origin)
    tensor_map = with_towers(text_model_map(text, "text_model"), TOWERS)
    tensor_map.base_prefix = "model.text_model."
    tensor_map.tied = config.flag("tie_word_embeddings", False)
    vision = config.section("vision_config").with_defaults(**_VISION)
    vit = Vit(vision, tensor_map, ("model.vision_model.", "vision_model."))
    vit.map_clip(vit.depth, has_class=False, final_norm=True)
    merge = config.count("scale_factor", 2)
    map_projector(tensor_map, ["connector.modality_projection.proj"], vit.width * merge**2, bias=False)
    tensor_map.media = lambda processor: {"image": _settings(config, vit.config, processor)}
    return tensor_map


def _settings(config: Config, vision: Config, processor: Config) -> dict[str, Any]:
    edge, merge = vision.count("image_size"), config.count("scale_factor", 2)
    side = edge // vision.count("patch_size")
    if side % merge:
        config.refuse("scale_factor", f"a tile has {side} patches on each side")
    processor.require("image_seq_len", (side // merge) ** 2)
    images = image_processor(processor).with_defaults(resample=_LANCZOS, size={"longest_edge": 4 * 364}, **HALF_COLORS)
    if (tile := images.section("max_image_size").count("longest_edge", 364)) != edge:
        raise CheckpointError(f"{images.origin} cuts tiles of {tile} pixels, and the tower takes {edge}. Correct it.")
    return {
        "kind": "tiles",
        "token": config.token_id("image_token_id", 128257),
        "longest_edge": images.section("size").count("longest_edge") if images.flag("do_resize", True) else None,
        "split": images.flag("do_image_splitting", True),
        "merge": merge,
        **_TEXTS,
        **patch_settings(images, vision),
    }


def build_towers(g: Builder, hparams: HParams, weights: Weights) -> None:
    g.tower(TOWER, vision_norm(g, vision_states(g, hparams, weights)[-1], weights, "v.post_ln", hparams))
    g.tower(PROJECTOR, project(g, g.features(weights.tensors["mm.0.weight"].shape[1]), hparams, weights))
