"""The Hessian of a matrix's output error, estimated from its calibration inputs."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from nspeed.formats.source import Floats

# A sequence's first token can be an outlier that is a thousand times larger than the others, and would drown them.
# So no token counts for more than this many ordinary ones.
_HEAVIEST_TOKEN = 16
_CHUNK_TOKENS = 1024


def clip_outlier_tokens(inputs: Floats) -> Iterator[Floats]:
    """Runs of the rows, scaled so that their squares add up to about the number of columns."""
    squares = np.einsum("ij,ij->i", inputs, inputs, dtype=np.float64)
    if not squares.any():
        return
    capped = np.minimum(squares, _HEAVIEST_TOKEN * np.median(squares[squares > 0]))
    shares = np.divide(capped, squares, out=np.zeros_like(squares), where=squares > 0)
    factors = np.sqrt(shares * inputs.shape[1] / capped.sum()).astype(np.float32)
    for start in range(0, len(inputs), _CHUNK_TOKENS):
        yield inputs[start : start + _CHUNK_TOKENS] * factors[start : start + _CHUNK_TOKENS, None]


def text_variety(windows: Sequence[Sequence[int]]) -> float:
    """The number of distinct bigrams per token. Repetitive text says less about a Hessian than its length suggests."""
    return len({pair for window in windows for pair in pairwise([-1, *window])}) / sum(map(len, windows))


def hessian_diagonal(inputs: Floats, variety: float) -> Floats:
    """Each input's mean square, up to a factor. With little text, they shrink towards being equal."""
    tokens, width = inputs.shape
    total = np.full(width, width / (width + 50 * tokens * variety), np.float32)
    for rows in clip_outlier_tokens(inputs):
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
    for rows in clip_outlier_tokens(inputs):
        ssyrk(1.0, rows.T, 1.0, upper, overwrite_c=True)
    hessian: Floats = upper + upper.T
    hessian *= np.float32(_kept_correlation(tokens * variety, width))
    np.fill_diagonal(hessian, hessian_diagonal(inputs, variety) if diagonal is None else diagonal)
    return np.ascontiguousarray(hessian.T)


def _kept_correlation(tokens: float, width: int) -> float:
    """On held-out text, 0.8 did as well as any share on the same kind of text, and better than 0.9 on another kind."""
    return 0.8 * tokens / (tokens + 0.5 * width)
