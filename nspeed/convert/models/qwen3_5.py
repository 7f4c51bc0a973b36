"""The text part of Qwen3.5, with or without experts. The vision tower is left out."""

from nspeed.convert import families
from nspeed.convert.config import Config
from nspeed.convert.tensor_map import TensorMap

ALIASES = ("qwen3_5_moe",)


def mapping(config: Config) -> TensorMap:
    text = config.section("text_config").without("model_type")
    tensor_map = families.text_model_map(
        text.with_defaults(model_type=f"{config.text('model_type')}_text"), "language_model"
    )
    tensor_map.tied = config.flag("tie_word_embeddings", tensor_map.tied)
    return tensor_map
