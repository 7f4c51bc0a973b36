"""Round to nearest (RTN): writes a model, and rounds each matrix that has no codes yet, with scales that can hold it.

fp16 scales span about twelve powers of ten, and a model that was trained in bf16 may have weights outside them. bf16
scales have the range of f32 in the same two bytes, so putting them in place of fp16 changes no file size.
"""

import logging
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import ModelFileError
from nspeed.formats.save import MAX_THREADS, check_finite, encode_plain, pack, save_model, with_kept
from nspeed.formats.source import Floats, ModelSource, Progress, Tensor
from nspeed.formats.weights.ggml_blocks import is_ggml_block
from nspeed.formats.weights.quantized import QuantizedTensor
from nspeed.formats.weights.weight_format import Format, Plain, Tiled
from nspeed.quantize import scales as ggml_rule
from nspeed.quantize.rounding import in_groups, round_to_nearest
from nspeed.quantize.scales import largest_scale, reach

# Four times the smallest fp16 number. Below it, rounding a scale can make the codes' steps a quarter coarser.
_SMALLEST_SCALE = 2.0**-22
# Error feedback moves weights after this check.
_HEADROOM = 2
# The search for a ggml type's scale may put a group's extreme this far short of the last code.
_SEARCHED_SHARE = 0.85

_log = logging.getLogger("nspeed")


def formats_in_range(
    tensors: Mapping[str, Tensor], formats: Mapping[str, Format], *, widen: bool, threads: int
) -> dict[str, Format]:
    """`format_in_range` for each matrix that is still to be rounded. One that has its codes keeps its format."""

    def checked(name: str) -> Format:
        tensor, form = tensors[name], formats[name]
        if isinstance(tensor, QuantizedTensor):
            return tensor.format
        return format_in_range(name, tensor, form, widen=widen) if isinstance(form, Tiled) else form

    with ThreadPoolExecutor(min(threads, MAX_THREADS)) as pool:
        return dict(zip(formats, pool.map(checked, formats), strict=True))


def format_in_range(name: str, tensor: Tensor, form: Tiled, *, widen: bool) -> Tiled:
    """`form`, or with `widen` the same with bf16 scales if any group is too large or too small for fp16 ones.

    Scales that cannot be widened are refused if they would cut a weight off, or if the whole matrix is too small for
    them. Single groups may be, since many ordinary models have unused rows whose weights have decayed to nearly zero.
    """
    may_widen = _may_widen(form, widen)
    least = _smallest_extreme(form)
    matrix, peak, has_tiny_group = tensor.matrix(), 0.0, False
    for start, stop in matrix.blocks():
        with np.errstate(over="ignore"):
            rows = matrix.rows(start, stop)
        extremes = np.array([rows.min(), rows.max()])
        check_finite(name, extremes)
        peak = max(peak, float(np.abs(extremes).max()))
        has_tiny_group = has_tiny_group or (may_widen and _has_tiny_group(form, rows, least))
    if may_widen and (has_tiny_group or peak * _HEADROOM > _largest_weight(form)):
        _log.debug("%s has bf16 scales, since its weights are outside the range of fp16 ones.", name)
        form, least = replace(form, scale="bf16"), 0
    if peak > _largest_weight(form) or 0 < peak < least:
        raise ModelFileError(
            f"The largest weight of {name} is {peak:.3g}, which is too {'small' if peak < least else 'large'} for "
            + _scales_and_way_on(name, form)
        )
    return form


def is_well_in_range(form: Tiled, rows: Floats, *, widen: bool) -> bool:
    """If this holds for each block of a finite matrix, `format_in_range` would leave its format as it is."""
    least, peak = _smallest_extreme(form), max(float(rows.max()), -float(rows.min()))
    if peak * _HEADROOM > _largest_weight(form) or 0 < peak < least:
        return False
    return not (_may_widen(form, widen) and _has_tiny_group(form, rows, least))


def _may_widen(form: Tiled, widen: bool) -> bool:
    return widen and form.scale == "f16" and not is_ggml_block(form)


def _has_tiny_group(form: Tiled, rows: Floats, least: float) -> bool:
    groups = in_groups(form, rows)
    suspects = groups[np.abs(groups[:, :, 0]) < least]  # One value of each group clears nearly all of them.
    peaks = np.abs(suspects).max(axis=1)
    return bool(((peaks > 0) & (peaks < least)).any())


def _smallest_extreme(form: Tiled) -> float:
    """The least that a group's extreme can be without a loss from its scale's underflow."""
    if form.scale != "f16":
        return 0
    # fp8 codes have exponents of their own, so they lose nothing until the weights are as small as 8-bit integers'.
    steps = min(reach(form), 127)
    # ggml picks the codes before it rounds the scale, so that must be about as exact as they are.
    return _SMALLEST_SCALE * steps * (max(1, steps / 8) if ggml_rule.applies(form) else 1)


def _largest_weight(form: Tiled) -> float:
    if form.offset == "float":  # An offset has the type of a scale, and must reach the group's least weight alone.
        return largest_scale(form) * max(1, (1 << form.sub_bits) - 1)
    is_searched = is_ggml_block(form) and not ggml_rule.applies(form)
    return largest_scale(form) * reach(form) * (form.sub_bias or 1) * (_SEARCHED_SHARE if is_searched else 1)


def _scales_and_way_on(name: str, form: Tiled) -> str:
    override = f"--override '{name.removesuffix('.weight')}="
    if form.scale != "f16":
        return f"any scale. If the model is not damaged, add {override}f32'."
    if is_ggml_block(form):
        return f"the fp16 scales of {form.name}. Add {override}bf16', or use a type that is not ggml's."
    return "fp16 scales. Leave scale_dtype out, or give it bf16 scales."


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
