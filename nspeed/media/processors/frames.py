"""A prompt's images are the frames of one clip. The tower sees each alone, and the projector all in a row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nspeed.errors import InputError
from nspeed.formats.source import Floats
from nspeed.media.images import read_image
from nspeed.media.pixels import FIT_SETTINGS, PATCH_SETTINGS, PROJECTOR, TOWER, fitted, patch_rows, patches_per_side
from nspeed.media.processors import Prepared, RunTower, digest
from nspeed.media.settings import MediaSettings

SETTINGS = (*PATCH_SETTINGS, *FIT_SETTINGS, "class_rows", "frames")
OPTIONS = ()


def prepare(items: Sequence[Any], settings: MediaSettings, options: Mapping[str, Any]) -> list[Prepared]:
    blank, most = settings.whole("class_rows", 0, 1), settings.whole("frames")
    if len(items) > most:
        limit = "one image" if most == 1 else f"up to {most} images, as the frames of a clip,"
        raise InputError(f"This model takes {limit} for each prompt, not {len(items)}.")
    frames = [fitted(read_image(item), settings) for item in items]

    def rows(run: RunTower) -> Floats:
        return run(PROJECTOR, np.concatenate([run(TOWER, patch_rows(frame, settings, blank)) for frame in frames]))

    return [Prepared([len(frames) * (blank + patches_per_side(settings) ** 2)], digest(*frames), rows)]
