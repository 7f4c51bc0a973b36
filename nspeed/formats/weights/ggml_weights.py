"""Tensors that a file holds as ggml blocks. The kernels cannot read them from the map, so they are re-tiled at load."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed import _native
from nspeed.errors import ModelFileError
from nspeed.formats.gguf.reader import GgufFile
from nspeed.formats.gguf.spec import GGML_TYPES, GgmlType
from nspeed.formats.source import Bytes, Floats
from nspeed.formats.weights import codes, ggml_blocks
from nspeed.formats.weights.codes import Codes, decode
from nspeed.formats.weights.ggml_blocks import BLOCK_FORMATS, BLOCK_LAYOUTS, BlockLayout, Integers, to_codes
from nspeed.formats.weights.stored import CopiedWeight, load_copies
from nspeed.formats.weights.weight_format import Tiled

_log = logging.getLogger("nspeed")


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


def _retile(layout: BlockLayout, rows: Bytes, panels: Bytes) -> None:
    """Fills zeroed `panels` from [rows, bytes per row], as `codes.pack` of `to_codes` would, but much faster."""
    kind, form = layout.kind, layout.format
    if missing := -len(rows) % codes.PANEL_ROWS:
        rows = np.pad(rows, ((0, missing), (0, 0)))
    blocks = rows.reshape(len(rows), -1, kind.block_bytes)
    places = codes.panel_layout(form, blocks.shape[1] * kind.block_values)
    _place_numbers(layout.scales(blocks), panels[:, : places.offsets_at])
    if (offsets := layout.offsets(blocks)) is not None:
        _place_numbers(offsets, panels[:, places.offsets_at : places.offsets_end])
    if layout.factors:
        _retiler(layout.factors, kind.block_bytes, form.sub_bits).run(rows, panels, places.factors_at)
    _retiler(layout.codes, kind.block_bytes, form.bits).run(rows, panels, places.codes_at)


@dataclass(frozen=True)
class GgmlWeight(CopiedWeight):
    format: Tiled
    kind: GgmlType

    @property
    def is_exact(self) -> bool:
        """False if the kernels get its values rounded to int8."""
        return self.kind.name in BLOCK_LAYOUTS

    def data(self) -> Bytes:
        return retiled([self], threads=1)[0].data() if self.panels is None else super().data()

    def stored_values(self, start: int, stop: int) -> Floats:
        return self._matrix_rows(0, 1)[0, start:stop] if len(self.shape) == 1 else self._matrix_rows(start, stop)

    def codes(self, start: int, stop: int) -> Codes:
        return to_codes(self.kind.name, self._stored_rows(start, stop), self.shape[-1])

    def _matrix_rows(self, start: int, stop: int) -> Floats:
        if not self.is_exact:
            return ggml_blocks.dequantize(self.kind, self._stored_rows(start, stop)).reshape(-1, self.shape[-1])
        with np.errstate(invalid="ignore", over="ignore"):
            return decode(self.format, self.codes(start, stop))

    def _stored_rows(self, start: int, stop: int) -> Bytes:
        row_bytes = self.kind.nbytes(self.shape[-1:])
        return self.file.read(self.name, start * row_bytes, stop * row_bytes).reshape(-1, row_bytes)

    def fill(self, start: int, stop: int) -> None:
        assert self.panels is not None
        panels = self.panels[start // codes.PANEL_ROWS : codes.ceil_div(stop, codes.PANEL_ROWS)]
        if self.is_exact:
            _retile(BLOCK_LAYOUTS[self.kind.name], self._stored_rows(start, stop), panels)
            numbers = panels[:, : codes.panel_layout(self.format, self.shape[-1]).offsets_end]
            # An f16 whose exponent is all ones is NaN or infinite.
            finite = self.format.scale != "f16" or (numbers.view(np.uint16) & 0x7C00).max() < 0x7C00
        elif finite := bool(np.isfinite(values := self._matrix_rows(start, stop)).all()):
            panels[...] = codes.pack(self.format, ggml_blocks.to_int8(values))
        if not finite:
            raise ModelFileError(f"{self.file.path} is damaged: {self.name} holds NaN or infinity. Fetch it again.")


def open_ggml_weight(file: GgufFile, name: str) -> GgmlWeight:
    info = file.tensors[name]
    kind = GGML_TYPES[info.ggml_type]
    if kind.name not in BLOCK_FORMATS and not ggml_blocks.is_decodable(kind):
        raise ModelFileError(
            f"{file.path} holds {name} as {kind.name}, which neither nspeed nor the installed gguf package decodes. "
            "Use a file of another type, such as Q4_K_M, or convert the checkpoint with ns-convert."
        )
    return GgmlWeight(file, name, info.shape, BLOCK_FORMATS.get(kind.name) or ggml_blocks.int8_format(kind), kind)


def retiled(matrices: Sequence[GgmlWeight], threads: int) -> list[GgmlWeight]:
    if not matrices:
        return []
    if rounded := sorted({matrix.kind.name for matrix in matrices if not matrix.is_exact}):
        _log.warning(
            "This model's %s tensors run as int8, which takes more memory and time than their size suggests. "
            "Q2_K to Q6_K and IQ4_XS run as they are stored.",
            ", ".join(rounded),
        )
    return load_copies(matrices, threads)
