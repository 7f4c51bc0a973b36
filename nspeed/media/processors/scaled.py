"""Each image keeps its shape, and is scaled to fill a budget of rows. The mean of each block of patches gives a row."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nspeed.errors import OptionError
from nspeed.formats.source import Floats
from nspeed.media.images import read_image
from nspeed.media.pixels import PROJECTOR, TOWER, block_means, patch_grid, resized
from nspeed.media.processors import Prepared, RunTower, digest
from nspeed.media.settings import MediaSettings

if TYPE_CHECKING:
    from PIL.Image import Image

_COLORS = ("resample", "rescale", "mean", "std")
SETTINGS = (*_COLORS, "patch", "pool", "rows", "positions", "before", "after", "two_way", "runs_as")
OPTIONS = ("image_size",)

_MOST_ROWS = 1120  # The largest budget that the models were trained with.


def prepare(items: Sequence[Any], settings: MediaSettings, options: Mapping[str, Any]) -> list[Prepared]:
    block = settings.whole("patch", most=64) * settings.whole("pool", most=4)
    budget = settings.whole("rows", most=_MOST_ROWS)
    if (edge := options.get("image_size")) is not None:
        most = math.isqrt((_MOST_ROWS + 1) * block**2 - 1)
        if not block <= edge <= most:
            raise OptionError(f"image_size cannot be {edge}. This model takes {block} to {most}.")
        budget = edge**2 // block**2
    return [_prepared(read_image(item), budget, block, settings) for item in items]


def _blocks(width: int, height: int, budget: int, block: int) -> tuple[int, int]:
    """How many blocks the scaled image has across and down. A thin one gets a single line of them."""
    factor = math.sqrt(budget * block**2 / (width * height))
    across, down = (math.floor(factor * side / block) for side in (width, height))
    if across and down:
        return across, down
    length = min(max(width, height) // min(width, height), budget)
    return (length, 1) if width > height else (1, length)


def _prepared(image: Image, budget: int, block: int, settings: MediaSettings) -> Prepared:
    across, down = _blocks(*image.size, budget, block)
    pixels, pool = np.asarray(resized(image, across * block, down * block, settings)), settings.whole("pool")
    if max(across, down) * pool > (positions := settings.whole("positions", most=2**20)):
        raise OptionError(f"This model has positions for {positions} patches on a side. Give a smaller image_size.")

    def rows(run: RunTower) -> Floats:
        row, column = np.indices((down * pool, across * pool)).reshape(2, -1)
        states = run(TOWER, patch_grid(pixels, settings), np.stack([column, row, positions + row]))
        return run(PROJECTOR, block_means(states, across * pool, pool))

    layout: list[int | str] = [settings.text("before"), across * down, settings.text("after")]
    return Prepared(
        layout, digest(pixels), rows, two_way=settings.flag("two_way"), runs_as=settings.whole("runs_as", 0)
    )
