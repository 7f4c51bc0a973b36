"""Each image is cut into a grid of tiles, followed by a thumbnail. A pixel shuffle merges patches into rows."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nspeed.errors import InputError, OptionError
from nspeed.formats.source import Bytes, Floats
from nspeed.media.images import read_image
from nspeed.media.pixels import MAX_EDGE, PATCH_SETTINGS, PROJECTOR, TOWER, patch_rows, patches_per_side, resized
from nspeed.media.processors import Prepared, RunTower, digest
from nspeed.media.settings import MediaSettings

if TYPE_CHECKING:
    from PIL.Image import Image

# The texts that go before a tile (with {row} and {column}, from 1), after a row, after the grid, and around the whole.
_TEXTS = ("before_tile", "after_row", "after_grid", "before_whole", "after_whole")
SETTINGS = (*PATCH_SETTINGS, *_TEXTS, "longest_edge", "split", "merge")
OPTIONS = ("image_size",)

_MOST_TILES = 1024  # Published models reach 144. A damaged file could ask for millions.


def prepare(items: Sequence[Any], settings: MediaSettings, options: Mapping[str, Any]) -> list[Prepared]:
    edge, split = options.get("image_size"), "image_size" in options or settings.flag("split")
    if edge is None:
        edge = settings.whole("longest_edge") if settings.has("longest_edge") else None
    elif edge > MAX_EDGE:
        raise OptionError(f"image_size cannot be {edge}. Use at most {MAX_EDGE}.")
    return [_prepared(*_cut(read_image(item), edge, split, settings), settings) for item in items]


def _scaled(width: int, height: int, longest: int) -> tuple[int, int]:
    ratio = width / height
    return (longest, int(longest / ratio)) if width >= height else (int(longest * ratio), longest)


def _cut(image: Image, edge: int | None, split: bool, settings: MediaSettings) -> tuple[list[list[Bytes]], Bytes]:
    """The grid's rows of tiles, of which a small image has none, and the whole."""
    size = settings.whole("size", most=MAX_EDGE)
    if edge is not None:
        short = min(_scaled(*image.size, edge))
        short = max(short + short % 2, 1)
        width, height = (edge, short) if image.width >= image.height else (short, edge)
        if max(width, height) > MAX_EDGE:
            width, height = _scaled(width, height, MAX_EDGE)
        image = resized(image, width, height, settings)
    grid: list[list[Bytes]] = []
    if split and max(image.size) > size:
        columns, rows = (max(-(-side // size), 1) for side in _scaled(*image.size, -(-max(image.size) // size) * size))
        if columns * rows > _MOST_TILES:
            raise InputError(
                f"This model would cut the image into {columns * rows} tiles, and the limit is {_MOST_TILES}. "
                "Give a smaller image_size."
            )
        image = resized(image, columns * size, rows * size, settings)
        grid = [np.split(strip, columns, axis=1) for strip in np.split(np.asarray(image), rows)]
    return grid, np.asarray(resized(image, size, size, settings))


def _prepared(grid: list[list[Bytes]], whole: Bytes, settings: MediaSettings) -> Prepared:
    side, merge = patches_per_side(settings), settings.whole("merge")
    if side % merge:
        raise settings.damaged("merge")
    blocks = side // merge
    before_tile, after_row, after_grid, before_whole, after_whole = map(settings.text, _TEXTS)
    layout: list[int | str] = []
    for row, strip in enumerate(grid, 1):
        for column in range(1, len(strip) + 1):
            layout += [before_tile.replace("{row}", str(row)).replace("{column}", str(column)), blocks**2]
        layout.append(after_row)
    layout += [(after_grid if grid else "") + before_whole, blocks**2, after_whole]
    tiles = [*itertools.chain(*grid), whole]

    def merged(run: RunTower, tile: Bytes) -> Floats:
        states = run(TOWER, patch_rows(tile, settings)).reshape(blocks, merge, blocks, merge, -1)
        return run(PROJECTOR, states.swapaxes(1, 2).reshape(blocks**2, -1))

    return Prepared(layout, digest(*tiles), lambda run: np.concatenate([merged(run, tile) for tile in tiles]))
