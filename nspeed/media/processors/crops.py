"""Each image is padded to a grid of crops, followed by a thumbnail of the whole. 2 x 2 patches give a row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import InputError
from nspeed.formats.source import Bytes, Floats
from nspeed.media.images import read_image
from nspeed.media.pixels import (
    MAX_EDGE,
    PATCH_SETTINGS,
    PROJECTOR,
    TOWER,
    mask_columns,
    normalized,
    patches_per_side,
    resized,
)
from nspeed.media.processors import Prepared, RunTower, digest
from nspeed.media.settings import MediaSettings

if TYPE_CHECKING:
    from PIL.Image import Image

SETTINGS = (*PATCH_SETTINGS, "crops")
OPTIONS = ()

POSITIONS, SEPARATORS = "image_positions", "image_separators"  # Entries that look rows up.
_LEAST_EDGE = 10
_CUBIC = -0.75  # PyTorch's kernel. Pillow has -0.5, and averages when it shrinks.


def _grid(width: int, height: int, size: int, most: int) -> tuple[int, int]:
    """As many columns and rows as cover the image, or if those are too many, the ones most like it in shape."""
    best, least = (-(-width // size), -(-height // size)), np.inf
    if best[0] * best[1] <= most:
        return best
    grids = [(columns, rows) for columns in range(1, most + 1) for rows in range(1, most // columns + 1)]
    for columns, rows in sorted(grids, key=lambda grid: grid[0] * grid[1]):
        off = abs(width / height - columns / rows)
        if off < least or (off == least and 2 * width * height > size**2 * columns * rows):
            best, least = (columns, rows), off
    return best


def padded(image: Image, settings: MediaSettings) -> tuple[Bytes, tuple[int, int]]:
    """The grid's pixels, white beyond the image, and how many rows and columns of patches the image reaches."""
    size, patch = settings.whole("size", most=MAX_EDGE), settings.whole("patch")
    if size % patch:
        raise settings.damaged("patch")
    wide, high = (size * count for count in _grid(*image.size, size, settings.whole("crops", most=256)))
    across, down = wide / image.width, high / image.height
    width, height = (wide, int(image.height * across)) if across < down else (int(image.width * down), high)
    if min(width, height) < _LEAST_EDGE:
        raise InputError(f"An image of {image.width} x {image.height} pixels is too long and narrow. Crop it.")
    margins = (0, high - height), (0, wide - width), (0, 0)
    pixels = np.pad(np.asarray(resized(image, width, height, settings)), margins, constant_values=255)
    return pixels, (-(-height // patch), -(-width // patch))


def _cubic_taps(length: int, size: int) -> tuple[NDArray[np.intp], Floats]:
    """For each of `size` outputs, four inputs and their weights."""
    centers = (np.arange(size) + 0.5) * length / size - 0.5
    taps = np.floor(centers).astype(np.intp)[:, None] + np.arange(-1, 3)
    far = np.abs(taps - centers[:, None])
    inner, outer = ((_CUBIC + 2) * far - _CUBIC - 3) * far**2 + 1, _CUBIC * (((far - 5) * far + 8) * far - 4)
    return taps.clip(0, length - 1), np.where(far <= 1, inner, outer).astype(np.float32)


def overview(pixels: Bytes, settings: MediaSettings) -> Floats:
    """The whole grid in the size of one crop, normalized."""
    (rows, down), (columns, across) = (_cubic_taps(length, settings.whole("size")) for length in pixels.shape[:2])
    lower = sum(normalized(pixels[rows[:, tap]], settings) * down[:, tap, None, None] for tap in range(4))
    small: Floats = np.einsum("rctk,ct->rck", np.take(lower, columns, axis=1), across)
    return small


def _spread(count: int, side: int) -> NDArray[np.intp]:
    """The positions of `count` patches, spread over a whole side. In float32, since some fall on a border."""
    fractions = np.arange(count, dtype=np.float32) * (np.float32(1) / np.float32(count))
    return np.searchsorted((np.arange(1, side) / side).astype(np.float32), fractions, side="right")


def _pooled(run: RunTower, values: Floats, rows: int, columns: int, settings: MediaSettings) -> Floats:
    """The means of a crop's states, of which the first `rows` and `columns` of patches show the image."""
    side, patch = patches_per_side(settings), settings.whole("patch")
    patches = values.reshape(side, patch, side, patch, 3).transpose(0, 2, 4, 1, 3).reshape(side, side, -1)
    shown = patches[:rows, :columns].reshape(rows * columns, -1)
    positions = (_spread(rows, side)[:, None] * side + _spread(columns, side)).ravel()
    if len(shown) < side**2:
        # Patches of padding are all alike, and nothing attends to them. So one stands for all.
        shown, positions = np.vstack([shown, patches[-1, -1]]), np.append(positions, 0)
    masks = mask_columns(np.ones(len(shown), bool), np.arange(len(shown)) >= rows * columns)
    found = run(TOWER, np.hstack([shown, run(POSITIONS, positions), masks]))
    states = np.tile(found[-1], (side, side, 1))
    states[:rows, :columns] = found[: rows * columns].reshape(rows, columns, -1)
    states, half = np.pad(states, ((0, side % 2), (0, side % 2), (0, 0)), "reflect"), -(-side // 2)
    means: Floats = states.reshape(half, 2, half, 2, -1).mean(axis=(1, 3))[: -(-rows // 2), : -(-columns // 2)]
    return means


def prepare(items: Sequence[Any], settings: MediaSettings, options: Mapping[str, Any]) -> list[Prepared]:
    return [_prepared(*padded(read_image(item), settings), settings) for item in items]


def _prepared(pixels: Bytes, reached: tuple[int, int], settings: MediaSettings) -> Prepared:
    size, side = settings.whole("size"), patches_per_side(settings)
    heights, widths = ([min(side, count - start) for start in range(0, count, side)] for count in reached)

    def crop(run: RunTower, row: int, column: int) -> Floats:
        values = normalized(pixels[row * size :, column * size :][:size, :size], settings)
        return _pooled(run, values, heights[row], widths[column], settings)

    def rows(run: RunTower) -> Floats:
        line_end, grid_end = run(SEPARATORS, np.arange(2))
        strips = [np.hstack([crop(run, row, at) for at in range(len(widths))]) for row in range(len(heights))]
        whole = _pooled(run, overview(pixels, settings), side, side, settings)
        first, last = ([part for line in grid for part in (line, line_end)] for grid in (np.vstack(strips), whole))
        return run(PROJECTOR, np.vstack([*first, grid_end, *last]))

    lines, length, half = (sum(-(-count // 2) for count in counts) for counts in (heights, widths, [side]))
    return Prepared([lines * (length + 1) + 1 + half * (half + 1)], digest(pixels, np.array(reached)), rows)
