"""The native rounding loop, which finds scales and codes for a run of rows, with or without error feedback.

It serves GPTQ, and plain rounding to a trellis, whose codes come from a Viterbi search over each panel of 16 rows.
"""

import functools
from dataclasses import dataclass

import numpy as np

from nspeed import _native
from nspeed.formats.source import Floats
from nspeed.formats.weights.codes import PANEL_ROWS, Codes, Scales, ceil_div, code_values
from nspeed.formats.weights.ggml_blocks import is_ggml_block
from nspeed.formats.weights.trellis import RING, path_bit
from nspeed.formats.weights.weight_format import Tiled, numpy_type
from nspeed.quantize.scales import in_groups, largest_scale, search_scales
from nspeed.quantize.weight_types import TRELLIS_SCALE_PER_RMS
from nspeed.utils.system import chosen_isa

# By the codes' bits: the smallest clipping ratio of a group's range that is worth trying, and how many ratios to try.
_CLIP_RATIOS = {2: (0.4, 8), 3: (0.55, 12), 4: (0.74, 14), 5: (0.82, 10), 6: (0.9, 6)}
# The same for a trellis, as a ratio to the scale for the group's RMS.
_TRELLIS_RATIOS = (0.92, 12)
# By a trellis's bits: what the search expects a weight to lose if it is not clipped, as a share of the variance that
# the table suits. It is 0.6 of the loss on Gaussians, which did best on those and on heavy tails alike.
_TRELLIS_ERRORS = {2: 0.05, 3: 0.015, 4: 0.004, 5: 0.001}


@dataclass(frozen=True)
class Feedback:
    """What the loop needs of a factored Hessian."""

    native: _native.Feedback
    isa: str  # The one whose kernels rounded its blocks.
    costs: Floats  # Of each input, in the order of the file.


def rows_at_once(form: Tiled) -> int:
    """A vector holds 16 panels of a trellis. NumPy's search needs more rows than that to hide its cost per call."""
    return PANEL_ROWS * (64 if _searched_in_numpy(form) else 16)


def encode(form: Tiled, matrix: Floats, feedback: Feedback | None = None) -> Codes:
    """`matrix` begins at the border of a panel. A row's codes depend on its own panel at most."""
    step = rows_at_once(form)
    runs = [_encode_run(form, matrix[start : start + step], feedback) for start in range(0, len(matrix), step)]
    return runs[0] if len(runs) == 1 else Codes.stacked(runs)


def _encode_run(form: Tiled, matrix: Floats, feedback: Feedback | None) -> Codes:
    rows, columns = matrix.shape
    span = form.scale_span(columns)
    codes = np.empty(matrix.shape, np.uint8)
    scales, zeros = np.empty((2, rows, ceil_div(columns, span)), np.float32)
    searched: dict[int, Scales] = {}

    def search(first: int, targets: Floats) -> tuple[Floats, Floats]:
        assert feedback is not None
        groups = in_groups(form, targets)
        costs = np.broadcast_to(feedback.costs[first : first + span].reshape(groups.shape[1:]), groups.shape)
        searched[first] = search_scales(form, groups, costs)
        scale, offset = searched[first].per_group(form)
        return scale, np.zeros_like(scale) if offset is None else offset

    isa, native = (feedback.isa, feedback.native) if feedback else (chosen_isa(), None)
    finder, group = search if _searched_in_numpy(form) else None, form.group or columns
    _native.round_rows(isa, _codebook(form), _search(form), span, group, native, finder, matrix, codes, scales, zeros)
    if searched:
        return Codes(codes, **vars(Scales.stacked([searched[first] for first in sorted(searched)], axis=1)))
    return Codes(
        codes, scales.astype(numpy_type(form.scale)), None if form.offset == "none" else zeros.astype(np.uint8)
    )


def _searched_in_numpy(form: Tiled) -> bool:
    """ggml's types with offsets, tables or two levels of scales have the search of scales.py."""
    return is_ggml_block(form) and bool(form.sub_bits or form.offset != "none" or form.map != "linear")


@functools.cache
def _codebook(form: Tiled) -> _native.Codebook:
    kinds = _native.CodeMap[form.map], _native.Offset[form.offset], _native.Number[form.scale]
    values = code_values(form).tolist()
    return _native.Codebook(*kinds, form.bits, form.bias, largest_scale(form), values, path_bit(form), RING)


def _search(form: Tiled) -> _native.ScaleSearch:
    if form.map != "trellis":
        least, tries = _CLIP_RATIOS.get(form.bits, (1.0, 1))
        return _native.ScaleSearch(tries, least, 0, 0, 0)
    least, tries = _TRELLIS_RATIOS
    rms = 1 / TRELLIS_SCALE_PER_RMS[form.bits]
    error = _TRELLIS_ERRORS[form.bits] * rms**2
    # Only one subset has the outermost level, so a path pays a little to reach it.
    reach = float(np.ptp(code_values(form))) / 2 - 0.6 * error**0.5
    return _native.ScaleSearch(tries, least, rms, reach, error)
