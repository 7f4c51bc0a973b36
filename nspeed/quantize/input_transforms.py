"""Input transforms that make a matrix easier to round: channel scales, and a Hadamard rotation of blocks of inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.formats.source import Floats
from nspeed.formats.weights.transforms import InputTransform

# A larger block spreads an outlier further, but one group of activations gains nothing from more than its own size.
_ROTATIONS = (128, 64, 32, 16)
# Keeps an input that the calibration text never uses, or one with no weights, within this ratio of the median.
_FLOOR = 0.02
_WIDEST_SCALE = 256


def rotation_size(width: int) -> int:
    return next((size for size in _ROTATIONS if width % size == 0), 0)


def balancing_transform(diagonal: Floats, columns: Sequence[NDArray[Any]], hadamard: int) -> InputTransform:
    """`diagonal` is the Hessian's. `columns` has each matrix's squared column norms, or nothing for no channel scales.

    Once a block is rotated, its loss goes with the mean square of its weights times that of its inputs. Perfect error
    feedback would want only the weights' columns made equal, and RTN each column equal to its input. The powers here
    lie between those, and did best on held-out text. Random signs keep the channels' common mean from ending up in one.
    """
    width = len(diagonal)
    scales = np.ones(width, np.float32)
    if columns:
        of_weights = _relative(sum(map(_relative, columns), np.zeros(width)))
        wanted = np.clip(of_weights**0.5 / _relative(diagonal) ** 0.125, 1 / _WIDEST_SCALE, _WIDEST_SCALE)
        scales = wanted.astype(np.float16).astype(np.float32)  # The file then holds them in 16 bits.
    if hadamard:
        scales *= np.random.default_rng(width).choice(np.array([-1, 1], np.float32), width)
    return InputTransform(scales=scales, hadamard=hadamard)


def _relative(squares: NDArray[Any]) -> NDArray[Any]:
    usual = np.median(squares[squares > 0]) if squares.any() else 1.0
    relative: NDArray[Any] = squares / usual + _FLOOR
    return relative
