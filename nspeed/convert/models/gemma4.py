"""The text part of a Gemma 4 that also takes images and sound. Their towers and embedders are left out."""

from nspeed.convert import families
from nspeed.convert.config import Config
from nspeed.convert.models import gemma4_text
from nspeed.convert.tensor_map import TensorMap

ARCHITECTURE = gemma4_text.ARCHITECTURE
ALIASES = ("gemma4_unified",)

_MEDIA_PARTS = ("vision_tower", "audio_tower", "vision_embedder", "embed_vision", "embed_audio")


def mapping(config: Config) -> TensorMap:
    text = config.section("text_config").without("model_type")
    tensor_map = families.tensor_map_for(text.with_defaults(model_type=f"{config.text('model_type')}_text"))
    tensor_map.tied = config.flag("tie_word_embeddings", True)
    tensor_map.base_prefix = "model.language_model."
    tensor_map.other_prefixes = ("language_model.", "language_model.model.")
    tensor_map.left_out = tuple(f"{base}{part}." for base in ("", "model.") for part in _MEDIA_PARTS)
    return tensor_map
