"""Gives matrices errors like those that error feedback leaves, at a fraction of its cost.

Plain rounding will not do for a probe. It also errs along the few directions that many inputs share, and on the tokens
that all others attend to. Those errors add up over a text, so they make some matrices seem five times as sensitive as
they are: error feedback all but removes them.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from nspeed.formats.codes import Codes, decode
from nspeed.formats.quantized import QuantizedTensor
from nspeed.formats.source import Floats, matrix_shape
from nspeed.formats.transform import InputTransform
from nspeed.quantize import catalog
from nspeed.quantize.calibration.statistics import tamed
from nspeed.quantize.rounding import round_to_nearest

# The errors are those of 3 bits, which stand out from the rounding of activations. 8 bits hold them almost exactly.
_COARSE, BLURRED = catalog.integers(3, 128), catalog.integers(8, 128)
_MAIN_DIRECTIONS, _ODD_TOKENS = 16, 8
_CHUNK_VALUES = 1 << 18


class Blur:
    """For the matrices that read `inputs`, which has rows for each matrix of a stack, and none for a table."""

    def __init__(self, inputs: Sequence[Floats], transform: InputTransform | None) -> None:
        self._spared = [_spared_directions(rows, transform) for rows in inputs]

    def codes(self, tensor: QuantizedTensor) -> Iterator[Codes]:
        """The blurred tensor, in runs of rows of the format BLURRED."""
        rows, columns = matrix_shape(tensor.shape)
        each, step = rows // max(1, len(self._spared)), 16 * max(1, _CHUNK_VALUES // columns // 16)
        for part, spared in enumerate(self._spared or [np.empty((0, columns), np.float32)]):
            for start in range(part * each, (part + 1) * each, step):
                values = decode(tensor.format, tensor.codes(start, min(start + step, (part + 1) * each)))
                rounded = decode(_COARSE, round_to_nearest(_COARSE, values))
                rounded -= (rounded - values) @ spared.T @ spared
                yield round_to_nearest(BLURRED, rounded)


def _spared_directions(inputs: Floats, transform: InputTransform | None) -> Floats:
    """Orthonormal rows that span the inputs' main directions, and the tokens of the most unusual size.

    A token that all others attend to is huge where an MLP makes it, and tiny after a norm.
    """
    if not inputs.any():
        return inputs[:0]
    evened = np.concatenate(list(tamed(inputs)))
    rows = transform.inputs(evened) if transform else evened
    most = min(rows.shape) // 8  # Most of the error must stay.
    products = rows @ rows.T  # There are few tokens, so this is much faster than an SVD.
    main = np.linalg.eigh(products).eigenvectors.T[::-1][: min(_MAIN_DIRECTIONS, most)] @ rows
    sizes = np.log(products.diagonal() + np.finfo(np.float32).tiny)
    odd = np.argsort(-np.abs(sizes - np.median(sizes)), kind="stable")[: min(_ODD_TOKENS, most // 2)]
    spared: Floats = np.linalg.qr(np.concatenate([main, rows[odd]]).T).Q.T
    return spared
