"""Puts codes into ggml's blocks: the inverse of `ggml_blocks.to_codes`."""

from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.codes import Codes
from nspeed.formats.ggml_blocks import BLOCK_FORMATS, BLOCK_LAYOUTS, Integers
from nspeed.formats.source import Bytes
from nspeed.formats.weight_format import Format, Tiled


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
        _put_integers(blocks, layout.factors, parts.factors)
    _put_integers(blocks, layout.codes, parts.codes)
    return blocks.reshape(rows, -1)


def _put_numbers(blocks: Bytes, at: int, numbers: NDArray[Any]) -> None:
    blocks[:, at : at + numbers.itemsize] = np.ascontiguousarray(numbers).reshape(-1, 1).view(np.uint8)


def _put_integers(blocks: Bytes, integers: Integers, values: Bytes) -> None:
    values = values.reshape(len(blocks), -1) ^ np.uint8(integers.flip)
    for field in integers.fields:
        part = values[:, field.first : field.first + field.count] >> field.low & (1 << field.width) - 1
        slots = min(8 // field.width, field.count // field.run)
        by_slot = part.reshape(len(blocks), -1, slots, field.run)
        target = blocks[:, field.at : field.at + field.count // slots]
        for slot in range(slots):
            # NumPy vectorises a multiplication of bytes, but not their shift.
            target |= (by_slot[:, :, slot] * np.uint8(1 << field.shift + slot * field.width)).reshape(target.shape)
