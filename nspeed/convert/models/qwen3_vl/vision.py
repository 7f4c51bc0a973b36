"""The tower of Qwen3-VL and Qwen3.5: a vision transformer for any resolution, with 2-D RoPE and patch mergers."""

import math
from typing import Any

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import rope
from nspeed.convert.layers.vit import Vit, reshaped, vision_mlp, vision_norm, with_towers
from nspeed.convert.mmproj import Mmproj
from nspeed.convert.processors import BICUBIC, CLIP_COLORS, image_processor, patch_settings
from nspeed.convert.tensor_map import TensorMap
from nspeed.errors import CheckpointError, ModelFileError
from nspeed.ir import Builder, Value
from nspeed.limits import MAX_BLOCKS
from nspeed.media.pixels import PROJECTOR, TOWER
from nspeed.media.processors.grid import POSITIONS

TOWERS = "qwen3_vl"
PREFIXES = ("model.visual.", "visual.")
DEEPSTACK_KEY = "n_deepstack_layers"

_SIZES = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
}
_EPSILON = 1e-6
_ROPE_BASE = "nspeed.vision.rope_freq_base"
# The processor's name for each of the tower's settings, and its default there.
_SHARED = {
    "patch_size": ("patch_size", 14),
    "spatial_merge_size": ("merge_size", 2),
    "temporal_patch_size": ("temporal_patch_size", 2),
}
# For each of our settings, the config's key and the token's text.
_TOKENS = {
    "token": ("image_token_id", "<|image_pad|>"),
    "opening": ("vision_start_token_id", "<|vision_start|>"),
    "closing": ("vision_end_token_id", "<|vision_end|>"),
}
_PUBLISHED_PIXELS = {"min_pixels": 256**2, "max_pixels": 4096**2}  # An mmproj file seldom states them.


def _vision_config(config: Config) -> Config:
    vision = config.section("vision_config").with_aliases(num_attention_heads="num_heads", num_hidden_layers="depth")
    return vision.with_defaults(**_SIZES)


def _listed_layers(vision: Config) -> list[int]:
    listed = vision.values.get("deepstack_visual_indexes", [8, 16, 24]) or []
    if not isinstance(listed, list | tuple) or not all(type(layer) is int for layer in listed):
        vision.refuse("deepstack_visual_indexes", "it must be a list of layer numbers")
    return list(listed)


def deepstack_mergers(config: Config, blocks: int) -> dict[int, int]:
    """For each layer of the tower whose states reach one of the decoder's `blocks`, the number of its merger."""
    listed = _listed_layers(vision := _vision_config(config))
    layers = sorted({layer for layer in listed if 0 <= layer < vision.count("depth")})
    return {layer: listed.index(layer) for layer in layers[:blocks]}


def map_tower(tensor_map: TensorMap, config: Config, tokens: dict[str, int], deepstack: dict[int, int]) -> TensorMap:
    """`tokens` has the family's usual ids, and `deepstack` comes from `deepstack_mergers`."""
    tensor_map.left_out = tuple(start for start in tensor_map.left_out if start not in PREFIXES)
    vit = Vit(vision := _vision_config(config), with_towers(tensor_map, TOWERS), PREFIXES)
    width, inner, merged = vit.width, vision.count("intermediate_size"), vision.count("spatial_merge_size") ** 2
    _set_keys(tensor_map, vision)
    kernel = (3, vision.count("temporal_patch_size"), *[vision.count("patch_size")] * 2)
    vit.layer("patch_embd", "patch_embed.proj", width)
    flat = reshaped(width, math.prod(kernel))
    tensor_map["v.patch_embd.weight"] = vit.source("patch_embed.proj.weight", width, *kernel, arrange=flat)
    vit.layer("position_embd", "pos_embed", vision.count("num_position_embeddings"), width, bias=False)
    for index in range(vision.count("depth")):
        ours, theirs = f"blk.{index}", f"blocks.{index}"
        vit.layer(f"{ours}.attn_norm", f"{theirs}.norm1", width)
        vit.layer(f"{ours}.attn_qkv", f"{theirs}.attn.qkv", 3 * width, width)
        vit.layer(f"{ours}.attn_output", f"{theirs}.attn.proj", width, width)
        vit.layer(f"{ours}.ffn_norm", f"{theirs}.norm2", width)
        vit.layer(f"{ours}.ffn_up", f"{theirs}.mlp.linear_fc1", inner, width)
        vit.layer(f"{ours}.ffn_down", f"{theirs}.mlp.linear_fc2", width, inner)

    def map_merger(source: str, *names: str) -> None:
        for number, outputs in enumerate((merged * width, vision.count("out_hidden_size"))):
            layer = f"{source}.linear_fc{number + 1}"
            tensor_map[f"{names[number]}.weight"] = vit.source(f"{layer}.weight", outputs, merged * width)
            tensor_map[f"{names[number]}.bias"] = vit.source(f"{layer}.bias", outputs)

    vit.layer("post_ln", "merger.norm", width)
    map_merger("merger", "mm.0", "mm.2")
    for layer, number in deepstack.items():
        vit.layer(f"deepstack.{layer}.norm", f"deepstack_merger_list.{number}.norm", merged * width)
        map_merger(f"deepstack_merger_list.{number}", f"v.deepstack.{layer}.fc1", f"v.deepstack.{layer}.fc2")
    # transformers has a merger for each listed layer, also for one that it never reaches.
    spare = set(range(len(_listed_layers(vision)))) - set(deepstack.values())
    vit.leave_out(*(f"deepstack_merger_list.{number}." for number in sorted(spare)))
    ids = {setting: config.token_id(key, tokens[key]) for setting, (key, _) in _TOKENS.items()}
    rows = {"kind": "grid", **ids, "deepstack": len(deepstack)}
    tensor_map.media = lambda processor: {"image": rows | _settings(HParams(tensor_map.metadata), vision, processor)}
    return tensor_map


def _set_keys(tensor_map: TensorMap, vision: Config) -> None:
    width, heads = vision.count("hidden_size"), vision.count("num_heads")
    vision.require("in_channels", 3)
    vision.require_multiple("hidden_size", width, of=heads)
    vision.require("head_dim", width // heads)
    if width // heads % 4:
        vision.refuse("num_heads", "2-D RoPE needs heads whose width is a multiple of 4")
    if vision.count("depth") > MAX_BLOCKS:
        vision.refuse("depth", f"the limit is {MAX_BLOCKS}")
    settings = rope.read_settings(vision)
    if settings.text("rope_type", "axial") not in ("axial", "default"):
        settings.refuse("rope_type", "the tower's RoPE is axial")
    tensor_map.set_keys(
        {
            "nspeed.vision.head_count": heads,
            "nspeed.vision.layer_norm_epsilon": _EPSILON,
            "nspeed.vision.activation": vision.activation("hidden_act", "gelu_pytorch_tanh"),
            _ROPE_BASE: settings.positive("rope_theta"),
        }
    )


def _settings(text: HParams, vision: Config, processor: Config) -> dict[str, Any]:
    if vision.count("out_hidden_size") != text.width:
        vision.refuse("out_hidden_size", f"the text model is {text.width} wide")
    if text.has("nspeed.rope.dynamic_factor") or text.text("rope.scaling.type", "none") == "longrope":
        raise CheckpointError(
            "With images, nspeed does not follow a RoPE that changes with the length. Convert it with --text_only."
        )
    images = image_processor(processor).with_defaults(**CLIP_COLORS)
    images.require("do_resize", True)
    for key, (name, usual) in _SHARED.items():
        if (found := images.count(name, usual)) != vision.count(key):
            raise CheckpointError(
                f"{images.origin} has a {name} of {found}, and the tower takes {vision.count(key)}. Correct it."
            )
    size = images.section("size")
    edge = math.isqrt(vision.count("num_position_embeddings")) * vision.count("patch_size")
    return {
        **patch_settings(images, vision.without("image_size").with_defaults(image_size=edge)),
        "merge": vision.count("spatial_merge_size"),
        "frames": vision.count("temporal_patch_size"),
        "min_pixels": images.count("min_pixels", size.count("shortest_edge", 56**2)),
        "max_pixels": images.count("max_pixels", size.count("longest_edge", 1280 * 28**2)),
    }


def from_mmproj(mmproj: Mmproj) -> dict[str, Any]:
    # llama.cpp has a kernel for each of two frames, and a still image is the same in both.
    kernel = mmproj.take("v.patch_embd.weight") + mmproj.take("v.patch_embd.weight.1")
    mmproj.put("v.patch_embd.weight", kernel.reshape(len(kernel), -1))
    mmproj.set_keys({"nspeed.vision.layer_norm_epsilon": _EPSILON})  # Its converter writes the text model's.
    deepstack = sum(name.startswith("v.deepstack.") and name.endswith(".norm.weight") for name in mmproj.tensors)
    if deepstack != (expected := mmproj.text.number(DEEPSTACK_KEY, 0)):
        raise ModelFileError(
            f"The mmproj file has {deepstack} DeepStack layers, and the text model takes {expected:g}. "
            "Use the one that was published with this model."
        )
    return {
        "kind": "grid",
        **{setting: mmproj.token(text) for setting, (_, text) in _TOKENS.items()},
        "size": mmproj.clip.count("image_size"),
        "patch": mmproj.clip.count("patch_size"),
        "resample": BICUBIC,
        "merge": mmproj.clip.count("spatial_merge_size", 2),
        "frames": 1,
        "deepstack": deepstack,
        **{key: mmproj.clip.count(f"image_{key}", usual) for key, usual in _PUBLISHED_PIXELS.items()},
        **mmproj.colors(),
    }


def _merger(g: Builder, x: Value, weights: Weights, first: str, second: str) -> Value:
    return g.linear(g.activation(g.linear(x, *weights[first]), "gelu"), *weights[second])


def build_towers(g: Builder, hparams: HParams, weights: Weights) -> None:
    """A patch's features are its pixels, and then its row of the table of positions, stretched to the image."""
    g.tower(POSITIONS, g.embed(g.positions, weights["v.position_embd"].weight))

    heads = hparams.count("nspeed.vision.head_count")
    width, inputs = weights.tensors[weights["v.patch_embd"].weight].shape
    head_dim = width // heads
    # One half of each head's pairs turns with the patch's row, and the other with its column.
    frequencies = (1 / rope.base_powers(hparams.positive(_ROPE_BASE, rope.DEFAULT_BASE), head_dim // 2)).tolist()
    angles = g.rope_angles(2 * frequencies, axes=[axis for axis in (0, 1) for _ in frequencies])
    pixels, positions = g.split(g.features(inputs + width), [inputs, width])
    x = g.linear(pixels, *weights["v.patch_embd"]) + positions
    deepstack: dict[str, Value] = {}
    for index, block in enumerate(weights.blocks_with("attn_qkv", "v.blk")):
        q, k, v = g.split(g.linear(vision_norm(g, x, block, "attn_norm", hparams), *block["attn_qkv"]), [width] * 3)
        q, k = (g.rope(one, angles, head_dim=head_dim, interleaved=False) for one in (q, k))
        mixed = g.attention(q, k, v, heads=heads, kv_heads=heads, scale=head_dim**-0.5, causal=False)
        x = x + g.linear(mixed, *block["attn_output"])
        x = x + vision_mlp(g, x, block, hparams)
        if f"v.deepstack.{index}.fc1" in weights:
            deepstack[f"v.deepstack.{index}"] = x
    g.tower(TOWER, g.concat([vision_norm(g, x, weights, "v.post_ln", hparams), *deepstack.values()]))

    merged = weights.tensors[weights["mm.0"].weight].shape[1]
    last, *earlier = g.split(g.features(merged * (1 + len(deepstack))), [merged] * (1 + len(deepstack)))
    rows = [_merger(g, last, weights, "mm.0", "mm.2")]
    for name, x in zip(deepstack, earlier, strict=True):
        rows.append(
            _merger(g, vision_norm(g, x, weights, f"{name}.norm", hparams), weights, f"{name}.fc1", f"{name}.fc2")
        )
    g.tower(PROJECTOR, g.concat(rows))
