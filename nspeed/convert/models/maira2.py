"""MAIRA-2: a LLaVA for chest X-rays, with a DINOv2 backbone as its tower and an MLP of any depth after it."""

from typing import Any

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import mlp
from nspeed.convert.layers.vit import VISION_SIZES, Vit, map_projector, project, vision_norm, vision_states
from nspeed.convert.models import llava
from nspeed.convert.processors import square_settings
from nspeed.convert.tensor_map import Computed, TensorMap
from nspeed.formats.source import Floats
from nspeed.ir import Builder
from nspeed.media.pixels import TOWER

TOWERS = "maira2"

_DINO = {**VISION_SIZES, "image_size": 224, "patch_size": 14, "layer_norm_eps": 1e-6, "reshape_hidden_states": True}


def mapping(config: Config) -> TensorMap:
    tensor_map = llava.language_model(TOWERS, config)
    vision = config.section("vision_config").with_defaults(**_DINO)
    vision.require("model_type", "dinov2")
    vision.require("reshape_hidden_states", False)
    vit = Vit(vision, tensor_map, ("vision_tower.",))
    stages = _stages(vision, vit.depth)
    layer, *others = llava.chosen_layers(config, -2, len(stages))
    if others:
        config.refuse("vision_feature_layer", "this model takes one layer")
    _map_backbone(vit, stages[layer])
    if (count := config.count("projector_n_layers", 4)) > 64:
        config.refuse("projector_n_layers", "the limit is 64")
    sources = [f"multi_modal_projector.layers.{2 * index}" for index in range(count)]
    map_projector(tensor_map, sources, vit.width, bias=True)
    rows = llava.row_settings(config, has_class=True)

    def media(processor: Config) -> dict[str, Any]:
        # MAIRA-2's own processor first spreads an X-ray's grey levels over the whole range.
        names = (one.text("processor_class", "") for one in (processor, processor.section("image_processor")))
        stretch = {"stretch_grey": "Maira2Processor" in names}
        return {"image": rows | square_settings(processor, vision, "Bit") | stretch}

    tensor_map.media = media
    return tensor_map


def _stages(vision: Config, depth: int) -> list[int]:
    """After how many blocks each of the backbone's feature maps is taken."""
    names = ["stem", *(f"stage{number}" for number in range(1, min(depth, 1024) + 1))]
    key = "out_features" if vision.has("out_features") else "out_indices"
    given = vision.values.get(key) or [-1]
    try:
        return sorted(names.index(one if key == "out_features" else names[one]) for one in given)
    except (IndexError, TypeError, ValueError):
        vision.refuse(key, f"the backbone has a stem and {depth} stages")


def _scaled(values: Floats, factors: Floats) -> Floats:
    return (values.T * factors).T


def _map_backbone(vit: Vit, used: int) -> None:
    vision, width, tensors = vit.config, vit.width, vit.tensor_map.tensors
    patches, inner = "embeddings.patch_embeddings.projection", int(width * vision.positive("mlp_ratio", 4))
    vit.map_stem(patches, "encoder.layer", used, bias=True)
    table = vit.source("embeddings.position_embeddings", 1, vit.patches + 1, width)
    vit.class_positions(table, vit.source("embeddings.cls_token", 1, 1, width), vit.source(f"{patches}.bias", width))
    vit.leave_out("embeddings.mask_token")
    if gated := vision.flag("use_swiglu_ffn", False):
        inner = -(-int(inner * 2 / 3) // 8) * 8
        vit.tensor_map.set_keys({"nspeed.vision.gated": True, "nspeed.vision.activation": "silu"})
    up, down = ("weights_in", "weights_out") if gated else ("fc1", "fc2")
    for index in range(used):
        name, source = f"blk.{index}", f"encoder.layer.{index}"
        vit.layer(f"{name}.attn_norm", f"{source}.norm1", width)
        for part in ("query", "key", "value"):
            bias = vision.flag("qkv_bias", True)
            vit.layer(f"{name}.attn_{part[0]}", f"{source}.attention.attention.{part}", width, width, bias=bias)
        vit.layer(f"{name}.ffn_norm", f"{source}.norm2", width)
        vit.layer(f"{name}.ffn_up", f"{source}.mlp.{up}", 2 * inner if gated else inner, width)
        # Each branch ends in a LayerScale, which is folded into the layer before it.
        ends = (("attn_output", "attention.output.dense", width), ("ffn_down", f"mlp.{down}", inner))
        for number, (ours, theirs, inputs) in enumerate(ends, 1):
            factors = vit.source(f"{source}.layer_scale{number}.lambda1", width)
            for role, shape in (("weight", (width, inputs)), ("bias", (width,))):
                stored = vit.source(f"{source}.{theirs}.{role}", *shape)
                tensors[f"v.{name}.{ours}.{role}"] = Computed((stored, factors), shape, _scaled)
    if vision.flag("apply_layernorm", True):
        vit.layer("post_ln", "layernorm", width)
    else:
        vit.leave_out("layernorm.")


def build_towers(g: Builder, hparams: HParams, weights: Weights) -> None:
    feed_forward = mlp.fused_gated if hparams.flag("nspeed.vision.gated", False) else mlp.plain
    states = vision_norm(g, vision_states(g, hparams, weights, feed_forward)[-1], weights, "v.post_ln", hparams)
    g.tower(TOWER, project(g, states, hparams, weights))
