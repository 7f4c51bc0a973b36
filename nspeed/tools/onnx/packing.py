"""Restates a quantized matrix, without changing a value, as MatMulNBits has it: scale x (code - zero point)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nspeed.errors import ModelFileError
from nspeed.formats.source import Bytes, Floats, Tensor
from nspeed.formats.weights import tiles
from nspeed.formats.weights.codes import Codes, code_values
from nspeed.formats.weights.ggml_blocks import to_codes
from nspeed.formats.weights.ggml_weights import GgmlWeight
from nspeed.formats.weights.stored import Weight
from nspeed.formats.weights.weight_format import Tiled
from nspeed.quantize.scales import Scales

_LARGEST_BLOCK = 256
_CHANNEL_BLOCK = 128  # MatMulNBits has no scale per row, so that is repeated in blocks that every provider takes.


@dataclass(frozen=True)
class Blocks:
    """Rows of a packed matrix. `offsets` are added to a block's values, which takes a product of its own."""

    codes: Bytes  # [rows, blocks, bytes]
    scales: Floats  # [rows, blocks], as are the offsets
    zero_points: Bytes | None  # [rows, bytes]
    offsets: Floats | None


@dataclass(frozen=True)
class Packing:
    weight: Weight
    format: Tiled
    rows: range
    bits: int
    # For a table: the byte that stands for each code, with the zero point 128, and what that does to the scale.
    table: tuple[Bytes, float] | None = None

    @staticmethod
    def of(weight: Weight, rows: range) -> "Packing | None":
        """None if the values are not evenly spaced, or are floats already."""
        form = weight.format
        if not isinstance(form, Tiled) or (isinstance(weight, GgmlWeight) and not weight.is_exact):
            return None
        if form.map == "linear":
            packing = Packing(weight, form, rows, 4 if form.bits <= 4 and form.bias < 16 else 8)
            may_overflow = packing.bits == 4 and form.offset == "zero_point"
            if may_overflow and any(np.max(parts.offsets) > 15 for parts in packing._stored()):  # type: ignore[arg-type]
                return replace(packing, bits=8)
            return packing
        for factor in (1, 2) if form.map == "table" and form.offset != "zero_point" else ():
            values = code_values(form) * factor
            if np.array_equal(values, values.round().clip(-128, 127)):
                return Packing(weight, form, rows, 8, ((values + 128).astype(np.uint8), 1 / factor))
        return None

    @property
    def block(self) -> int:
        return min(self.format.group, _LARGEST_BLOCK) or _CHANNEL_BLOCK

    @property
    def blocks(self) -> int:
        return tiles.ceil_div(self.weight.shape[-1], self.block)

    @property
    def middle(self) -> int:
        """The zero point where none is given."""
        return 1 << self.bits - 1

    @property
    def has_zero_points(self) -> bool:
        form = self.format
        return form.offset == "zero_point" or (form.offset == "none" and not self.table and form.bias != self.middle)

    def runs(self) -> Iterator[Blocks]:
        return map(self._restated, self._stored())

    def _stored(self) -> Iterator[Codes]:
        weight, columns = self.weight, self.weight.shape[-1]
        for first, last in Tensor((len(self.rows), columns), weight.rows).blocks(tiles.PANEL_ROWS):
            start, stop = self.rows.start + first, self.rows.start + last
            if isinstance(weight, GgmlWeight):
                size = weight.kind.nbytes((columns,))
                yield to_codes(weight.kind.name, weight.file.read(weight.name, start * size, stop * size), columns)
            else:
                yield tiles.unpack_rows(self.format, columns, partial(weight.file.read, weight.name), start, stop)

    def _restated(self, parts: Codes) -> Blocks:
        form, (rows, columns) = self.format, parts.codes.shape
        if not all(
            np.isfinite(some.astype(np.float32)).all() for some in (parts.scales, parts.offsets) if some is not None
        ):
            raise ModelFileError(f"{self.weight.file.path} is damaged: {self.weight.name} holds NaN or infinity.")
        scales, offsets = Scales(parts.scales, parts.offsets, parts.factors).per_group(form)
        if offsets is None:
            offsets = np.full_like(scales, form.bias)
        groups = np.arange(self.blocks) * self.block // (form.group or columns)
        codes, scales, offsets = parts.codes, scales[:, groups], offsets[:, groups]
        if self.table:
            codes, scales = self.table[0][codes], scales * np.float32(self.table[1])
        elif form.offset == "float":
            offsets = offsets + scales * np.float32(self.middle - form.bias)
        codes = np.pad(codes, ((0, 0), (0, -columns % self.block)))
        return Blocks(
            self._packed(codes).reshape(rows, self.blocks, -1),
            scales,
            self._packed(offsets.astype(np.uint8)) if self.has_zero_points else None,
            offsets if form.offset == "float" else None,
        )

    def _packed(self, codes: Bytes) -> Bytes:
        if self.bits == 8:
            return codes
        codes = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
        return (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8, copy=False)
