"""Llama 3.2's vision tower: all tiles of an image in one sequence, through plain blocks and then gated ones."""

import math
from typing import Any

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.vit import Vit, masked_attention, vision_mlp
from nspeed.convert.processors import HALF_COLORS, image_processor, patch_settings
from nspeed.convert.tensor_map import Computed, Source, TensorMap
from nspeed.convert.tensors import Arrangement, CheckpointTensor, map_rows
from nspeed.errors import CheckpointError
from nspeed.formats.source import Floats, Tensor
from nspeed.ir import Builder, Value
from nspeed.media.pixels import TOWER
from nspeed.media.processors import canvas

_DEFAULTS = {
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_hidden_layers": 32,
    "num_global_layers": 8,
    "num_attention_heads": 16,
    "image_size": 448,
    "patch_size": 14,
    "layer_norm_eps": 1e-5,
    "max_num_tiles": 4,
}
_OUTER_EPS = 1e-5  # Of the norms around the plain blocks, whatever the config says.
_PREFIX = "vision_model."
_BILINEAR = 2


def layer_numbers(config: Config, key: str, usual: list[int], count: int) -> list[int]:
    layers = config.values[key] if config.has(key) else usual
    if not isinstance(layers, list) or not all(type(layer) is int and 0 <= layer < count for layer in layers):
        config.refuse(key, f"it must list layers from 0 to {count - 1}")
    return layers


def _rows_of(width: int) -> Arrangement:
    """Cuts each long row of a table into many. It is too large to read at once."""

    def arrange(tensor: CheckpointTensor) -> Tensor:
        each = tensor.shape[1] // width

        def rows(start: int, stop: int) -> Floats:
            return tensor.rows(start // each, -(-stop // each)).reshape(-1, width)[start % each :][: stop - start]

        return Tensor((tensor.shape[0] * each, width), rows)

    return arrange


def _layer_by_layer(width: int) -> Arrangement:
    """The projector's inputs interleave the intermediate layers' states. The graph concatenates them instead."""

    def reordered(rows: Floats) -> Floats:
        order = np.concatenate([np.arange(width), np.arange(width, rows.shape[1]).reshape(width, -1).T.ravel()])
        return rows.take(order, 1)

    return map_rows(reordered)


def _blocks(vit: Vit, name: str, source: str, count: int, *, gated: bool) -> None:
    for index in range(count):
        block, layer = f"{name}.{index}", f"{source}.layers.{index}"
        vit.block(block, layer, ("input_layernorm", "post_attention_layernorm"), "o", attn_bias=False)
        for part in ("attn", "ffn") if gated else ():
            vit.tensor_map[f"v.{block}.{part}_opening.weight"] = vit.source(f"{layer}.gate_{part}", 1)


def _positions(vit: Vit) -> None:
    config, tensors, width = vit.config, vit.tensor_map.tensors, vit.width
    if (tiles := config.count("max_num_tiles")) > canvas.MOST_TILES:
        config.refuse("max_num_tiles", f"the limit is {canvas.MOST_TILES}")
    grids = [list(grid) for grid in canvas.grids(tiles)]
    config.require("supported_aspect_ratios", grids)
    for name, module, table, rows in (
        ("tile_position", "gated_positional_embedding", "tile_embedding", tiles * (vit.patches + 1)),
        ("pre_tile", "pre_tile_positional_embedding", "embedding", tiles),
        ("post_tile", "post_tile_positional_embedding", "embedding", tiles),
    ):
        shape = (len(grids) + 1, rows * width)
        tensors[f"v.{name}_embd.weight"] = Source(f"{_PREFIX}{module}.{table}.weight", shape, _rows_of(width))
        tensors[f"v.{name}_opening.weight"] = vit.source(f"{module}.gate", 1)

    def with_class(table: Floats, opening: Floats, token: Floats) -> Floats:
        rows: Floats = (1 - np.tanh(opening)) * table
        rows[0] += token
        return rows

    shape = (vit.patches + 1, width)
    parts = vit.source("gated_positional_embedding.embedding", *shape), vit.source("gated_positional_embedding.gate", 1)
    tensors["v.position_embd.weight"] = Computed((*parts, vit.source("class_embedding", width)), shape, with_class)


def map_tower(tensor_map: TensorMap, config: Config, outputs: int) -> Config:
    """Declare the tower and its projector. Returns the tower's config with its defaults."""
    config = config.with_old_names(attention_heads="num_attention_heads").with_aliases(norm_eps="layer_norm_eps")
    vit = Vit(config.with_defaults(**_DEFAULTS), tensor_map, (_PREFIX,))
    vit.map_stem("patch_embedding", "transformer.layers", vit.depth, bias=False)
    if (gated := vit.config.count("num_global_layers")) > 1024:
        config.refuse("num_global_layers", "the limit is 1024")
    _positions(vit)
    vit.layer("pre_ln", "layernorm_pre", vit.width)
    _blocks(vit, "blk", "transformer", vit.depth, gated=False)
    vit.layer("post_ln", "layernorm_post", vit.width)
    _blocks(vit, "global", "global_transformer", gated, gated=True)
    layers = layer_numbers(config, "intermediate_layers_indices", [3, 7, 15, 23, 30], vit.depth)
    # Each layer's output, as in transformers 5. Meta's code takes its input: see docs/media.md.
    tensor_map.set_keys({"nspeed.vision.feature_layers": " ".join(str(layer + 1) for layer in layers)})
    shape = (outputs, vit.width * (1 + len(layers)))
    tensor_map["mm.0.weight"] = Source("multi_modal_projector.weight", shape, _layer_by_layer(vit.width))
    tensor_map["mm.0.bias"] = Source("multi_modal_projector.bias", (outputs,))
    return vit.config


def tower_settings(processor: Config, vision: Config) -> dict[str, Any]:
    edge, tiles = vision.count("image_size"), vision.count("max_num_tiles")
    images = image_processor(processor).with_defaults(resample=_BILINEAR, **HALF_COLORS)
    sides = {images.section("size").count(side, 224) for side in ("height", "width")}
    if sides != {edge} or images.count("max_image_tiles", 4) != tiles:
        raise CheckpointError(
            f"{images.origin} does not cut the {tiles} tiles of {edge} x {edge} pixels that the tower takes. "
            "Correct its size and max_image_tiles."
        )
    return {"kind": "canvas", "tiles": tiles, **patch_settings(images, vision)}


def gate(weights: Weights, name: str) -> float:
    """The factor that a learned tanh gate gives, or 1 if there is none. Files name such a gate `*_opening`."""
    return math.tanh(weights.fold(name, 1)[0]) if name in weights else 1.0


def _gated_block(g: Builder, x: Value, masks: list[Value], block: Weights, hparams: HParams) -> Value:
    x = x + g.scale(masked_attention(g, x, masks, block, hparams), gate(block, "attn_opening"))
    return x + g.scale(vision_mlp(g, x, block, hparams), gate(block, "ffn_opening"))


def build_towers(g: Builder, hparams: HParams, weights: Weights) -> None:
    tables = {name: (weights[f"v.{name}_embd"].weight, gate(weights, f"v.{name}_opening")) for name in canvas.TABLES}
    for name, (table, factor) in tables.items():
        g.tower(canvas.TABLES[name], g.embed(g.tokens, table, factor=factor))

    width, inputs = weights.tensors[weights["v.patch_embd"].weight].shape
    patches, of_tile = g.split(g.features(inputs + width), [inputs, width])
    x = g.linear(patches, *weights["v.patch_embd"]) + of_tile + g.embed(g.positions, weights["v.position_embd"].weight)
    g.tower(canvas.PATCHES, g.layer_norm(x, *weights["v.pre_ln"], eps=_OUTER_EPS))

    x, of_tile, *masks = g.split(g.features(2 * width + 2), [width, width, 1, 1])
    states = [x]
    for block in weights.blocks_with("attn_q", "v.blk"):
        states.append(_gated_block(g, states[-1], masks, block, hparams))
    x = g.layer_norm(states[-1], *weights["v.post_ln"], eps=_OUTER_EPS) + of_tile
    for block in weights.blocks_with("attn_q", "v.global"):
        x = _gated_block(g, x, masks, block, hparams)
    chosen = [states[int(layer)] for layer in hparams.text("nspeed.vision.feature_layers", "").split()]
    g.tower(TOWER, g.linear(g.concat([x, *chosen]), *weights["mm.0"]))
