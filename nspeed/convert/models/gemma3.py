"""The text part of a Gemma 3 that also sees images. The vision tower is left out."""

from nspeed.convert.config import Config
from nspeed.convert.models import gemma3_text
from nspeed.convert.tensor_map import TensorMap

ARCHITECTURE = gemma3_text.ARCHITECTURE


def mapping(config: Config) -> TensorMap:
    text = config.section("text_config")
    # transformers' multimodal class would pass over it.
    text.require("final_logit_softcapping", None)
    tensor_map = gemma3_text.mapping(text)
    tensor_map.tied = config.flag("tie_word_embeddings", True)
    tensor_map.base_prefix = "language_model.model."
    tensor_map.other_prefixes = ("language_model.", "model.language_model.")
    tensor_map.left_out = tuple(
        f"{base}{part}." for base in ("", "model.") for part in ("vision_tower", "multi_modal_projector")
    )
    return tensor_map
