"""Input transforms that make a matrix easier to round: channel scales, and a rotation of blocks of inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.save import check_finite
from nspeed.formats.source import Floats, Tensor
from nspeed.formats.weights.transforms import InputTransform

# A larger block spreads an outlier further, but one group of activations gains nothing from more than its own size.
_ROTATIONS = (128, 64, 32, 16)
# Keeps an input that the calibration text never uses, or one with no weights, within this ratio of the usual energy.
_FLOOR = 0.02
_WIDEST_SCALE = 256


def rotation_size(width: int) -> int:
    return next((size for size in _ROTATIONS if width % size == 0), 0)


def balancing_transform(
    energies: Floats, matrices: Mapping[str, Tensor], channel_scales: bool, hadamard: int
) -> InputTransform:
    """Once a block is rotated, its loss goes with the energy of its weights times that of its inputs.

    Perfect error feedback would want only the weights' columns made equal, and plain rounding each channel's two
    energies. The powers here lie between those, and did best on held-out text. Random signs keep a common mean of the
    channels from ending up in one.
    """
    width = len(energies)
    scales = np.ones(width, np.float32)
    if channel_scales:
        of_inputs = _relative(energies)
        of_each = (_relative(_column_energies(name, one.matrix())) for name, one in matrices.items())
        of_weights = _relative(sum(of_each, np.zeros(width)))
        wanted = np.clip(of_weights**0.5 / of_inputs**0.125, 1 / _WIDEST_SCALE, _WIDEST_SCALE)
        scales = wanted.astype(np.float16).astype(np.float32)  # The file then holds them in 16 bits.
    if hadamard:
        scales *= np.random.default_rng(width).choice(np.array([-1, 1], np.float32), width)
    return InputTransform(scales=scales, hadamard=hadamard)


def _column_energies(name: str, matrix: Tensor) -> NDArray[np.float64]:
    total = np.zeros(matrix.shape[1])
    for start, stop in matrix.blocks():
        rows = matrix.rows(start, stop)
        check_finite(name, rows)
        total += np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
    return total


def _relative(energy: NDArray[Any]) -> NDArray[Any]:
    usual = np.median(energy[energy > 0]) if energy.any() else 1.0
    relative: NDArray[Any] = energy / usual + _FLOOR
    return relative
