"""LLaVA: the states of a CLIP or SigLIP tower go through an MLP, into the prompt of a text model of any family."""

from typing import Any

from nspeed.convert.config import Config
from nspeed.convert.families import text_model_map
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.vit import CLIP, SIGLIP, Vit, map_projector, project, vision_states, with_towers
from nspeed.convert.processors import square_settings
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder
from nspeed.media.pixels import TOWER

TOWERS = "llava"

_VISION_MODELS = {"clip_vision_model": CLIP, "siglip_vision_model": SIGLIP}
_CLIP_LARGE = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
}


def mapping(config: Config) -> TensorMap:
    tensor_map = language_model(TOWERS, config)
    vision = config.section("vision_config") if config.has("vision_config") else Config(_CLIP_LARGE, config.origin)
    if (tower := vision.text("model_type", "clip_vision_model")) not in _VISION_MODELS:
        vision.refuse("model_type", f"nspeed has the towers {' and '.join(_VISION_MODELS)}")
    is_clip = tower == "clip_vision_model"
    vision = vision.with_defaults(**_VISION_MODELS[tower])
    vit = Vit(vision, tensor_map, ("vision_tower.vision_model.", "vision_tower."))
    layers = chosen_layers(config, -2, vit.depth + 1)
    vit.map_clip(max(layers), has_class=is_clip, final_norm=False)
    sources = [f"multi_modal_projector.linear_{number}" for number in (1, 2)]
    map_projector(tensor_map, sources, vit.width * len(layers), bias=config.flag("multimodal_projector_bias", True))
    tensor_map.set_keys({"nspeed.vision.feature_layers": " ".join(map(str, layers))})
    rows = row_settings(config, has_class=is_clip)
    usual = "CLIP" if is_clip else "Siglip"
    tensor_map.media = lambda processor: {"image": rows | square_settings(processor, vision, usual)}
    return tensor_map


def language_model(towers: str, config: Config) -> TensorMap:
    text = config.section("text_config")
    # transformers' LLaVA puts a plain head on the text model, whatever that family's own head does.
    text = Config({**text.values, "final_logit_softcapping": None, "logits_scaling": None}, text.origin)
    tensor_map = with_towers(text_model_map(text, "language_model"), towers)
    tensor_map.tied |= config.flag("tie_word_embeddings", False)
    tensor_map.set_keys({"nspeed.projector.activation": config.activation("projector_hidden_act", "gelu")})
    return tensor_map


def chosen_layers(config: Config, default: int, count: int) -> list[int]:
    """`vision_feature_layer` as numbers from 0 among `count` states."""
    given = config.values["vision_feature_layer"] if config.has("vision_feature_layer") else default
    layers = given if isinstance(given, list) else [given]
    if not layers or not all(type(layer) is int and -count <= layer < count for layer in layers):
        config.refuse("vision_feature_layer", f"the tower has {count} states to choose from")
    return [layer % count for layer in layers]


def row_settings(config: Config, *, has_class: bool) -> dict[str, Any]:
    if (strategy := config.text("vision_feature_select_strategy", "default")) not in ("default", "full"):
        config.refuse("vision_feature_select_strategy", 'it must be "default" or "full"')
    token = config.with_aliases(image_token_id="image_token_index").token_id("image_token_index", 32000)
    return {"kind": "square", "token": token, "class_rows": int(has_class), "dropped_rows": int(strategy == "default")}


def build_towers(g: Builder, hparams: HParams, weights: Weights) -> None:
    states = vision_states(g, hparams, weights)
    chosen = [states[int(layer)] for layer in hparams.text("nspeed.vision.feature_layers", "-1").split()]
    g.tower(TOWER, project(g, g.concat(chosen) if len(chosen) > 1 else chosen[0], hparams, weights))
