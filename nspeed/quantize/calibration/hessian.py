"""What calibration keeps of a matrix's inputs."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from nspeed.formats.source import Floats

# A sequence's first token can be a thousand times larger than the others, and would drown them.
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


def variety(windows: Sequence[Sequence[int]]) -> float:
    """The share of tokens that tell something new, taken as those that have not yet followed the token before them."""
    return len({pair for window in windows for pair in pairwise([-1, *window])}) / sum(map(len, windows))


def energies(inputs: Floats, variety: float) -> Floats:
    """Each input's mean square, up to a factor. The less the text tells, the closer they are to being equal."""
    tokens, width = inputs.shape
    total = np.full(width, width / (width + 50 * tokens * variety), np.float32)
    for rows in clip_outlier_tokens(inputs):
        total += np.einsum("ij,ij->j", rows, rows)
    return total


def hessian_of(inputs: Floats, variety: float, diagonal: Floats | None = None) -> Floats:
    """The mean of x xT over the tokens, up to a factor: an error e in a row of weights costs e H eT.

    Few tokens show correlations that are only chance, and other text has other ones. So they are trusted only in part.
    `diagonal` is their `energies`, if those are at hand.
    """
    from scipy.linalg.blas import ssyrk

    tokens, width = inputs.shape
    upper = np.zeros((width, width), np.float32, order="F")
    for rows in clip_outlier_tokens(inputs):
        ssyrk(1.0, rows.T, 1.0, upper, overwrite_c=True)
    moments: Floats = upper + upper.T
    moments *= np.float32(trust(tokens * variety, width))
    np.fill_diagonal(moments, energies(inputs, variety) if diagonal is None else diagonal)
    return np.ascontiguousarray(moments.T)


def trust(tokens: float, width: int) -> float:
    """On held-out text, 0.8 did as well as any share on the same kind of text, and better than 0.9 on another kind."""
    return 0.8 * tokens / (tokens + 0.5 * width)
