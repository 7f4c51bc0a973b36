"""Each image is fitted into a canvas of a few tiles. The decoder reads its rows through cross-attention."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nspeed.formats.source import Bytes, Floats
from nspeed.media.images import read_image
from nspeed.media.pixels import MAX_EDGE, PATCH_SETTINGS, TOWER, mask_columns, patch_rows, patches_per_side, resized
from nspeed.media.processors import Prepared, RunTower, digest
from nspeed.media.settings import MediaSettings

if TYPE_CHECKING:
    from PIL.Image import Image

SETTINGS = (*PATCH_SETTINGS, "tiles")
OPTIONS = ()

MOST_TILES = 16
PATCHES = "image_patches"
TABLES = {name: f"image_{name}s" for name in ("tile_position", "pre_tile", "post_tile")}  # Entries that look rows up.
_ROW_MULTIPLE = 8  # The tower was trained with each tile's rows padded to this, and it attends to that padding.


def grids(most: int) -> list[tuple[int, int]]:
    """The rows and columns that a canvas may have, in the order in which the model numbers them from 1."""
    return [(rows, columns) for rows in range(1, most + 1) for columns in range(1, most // rows + 1)]


def painted(image: Image, settings: MediaSettings) -> tuple[tuple[int, int], list[Bytes]]:
    """The grid that enlarges the image least, or else shrinks it least, and its tiles. The rest of those is black."""
    size, (width, height) = settings.whole("size", most=MAX_EDGE), image.size

    def misfit(grid: tuple[int, int]) -> tuple[bool, float, int]:
        scale = min(grid[0] * size / height, grid[1] * size / width)
        return scale < 1, scale if scale >= 1 else -scale, math.prod(grid)

    rows, columns = min(grids(settings.whole("tiles", most=MOST_TILES)), key=misfit)
    wide, high = min(max(width, size), columns * size), min(max(height, size), rows * size)
    if wide / width < high / height:
        high = min(int(height * (wide / width)), high)
    else:
        wide = min(int(width * (high / height)), wide)
    pixels = np.asarray(resized(image, wide, high, settings).crop((0, 0, columns * size, rows * size)))
    return (rows, columns), [tile for strip in np.split(pixels, rows) for tile in np.split(strip, columns, axis=1)]


def prepare(items: Sequence[Any], settings: MediaSettings, options: Mapping[str, Any]) -> list[Prepared]:
    return [_prepared(*painted(read_image(item), settings), settings) for item in items]


def _prepared(grid: tuple[int, int], tiles: list[Bytes], settings: MediaSettings) -> Prepared:
    most, each = settings.whole("tiles"), patches_per_side(settings) ** 2 + 1
    slots = (grids(most).index(grid) + 1) * most + np.arange(most)
    padded = -(-each // _ROW_MULTIPLE) * _ROW_MULTIPLE

    def rows(run: RunTower) -> Floats:
        patches = [patch_rows(tile, settings, 1) for tile in tiles]
        patches += [np.zeros_like(patches[0])] * (most - len(tiles))
        before, after = run(TABLES["pre_tile"], slots), run(TABLES["post_tile"], slots)
        states = np.zeros((most, padded, before.shape[1]), np.float32)
        for tile, slot in enumerate(slots):
            positions = run(TABLES["tile_position"], slot * each + np.arange(each))
            positions[1:] += before[tile]
            states[tile, :each] = run(PATCHES, np.hstack([patches[tile], positions]))
        is_padding = np.ones((most, padded), bool)
        is_padding[: len(tiles), :each] = False
        # Only padding is kept from seeing padding.
        masks = mask_columns(is_padding.ravel(), is_padding.ravel())
        found = run(TOWER, np.hstack([states.reshape(most * padded, -1), after.repeat(padded, axis=0), masks]))
        return found.reshape(most, padded, -1)[:, :each].reshape(most * each, -1)

    return Prepared([most * each], digest(slots, *tiles), rows, (most - len(tiles)) * each)
