"""What Gemma 4's two ways of seeing share: the wrapper, the processor, the position tables and the projector."""

from typing import Any

import numpy as np

from nspeed.convert import families
from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.mmproj import Mmproj
from nspeed.convert.processors import BICUBIC, color_settings, image_processor
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import CheckpointTensor
from nspeed.formats.source import Tensor
from nspeed.ir import Builder, Value
from nspeed.media.pixels import PROJECTOR

EPSILON_KEY = "nspeed.vision.layer_norm_epsilon"
POSITIONS = "v.position_embd.weight"  # The table of columns, and below it that of rows.
POOL = 3

_START, _TOKEN, _END = "<|image>", "<|image|>", "<image|>"
_LAYOUT = {"kind": "scaled", "before": _START, "after": _END}
_ROWS = 280
_OF_SOUND, _OF_IMAGES = ("audio_tower", "embed_audio"), ("vision_tower", "vision_embedder", "embed_vision")


def language_model(config: Config) -> TensorMap:
    """The text model inside a multimodal checkpoint. The audio encoder is left out."""
    text = config.section("text_config").without("model_type")
    tensor_map = families.tensor_map_for(text.with_defaults(model_type=f"{config.text('model_type')}_text"))
    tensor_map.tied = config.flag("tie_word_embeddings", True)
    tensor_map.base_prefix = "model.language_model."
    tensor_map.other_prefixes = ("language_model.", "language_model.model.", "model.")
    # The unused keys of blocks that share are known by the ends of their names, which the tower's blocks have too.
    unused = [name for name in tensor_map.buffers if name.startswith("layers.")]
    tensor_map.buffers = tuple(name for name in tensor_map.buffers if name not in unused)
    tensor_map.left_out += tuple(
        base + name for base in (tensor_map.base_prefix, *tensor_map.other_prefixes) for name in unused
    )
    parts = _OF_SOUND if config.has("vision_config") else (*_OF_SOUND, *_OF_IMAGES)
    tensor_map.left_out += tuple(f"{base}{part}." for base in ("", "model.") for part in parts)
    return tensor_map


def by_channel(tensor: CheckpointTensor) -> Tensor:
    """The last axis runs over a patch's pixels and then their channels. Our patches go channel by channel."""

    def rows(start: int, stop: int) -> Any:
        values = tensor.rows(start, stop) if len(tensor.shape) > 1 else tensor.read()
        ordered = np.swapaxes(values.reshape(*values.shape[:-1], -1, 3), -1, -2).reshape(values.shape)
        return ordered if len(tensor.shape) > 1 else ordered[start:stop]

    return Tensor(tensor.shape, rows)


def checkpoint_settings(config: Config, text: Config, processor: Config, positions: int) -> dict[str, Any]:
    vision, images = config.section("vision_config"), image_processor(processor)
    images = images.with_defaults(do_normalize=False, image_mean=0, image_std=1)
    images.require("do_resize", True)
    patch, pool = vision.count("patch_size", 16), vision.count("pooling_kernel_size", POOL)
    images.require("patch_size", patch)
    images.require("pooling_kernel_size", pool)
    return {
        **_LAYOUT,
        "token": config.token_id("image_token_id", 258880),
        "runs_as": text.token_id("pad_token_id", 0),
        "two_way": text.text("use_bidirectional_attention", "") == "vision",
        "rows": images.count("max_soft_tokens", _ROWS),
        "patch": patch,
        "pool": pool,
        "positions": positions,
        **color_settings(images),
    }


def mmproj_settings(mmproj: Mmproj) -> dict[str, Any]:
    mmproj.rename("mm.input_projection.weight", "mm.0.weight")
    mmproj.reshape(POSITIONS, -1, mmproj.clip.count("embedding_length"))
    for text in (_START, _END):
        mmproj.token(text)
    return {
        **_LAYOUT,
        "token": mmproj.token(_TOKEN),
        "runs_as": mmproj.token("<pad>"),
        # No key says so. Of the published models, those with per-layer embeddings are the causal ones.
        "two_way": not mmproj.text.number("embedding_length_per_layer_input", 0),
        "rows": _ROWS,
        "patch": mmproj.clip.count("patch_size"),
        "pool": mmproj.clip.count("projector.scale_factor", POOL),
        "positions": mmproj.tensors[POSITIONS].shape[0] // 2,
        "resample": BICUBIC,
        **mmproj.colors(),
    }


def position_embeddings(g: Builder, weights: Weights) -> Value:
    """A patch's coordinates are its column, its row, and that row's place in the table."""
    table = weights["v.position_embd"].weight
    return g.embed(g.coordinates(0), table) + g.embed(g.coordinates(2), table)


def finish_projector(g: Builder, x: Value, hparams: HParams, weights: Weights) -> None:
    g.tower(PROJECTOR, g.linear(g.rms_norm(x, None, eps=hparams.number(EPSILON_KEY)), *weights["mm.0"]))
