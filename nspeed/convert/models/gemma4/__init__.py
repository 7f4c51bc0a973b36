"""Gemma 4 with images: a tower of Gemma's own blocks, with 2D RoPE, sees an image in its own shape."""

import math
from functools import partial
from typing import Any

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import rope
from nspeed.convert.layers.vit import reshaped, with_towers
from nspeed.convert.mmproj import Mmproj
from nspeed.convert.models import gemma4_text
from nspeed.convert.models.gemma4 import common
from nspeed.convert.models.gemma4.common import EPSILON_KEY, POSITIONS
from nspeed.convert.tensor_map import Computed, Layers, TensorMap
from nspeed.convert.tensors import CheckpointTensor, constant
from nspeed.formats.source import Floats, Tensor
from nspeed.ir import Builder, Value
from nspeed.media.pixels import TOWER

ARCHITECTURE = gemma4_text.ARCHITECTURE
TOWERS = "gemma4"
PROJECTORS = {"gemma4v": (ARCHITECTURE,)}

_VISION = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "patch_size": 16,
    "position_embedding_size": 10240,
}
_ROPE_BASE = 100.0
_NORMS = {
    "attn_norm": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_UNBOUNDED = 1e38  # A file holds only finite numbers.


def mapping(config: Config) -> TensorMap:
    tensor_map = common.language_model(config)
    if not config.has("vision_config"):
        return tensor_map
    vision = config.section("vision_config").with_defaults(**_VISION)
    width, positions = vision.count("hidden_size"), vision.count("position_embedding_size")
    ropes = vision.only("rope_theta").merged(vision.section("rope_parameters"))
    ropes.one_of("rope_type", ("axial", "default"))
    with_towers(tensor_map, TOWERS).set_keys(
        {
            "nspeed.vision.head_count": vision.count("num_attention_heads"),
            EPSILON_KEY: float(vision.number("rms_norm_eps", 1e-6)),
            "nspeed.vision.activation": vision.activation("hidden_activation", "gelu_pytorch_tanh"),
            "nspeed.vision.rope_freq_base": float(ropes.positive("rope_theta", _ROPE_BASE)),
        }
    )
    tower = Layers(tensor_map.tensors, "v.", "vision_tower.")
    inputs = 3 * vision.count("patch_size") ** 2
    tower.linear("patch_embd", "patch_embedder.input_proj", inputs, width, bias=False, arrange=common.by_channel)
    table = "patch_embedder.position_embedding_table"
    tensor_map[POSITIONS] = tower.source(table, (2, positions, width), reshaped(2 * positions, width))
    if (depth := vision.count("num_hidden_layers")) > 1024:
        vision.refuse("num_hidden_layers", "the limit is 1024")
    for index in range(depth):
        _map_block(Layers(tensor_map.tensors, f"v.blk.{index}.", f"vision_tower.encoder.layers.{index}."), vision)
    if vision.flag("standardize"):
        scale, bias = (tower.source(name, (width,)) for name in ("std_scale", "std_bias"))
        tower["standardize.weight"] = scale
        tower["standardize.bias"] = Computed((scale, bias), (width,), _offsets)
    tensor_map.linear(
        "mm.0", "embed_vision.embedding_projection", width, HParams(tensor_map.metadata).width, bias=False
    )
    settings = partial(common.checkpoint_settings, config, config.section("text_config"))
    tensor_map.media = lambda processor: {"image": _centered(settings(processor, positions))}
    return tensor_map


def _map_block(block: Layers, vision: Config) -> None:
    width, inner, head_dim = map(vision.count, ("hidden_size", "intermediate_size", "head_dim"))
    heads, kv_heads = map(vision.count, ("num_attention_heads", "num_key_value_heads"))
    vision.require_multiple("num_attention_heads", heads, of=kv_heads)
    if head_dim % 4:
        vision.refuse("head_dim", "2D RoPE needs a multiple of 4")
    for name, source in _NORMS.items():
        block.norm(name, source, width, bias=False)
    for name in "qk":
        block.norm(f"attn_{name}_norm", f"self_attn.{name}_norm", head_dim, bias=False)
    for name, source, inputs, outputs in (
        ("attn_q", "self_attn.q_proj", width, heads * head_dim),
        ("attn_k", "self_attn.k_proj", width, kv_heads * head_dim),
        ("attn_v", "self_attn.v_proj", width, kv_heads * head_dim),
        ("attn_output", "self_attn.o_proj", heads * head_dim, width),
        ("ffn_gate", "mlp.gate_proj", width, inner),
        ("ffn_up", "mlp.up_proj", width, inner),
        ("ffn_down", "mlp.down_proj", inner, width),
    ):
        block.linear(name, f"{source}.linear", inputs, outputs, bias=False)
        if vision.flag("use_clipped_linears"):
            parts = tuple(block.source(f"{source}.{bound}", (), _as_vector) for bound in _BOUNDS)
            block[f"{name}_bounds.weight"] = Computed(parts, (len(parts),), _joined_bounds)


def _as_vector(scalar: CheckpointTensor) -> Tensor:
    return constant(scalar.whole().reshape(1))


def _joined_bounds(*bounds: Floats) -> Floats:
    return np.concatenate(bounds).clip(-_UNBOUNDED, _UNBOUNDED)


def _offsets(scale: Floats, bias: Floats) -> Floats:
    """The model takes its bias off first, and the graph adds one last."""
    return -bias * scale


def _centered(settings: dict[str, Any]) -> dict[str, Any]:
    """The tower begins by taking its input from between 0 and 1 to between -1 and 1."""
    mean, std = np.array(settings["mean"]), np.array(settings["std"])
    return settings | {"mean": (mean + std / 2).tolist(), "std": (std / 2).tolist()}


def from_mmproj(mmproj: Mmproj) -> dict[str, Any]:
    mmproj.reshape("v.patch_embd.weight", mmproj.clip.count("embedding_length"), -1)
    for layer in [name.removesuffix(".input_min") for name in mmproj.tensors if name.endswith(".input_min")]:
        mmproj.put(f"{layer}_bounds.weight", _joined_bounds(*(mmproj.take(f"{layer}.{bound}") for bound in _BOUNDS)))
    if "v.std_scale" in mmproj.tensors:
        mmproj.put("v.standardize.weight", scale := mmproj.take("v.std_scale"))
        mmproj.put("v.standardize.bias", _offsets(scale, mmproj.take("v.std_bias")))
    return _centered(common.mmproj_settings(mmproj))


def _clipped_linear(g: Builder, x: Value, block: Weights, name: str) -> Value:
    """The small models keep each layer's input and output within the ranges that they were trained for."""
    if f"{name}_bounds" not in block:
        return g.linear(x, *block[name])
    of_input, of_output = block.fold(f"{name}_bounds", 4).reshape(2, 2).tolist()
    return g.clip(g.linear(g.clip(x, *of_input), *block[name]), *of_output)


def _attend(g: Builder, x: Value, angles: Value, block: Weights, hparams: HParams) -> Value:
    heads, head_dim, eps = (
        hparams.count("nspeed.vision.head_count"),
        block.outputs("attn_q_norm"),
        hparams.number(EPSILON_KEY),
    )

    def normed(name: str, weight: str | None) -> Value:
        return g.rms_norm(_clipped_linear(g, x, block, name), weight, eps=eps, head_dim=head_dim)

    q, k = (normed(name, block[f"{name}_norm"].weight) for name in ("attn_q", "attn_k"))
    q, k = (g.rope(one, angles, head_dim=head_dim, interleaved=False, sections=2) for one in (q, k))
    kv_heads = block.outputs("attn_k") // head_dim
    mixed = g.attention(q, k, normed("attn_v", None), heads=heads, kv_heads=kv_heads, scale=1.0, causal=False)
    return _clipped_linear(g, mixed, block, "attn_output")


def _mlp(g: Builder, x: Value, block: Weights, hparams: HParams) -> Value:
    gate, up = (_clipped_linear(g, x, block, name) for name in ("ffn_gate", "ffn_up"))
    return _clipped_linear(g, g.activation(gate, hparams.text("nspeed.vision.activation")) * up, block, "ffn_down")


def build_towers(g: Builder, hparams: HParams, weights: Weights) -> None:
    width, inputs = weights.tensors[weights["v.patch_embd"].weight].shape
    norm = partial(g.rms_norm, eps=hparams.number(EPSILON_KEY))
    base, head_dim = (
        hparams.positive("nspeed.vision.rope_freq_base", _ROPE_BASE),
        weights.outputs("v.blk.0.attn_q_norm"),
    )
    frequencies = (1 / rope.base_powers(base, head_dim // 2)).tolist()
    angles = g.concat([g.rope_angles(frequencies, positions=g.coordinates(axis)) for axis in (0, 1)])
    x = g.linear(g.features(inputs), *weights["v.patch_embd"]) + common.position_embeddings(g, weights)
    for block in weights.blocks_with("attn_q", "v.blk"):
        attended = _attend(g, norm(x, block["attn_norm"].weight), angles, block, hparams)
        x = x + norm(attended, block["attn_post_norm"].weight)
        x = x + norm(_mlp(g, norm(x, block["ffn_norm"].weight), block, hparams), block["ffn_post_norm"].weight)
    g.tower(TOWER, x)

    means = g.scale(g.features(width), math.sqrt(width))
    if "v.standardize" in weights:
        means = g.conv(means, *weights["v.standardize"])  # With one tap, this scales and shifts each column.
    common.finish_projector(g, means, hparams, weights)
