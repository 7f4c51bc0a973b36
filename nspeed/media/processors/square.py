"""Each image is fitted into one square, and each patch of that gives a row."""

from collections.abc import Mapping, Sequence
from typing import Any

from nspeed.media.images import read_image
from nspeed.media.pixels import FIT_SETTINGS, PATCH_SETTINGS, TOWER, fitted, patch_rows, patches_per_side
from nspeed.media.processors import Prepared, digest
from nspeed.media.settings import MediaSettings

SETTINGS = (*PATCH_SETTINGS, *FIT_SETTINGS, "class_rows", "dropped_rows")
OPTIONS = ()


def prepare(items: Sequence[Any], settings: MediaSettings, options: Mapping[str, Any]) -> list[Prepared]:
    blank, dropped = settings.whole("class_rows", 0, 1), settings.whole("dropped_rows", 0, 1)
    count = blank + patches_per_side(settings) ** 2 - dropped

    def prepared(item: Any) -> Prepared:
        pixels = fitted(read_image(item), settings)
        return Prepared([count], digest(pixels), lambda run: run(TOWER, patch_rows(pixels, settings, blank))[dropped:])

    return [prepared(item) for item in items]
