"""Input transforms as dense matrices, and quantized tensors that have one."""

import numpy as np
import scipy.linalg

from nspeed.formats.save import QuantizedTensor
from nspeed.formats.weights.transforms import InputTransform
from nspeed.quantize.rtn import round_to_nearest


def random_transform(width, rng, *, order=True, scales=True, hadamard=0):
    return InputTransform(
        rng.permutation(width) if order else None,
        rng.uniform(0.5, 2, width) * rng.choice([-1, 1], width) if scales else None,
        hadamard,
    )


def dense(transform, width):
    """The matrix that takes x to x'."""
    matrix = np.eye(width)
    if transform.order is not None:
        matrix = matrix[transform.order]
    if transform.scales is not None:
        matrix = transform.scales[:, None] * matrix
    if size := transform.hadamard:
        matrix = np.kron(np.eye(width // size), scipy.linalg.hadamard(size) / np.sqrt(size)) @ matrix
    return matrix


def quantized(values, form, transform=None, **options):
    rows = values.reshape(-1, values.shape[-1]).astype(np.float32)
    stored = transform.weights(rows) if transform else rows
    return QuantizedTensor.of(
        values.shape, form, lambda start, stop: round_to_nearest(form, stored[start:stop]), transform, **options
    )
