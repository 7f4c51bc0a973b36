"""The Hessian of a matrix's output error, estimated from its calibration inputs."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from nspeed.formats.source import Floats

# Tokens count alike whatever their size, which holds up better on other text. The exception is an outlier such as an
# attention sink, which can be a thousand times larger and which all later tokens read. It counts for up to 16.
_OUTLIER_RATIO, _HEAVIEST_TOKEN = 8, 16
_CHUNK_TOKENS = 1024


def weigh_tokens(inputs: Floats) -> Iterator[Floats]:
    """Runs of the rows, scaled so that their squares add up to about the number of columns."""
    squares = np.einsum("ij,ij->i", inputs, inputs, dtype=np.float64)
    if not squares.any():
        return
    weights = (squares > 0) * np.clip(squares / np.median(squares[squares > 0]) / _OUTLIER_RATIO, 1, _HEAVIEST_TOKEN)
    shares = np.divide(weights, squares, out=np.zeros_like(squares), where=squares > 0)
    factors = np.sqrt(shares * inputs.shape[1] / weights.sum()).astype(np.float32)
    for start in range(0, len(inputs), _CHUNK_TOKENS):
        yield inputs[start : start + _CHUNK_TOKENS] * factors[start : start + _CHUNK_TOKENS, None]


def text_variety(windows: Sequence[Sequence[int]]) -> float:
    """The number of distinct bigrams per token. Repetitive text says less about a Hessian than its length suggests."""
    return len({pair for window in windows for pair in pairwise([-1, *window])}) / sum(map(len, windows))


def hessian_diagonal(inputs: Floats, variety: float) -> Floats:
    """Each input's mean square, up to a factor. With little text, they shrink towards being equal."""
    tokens, width = inputs.shape
    total = np.full(width, width / (width + 50 * tokens * variety), np.float32)
    for rows in weigh_tokens(inputs):
        total += np.einsum("ij,ij->j", rows, rows)
    return total


def hessian_of(inputs: Floats, variety: float, diagonal: Floats | None = None) -> Floats:
    """The mean of x x^T over the tokens, up to a factor: an error e in a row of weights costs e H e^T.

    Few tokens show correlations that are only chance, and other text has other ones. So the entries off the diagonal
    are shrunk. `diagonal` is the result of `hessian_diagonal`, if that is at hand.
    """
    from scipy.linalg.blas import ssyrk

    tokens, width = inputs.shape
    upper = np.zeros((width, width), np.float32, order="F")
    for rows in weigh_tokens(inputs):
        ssyrk(1.0, rows.T, 1.0, upper, overwrite_c=True)
    hessian: Floats = upper + upper.T
    hessian *= np.float32(_kept_correlation(tokens * variety, width))
    np.fill_diagonal(hessian, hessian_diagonal(inputs, variety) if diagonal is None else diagonal)
    return np.ascontiguousarray(hessian.T)


def _kept_correlation(tokens: float, width: int) -> float:
    """A text's subjects repeat, so even a long one overstates the correlations. This share did best on other texts."""
    return 0.65 * tokens / (tokens + 0.5 * width)
