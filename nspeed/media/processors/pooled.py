"""Each image is stretched to one square, and the mean of each block of patches gives a row.

With pan-and-scan, a wide or tall image is followed by crops of it, each of which is a square of its own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nspeed.formats.source import Bytes, Floats
from nspeed.media.images import read_image
from nspeed.media.pixels import (
    MAX_EDGE,
    PATCH_SETTINGS,
    PROJECTOR,
    TOWER,
    block_means,
    patch_rows,
    patches_per_side,
    resized,
)
from nspeed.media.processors import Prepared, RunTower, digest
from nspeed.media.settings import MediaSettings

if TYPE_CHECKING:
    from PIL.Image import Image

_PAN_AND_SCAN = ("most_crops", "least_crop", "least_ratio", "before_whole", "before_crops", "between_crops")
SETTINGS = (*PATCH_SETTINGS, *_PAN_AND_SCAN, "pool", "before", "after")
OPTIONS = ()


def prepare(items: Sequence[Any], settings: MediaSettings, options: Mapping[str, Any]) -> list[Prepared]:
    return [_prepared(read_image(item), settings) for item in items]


def _crops(image: Image, settings: MediaSettings) -> list[Image]:
    """Pan-and-scan: the longer side is cut into parts that are nearly square, unless those would be small."""
    short, long = sorted(image.size)
    if not settings.has("most_crops") or long / short < settings.number("least_ratio"):
        return []
    least = settings.whole("least_crop")
    count = min(max(2, min(math.floor(long / short + 0.5), long // least)), settings.whole("most_crops", most=64))
    step = -(-long // count)
    if min(step, short) < least:
        return []
    runs = [(start, min(start + step, long)) for start in range(0, long, step)]
    is_wide = image.width >= image.height
    return [image.crop((start, 0, stop, short) if is_wide else (0, start, short, stop)) for start, stop in runs]


def _prepared(image: Image, settings: MediaSettings) -> Prepared:
    size, side = settings.whole("size", most=MAX_EDGE), patches_per_side(settings)
    pool = settings.whole("pool", most=side)
    squares = [np.asarray(resized(one, size, size, settings)) for one in (image, *_crops(image, settings))]
    each: list[int | str] = [settings.text("before"), (side // pool) ** 2, settings.text("after")]
    layout = each
    if len(squares) > 1:
        layout = [settings.text("before_whole"), *each, settings.text("before_crops"), *each]
        layout += [settings.text("between_crops"), *each] * (len(squares) - 2)

    def rows(run: RunTower, square: Bytes) -> Floats:
        return run(PROJECTOR, block_means(run(TOWER, patch_rows(square, settings)), side, pool))

    return Prepared(layout, digest(*squares), lambda run: np.vstack([rows(run, one) for one in squares]), two_way=True)
