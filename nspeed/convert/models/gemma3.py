"""Gemma 3 with images: SigLIP sees a square, and the mean of each block of its patches is one row of the prompt."""

import math
from typing import Any

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.vit import SIGLIP, Vit, vision_norm, vision_states, with_towers
from nspeed.convert.mmproj import Mmproj
from nspeed.convert.models import gemma3_text
from nspeed.convert.processors import BILINEAR, HALF_COLORS, image_processor, patch_settings
from nspeed.convert.tensor_map import Source, TensorMap
from nspeed.convert.tensors import map_rows, transposed
from nspeed.errors import CheckpointError
from nspeed.ir import Builder
from nspeed.media.pixels import PROJECTOR, TOWER

ARCHITECTURE = gemma3_text.ARCHITECTURE
TOWERS = "gemma3"
PROJECTORS = {"gemma3": (ARCHITECTURE,)}

_START, _SOFT_TOKEN = "<start_of_image>", "<image_soft_token>"
_LAYOUT = {"kind": "pooled", "before": f"\n\n{_START}", "after": "<end_of_image>\n\n"}
# The model was trained with these words around an image's crops.
_CROP_TEXTS = {
    "before_whole": "Here is the original image ",
    "before_crops": " and here are some crops to help you see better ",
    "between_crops": " ",
}


def mapping(config: Config) -> TensorMap:
    text = config.section("text_config")
    # transformers' multimodal class would pass over it.
    text.require("final_logit_softcapping", None)
    tensor_map = gemma3_text.mapping(text)
    tensor_map.tied = config.flag("tie_word_embeddings", True)
    tensor_map.base_prefix = "language_model.model."
    tensor_map.other_prefixes = ("language_model.", "model.language_model.", "model.")
    if not config.has("vision_config"):
        parts = ("vision_tower", "multi_modal_projector")
        tensor_map.left_out = tuple(f"{base}{part}." for base in ("", "model.") for part in parts)
        return tensor_map

    vision = config.section("vision_config").with_defaults(**SIGLIP)
    vision.require("model_type", "siglip_vision_model")
    vit = Vit(vision, with_towers(tensor_map, TOWERS), ("vision_tower.vision_model.", "vision_tower."))
    vit.map_clip(vit.depth, has_class=False, final_norm=True)
    plus_one = map_rows(lambda weights: weights + np.float32(1))
    shape = (vit.width, HParams(tensor_map.metadata).width)
    tensor_map["mm.soft_emb_norm.weight"] = Source("multi_modal_projector.mm_soft_emb_norm.weight", shape[:1], plus_one)
    tensor_map["mm.0.weight"] = Source("multi_modal_projector.mm_input_projection_weight", shape, transposed)
    tensor_map.media = lambda processor: {"image": _settings(config, vision, processor)}
    return tensor_map


def _settings(config: Config, vision: Config, processor: Config) -> dict[str, Any]:
    config = config.with_aliases(image_token_id="image_token_index", boi_token_id="boi_token_index")
    edge, rows = vision.count("image_size"), config.count("mm_tokens_per_image", 256)
    side = edge // vision.count("patch_size")
    if not (pool := side // math.isqrt(rows)) or (side // pool) ** 2 != rows:
        config.refuse("mm_tokens_per_image", f"{side} x {side} patches cannot be pooled into that many")
    processor.require("image_seq_length", rows)
    images = image_processor(processor).with_defaults(resample=BILINEAR, **HALF_COLORS)
    images.require("do_resize", True)
    if [images.section("size").count(key, 224) for key in ("height", "width")] != [edge, edge]:
        raise CheckpointError(
            f"{images.origin} does not scale images to the tower's {edge} x {edge}. Correct its size."
        )
    settings = {
        **_LAYOUT,
        "token": config.token_id("image_token_index", 262144),
        "placeholder": config.token_id("boi_token_index", 255999),
        "pool": pool,
        **patch_settings(images, vision),
    }
    if images.flag("do_pan_and_scan"):
        settings["most_crops"] = images.count("pan_and_scan_max_num_crops", 4)
        settings["least_crop"] = images.count("pan_and_scan_min_crop_size", 256)
        settings["least_ratio"] = images.number("pan_and_scan_min_ratio_to_activate", 1.2)
        settings |= _CROP_TEXTS
    return settings


def from_mmproj(mmproj: Mmproj) -> dict[str, Any]:
    clip = mmproj.clip
    mmproj.reshape("v.patch_embd.weight", clip.count("embedding_length"), -1)
    mmproj.put("mm.0.weight", mmproj.take("mm.input_projection.weight").T)
    return {
        **_LAYOUT,
        # Some files end their vocabulary just before the soft token. Its embedding is never read, so any will do.
        "token": mmproj.token(_SOFT_TOKEN if mmproj.has_token(_SOFT_TOKEN) else "<pad>"),
        "placeholder": mmproj.token(_START),
        "pool": clip.count("projector.scale_factor", 4),
        "size": clip.count("image_size"),
        "patch": clip.count("patch_size"),
        "resample": BILINEAR,
        **mmproj.colors(),
    }


def build_towers(g: Builder, hparams: HParams, weights: Weights) -> None:
    g.tower(TOWER, vision_norm(g, vision_states(g, hparams, weights)[-1], weights, "v.post_ln", hparams))
    means, eps = g.features(weights.outputs("v.patch_embd")), hparams.number("nspeed.vision.layer_norm_epsilon")
    g.tower(PROJECTOR, g.linear(g.rms_norm(means, weights["mm.soft_emb_norm"].weight, eps=eps), *weights["mm.0"]))
