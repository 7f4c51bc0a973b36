"""Writes a model, and rounds each matrix that has no codes yet to its nearest ones."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from numpy.typing import NDArray

from nspeed.formats.save import encode_plain, pack, save_model, with_kept
from nspeed.formats.source import Floats, ModelSource, Progress
from nspeed.formats.weight_format import Format, Plain, Tiled
from nspeed.quantize.rounding import round_to_nearest
from nspeed.quantize.scale_range import formats_in_range, is_well_in_range


class _RangeInDoubtError(Exception):
    pass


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
    """Returns the formats that were written. `widen` lets bf16 scales replace fp16 ones that cannot hold a matrix.

    The formats stand before the weights in a file, but most models need no change to them. So the weights are checked
    as they are written, and only a doubt about some makes it check all matrices and start again.
    """

    def encode_if_in_range(name: str, form: Format, rows: Floats) -> NDArray[Any]:
        if isinstance(form, Tiled) and not is_well_in_range(form, rows, widen=widen):
            raise _RangeInDoubtError
        return _encode(name, form, rows)

    save = partial(save_model, path, source, file_type=file_type, threads=threads, progress=_never_back(progress))
    with suppress(_RangeInDoubtError):
        save(formats, encode=encode_if_in_range)
        return with_kept(source, formats)
    formats = formats_in_range(source.tensors, formats, widen=widen, threads=threads)
    save(formats, encode=_encode)
    return formats


def _never_back(progress: Progress | None) -> Progress:
    reached = 0

    def report(done: int, total: int) -> None:
        nonlocal reached
        reached = max(reached, done)
        if progress:
            progress(min(reached, total), total)

    return report


def _encode(name: str, form: Format, rows: Floats) -> NDArray[Any]:
    return encode_plain(name, form, rows) if isinstance(form, Plain) else pack(form, round_to_nearest(form, rows))
