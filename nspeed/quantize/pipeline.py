"""Streams a model through the policy and the rounding into a new file."""

import logging
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.formats import tiles
from nspeed.formats.save import encode_plain, matrix_roles, save_model
from nspeed.formats.source import Floats, ModelSource, Progress
from nspeed.formats.weight_format import Format, Plain
from nspeed.quantize.policy import choose_format
from nspeed.quantize.rounding import largest_scale, round_to_nearest
from nspeed.quantize.settings import Settings
from nspeed.runtime.hardware import thread_count

_log = logging.getLogger("nspeed")


def quantize(
    source: ModelSource,
    path: str | os.PathLike[str],
    settings: Settings,
    *,
    threads: int | None = None,
    progress: Progress | None = None,
) -> None:
    clipped: set[str] = set()

    def encode(name: str, form: Format, rows: Floats) -> NDArray[Any]:
        if isinstance(form, Plain):
            return encode_plain(name, form, rows)
        parts = round_to_nearest(form, rows)
        if np.abs(parts.scales.astype(np.float32)).max() >= largest_scale(form):
            clipped.add(name)
        return tiles.pack(form, parts)

    formats = {name: choose_format(role, settings) for name, role in matrix_roles(source).items()}
    save_model(path, source, formats, encode=encode, threads=thread_count(threads), progress=progress)
    if clipped:
        _log.warning(
            "Some values of %s were too large for their scales and were cut off. fp32 scales reach furthest.",
            ", ".join(sorted(clipped)),
        )
