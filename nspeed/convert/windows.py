"""Sliding windows: which blocks see only the latest tokens, from a config to GGUF keys and from those to the graph."""

from collections.abc import Iterator, Sequence

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.layout import Layout
from nspeed.convert.rope import context_length
from nspeed.convert.shape import Shape, Weights

_SIZE = "attention.sliding_window"
_PATTERN = "attention.sliding_window_pattern"


def slides(index: int, period: int) -> bool:
    """The last block of each period sees everything. With a period of 0, none does."""
    return period == 0 or index % period < period - 1


def map_windows(layout: Layout, config: Config, usual: Sequence[bool] | None = None, *, period: int = 0) -> None:
    """Write the config's `sliding_window`, once the blocks are declared.

    The blocks that slide are those of its `layer_types`, else `usual`, else those of `period`, which is the build's.
    """
    if not config.has("sliding_window"):
        return
    count = Shape(layout.metadata).block_count
    implied = [slides(index, period) for index in range(count)]
    sliding = list(usual or implied)
    if config.has("layer_types"):
        kinds = config.choices("layer_types", count, ("sliding_attention", "full_attention"))
        sliding = [kind == "sliding_attention" for kind in kinds]
    layout.set_keys({_SIZE: config.count("sliding_window")})
    if sliding != implied:
        layout.set_keys({_PATTERN: np.array(sliding)})


def sliding_blocks(shape: Shape, weights: Weights, *, period: int = 0) -> Iterator[tuple[Weights, bool]]:
    """Each block, and whether it slides."""
    listed = shape.block_flags(_PATTERN)
    if listed is None and shape.has(_PATTERN):
        period = shape.count(_PATTERN)
    for index, block in enumerate(weights.blocks(shape.block_count)):
        yield block, shape.number(_SIZE, 0) > 0 and (listed[index] if listed else slides(index, period))


def window_size(shape: Shape) -> int | None:
    """None if the window holds the whole context."""
    return shape.count(_SIZE) if shape.count(_SIZE) < context_length(shape) else None


def windowed_blocks(shape: Shape, weights: Weights, *, period: int = 0) -> Iterator[tuple[Weights, int | None]]:
    """Each block, and its window if it has one."""
    for block, sliding in sliding_blocks(shape, weights, period=period):
        yield block, window_size(shape) if sliding else None
