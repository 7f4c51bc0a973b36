"""ggml's block types as format descriptions, and the packing of codes into their blocks and back.

These are the types that we also write. ggml_readers.py adds those that we only read.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.gguf.spec import GGML_TYPES, GgmlType
from nspeed.formats.source import Bytes
from nspeed.formats.weights.codes import Codes
from nspeed.formats.weights.weight_format import DOUBLED_E2M1, NUMBER_BYTES, SUPER_GROUP, Format, Tiled, numpy_type


class _GgmlFormat(Tiled):
    """A format that is labelled with ggml's name alone."""

    @property
    def label(self) -> str:
        return self.name


@dataclass(frozen=True)
class Field:
    """`width` bits, from bit `low` up, of each of `count` integers.

    From byte `at`, `run` bytes hold the next `run` integers in their lowest bits, then the next `run` above those, and
    so on until the bytes are full and the next run starts.
    """

    at: int
    count: int
    width: int
    run: int
    low: int = 0
    first: int = 0  # The index of the first of those integers.
    shift: int = 0  # How many low bits of the bytes belong to another field.

    def positions(self) -> NDArray[np.int64]:
        """Where each integer's part starts, in bits from the start of the block."""
        layer, byte = np.divmod(np.arange(self.count), self.run)
        run, slot = np.divmod(layer, 8 // self.width)
        positions: NDArray[np.int64] = 8 * (self.at + run * self.run + byte) + self.shift + slot * self.width
        return positions


class Integers:
    """A block's codes, or its sub-block scales. Signed bytes become biased ones by flipping their top bit."""

    def __init__(self, *fields: Field, flip: int = 0) -> None:
        self.fields, self.flip = fields, flip
        self.count = max(field.first + field.count for field in fields)

    def read(self, blocks: Bytes) -> Bytes:
        values = np.zeros((*blocks.shape[:-1], self.count), np.uint8)
        for field in self.fields:
            byte, bit = np.divmod(field.positions(), 8)
            part = blocks.take(byte, axis=-1) >> bit.astype(np.uint8) & np.uint8((1 << field.width) - 1)
            values[..., field.first : field.first + field.count] |= part << np.uint8(field.low)
        return values ^ np.uint8(self.flip)

    def write(self, blocks: Bytes, values: Bytes) -> None:
        values = values.reshape(len(blocks), -1) ^ np.uint8(self.flip)
        for field in self.fields:
            part = values[:, field.first : field.first + field.count] >> field.low & (1 << field.width) - 1
            slots = min(8 // field.width, field.count // field.run)
            by_slot = part.reshape(len(blocks), -1, slots, field.run)
            target = blocks[:, field.at : field.at + field.count // slots]
            for slot in range(slots):
                # NumPy vectorises a multiplication of bytes, but not their shift.
                target |= (by_slot[:, :, slot] * np.uint8(1 << field.shift + slot * field.width)).reshape(target.shape)


@dataclass(frozen=True)
class BlockLayout:
    format: Tiled
    codes: Integers
    scale_at: int = 0
    offset_at: int | None = None
    factors: Integers | None = None  # Those of the scale, then those of the offset.

    @property
    def kind(self) -> GgmlType:
        return next(kind for kind in GGML_TYPES.values() if kind.name == self.format.name)

    def read(self, blocks: Bytes) -> Codes:
        """Takes [rows, blocks, bytes] apart."""
        rows, spans, _ = blocks.shape
        number, offsets = numpy_type(self.format.scale), self.offsets(blocks)
        groups = SUPER_GROUP // self.format.group
        return Codes(
            self.codes.read(blocks).reshape(rows, -1),
            np.array(self.scales(blocks)).view(number),
            None if offsets is None else np.array(offsets).view(number),
            self.factors.read(blocks).reshape(rows, spans, -1, groups) if self.factors else None,
        )

    def scales(self, blocks: Bytes) -> NDArray[Any]:
        """The bits of each block's scale."""
        scales = self._numbers(blocks, self.scale_at)
        # MXFP4's table is doubled to make it whole, so its scale is halved. Only 2^-127 has no half, and stays.
        return np.maximum(scales, 1) - 1 if self.format.scale == "e8m0" else scales

    def offsets(self, blocks: Bytes) -> NDArray[Any] | None:
        """The bits of each block's offset. The K types subtract theirs, so its sign changes."""
        if self.offset_at is None:
            return None
        offsets = self._numbers(blocks, self.offset_at)
        return offsets ^ np.uint16(0x8000) if self.factors else offsets

    def _numbers(self, blocks: Bytes, at: int) -> NDArray[Any]:
        size = NUMBER_BYTES[self.format.scale]
        return blocks[..., at : at + size].view(f"<u{size}")[..., 0]


def _nibbles(at: int, count: int = 32, run: int = 16) -> Field:
    return Field(at, count, 4, run)


def _with_minimum(name: str, bits: int, group: int = 32, sub_bits: int = 0) -> Tiled:
    return _GgmlFormat(name, bits, group, offset="float", sub_bits=sub_bits)


_IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ4 = _GgmlFormat("IQ4_NL", 4, 32, "table", table=tuple(map(float, _IQ4_TABLE)))

# Sixteen 6-bit factors in 12 bytes: four of each kind are whole, and the others fill the gaps.
_K_FACTORS = Integers(
    Field(4, 4, 6, 4),
    Field(12, 4, 4, 4, first=4),
    Field(4, 4, 2, 4, low=4, first=4, shift=6),
    Field(8, 4, 6, 4, first=8),
    Field(12, 4, 4, 4, first=12, shift=4),
    Field(8, 4, 2, 4, low=4, first=12, shift=6),
)

_LAYOUTS = (
    BlockLayout(_GgmlFormat("Q4_0", 4, 32, bias=8), Integers(_nibbles(2))),
    BlockLayout(_with_minimum("Q4_1", 4), Integers(_nibbles(4)), offset_at=2),
    BlockLayout(_GgmlFormat("Q5_0", 5, 32, bias=16), Integers(_nibbles(6), Field(2, 32, 1, 1, low=4))),
    BlockLayout(_with_minimum("Q5_1", 5), Integers(_nibbles(8), Field(4, 32, 1, 1, low=4)), offset_at=2),
    BlockLayout(_GgmlFormat("Q8_0", 8, 32, bias=128), Integers(Field(2, 32, 8, 32), flip=128)),
    BlockLayout(
        _with_minimum("Q2_K", 2, 16, sub_bits=4),
        Integers(Field(16, 256, 2, 32)),
        scale_at=80,
        offset_at=82,
        factors=Integers(_nibbles(0)),
    ),
    BlockLayout(
        _GgmlFormat("Q3_K", 3, 16, bias=4, sub_bits=6, sub_bias=32),
        Integers(Field(32, 256, 2, 32), Field(0, 256, 1, 32, low=2)),
        scale_at=108,
        factors=Integers(_nibbles(96, 16, 8), Field(104, 16, 2, 4, low=4)),
    ),
    BlockLayout(_with_minimum("Q4_K", 4, sub_bits=6), Integers(_nibbles(16, 256, 32)), offset_at=2, factors=_K_FACTORS),
    BlockLayout(
        _with_minimum("Q5_K", 5, sub_bits=6),
        Integers(_nibbles(48, 256, 32), Field(16, 256, 1, 32, low=4)),
        offset_at=2,
        factors=_K_FACTORS,
    ),
    BlockLayout(
        _GgmlFormat("Q6_K", 6, 16, bias=32, sub_bits=8, sub_bias=128),
        Integers(_nibbles(0, 256, 64), Field(128, 256, 2, 32, low=4)),
        scale_at=208,
        factors=Integers(Field(192, 16, 8, 16), flip=128),
    ),
    BlockLayout(_IQ4, Integers(_nibbles(2))),
    BlockLayout(
        replace(_IQ4, name="IQ4_XS", sub_bits=6, sub_bias=32),
        Integers(_nibbles(8, 256)),
        factors=Integers(_nibbles(4, 8, 1), Field(2, 8, 2, 1, low=4)),
    ),
    BlockLayout(_GgmlFormat("MXFP4", 4, 32, "table", table=DOUBLED_E2M1, scale="e8m0"), Integers(_nibbles(1))),
)

BLOCK_LAYOUTS: Mapping[str, BlockLayout] = {layout.format.name: layout for layout in _LAYOUTS}
BLOCK_FORMATS: Mapping[str, Tiled] = {name: layout.format for name, layout in BLOCK_LAYOUTS.items()}


def is_ggml_block(form: Format) -> TypeGuard[Tiled]:
    return isinstance(form, Tiled) and BLOCK_FORMATS.get(form.name) == form


def from_codes(name: str, parts: Codes) -> Bytes:
    """Returns [rows, bytes per row] of the ggml type `name`."""
    layout = BLOCK_LAYOUTS[name]
    rows, spans = parts.scales.shape
    blocks = np.zeros((rows * spans, layout.kind.block_bytes), np.uint8)
    scales = parts.scales
    if layout.format.scale == "e8m0":  # MXFP4's table is doubled here, so its stored scale is twice ours.
        scales = scales.view(np.uint8) + np.uint8(1)
    _put_numbers(blocks, layout.scale_at, scales)
    if layout.offset_at is not None and parts.offsets is not None:
        _put_numbers(blocks, layout.offset_at, -parts.offsets if layout.factors else parts.offsets)
    if layout.factors is not None and parts.factors is not None:
        layout.factors.write(blocks, parts.factors)
    layout.codes.write(blocks, parts.codes)
    return blocks.reshape(rows, -1)


def _put_numbers(blocks: Bytes, at: int, numbers: NDArray[Any]) -> None:
    blocks[:, at : at + numbers.itemsize] = np.ascontiguousarray(numbers).reshape(-1, 1).view(np.uint8)
