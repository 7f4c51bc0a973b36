"""Streams a model through the policy and the rounding into a new file."""

import logging
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.save import encode_plain, pack, save_model
from nspeed.formats.source import Floats, ModelSource, Progress
from nspeed.formats.weight_format import Format, Plain
from nspeed.quantize.policy import choose_formats, file_type
from nspeed.quantize.rounding import round_to_nearest
from nspeed.quantize.scales import largest_scale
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
        numbers = [parts.scales] if parts.offsets is None else [parts.scales, parts.offsets]
        if max(np.abs(some.astype(np.float32)).max() for some in numbers) >= largest_scale(form):
            clipped.add(name)
        return pack(form, parts)

    formats = choose_formats(source, settings)
    kind = file_type(settings, formats)
    save_model(path, source, formats, encode=encode, file_type=kind, threads=thread_count(threads), progress=progress)
    if clipped:
        _log.warning(
            "Some values of %s were too large for their scales and were cut off. fp32 scales reach furthest.",
            ", ".join(sorted(clipped)),
        )
