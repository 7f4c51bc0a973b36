"""Round to nearest (RTN): each weight takes its closest code. `save_rounded` writes a whole model in that way."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.save import encode_plain, pack, save_model, with_kept
from nspeed.formats.source import Bytes, Floats, ModelSource, Progress
from nspeed.formats.weights.codes import Codes, code_values
from nspeed.formats.weights.ggml_blocks import is_ggml_block
from nspeed.formats.weights.weight_format import Format, Plain, Tiled, numpy_type
from nspeed.quantize import scales
from nspeed.quantize.encoder import encode
from nspeed.quantize.scales import divisors, formats_in_range, is_well_in_range, largest_code_value


def round_to_nearest(form: Tiled, matrix: Floats) -> Codes:
    """`matrix` begins at the border of a panel, which matters to a trellis."""
    if form.map == "trellis":
        return encode(form, matrix)
    rows, columns = matrix.shape
    groups = scales.in_groups(form, matrix)
    if scales.follows_ggml_rule(form):
        codes, found = scales.round_by_ggml_rule(form, groups)
    else:
        found = scales.search_scales(form, groups) if is_ggml_block(form) else scales.scales_from_extremes(form, groups)
        scale, offset = found.per_group(form)
        codes = _pick_codes(form, groups, scale[:, :, None], None if offset is None else offset[:, :, None])
    return Codes(codes.reshape(rows, -1)[:, :columns], found.scales, found.offsets, found.factors)


def _pick_codes(form: Tiled, values: Floats, scale: Floats, offset: Floats | None = None) -> Bytes:
    """The closest code to each value. `scale` and `offset` are from `Scales.per_group`, shaped to broadcast."""
    if form.offset == "float" and offset is not None:
        return _nearest_codes(form, (values - offset) / divisors(scale))
    return _nearest_codes(form, values / divisors(scale), offset)


def _nearest_codes(form: Tiled, steps: Floats, zero: Floats | None = None) -> Bytes:
    """The closest code to each value, which is given in units of its scale. `steps` is overwritten."""
    if form.map == "linear":
        np.rint(steps, out=steps)
        steps += np.float32(form.bias) if zero is None else zero
        return np.clip(steps, 0, (1 << form.bits) - 1, out=steps).astype(np.uint8)
    if form.map != "table":
        limit = largest_code_value(form)
        return np.clip(steps, -limit, limit, out=steps).astype(numpy_type(form.map)).view(np.uint8)
    values, codes = np.unique(code_values(form), return_index=True)
    rank = np.zeros(steps.shape, np.uint8)
    for border in (values[:-1] + values[1:]) / 2:
        rank += (steps > border).view(np.uint8)
    return codes.astype(np.uint8).take(rank)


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
    as they are written, and only if some may be out of range does it check every matrix and start again.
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
