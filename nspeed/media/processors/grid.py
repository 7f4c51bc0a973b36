"""Each image keeps its shape, and is scaled to a grid of patches within a budget of pixels. The tower sees it whole."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import InputError, OptionError
from nspeed.formats.source import Bytes, Floats
from nspeed.media.images import read_image
from nspeed.media.pixels import PATCH_SETTINGS, PROJECTOR, TOWER, normalized, patches_per_side, resized
from nspeed.media.processors import Prepared, RunTower, digest
from nspeed.media.settings import MediaSettings

if TYPE_CHECKING:
    from PIL.Image import Image

POSITIONS = "image_positions"  # The entry that gives the tower's table of positions, which is for a square of `size`.
SETTINGS = (*PATCH_SETTINGS, "merge", "frames", "min_pixels", "max_pixels", "deepstack", "opening", "closing")
OPTIONS = ("image_size",)

# The tower's attention grows with the square of the patches. Published budgets leave a phone's photo 47,000 of them,
# which is over a hundred times the attention of this many.
_USUAL_PATCHES = 4096
_MOST_PATCHES = 65536
_MOST_FEATURES = 1 << 14  # Of one patch. Published models have 1,536.
_LONGEST_RATIO = 200


def prepare(items: Sequence[Any], settings: MediaSettings, options: Mapping[str, Any]) -> list[Prepared]:
    patch = settings.whole("patch", most=math.isqrt(_MOST_FEATURES // (3 * settings.whole("frames", most=16))))
    least, most = settings.whole("min_pixels"), settings.whole("max_pixels")
    if (edge := options.get("image_size")) is None:
        most = min(most, max(least, _USUAL_PATCHES * patch**2))
    elif edge > (longest := math.isqrt(_MOST_PATCHES) * patch):
        raise OptionError(f"image_size cannot be {edge}. Use at most {longest}.")
    else:
        least, most = min(least, edge**2), edge**2
    return [_prepared(_scaled(read_image(item), least, most, settings), settings) for item in items]


def _scaled(image: Image, least: int, most: int, settings: MediaSettings) -> Bytes:
    """To whole merged patches, with between `least` and `most` pixels, rounded as transformers does."""
    if max(image.size) > _LONGEST_RATIO * min(image.size):
        raise InputError(f"An image of {image.width} x {image.height} pixels is too long and narrow. Crop it.")
    merge, pixels = settings.whole("merge", most=16), image.width * image.height
    unit = merge * settings.whole("patch")
    columns, rows = (round(side / unit) for side in image.size)
    if columns * rows * unit**2 > most:
        columns, rows = (max(1, math.floor(side / math.sqrt(pixels / most) / unit)) for side in image.size)
    elif columns * rows * unit**2 < least:
        columns, rows = (math.ceil(side * math.sqrt(least / pixels) / unit) for side in image.size)
    if (patches := columns * rows * merge**2) > _MOST_PATCHES:
        raise InputError(
            f"This model would cut the image into {patches:,} patches, and the limit is {_MOST_PATCHES:,}. "
            "Give a smaller image_size."
        )
    return np.asarray(resized(image, columns * unit, rows * unit, settings))


def _stretched(table: Floats, length: int) -> Floats:
    """Linear interpolation along the first of three axes, which keeps both ends."""
    places = np.arange(length, dtype=np.float32) * (len(table) - 1) / max(length - 1, 1)
    below = places.astype(np.intp)
    share = (places % 1)[:, None, None]
    return np.asarray(table[below] * (1 - share) + table[np.minimum(below + 1, len(table) - 1)] * share, np.float32)


def _in_merged_order(grid: NDArray[Any], merge: int) -> NDArray[Any]:
    """A row for each cell of [rows, columns, ...], with each square of `merge` x `merge` cells in one run."""
    rows, columns = grid.shape[:2]
    return grid.reshape(rows // merge, merge, columns // merge, merge, -1).swapaxes(1, 2).reshape(rows * columns, -1)


def patch_features(pixels: Bytes, settings: MediaSettings) -> Floats:
    """Each row is ordered by channel, frame, row and column. A still image is the same in every frame."""
    patch = settings.whole("patch")
    grid = normalized(pixels, settings).reshape(len(pixels) // patch, patch, -1, patch, 3).transpose(0, 2, 4, 1, 3)
    return _in_merged_order(grid.repeat(settings.whole("frames"), axis=2), settings.whole("merge"))


def _prepared(pixels: Bytes, settings: MediaSettings) -> Prepared:
    side, merge, deepstack = patches_per_side(settings), settings.whole("merge"), settings.whole("deepstack", 0)
    rows, columns = (edge // settings.whole("patch") for edge in pixels.shape[:2])
    count = rows * columns // merge**2

    def features(run: RunTower) -> Floats:
        table = run(POSITIONS, np.arange(side**2)).reshape(side, side, -1)
        positions = _stretched(_stretched(table.swapaxes(0, 1), columns).swapaxes(0, 1), rows)
        return np.hstack([patch_features(pixels, settings), _in_merged_order(positions, merge)])

    def compute(run: RunTower) -> Floats:
        coordinates = _in_merged_order(np.moveaxis(np.indices((rows, columns)), 0, -1), merge).T
        states = run(TOWER, features(run), coordinates).reshape(count, merge**2, 1 + deepstack, -1)
        return run(PROJECTOR, states.swapaxes(1, 2).reshape(count, -1))

    return Prepared([count], digest(pixels), compute, columns=columns // merge, deepstack=deepstack)
