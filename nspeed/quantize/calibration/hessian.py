"""The Hessian of a matrix's output error, estimated from its calibration inputs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from nspeed import _native
from nspeed.formats.source import Floats
from nspeed.formats.weights.codes import ceil_div
from nspeed.formats.weights.transforms import InputTransform
from nspeed.quantize.calibration.gram import add_diagonal, column_squares, gram_matrix, row_squares

# Tokens count alike whatever their size, which holds up better on other text. The exception is an outlier such as an
# attention sink, which can be a thousand times larger and which all later tokens read. It counts for up to 16.
_OUTLIER_RATIO, _HEAVIEST_TOKEN = 8, 16
# Wider inputs get a block-diagonal Hessian. That takes far less work, and did better on held-out text than a full one.
WIDEST_BLOCK = 2048


def token_factors(inputs: Floats, threads: int = 1) -> Floats:
    """What to multiply each row by. Their squares then add up to the number of columns."""
    squares = row_squares(inputs, threads)
    if not squares.any():
        return np.zeros(len(inputs), np.float32)
    weights = (squares > 0) * np.clip(squares / np.median(squares[squares > 0]) / _OUTLIER_RATIO, 1, _HEAVIEST_TOKEN)
    shares = np.divide(weights, squares, out=np.zeros_like(squares), where=squares > 0)
    factors: Floats = np.sqrt(shares * inputs.shape[1] / weights.sum()).astype(np.float32)
    return factors


def text_variety(windows: Sequence[Sequence[int]]) -> float:
    """The number of distinct bigrams per token. Repetitive text says less about a Hessian than its length suggests."""
    return len({pair for window in windows for pair in pairwise([-1, *window])}) / sum(map(len, windows))


def hessian_blocks(width: int) -> list[slice]:
    """The inputs of each block on a Hessian's diagonal. They are as equal as whole tiles of the int8 product allow."""
    tiles = ceil_div(width, _native.PRODUCT_BLOCK)
    count = ceil_div(width, WIDEST_BLOCK)
    borders = [min(ceil_div(index * tiles, count) * _native.PRODUCT_BLOCK, width) for index in range(count + 1)]
    return [slice(start, stop) for start, stop in pairwise(borders)]


class Hessian:
    """The mean of x x^T over the tokens, up to a factor: an error e in a row of weights costs e H e^T.

    Few tokens show correlations that are only chance, and other text has other ones. So the entries off the diagonal
    are shrunk. With little text, those on it shrink towards being equal.
    """

    def __init__(self, inputs: Floats, variety: float, threads: int = 1) -> None:
        self._inputs, self._threads = inputs, threads
        self._tokens, width = len(inputs) * variety, inputs.shape[1]
        self._factors = token_factors(inputs, threads)
        self._squares = column_squares(inputs, self._factors, threads)
        self.diagonal = self._squares + width / (width + 50 * self._tokens)

    def blocks(self, transform: InputTransform | None = None) -> list[Floats]:
        """Those of `hessian_blocks`, for the transformed inputs. The shrinkage is that of the inputs as they come."""
        return [self._block(columns, transform or InputTransform()) for columns in hessian_blocks(len(self.diagonal))]

    def _block(self, columns: slice, transform: InputTransform) -> Floats:
        if transform.scales is not None:
            transform = replace(transform, scales=transform.scales[columns])
        kept = _kept_correlation(self._tokens, columns.stop - columns.start)
        block = gram_matrix(self._inputs[:, columns], self._factors, transform, kept, self._threads)
        add_diagonal(block, self.diagonal[columns] - kept * self._squares[columns], transform)
        return block


def _kept_correlation(tokens: float, width: int) -> float:
    """A text's subjects repeat, so even a long one overstates the correlations. This share did best on other texts."""
    return 0.65 * tokens / (tokens + 0.5 * width)
