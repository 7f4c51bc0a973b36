"""A quantized matrix in its two forms: `Codes`, with a byte for each weight, and the tiles that the kernels read.

`decode` is the kernels' reference. A panel has 16 rows, and a unit is 16 of its columns, with the codes' bits in planes
of 8, 4, 2 and 1. docs/file-format.md has the order of the bytes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.source import Bytes, Floats
from nspeed.formats.weights.trellis import from_stored, to_stored, trellis_values
from nspeed.formats.weights.weight_format import NUMBER_BYTES, SUPER_GROUP, Tiled, numpy_type

PANEL_ROWS = 16
UNIT_COLUMNS = 16
_PLANES = (8, 4, 2, 1)


class _Scaled:
    """What `Scales` and `Codes` share. Every array has one row per output."""

    scales: NDArray[Any]  # [rows, spans], in the format's scale type
    offsets: NDArray[Any] | None  # [rows, spans]: zero points as bytes, or floats in the scale type
    factors: Bytes | None  # [rows, spans, 1 or 2, groups per span]: for the scale, then for the offset

    @classmethod
    def stacked(cls, runs: Sequence[Self], axis: int = 0) -> Self:
        parts = zip(*(vars(run).values() for run in runs), strict=True)
        return cls(*(None if part[0] is None else np.concatenate(part, axis) for part in parts))

    def as_floats(self) -> tuple[Floats, Floats | None]:
        return self.scales.astype(np.float32), None if self.offsets is None else self.offsets.astype(np.float32)

    def per_group(self, form: Tiled) -> tuple[Floats, Floats | None]:
        """Each group's scale, and its zero point or offset: [rows, groups]."""
        scales, offsets = self.as_floats()
        if self.factors is None:
            return scales, offsets
        if offsets is not None:
            offsets = (offsets[:, :, None] * self.factors[:, :, 1]).reshape(len(scales), -1)
        return (scales[:, :, None] * form.factor_values(self.factors[:, :, 0])).reshape(len(scales), -1), offsets


@dataclass(frozen=True)
class Scales(_Scaled):
    scales: NDArray[Any]
    offsets: NDArray[Any] | None = None
    factors: Bytes | None = None


@dataclass(frozen=True)
class Codes(_Scaled):
    codes: Bytes  # [rows, columns]
    scales: NDArray[Any]
    offsets: NDArray[Any] | None = None
    factors: Bytes | None = None

    def rows(self, run: slice) -> "Codes":
        offsets, factors = (None if part is None else part[run] for part in (self.offsets, self.factors))
        return Codes(self.codes[run], self.scales[run], offsets, factors)


def code_values(form: Tiled) -> Floats:
    """What each code stands for, before its scale."""
    codes = np.arange(1 << form.bits, dtype=np.uint8)
    if form.map == "linear":
        return codes.astype(np.float32) - np.float32(form.bias)
    if form.map == "trellis":
        return trellis_values(form)
    if form.map == "table":
        return np.array(form.table, np.float32)
    return codes.view(numpy_type(form.map)).astype(np.float32)


def decode(form: Tiled, parts: Codes) -> Floats:
    columns = parts.codes.shape[1]
    scales, offsets = parts.per_group(form)

    def per_input(per_group: Floats) -> Floats:
        return np.repeat(per_group, min(form.group or columns, columns), axis=1)[:, :columns]

    values = code_values(form)[parts.codes]
    if offsets is None:
        return values * per_input(scales)
    if form.offset == "zero_point":
        return (values + (np.float32(form.bias) - per_input(offsets))) * per_input(scales)
    return values * per_input(scales) + per_input(offsets)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class PanelLayout:
    """Where the parts of a panel of 16 rows start, in bytes. The scales come first."""

    spans: int
    factors: int
    offsets_at: int
    offsets_end: int
    factors_at: int
    codes_at: int
    nbytes: int


def panel_layout(form: Tiled, columns: int) -> PanelLayout:
    def packed_bytes(count: int, bits: int) -> int:
        return ceil_div(count, UNIT_COLUMNS) * 32 * bits

    spans = ceil_div(columns, form.scale_span(columns))
    factors = spans * (SUPER_GROUP // form.group) * (1 if form.offset == "none" else 2) if form.sub_bits else 0
    offset_bytes = {"none": 0, "zero_point": 1, "float": NUMBER_BYTES[form.scale]}[form.offset]
    offsets_at = spans * PANEL_ROWS * NUMBER_BYTES[form.scale]
    offsets_end = offsets_at + spans * PANEL_ROWS * offset_bytes
    factors_at = ceil_div(offsets_end, 32) * 32
    codes_at = factors_at + packed_bytes(factors, form.sub_bits)
    if form.grid:
        nbytes = codes_at + columns // 8 * (form.grid.index_bits + 8 * form.grid.is_signed) * PANEL_ROWS // 8
    else:
        nbytes = codes_at + packed_bytes(columns, form.bits)
    return PanelLayout(spans, factors, offsets_at, offsets_end, factors_at, codes_at, nbytes)


def tiled_shape(form: Tiled, rows: int, columns: int) -> tuple[int, int]:
    """The shape of the bytes: one row per panel."""
    return ceil_div(rows, PANEL_ROWS), panel_layout(form, columns).nbytes


def _padded(matrix: NDArray[Any], column_multiple: int = 1) -> NDArray[Any]:
    rows, columns = matrix.shape
    extra = ((0, -rows % PANEL_ROWS), (0, -columns % column_multiple))
    return np.pad(matrix, extra) if extra[0][1] or extra[1][1] else np.ascontiguousarray(matrix)


def _byte_mask(width: int) -> np.uint32:
    return np.uint32(0x01010101 * ((1 << width) - 1))


def _pack_codes(codes: Bytes, bits: int) -> Bytes:
    # A word holds the four inputs of one row of a tile, so the bytes move four at a time.
    words = _padded(codes, UNIT_COLUMNS).view(np.uint32)
    panels = len(words) // PANEL_ROWS
    tiles = np.ascontiguousarray(words.reshape(panels, PANEL_ROWS, -1, 4).transpose(3, 0, 2, 1))  # [4, panel, unit, 16]
    vectors, low = [], 0
    for width in (width for width in _PLANES if bits & width):
        fields = tiles >> low & _byte_mask(width)
        per_vector = min(4, 8 // width)
        for first in range(0, 4, per_vector):
            vector = np.bitwise_or.reduce([fields[first + i] << (i * width) for i in range(per_vector)])
            vectors.append(vector[..., :8] | vector[..., 8:] << 4 if width == 1 else vector)
        low += width
    return np.concatenate(vectors, axis=-1).reshape(panels, -1).view(np.uint8)


def _unpack_codes(packed: Bytes, bits: int) -> Bytes:
    panels = len(packed)
    words = np.ascontiguousarray(packed).view(np.uint32).reshape(panels, -1, 8 * bits)
    tiles = np.zeros((4, *words.shape[:2], PANEL_ROWS), np.uint32)
    low = 0
    for width in (width for width in _PLANES if bits & width):
        plane = words[..., 8 * low : 8 * (low + width)]
        if width == 1:
            plane = np.concatenate([plane, plane >> 4], axis=-1)
        for tile in range(4):
            vector, shift = divmod(tile * width, 8)
            tiles[tile] |= (plane[..., 16 * vector : 16 * vector + 16] >> shift & _byte_mask(width)) << low
        low += width
    return np.ascontiguousarray(tiles.transpose(1, 3, 2, 0)).reshape(panels * PANEL_ROWS, -1).view(np.uint8)


def _pack_numbers(numbers: NDArray[Any]) -> Bytes:
    raw = _padded(numbers.view(f"u{numbers.itemsize}"))
    by_span = raw.reshape(-1, PANEL_ROWS, raw.shape[1]).transpose(0, 2, 1)
    return np.ascontiguousarray(by_span).reshape(len(by_span), -1).view(np.uint8)


def _unpack_numbers(packed: Bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
    by_span = np.ascontiguousarray(packed).view(dtype).reshape(len(packed), -1, PANEL_ROWS)
    return by_span.transpose(0, 2, 1).reshape(len(packed) * PANEL_ROWS, -1)


def put_scales(form: Tiled, parts: Scales | Codes, layout: PanelLayout, panels: Bytes) -> None:
    panels[:, : layout.offsets_at] = _pack_numbers(parts.scales)
    if parts.offsets is not None:
        panels[:, layout.offsets_at : layout.offsets_end] = _pack_numbers(parts.offsets)
    if parts.factors is not None:
        listed = parts.factors.reshape(len(parts.factors), -1)
        panels[:, layout.factors_at : layout.codes_at] = _pack_codes(listed, form.sub_bits)


def pack(form: Tiled, parts: Codes) -> Bytes:
    """Returns [panels, bytes per panel]. A short last panel or unit is padded with zero bytes."""
    rows, columns = parts.codes.shape
    layout = panel_layout(form, columns)
    panels = np.zeros(tiled_shape(form, rows, columns), np.uint8)
    put_scales(form, parts, layout, panels)
    stored = to_stored(form, parts.codes) if form.map == "trellis" else parts.codes
    panels[:, layout.codes_at :] = _pack_codes(stored, form.bits)
    return panels


def unpack(form: Tiled, data: Bytes, rows: int, columns: int) -> Codes:
    """Reads the first `rows` rows of whole panels."""
    layout = panel_layout(form, columns)
    panels = data.reshape(-1, layout.nbytes)
    scale_type = numpy_type(form.scale)
    offsets = factors = None
    if form.offset != "none":
        offset_type = scale_type if form.offset == "float" else np.dtype(np.uint8)
        offsets = _unpack_numbers(panels[:, layout.offsets_at : layout.offsets_end], offset_type)[:rows]
    if form.sub_bits:
        listed = _unpack_codes(panels[:, layout.factors_at : layout.codes_at], form.sub_bits)
        factors = listed[:rows, : layout.factors].reshape(rows, layout.spans, -1, SUPER_GROUP // form.group)
    codes = _unpack_codes(panels[:, layout.codes_at :], form.bits)[:, :columns]
    if form.map == "trellis":
        codes = from_stored(form, codes)
    return Codes(codes[:rows], _unpack_numbers(panels[:, : layout.offsets_at], scale_type)[:rows], offsets, factors)


def unpack_rows(form: Tiled, columns: int, read: Callable[[int, int], Bytes], start: int, stop: int) -> Codes:
    """Any run of rows. `read` gives a run of the matrix's bytes."""
    size, (first, skipped) = panel_layout(form, columns).nbytes, divmod(start, PANEL_ROWS)
    data = read(first * size, ceil_div(stop, PANEL_ROWS) * size)
    return unpack(form, data, skipped + stop - start, columns).rows(slice(skipped, None))
