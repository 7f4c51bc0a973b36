"""Qwen3.5, with or without experts: its text model, and Qwen3-VL's tower without DeepStack."""

from nspeed.convert import families
from nspeed.convert.config import Config
from nspeed.convert.models.qwen3_vl import vision
from nspeed.convert.tensor_map import TensorMap

ALIASES = ("qwen3_5_moe",)
TEXT_ONLY_CAUSAL_CLASS = True
_TOKENS = {"image_token_id": 248056, "vision_start_token_id": 248053, "vision_end_token_id": 248054}


def mapping(config: Config) -> TensorMap:
    text = config.section("text_config").without("model_type")
    tensor_map = families.text_model_map(
        text.with_defaults(model_type=f"{config.text('model_type')}_text"), "language_model"
    )
    tensor_map.tied = config.flag("tie_word_embeddings", tensor_map.tied)
    return vision.map_tower(tensor_map, config, _TOKENS, {}) if config.has("vision_config") else tensor_map
