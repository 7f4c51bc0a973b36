"""The text part of Mistral Small 3.1, Ministral 3 or Devstral Small 2. The vision tower is left out."""

from nspeed.convert import families
from nspeed.convert.config import Config
from nspeed.convert.tensor_map import TensorMap

_SMALL = {
    "vocab_size": 131072,
    "hidden_size": 5120,
    "intermediate_size": 32768,
    "num_hidden_layers": 40,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e9,
    "sliding_window": None,
}


def mapping(config: Config) -> TensorMap:
    text = config.section("text_config")
    if not config.has("text_config"):
        text = text.with_defaults(**_SMALL)
    tensor_map = families.text_model_map(text.with_defaults(model_type="mistral"), "language_model")
    tensor_map.tied = config.flag("tie_word_embeddings", True)
    tensor_map.left_out += tuple(
        f"{base}{part}." for base in ("", "model.") for part in ("vision_tower", "multi_modal_projector")
    )
    return tensor_map
