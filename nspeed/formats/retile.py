"""Turns rows of ggml blocks into the panels that the kernels read."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed import _native
from nspeed.formats import tiles
from nspeed.formats.ggml_blocks import BlockLayout, Integers
from nspeed.formats.source import Bytes


@functools.cache
def _retiler(integers: Integers, block_bytes: int, bits: int) -> _native.Retiler:
    moves = []
    for field in integers.fields:
        for tile, (first, second, _, _) in enumerate(field.positions().reshape(-1, 4).tolist(), field.first // 4):
            word, shift = divmod(first - 8 * field.at, 32)
            moves.append(_native.BitMove(field.at + 4 * word, shift, second - first, field.width, tile, field.low))
    return _native.Retiler(block_bytes, integers.count, bits, integers.flip, moves)


def _place_numbers(numbers: NDArray[Any], out: Bytes) -> None:
    by_row = out.view(numbers.dtype).reshape(len(out), -1, tiles.PANEL_ROWS).transpose(0, 2, 1)
    by_row[...] = numbers.reshape(by_row.shape)


def retile(layout: BlockLayout, rows: Bytes, panels: Bytes) -> None:
    """Fills zeroed `panels` from [rows, bytes per row], as `tiles.pack` of `to_codes` would, but far sooner."""
    kind, form = layout.kind, layout.format
    if missing := -len(rows) % tiles.PANEL_ROWS:
        rows = np.pad(rows, ((0, missing), (0, 0)))
    blocks = rows.reshape(len(rows), -1, kind.block_bytes)
    places = tiles.panel_layout(form, blocks.shape[1] * kind.block_values)
    _place_numbers(layout.scales(blocks), panels[:, : places.offsets_at])
    if (offsets := layout.offsets(blocks)) is not None:
        _place_numbers(offsets, panels[:, places.offsets_at : places.offsets_end])
    if layout.factors:
        _retiler(layout.factors, kind.block_bytes, form.sub_bits).run(rows, panels, places.factors_at)
    _retiler(layout.codes, kind.block_bytes, form.bits).run(rows, panels, places.codes_at)
