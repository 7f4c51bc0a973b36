"""Some rows of a weight, in memory of their own, for one rank of a split model.

A share is read, not mapped: the system maps a file in runs of up to 2 MB, which would bring other ranks' rows along.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from itertools import accumulate
from typing import Any

import numpy as np

from nspeed.formats.gguf.spec import aligned
from nspeed.formats.source import Bytes, Floats, Tensor, matrix_shape
from nspeed.formats.weights import tiles
from nspeed.formats.weights.codes import Codes
from nspeed.formats.weights.ggml_weights import CACHE_LINE, MAX_THREADS, GgmlWeight, retiled, zeroed_pages
from nspeed.formats.weights.stored import Weight
from nspeed.formats.weights.weight_format import NUMBER_BYTES, Plain, Tiled


@dataclass(frozen=True)
class Rows:
    """Runs of a matrix's rows, one below the other. The rows of a stack are those of all its matrices in turn."""

    of: str
    runs: tuple[range, ...]
    shape: tuple[int, ...]

    def within(self, start: int, stop: int) -> Iterator[range]:
        """The matrix's rows that are these rows of the share."""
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
class _GgmlShare(GgmlWeight):
    share: Rows

    def _stored_rows(self, start: int, stop: int) -> Bytes:
        read = super()._stored_rows
        return np.concatenate([read(run.start, run.stop) for run in self.share.within(start, stop)])


@dataclass(frozen=True, kw_only=True)
class _Share(Weight):
    share: Rows
    lines: Bytes = field(compare=False, repr=False)  # One for each row of floats, or for each panel.

    @property
    def data_bytes(self) -> int:
        return self.lines.size

    def data(self) -> Bytes:
        return self.lines.reshape(-1)

    def fill(self, start: int, stop: int) -> None:
        runs = list(self.share.within(start, stop))
        height = 1 if isinstance(self.format, Plain) else tiles.PANEL_ROWS
        lines = self.lines[start // height : tiles.ceil_div(stop, height)]
        if isinstance(self.format, Tiled) and any(run.start % height or run.stop % height for run in runs):
            lines[...] = tiles.pack(self.format, _joined([self._codes(self.format, run) for run in runs]))
        else:
            np.concatenate([self._read(run.start // height, run.stop // height) for run in runs], out=lines)

    def _read(self, start: int, stop: int) -> Bytes:
        size = self.lines.shape[1]
        return self.file.read(self.name, start * size, stop * size).reshape(-1, size)

    def _codes(self, form: Tiled, run: range) -> Codes:
        first, skipped = divmod(run.start, tiles.PANEL_ROWS)
        panels = self._read(first, tiles.ceil_div(run.stop, tiles.PANEL_ROWS))
        codes = tiles.unpack(form, panels, skipped + len(run), self.shape[-1])
        return Codes(**{name: part[skipped:] for name, part in vars(codes).items() if part is not None})


def _joined(parts: list[Codes]) -> Codes:
    present = [name for name, part in vars(parts[0]).items() if part is not None]
    return Codes(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in present})


def _like(weight: Weight, **changes: Any) -> dict[str, Any]:
    return {one.name: getattr(weight, one.name) for one in fields(weight)} | changes


def _columns(weight: Weight, share: Columns) -> Weight:
    whole = weight.read().ravel() if share.flat else weight.read()
    values = np.ascontiguousarray(whole[..., share.run.start : share.run.stop])
    return _Values(weight.file, weight.name, values.shape, Plain("f32"), values=values)


def _line_shape(weight: Weight, share: Rows) -> tuple[int, int]:
    rows, columns = matrix_shape(share.shape)
    if isinstance(weight.format, Plain):
        return rows, columns * NUMBER_BYTES[weight.format.number]
    return tiles.tiled_shape(weight.format, rows, columns)


def _copied(weights: Mapping[str, Weight], shares: list[Rows], threads: int) -> list[_Share]:
    """All in one buffer, so that small shares get huge pages too."""
    if not shares:
        return []
    shapes = [_line_shape(weights[share.of], share) for share in shares]
    *starts, total = accumulate((aligned(count * size, CACHE_LINE) for count, size in shapes), initial=0)
    buffer = zeroed_pages(total)
    copies = [
        _Share(**_like(weights[one.of], shape=one.shape), share=one, lines=buffer[at : at + n * size].reshape(n, size))
        for one, at, (n, size) in zip(shares, starts, shapes, strict=True)
    ]
    runs = [(one, *run) for one in copies for run in Tensor(matrix_shape(one.shape), one.rows).blocks(tiles.PANEL_ROWS)]
    with ThreadPoolExecutor(min(threads, MAX_THREADS)) as pool:
        list(pool.map(lambda run: _Share.fill(*run), runs))
    return copies


def load_shares(weights: Mapping[str, Weight], shares: Mapping[str, Rows | Columns], threads: int) -> dict[str, Weight]:
    """Weights for the kernels, under the shares' names. Only the shares' own bytes of a matrix are read."""
    loaded: dict[str, Weight] = {}
    blocks: dict[str, GgmlWeight] = {}
    others: dict[str, Rows] = {}
    for name, share in shares.items():
        weight = weights[share.of]
        if isinstance(share, Columns):
            loaded[name] = _columns(weight, share)
        elif isinstance(weight, GgmlWeight):
            blocks[name] = _GgmlShare(**_like(weight, shape=share.shape, panels=None), share=share)
        else:
            others[name] = share
    loaded.update(zip(blocks, retiled(list(blocks.values()), threads), strict=True))
    loaded.update(zip(others, _copied(weights, list(others.values()), threads), strict=True))
    return loaded
