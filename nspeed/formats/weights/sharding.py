"""Shards of weights for tensor parallelism: the rows that one rank needs, in memory of their own.

A shard is read, not mapped: the system maps a file in runs of up to 2 MB, which would bring other ranks' rows along.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import numpy as np

from nspeed.formats.source import Bytes, Floats, matrix_shape
from nspeed.formats.weights import codes as tiles
from nspeed.formats.weights.codes import Codes
from nspeed.formats.weights.ggml_weights import GgmlWeight, fill_in_parallel, one_buffer, retiled
from nspeed.formats.weights.stored import Weight
from nspeed.formats.weights.weight_format import NUMBER_BYTES, Plain, Tiled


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
class _Shard(Weight):
    shard: Rows
    lines: Bytes = field(compare=False, repr=False)  # One for each row of floats, or for each panel.

    @property
    def data_bytes(self) -> int:
        return self.lines.size

    def data(self) -> Bytes:
        return self.lines.reshape(-1)

    def fill(self, start: int, stop: int) -> None:
        runs, size = list(self.shard.within(start, stop)), self.lines.shape[1]
        read = partial(self.file.read, self.name)
        height = 1 if isinstance(self.format, Plain) else tiles.PANEL_ROWS
        lines = self.lines[start // height : tiles.ceil_div(stop, height)]
        if isinstance(self.format, Tiled) and any(run.start % height or run.stop % height for run in runs):
            codes = [tiles.unpack_rows(self.format, self.shape[-1], read, run.start, run.stop) for run in runs]
            lines[...] = tiles.pack(self.format, Codes.stacked(codes))
        else:
            parts = [read(run.start // height * size, run.stop // height * size) for run in runs]
            np.concatenate(parts, out=lines.reshape(-1))


def _like(weight: Weight, **changes: Any) -> dict[str, Any]:
    return {one.name: getattr(weight, one.name) for one in fields(weight)} | changes


def _columns(weight: Weight, shard: Columns) -> Weight:
    whole = weight.read().ravel() if shard.flat else weight.read()
    values = np.ascontiguousarray(whole[..., shard.run.start : shard.run.stop])
    return _Values(weight.file, weight.name, values.shape, Plain("f32"), values=values)


def _line_shape(weight: Weight, shard: Rows) -> tuple[int, int]:
    rows, columns = matrix_shape(shard.shape)
    if isinstance(weight.format, Plain):
        return rows, columns * NUMBER_BYTES[weight.format.number]
    return tiles.tiled_shape(weight.format, rows, columns)


def _copied(weights: Mapping[str, Weight], shards: list[Rows], threads: int) -> list[_Shard]:
    buffers = one_buffer([_line_shape(weights[shard.of], shard) for shard in shards])
    copies = [
        _Shard(**_like(weights[shard.of], shape=shard.shape), shard=shard, lines=lines)
        for shard, lines in zip(shards, buffers, strict=True)
    ]
    fill_in_parallel([(copy, copy.fill) for copy in copies], threads)
    return copies


def load_shards(weights: Mapping[str, Weight], shards: Mapping[str, Rows | Columns], threads: int) -> dict[str, Weight]:
    """Weights for the kernels, under the shards' names. Only the shards' own bytes of a matrix are read."""
    loaded: dict[str, Weight] = {}
    blocks: dict[str, GgmlWeight] = {}
    others: dict[str, Rows] = {}
    for name, shard in shards.items():
        weight = weights[shard.of]
        if isinstance(shard, Columns):
            loaded[name] = _columns(weight, shard)
        elif isinstance(weight, GgmlWeight):
            blocks[name] = _GgmlShard(**_like(weight, shape=shard.shape, panels=None), shard=shard)
        else:
            others[name] = shard
    loaded.update(zip(blocks, retiled(list(blocks.values()), threads), strict=True))
    loaded.update(zip(others, _copied(weights, list(others.values()), threads), strict=True))
    return loaded
