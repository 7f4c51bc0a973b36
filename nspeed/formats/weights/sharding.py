"""Shards of weights for tensor parallelism: the rows that one rank needs, in memory of their own.

A shard is read, not mapped: the system maps a file in runs of up to 2 MB, which would bring other ranks' rows along.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from nspeed.formats.source import Bytes, Floats
from nspeed.formats.weights.codes import PANEL_ROWS, Codes, ceil_div, pack
from nspeed.formats.weights.ggml_weights import GgmlWeight, retiled
from nspeed.formats.weights.stored import CopiedWeight, Weight, load_copies
from nspeed.formats.weights.weight_format import Plain, Tiled


@dataclass(frozen=True)
class Rows:
    """Runs of a matrix's rows, one below the other. The rows of a stack are those of all its matrices in turn."""

    of: str
    runs: tuple[range, ...]
    shape: tuple[int, ...]

    def within(self, start: int, stop: int) -> Iterator[range]:
        """The runs of the whole matrix that hold the shard's rows from `start` to `stop`."""
        for run in self.runs:
            if part := run[max(0, start) : max(0, stop)]:
                yield part
            start, stop = start - len(run), stop - len(run)


@dataclass(frozen=True)
class Columns:
    """A run along the last axis of a small tensor that is read as floats, such as a bias."""

    of: str
    run: range
    flat: bool = True  # Whether all axes count as one.


@dataclass(frozen=True, kw_only=True)
class _Values(Weight):
    values: Floats = field(compare=False, repr=False)

    def read(self) -> Floats:
        return self.values


@dataclass(frozen=True, kw_only=True)
class _GgmlShard(GgmlWeight):
    shard: Rows

    def _stored_rows(self, start: int, stop: int) -> Bytes:
        read = super()._stored_rows
        return np.concatenate([read(run.start, run.stop) for run in self.shard.within(start, stop)])


@dataclass(frozen=True, kw_only=True)
class _Shard(CopiedWeight):
    shard: Rows

    def fill(self, start: int, stop: int) -> None:
        assert self.panels is not None
        runs, size = list(self.shard.within(start, stop)), self.panels.shape[1]
        height = 1 if isinstance(self.format, Plain) else PANEL_ROWS
        panels = self.panels[start // height : ceil_div(stop, height)]
        if isinstance(self.format, Tiled) and any(run.start % height or run.stop % height for run in runs):
            panels[...] = pack(self.format, Codes.stacked([self.codes(run.start, run.stop) for run in runs]))
        else:
            parts = [self.file.read(self.name, run.start // height * size, run.stop // height * size) for run in runs]
            np.concatenate(parts, out=panels.reshape(-1))


def load_shards(weights: Mapping[str, Weight], shards: Mapping[str, Rows | Columns], threads: int) -> dict[str, Weight]:
    """Weights for the kernels, under the shards' names. Only the shards' own bytes of a matrix are read."""
    loaded: dict[str, Weight] = {}
    blocks: dict[str, GgmlWeight] = {}
    others: dict[str, _Shard] = {}
    for name, shard in shards.items():
        weight = weights[shard.of]
        if isinstance(shard, Columns):
            whole = weight.read().ravel() if shard.flat else weight.read()
            values = np.ascontiguousarray(whole[..., shard.run.start : shard.run.stop])
            loaded[name] = _Values(weight.file, weight.name, values.shape, Plain("f32"), values=values)
        elif isinstance(weight, GgmlWeight):
            blocks[name] = _GgmlShard(**vars(replace(weight, shape=shard.shape)), shard=shard)
        else:
            others[name] = _Shard(**vars(replace(weight, shape=shard.shape)), shard=shard)
    loaded.update(zip(blocks, retiled(list(blocks.values()), threads), strict=True))
    loaded.update(zip(others, load_copies(list(others.values()), threads), strict=True))
    return loaded
