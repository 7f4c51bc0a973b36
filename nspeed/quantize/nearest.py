"""Writes a model, and rounds each matrix that has no codes yet to its nearest ones."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.codes import Codes
from nspeed.formats.save import encode_plain, pack, save_model
from nspeed.formats.source import Floats, ModelSource, Progress
from nspeed.formats.weight_format import Format, Plain, Tiled
from nspeed.quantize.rounding import round_to_nearest
from nspeed.quantize.scales import largest_scale

_log = logging.getLogger("nspeed")


def save_rounded(
    path: str | os.PathLike[str],
    source: ModelSource,
    formats: Mapping[str, Format],
    *,
    file_type: int | None = None,
    threads: int = 1,
    progress: Progress | None = None,
) -> None:
    clipped: set[str] = set()

    def encode(name: str, form: Format, rows: Floats) -> NDArray[Any]:
        if isinstance(form, Plain):
            return encode_plain(name, form, rows)
        parts = round_to_nearest(form, rows)
        if is_clipped(form, parts):
            clipped.add(name)
        return pack(form, parts)

    save_model(path, source, formats, encode=encode, file_type=file_type, threads=threads, progress=progress)
    warn_of_clipping(clipped)


def is_clipped(form: Tiled, parts: Codes) -> bool:
    numbers = [parts.scales] if parts.offsets is None else [parts.scales, parts.offsets]
    return bool(max(np.abs(some.astype(np.float32)).max() for some in numbers) >= largest_scale(form))


def warn_of_clipping(names: set[str]) -> None:
    if names:
        _log.warning(
            "Some values of %s were too large for their scales and were cut off. fp32 scales reach furthest.",
            ", ".join(sorted(names)),
        )
