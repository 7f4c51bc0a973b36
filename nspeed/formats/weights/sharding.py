"""Shards of weights for tensor parallelism: the rows that one rank needs, in memory of their own.

A shard is read, not mapped: the system maps a file in runs of up to 2 MB, which would bring other ranks' rows along.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from nspeed.formats.source import Bytes, Floats, matrix_shape
from nspeed.formats.weights.codes import PANEL_ROWS, Codes, ceil_div, pack
from nspeed.formats.weights.ggml_weights import GgmlWeight, retiled
from nspeed.formats.weights.stored import CopiedWeight, Weight, load_copies
from nspeed.formats.weights.trellis import as_integers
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

    def _stored_runs(self, start: int, stop: int) -> Iterator[range]:
        return self.shard.within(start, stop)


@dataclass(frozen=True, kw_only=True)
class _Shard(CopiedWeight):
    shard: Rows

    def fill(self, start: int, stop: int) -> None:
        assert self.panels is not None
        runs, size = list(self.shard.within(start, stop)), self.panels.shape[1]
        height = 1 if isinstance(self.format, Plain) else PANEL_ROWS
        if isinstance(self.format, Tiled) and any(run.start % height or run.stop % height for run in runs):
            self._repack(start, stop)
        else:
            parts = [self.file.read(self.name, run.start // height * size, run.stop // height * size) for run in runs]
            np.concatenate(parts, out=self.panels[start // height : ceil_div(stop, height)].reshape(-1))

    def _repack(self, start: int, stop: int) -> None:
        assert self.panels is not None
        assert isinstance(self.format, Tiled)
        parts = Codes.stacked([self.codes(run.start, run.stop) for run in self.shard.within(start, stop)])
        self.panels[start // PANEL_ROWS : ceil_div(stop, PANEL_ROWS)] = pack(self.format, parts)


@dataclass(frozen=True, kw_only=True)
class _PartedTrellis(_Shard):
    """A trellis code needs the other rows of its panel. So a shard that parts them holds the values, as integers."""

    whole: Weight
    integers: Bytes = field(compare=False, repr=False)

    def codes(self, start: int, stop: int) -> Codes:
        parts = self.whole.codes(start, stop)
        return replace(parts, codes=self.integers[parts.codes])

    def fill(self, start: int, stop: int) -> None:
        self._repack(start, stop)


def _parts_panels(shard: Rows, rows: int) -> bool:
    """The short last panel of a matrix with that many rows may end a shard too."""
    borders = [border for run in shard.runs for border in (run.start, run.stop)]
    return any(border % PANEL_ROWS for border in (borders[:-1] if borders[-1] == rows else borders))


def _shard_of(weight: Weight, shard: Rows) -> _Shard:
    form, fields = weight.format, vars(replace(weight, shape=shard.shape))
    if isinstance(form, Tiled) and form.map == "trellis" and _parts_panels(shard, matrix_shape(weight.shape)[0]):
        linear, integers = as_integers(form)
        return _PartedTrellis(**{**fields, "format": linear}, shard=shard, whole=weight, integers=integers)
    return _Shard(**fields, shard=shard)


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
            others[name] = _shard_of(weight, shard)
    loaded.update(zip(blocks, retiled(list(blocks.values()), threads), strict=True))
    loaded.update(zip(others, load_copies(list(others.values()), threads), strict=True))
    return loaded
