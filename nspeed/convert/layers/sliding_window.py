"""Sliding windows: which blocks see only the latest tokens, from a config to GGUF keys and from those to the graph."""

from collections.abc import Iterator, Sequence

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.rope import context_length
from nspeed.convert.tensor_map import TensorMap

_SIZE = "attention.sliding_window"
_PATTERN = "attention.sliding_window_pattern"


def slides(index: int, period: int) -> bool:
    """The last block of each period sees everything. With a period of 0, none does."""
    return period == 0 or index % period < period - 1


def map_windows(layout: TensorMap, config: Config, usual: Sequence[bool] | None = None, *, period: int = 0) -> None:
    """Write the config's `sliding_window`, once the blocks are declared. A null turns it off.

    The blocks that slide are those of its `layer_types`, else `usual`, else those of `period`, which is the build's.
    """
    if not config.has("sliding_window") and not period:
        return
    shape = HParams(layout.metadata)
    implied = [slides(index, period) for index in range(shape.block_count)]
    sliding = _listed(config, shape.block_count) or list(usual or implied)
    # With a period, an absent key would mean a default window or another RoPE, so "off" is one that holds everything.
    layout.set_keys({_SIZE: config.count("sliding_window", context_length(shape))})
    if sliding != implied:
        layout.set_keys({_PATTERN: np.array(sliding)})


def map_one_window(layout: TensorMap, config: Config) -> None:
    """Like `map_windows`, for a family whose attention mask is the same in all blocks."""
    if config.has("sliding_window") and not all(_listed(config, HParams(layout.metadata).block_count)):
        config.refuse("layer_types", "in this model sliding_window holds for every layer. Remove one of the two")
    map_windows(layout, config)


def _listed(config: Config, count: int) -> list[bool]:
    """Whether each block slides by `layer_types`. It is empty if the config has none."""
    if not config.has("layer_types"):
        return []
    kinds = config.choices("layer_types", count, ("sliding_attention", "full_attention"))
    return [kind == "sliding_attention" for kind in kinds]


def sliding_blocks(
    shape: HParams, weights: Weights, *, period: int = 0, size: int = 0
) -> Iterator[tuple[Weights, bool]]:
    """Each block, and whether it slides. `period` and `size` are the architecture's, for a file without their keys."""
    listed = shape.block_flags(_PATTERN)
    if listed is None and shape.has(_PATTERN):
        period = shape.count(_PATTERN) if shape.number(_PATTERN) else 0
    for index, block in enumerate(weights.blocks(shape.block_count)):
        yield block, shape.number(_SIZE, size) > 0 and (listed[index] if listed else slides(index, period))


def window_size(shape: HParams, default: int | None = None) -> int | None:
    """None if the window holds the whole context."""
    size = shape.count(_SIZE, default)
    return size if size < context_length(shape) else None


def windowed_blocks(shape: HParams, weights: Weights) -> Iterator[tuple[Weights, int | None]]:
    """Each block, and its window if it has one."""
    for block, sliding in sliding_blocks(shape, weights):
        yield block, window_size(shape) if sliding else None
