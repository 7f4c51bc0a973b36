"""Sliding-window attention: which blocks see only the latest tokens, from a config to GGUF keys to the graph."""

from collections.abc import Iterator, Sequence

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import rope
from nspeed.convert.tensor_map import TensorMap

_SIZE = "attention.sliding_window"
_PATTERN = "attention.sliding_window_pattern"


def slides(index: int, period: int) -> bool:
    """The last block of each period sees everything. With a period of 0, none does."""
    return period == 0 or index % period < period - 1


def set_keys(tensor_map: TensorMap, config: Config, usual: Sequence[bool] | None = None, *, period: int = 0) -> None:
    """Write the config's `sliding_window`, once the blocks are declared. A null turns it off.

    Its `layer_types` say which blocks slide. Without them `usual` does, or else `period`, as the build has it.
    """
    if not config.has("sliding_window") and not period:
        return
    hparams = HParams(tensor_map.metadata)
    implied = [slides(index, period) for index in range(hparams.block_count)]
    sliding = listed_types(config, hparams.block_count) or list(usual or implied)
    # With a period, an absent key means a default window or another RoPE, so "off" is written as the whole context.
    tensor_map.set_keys({_SIZE: config.count("sliding_window", rope.context_length(hparams))})
    if sliding != implied:
        tensor_map.set_keys({_PATTERN: np.array(sliding)})


def set_uniform_keys(tensor_map: TensorMap, config: Config) -> None:
    """Like `set_keys`, for a family whose attention mask is the same in all blocks."""
    if config.has("sliding_window") and not all(listed_types(config, HParams(tensor_map.metadata).block_count)):
        config.refuse("layer_types", "in this model sliding_window holds for every layer. Remove one of the two")
    set_keys(tensor_map, config)


def listed_types(config: Config, count: int) -> list[bool]:
    """Whether each block slides by `layer_types`. It is empty if the config has none."""
    if not config.has("layer_types"):
        return []
    kinds = config.choices("layer_types", count, ("sliding_attention", "full_attention"))
    return [kind == "sliding_attention" for kind in kinds]


def sliding_blocks(
    hparams: HParams, weights: Weights, *, period: int = 0, size: int = 0
) -> Iterator[tuple[Weights, bool]]:
    """Each block, and whether it slides. `period` and `size` are the architecture's, for a file without their keys."""
    listed = hparams.block_flags(_PATTERN)
    if listed is None and hparams.has(_PATTERN):
        period = hparams.count(_PATTERN) if hparams.number(_PATTERN) else 0
    for index, block in enumerate(weights.blocks(hparams.block_count)):
        yield block, hparams.number(_SIZE, size) > 0 and (listed[index] if listed else slides(index, period))


def window_size(hparams: HParams, default: int | None = None) -> int | None:
    """None if the window holds the whole context."""
    size = hparams.count(_SIZE, default)
    return size if size < rope.context_length(hparams) else None


def two_way(hparams: HParams) -> int:
    """The window of bidirectional attention. A file states its whole width, of which half lies on each side."""
    return hparams.count(_SIZE) // 2 + 1


def blocks(hparams: HParams, weights: Weights) -> Iterator[tuple[Weights, int | None]]:
    """Each block, and its window if it has one."""
    for block, sliding in sliding_blocks(hparams, weights):
        yield block, window_size(hparams) if sliding else None
