"""How each of ggml's block types becomes codes, and the panels that the kernels read."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed import _native
from nspeed.formats.source import Bytes
from nspeed.formats.weights import codes, ggml_grids
from nspeed.formats.weights.codes import Codes
from nspeed.formats.weights.ggml_blocks import BLOCK_LAYOUTS, BlockLayout, Field, Integers
from nspeed.formats.weights.grids import pack_points
from nspeed.formats.weights.weight_format import DOUBLED_E2M1, PER_CHANNEL, SUPER_GROUP, LoadedFormat, Tiled


@dataclass(frozen=True)
class BlockReader:
    """Both functions take [rows, blocks, bytes]."""

    format: Tiled
    codes: Callable[[Bytes], Codes]
    fill: Callable[[Bytes, Bytes], None] | None = None  # Writes whole, zeroed panels faster than `codes.pack` would.
    takes_scale: bool = False  # llama.cpp keeps a further scale for each matrix, in a tensor beside it.


@functools.cache
def _retiler(integers: Integers, block_bytes: int, bits: int) -> _native.Retiler:
    moves = []
    for plane in integers.fields:
        for tile, (first, second, _, _) in enumerate(plane.positions().reshape(-1, 4).tolist(), plane.first // 4):
            word, shift = divmod(first - 8 * plane.at, 32)
            moves.append(_native.BitMove(plane.at + 4 * word, shift, second - first, plane.width, tile, plane.low))
    return _native.Retiler(block_bytes, integers.count, bits, integers.flip, moves)


def _place_numbers(numbers: NDArray[Any], out: Bytes) -> None:
    by_row = out.view(numbers.dtype).reshape(len(out), -1, codes.PANEL_ROWS).transpose(0, 2, 1)
    by_row[...] = numbers.reshape(by_row.shape)


def _retile(layout: BlockLayout, blocks: Bytes, panels: Bytes) -> None:
    kind, form, rows = layout.kind, layout.format, blocks.reshape(len(blocks), -1)
    places = codes.panel_layout(form, blocks.shape[1] * kind.block_values)
    _place_numbers(layout.scales(blocks), panels[:, : places.offsets_at])
    if (offsets := layout.offsets(blocks)) is not None:
        _place_numbers(offsets, panels[:, places.offsets_at : places.offsets_end])
    if layout.factors:
        _retiler(layout.factors, kind.block_bytes, form.sub_bits).run(rows, panels, places.factors_at)
    _retiler(layout.codes, kind.block_bytes, form.bits).run(rows, panels, places.codes_at)


def _of_layout(layout: BlockLayout) -> BlockReader:
    return BlockReader(layout.format, layout.read, functools.partial(_retile, layout))


def _of_grid(name: str) -> BlockReader:
    (form, grid), read = ggml_grids.describe(name), ggml_grids.GRID_TYPES[name].read
    return BlockReader(
        form,
        lambda blocks: read(blocks).codes(grid),
        lambda blocks, panels: pack_points(form, grid, read(blocks), panels),
    )


# A byte of TQ1_0 is a fraction of 256, whose first digits in base 3 are codes. Three runs of words each list their
# first digits, then their second, and so on. Here are each four inputs' word, and the power that gives their digit.
_TRIT_WORDS, _TRIT_POWERS = np.array(
    [
        (word, 3**place)
        for words, digits in ((range(8), 5), (range(8, 12), 5), ([12], 4))
        for place in range(digits)
        for word in words
    ],
    np.uint8,
).T


def _trits(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """From [..., 13 words, rows] to [..., 64 tiles, rows], with a code in each byte."""
    fractions = words.take(_TRIT_WORDS, axis=-2).view(np.uint8)
    fractions *= _TRIT_POWERS[:, None]
    thirds: Bytes = (fractions > 256 // 3).view(np.uint8)
    thirds += fractions > 512 // 3
    return thirds.view(np.uint32)


def _tq1_0(blocks: Bytes) -> Codes:
    thirds = _trits(blocks[..., :52].view(np.uint32)[..., None]).view(np.uint8)
    return Codes(thirds.reshape(len(blocks), -1), np.array(blocks[..., 52:].view(np.float16)[..., 0]))


def _fill_tq1_0(blocks: Bytes, panels: Bytes) -> None:
    words = blocks[..., :52].view(np.uint32).reshape(len(panels), codes.PANEL_ROWS, -1, 13)
    tiles = _trits(np.ascontiguousarray(np.moveaxis(words, 1, -1))).reshape(len(panels), -1, 4, codes.PANEL_ROWS)
    packed = tiles[:, :, 0] | tiles[:, :, 1] << 2 | tiles[:, :, 2] << 4 | tiles[:, :, 3] << 6
    codes_at = codes.panel_layout(_TQ1_0, blocks.shape[1] * _TQ1_0.group).codes_at
    _place_numbers(blocks[..., 52:].view(np.uint16), panels[:, :codes_at])
    panels[:, codes_at:] = packed.reshape(len(panels), -1).view(np.uint8)


def _nvfp4(blocks: Bytes) -> Codes:
    """Each group's fp8 scale is a factor, and the outer scale is left for that of the matrix."""
    rows, pairs = len(blocks), blocks[..., 4:].view(np.uint64)
    halves = np.stack([pairs, pairs >> 4], axis=-1).view(np.uint8) & np.uint8(15)
    stored = blocks[..., :4].reshape(rows, -1)
    per_span = SUPER_GROUP // 16
    factors = np.pad(np.where(stored == 0x7F, 0, stored & 0x7F), ((0, 0), (0, -stored.shape[1] % per_span)))
    factors = factors.reshape(rows, -1, 1, per_span)
    return Codes(halves.reshape(rows, -1), np.full(factors.shape[:2], 0.5, np.float32), None, factors)


def _f8_e4m3(blocks: Bytes) -> Codes:
    values = blocks.reshape(len(blocks), -1)
    # A row that holds NaN gets it as its scale, where loading looks for damage.
    is_damaged = (values & 0x7F).max(axis=1, keepdims=True) == 0x7F
    return Codes(values, np.where(is_damaged, np.float32("nan"), np.float32(1)))


_TQ1_0 = LoadedFormat("TQ1_0", 2, 256, bias=1)
_NVFP4 = LoadedFormat("NVFP4", 4, 16, "table", table=DOUBLED_E2M1, scale="f32", sub_bits=8, factors="e4m3")
_F8_E4M3 = LoadedFormat("F8_E4M3", 8, PER_CHANNEL, "e4m3", scale="f32", compute="f32")

_READERS: Mapping[str, BlockReader] = {
    reader.format.name: reader
    for reader in (
        *map(_of_layout, BLOCK_LAYOUTS.values()),
        _of_layout(BlockLayout(LoadedFormat("Q2_0", 2, 64, bias=1), Integers(Field(2, 64, 2, 1)))),
        _of_layout(BlockLayout(LoadedFormat("TQ2_0", 2, 256, bias=1), Integers(Field(0, 256, 2, 32)), scale_at=64)),
        BlockReader(_TQ1_0, _tq1_0, _fill_tq1_0),
        BlockReader(_NVFP4, _nvfp4, takes_scale=True),
        BlockReader(_F8_E4M3, _f8_e4m3, takes_scale=True),
    )
}


def block_reader(name: str) -> BlockReader | None:
    return _of_grid(name) if name in ggml_grids.GRID_TYPES else _READERS.get(name)
