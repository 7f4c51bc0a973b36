"""A checkpoint's processor, as the settings that nspeed.media reads from a model file."""

import json
from pathlib import Path
from typing import Any

from nspeed.convert.config import Config
from nspeed.convert.files import read_settings
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tokenizer.chat_templates import processor_templates, template_keys
from nspeed.errors import CheckpointError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.source import Metadata
from nspeed.media.settings import MEDIA_KEY

CLIP_COLORS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
HALF_COLORS = {"image_mean": 0.5, "image_std": 0.5}
BILINEAR, BICUBIC = 2, 3  # Pillow's numbers.


def media_metadata(tensor_map: TensorMap, folder: Path) -> Metadata:
    """These go after the tokenizer's keys: the processor's chat template is the one that knows of images."""
    if tensor_map.media is None:
        return {}
    media = tensor_map.media(processor_config(folder))
    templates = template_keys(processor_templates(folder))
    return {MEDIA_KEY: json.dumps(media), keys.CHAT_ADDS_SPECIAL_TOKENS: True, **templates}


def processor_config(folder: Path) -> Config:
    processor = read_settings(folder / "processor_config.json")
    # transformers 5 keeps the parts' settings in the processor's file, and transformers 4 beside it.
    if older := read_settings(folder / "preprocessor_config.json"):
        processor = {"image_processor": older, "feature_extractor": older, **processor}
    return Config(processor, f"the processor's config in {folder}")


def image_processor(processor: Config) -> Config:
    if not processor.has("image_processor"):
        raise CheckpointError(
            "The checkpoint has no preprocessor_config.json, which says how its images are scaled and normalised. "
            "Copy that file, and any processor_config.json, from the model that it was trained from."
        )
    return processor.section("image_processor")


def _channels(config: Config, key: str) -> list[float]:
    values = config.values[key] if isinstance(config.values[key], list) else [config.values[key]] * 3
    if len(values) != 3:
        config.refuse(key, "it must be one number or three")
    each = [Config({key: value}, config.origin) for value in values]
    return [one.positive(key) if key == "image_std" else one.number(key) for one in each]


def patch_settings(config: Config, vision: Config) -> dict[str, Any]:
    """`config` is the image processor's, with its class's defaults."""
    return {"size": vision.count("image_size"), "patch": vision.count("patch_size"), **color_settings(config)}


def color_settings(config: Config) -> dict[str, Any]:
    normalizes, resample = config.flag("do_normalize", True), config.values.get("resample", BICUBIC)
    if type(resample) is not int or not 0 <= resample <= 5:
        config.refuse("resample", "Pillow's filters are 0 to 5")
    return {
        "resample": resample,
        "rescale": config.positive("rescale_factor", 1 / 255) if config.flag("do_rescale", True) else 1,
        "mean": _channels(config, "image_mean") if normalizes else [0] * 3,
        "std": _channels(config, "image_std") if normalizes else [1] * 3,
    }


def _sides(config: Config, key: str) -> list[int]:
    if not isinstance(config.values[key], dict):
        return [config.count(key)] * 2
    return [config.section(key).count(side) for side in ("height", "width")]


def square_settings(processor: Config, vision: Config, usual: str) -> dict[str, Any]:
    """Of CLIP's processor and those like it. `usual` is the class that goes with the tower."""
    edge = vision.count("image_size")
    config = image_processor(processor).with_old_names(feature_extractor_type="image_processor_type")
    name = config.text("image_processor_type", usual).partition("Image")[0].partition("Feature")[0]
    if name not in ("CLIP", "Siglip", "Llava", "Bit", "VideoMAE"):
        config.refuse("image_processor_type", "nspeed has the processors of CLIP, SigLIP, LLaVA, BiT and VideoMAE")
    config.require("use_square_size", False)
    if name == "VideoMAE":
        config = config.with_defaults(resample=BILINEAR, **HALF_COLORS)
    config = config.with_defaults(size=224, crop_size=224, **(HALF_COLORS if name == "Siglip" else CLIP_COLORS))
    settings, result = patch_settings(config, vision), None
    if name == "Llava" and config.flag("do_pad", False):
        settings["pad_color"] = [int(255 * level) for level in _channels(config, "image_mean")]
    if config.flag("do_resize", True):
        size = config.values["size"]
        stated = {key for key, value in size.items() if value} if isinstance(size, dict) else None
        if stated == {"shortest_edge"} or (stated is None and name != "Siglip"):
            settings["shortest_edge"] = (
                config.section("size").count("shortest_edge") if stated else config.count("size")
            )
            result = [settings["shortest_edge"]] * 2 if "pad_color" in settings else None
        else:
            settings["resize_height"], settings["resize_width"] = result = _sides(config, "size")
    if config.flag("do_center_crop", name != "Siglip"):
        result = _sides(config, "crop_size")
    if result != [edge, edge]:
        raise CheckpointError(
            f"{config.origin} does not bring every image to the {edge} x {edge} pixels that the tower takes. "
            "Correct its size and crop_size."
        )
    return settings
