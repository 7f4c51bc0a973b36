"""The steps that image processors share, in transformers' arithmetic."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import InputError
from nspeed.formats.source import Bytes, Floats
from nspeed.media.images import MAX_PIXELS
from nspeed.media.settings import MediaSettings

if TYPE_CHECKING:
    from PIL.Image import Image

TOWER, PROJECTOR = "image", "image_projector"  # The graph's entries.
MAX_EDGE = 4096
MOST_PATCHES_PER_SIDE = 256
_MASKED = -1e6  # Added to a score, it leaves that key a weight of exactly 0.
PATCH_SETTINGS = ("size", "patch", "resample", "rescale", "mean", "std")
FIT_SETTINGS = ("stretch_grey", "pad_color", "shortest_edge", "resize_height", "resize_width")


def resized(image: Image, width: int, height: int, settings: MediaSettings) -> Image:
    _check_room(image, width * height)
    return image.resize((max(width, 1), max(height, 1)), settings.whole("resample", 0, 5))


def _check_room(image: Image, pixels: int) -> None:
    if pixels > 2 * MAX_PIXELS:
        raise InputError(f"An image of {image.width} x {image.height} pixels is too long and narrow. Crop it.")


def fitted(image: Image, settings: MediaSettings) -> Bytes:
    """The image as the tower's one square: padded, resized, and cut around its centre, as the settings say."""
    import PIL.Image

    if settings.flag("stretch_grey"):
        grey = image.convert("L")
        low, high = int(np.asarray(grey).min()), int(np.asarray(grey).max())
        image = grey.point([int(max(level - low, 0) / max(high - low, 1) * 255) for level in range(256)]).convert("RGB")
    if settings.has("pad_color"):
        edge = max(image.size)
        _check_room(image, edge * edge)
        square = PIL.Image.new("RGB", (edge, edge), tuple(map(int, settings.numbers("pad_color", 3))))
        square.paste(image, ((edge - image.width) // 2, (edge - image.height) // 2))
        image = square
    if settings.has("shortest_edge"):
        edge = settings.whole("shortest_edge", most=MAX_EDGE)
        width, height = (int(edge * side / min(image.size)) for side in image.size)
        image = resized(image, width, height, settings)
    elif settings.has("resize_height"):
        width, height = (settings.whole(f"resize_{side}", most=MAX_EDGE) for side in ("width", "height"))
        image = resized(image, width, height, settings)
    size = settings.whole("size", most=MAX_EDGE)
    left, top = ((side - size) // 2 for side in image.size)
    return np.asarray(image.crop((left, top, left + size, top + size)))


def patches_per_side(settings: MediaSettings) -> int:
    size = settings.whole("size", most=MAX_EDGE)
    return size // settings.whole("patch", -(-size // MOST_PATCHES_PER_SIDE), size)


def normalized(pixels: Bytes, settings: MediaSettings) -> Floats:
    """Pixels with their channels last, by way of a table of each channel's 256 levels."""
    mean, std = (np.array(settings.numbers(key, 3), np.float32) for key in ("mean", "std"))
    with np.errstate(all="ignore"):
        levels = ((np.arange(256) * settings.number("rescale")).astype(np.float32)[:, None] - mean) / std
    if not np.isfinite(levels).all():
        raise settings.damaged("std")
    values: Floats = levels[pixels, np.arange(3)]
    return values


def mask_columns(queries: NDArray[np.bool_], keys: NDArray[np.bool_]) -> Floats:
    """A tower's attention mask, as two more features for each row: these queries do not attend to these keys."""
    return np.stack([queries * _MASKED, keys], axis=1).astype(np.float32)


def patch_rows(pixels: Bytes, settings: MediaSettings, blank_rows: int = 0) -> Floats:
    """A row for each patch of a square, in a convolution's order, after rows of zeros for class tokens."""
    side, patch = patches_per_side(settings), settings.whole("patch")
    return np.pad(patch_grid(pixels[: side * patch, : side * patch], settings), ((blank_rows, 0), (0, 0)))


def patch_grid(pixels: Bytes, settings: MediaSettings) -> Floats:
    """A row for each patch of an image whose sides are whole patches."""
    patch = settings.whole("patch")
    grid = normalized(pixels, settings).reshape(len(pixels) // patch, patch, -1, patch, 3)
    return grid.transpose(0, 2, 4, 1, 3).reshape(-1, 3 * patch**2)


def block_means(states: Floats, columns: int, pool: int) -> Floats:
    """Average pooling of a grid of patches, which is `columns` wide. What fills no whole block is dropped."""
    grid = states.reshape(-1, columns, states.shape[1])
    down, across = len(grid) // pool, columns // pool
    means: Floats = grid[: down * pool, : across * pool].reshape(down, pool, across, pool, -1).mean(axis=(1, 3))
    return means.reshape(down * across, -1)
