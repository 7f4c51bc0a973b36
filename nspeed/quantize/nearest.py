"""Writes a model, and rounds each matrix that has no codes yet to its nearest ones."""

import os
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from nspeed.formats.save import encode_plain, pack, save_model
from nspeed.formats.source import Floats, ModelSource, Progress
from nspeed.formats.weight_format import Format, Plain
from nspeed.quantize.rounding import round_to_nearest
from nspeed.quantize.scale_range import formats_in_range


def save_rounded(
    path: str | os.PathLike[str],
    source: ModelSource,
    formats: Mapping[str, Format],
    *,
    widen: bool = True,
    file_type: int | None = None,
    threads: int = 1,
    progress: Progress | None = None,
) -> dict[str, Format]:
    """Returns the formats that were written. `widen` lets bf16 scales replace fp16 ones that cannot hold a matrix."""
    formats = formats_in_range(source.tensors, formats, widen=widen, threads=threads)
    save_model(path, source, formats, encode=_encode, file_type=file_type, threads=threads, progress=progress)
    return formats


def _encode(name: str, form: Format, rows: Floats) -> NDArray[Any]:
    return encode_plain(name, form, rows) if isinstance(form, Plain) else pack(form, round_to_nearest(form, rows))
