"""Gemma 4 without a vision transformer: each large patch of an image is projected straight into one row."""

from typing import Any

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.vit import Vit, with_towers
from nspeed.convert.mmproj import Mmproj
from nspeed.convert.models import gemma4_text
from nspeed.convert.models.gemma4 import common
from nspeed.convert.models.gemma4.common import EPSILON_KEY, POOL, POSITIONS
from nspeed.convert.tensor_map import AnyOf, Computed, Source, TensorMap
from nspeed.ir import Builder
from nspeed.media.pixels import TOWER

ARCHITECTURE = gemma4_text.ARCHITECTURE
TOWERS = "gemma4_unified"
PROJECTORS = {"gemma4uv": (ARCHITECTURE,)}

_LAYER_NORM_EPSILON = 1e-5
_PROJECTIONS = ("embed_vision.embedding_projection", "embed_vision.multimodal_embedder.embedding_projection")


def mapping(config: Config) -> TensorMap:
    tensor_map = common.language_model(config)
    if not config.has("vision_config"):
        return tensor_map
    vision = config.section("vision_config")
    width, positions = vision.count("mm_embed_dim", 3840), vision.count("mm_posemb_size", 1120)
    inputs = 3 * (vision.count("patch_size", 16) * vision.count("pooling_kernel_size", POOL)) ** 2
    with_towers(tensor_map, TOWERS).set_keys({EPSILON_KEY: float(vision.number("rms_norm_eps", 1e-6))})
    embedder = Vit(vision, tensor_map, ("vision_embedder.", "embed_vision."))
    for name, source in (("patch_embd", "patch_dense"), ("patch_norm.2", "patch_ln2"), ("patch_norm.3", "pos_norm")):
        embedder.layer(name, source, width)
    for name, source, shape in (
        ("patch_embd.weight", "patch_dense.weight", (width, inputs)),
        ("patch_norm.1.weight", "patch_ln1.weight", (inputs,)),
        ("patch_norm.1.bias", "patch_ln1.bias", (inputs,)),
    ):
        tensor_map[f"v.{name}"] = embedder.source(source, *shape, arrange=common.by_channel)
    table = embedder.source("pos_embedding", positions, 2, width)
    tensor_map[POSITIONS] = Computed((table,), (2 * positions, width), lambda rows: np.vstack(rows.swapaxes(0, 1)))
    shape = (HParams(tensor_map.metadata).width, width)
    tensor_map["mm.0.weight"] = AnyOf(tuple(Source(f"{name}.weight", shape) for name in _PROJECTIONS))
    text = config.section("text_config").with_defaults(use_bidirectional_attention="vision")
    tensor_map.media = lambda processor: {
        "image": _in_large_patches(common.checkpoint_settings(config, text, processor, positions))
    }
    return tensor_map


def _in_large_patches(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {"patch": settings["patch"] * settings["pool"], "pool": 1}


def from_mmproj(mmproj: Mmproj) -> dict[str, Any]:
    return _in_large_patches(common.mmproj_settings(mmproj))


def build_towers(g: Builder, hparams: HParams, weights: Weights) -> None:
    width, inputs = weights.tensors[weights["v.patch_embd"].weight].shape
    x = g.layer_norm(g.features(inputs), *weights["v.patch_norm.1"], eps=_LAYER_NORM_EPSILON)
    x = g.layer_norm(g.linear(x, *weights["v.patch_embd"]), *weights["v.patch_norm.2"], eps=_LAYER_NORM_EPSILON)
    x = x + common.position_embeddings(g, weights)
    g.tower(TOWER, g.layer_norm(x, *weights["v.patch_norm.3"], eps=_LAYER_NORM_EPSILON))
    common.finish_projector(g, g.features(width), hparams, weights)
