"""A matrix whose codes come from a grid: a list of the runs of 8 or 4 codes that may occur, which are its points.

Only the points' indices and the signs take memory. native/kernels/grid.h reads them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.source import Bytes
from nspeed.formats.weights.codes import PANEL_ROWS, Codes, Scales, panel_layout, put_scales
from nspeed.formats.weights.weight_format import Grid, Tiled

_RUN = 8  # The inputs of one word of codes.
_WORDS = 4  # A panel holds the indices and the signs of this many words together.


def as_words(codes: NDArray[Any]) -> NDArray[np.uint32]:
    """Rows of 4 or 8 codes as in two tiles: the first four in the bytes' low halves, and the others above them."""
    tiles = np.ascontiguousarray(codes, np.uint8).view(np.uint32)
    words: NDArray[Any] = tiles[:, 0] | tiles[:, 1] << 4 if tiles.shape[1] == 2 else tiles[:, 0]
    return words


_SIGN_WORDS = as_words(8 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"))


@dataclass(frozen=True)
class Points:
    """Rows of a matrix. Bit i of a byte of `signs` is the top bit of the code of input i of its 8."""

    scales: Scales
    indices: NDArray[Any] | None  # [rows, points]
    signs: Bytes | None  # [rows, columns / 8]

    def words(self, grid: Grid) -> NDArray[np.uint32]:
        words: list[NDArray[Any]] = [] if self.signs is None else [_SIGN_WORDS.take(self.signs)]
        if self.indices is not None:
            found = grid.points.take(self.indices)
            words.append(found[:, ::2] | found[:, 1::2] << 4 if grid.has_short_points else found)
        return words[0] if len(words) == 1 else words[0] | words[1]

    def codes(self, grid: Grid) -> Codes:
        words = self.words(grid)
        tiles = np.stack([words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F], axis=-1)
        return Codes(tiles.reshape(len(words), -1).view(np.uint8), **vars(self.scales))


def _by_panel(matrix: NDArray[Any], steps: int) -> NDArray[Any]:
    """As [panels, steps, columns of a step, 16 rows]."""
    by_row = matrix.reshape(-1, PANEL_ROWS, steps, matrix.shape[1] // steps)
    return np.ascontiguousarray(by_row.transpose(0, 2, 3, 1))


def _split_indices(indices: NDArray[np.uint16]) -> list[NDArray[Any]]:
    """12-bit indices in planes of 8 and 4 bits, in the order in which vectors of 16-bit lanes join them again."""
    pairs = indices.reshape(*indices.shape[:2], 2, -1)
    first, second = pairs[:, :, 0], pairs[:, :, 1]
    high = first >> 8 | second & 0x0F00
    return [first & 255 | second << 8, high[..., :PANEL_ROWS] | high[..., PANEL_ROWS:] << 4]


def pack_points(form: Tiled, grid: Grid, points: Points, panels: Bytes) -> None:
    """Fills whole panels. A format that does not hold its grid gets each weight's code."""
    columns = points.scales.scales.shape[1] * form.scale_span(0)
    steps, layout = columns // (_RUN * _WORDS), panel_layout(form, columns)
    parts: list[NDArray[Any]] = []
    if form.grid is None:
        parts.append(_by_panel(points.words(grid), steps))
    elif points.indices is not None:
        indices = _by_panel(points.indices, steps)
        parts += _split_indices(indices) if indices.dtype == np.uint16 else [indices]
    if form.grid is not None and points.signs is not None:
        # The four words' signs take the four bits of each half of a byte.
        signs = [(_SIGN_WORDS >> (3 - word)).take(points.signs[:, word::_WORDS]) for word in range(_WORDS)]
        parts.append(_by_panel(signs[0] | signs[1] | signs[2] | signs[3], steps))
    put_scales(form, points.scales, layout, panels)
    in_bytes = [part.reshape(len(panels), steps, -1).view(np.uint8) for part in parts]
    panels[:, layout.codes_at :] = np.concatenate(in_bytes, axis=-1).reshape(len(panels), -1)
