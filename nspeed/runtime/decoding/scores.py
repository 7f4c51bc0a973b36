"""Arithmetic on a row of logits. It runs once per token, so nothing here sorts the whole vocabulary."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import ModelFileError
from nspeed.formats.source import Floats

Ids: TypeAlias = NDArray[np.int64]

_LANES = 1024


def finite_peak(logits: Floats) -> np.float32:
    peak: np.float32 = logits.max()
    if not np.isfinite(peak):
        raise ModelFileError("The model's logits are not finite, so its weights are damaged. Convert it again.")
    return peak


def log_total(logits: Floats) -> float:
    """What to subtract from the logits to get log-probabilities."""
    peak = finite_peak(logits)
    shifted = logits - peak
    return float(peak) + float(np.log(np.exp(shifted, out=shifted).sum()))


def highest(scores: Floats, count: int) -> Ids:
    """The ids of the `count` highest scores and of any that tie with the last, in order of id. None is at -inf."""
    ids = None
    if count * 4 <= _LANES < len(scores):
        # The maxima of `count` lanes are `count` scores, so the lowest of them is a bound that few others pass.
        maxima = scores[: len(scores) // _LANES * _LANES].reshape(-1, _LANES).max(axis=0)
        bound = np.partition(maxima, -count)[-count]
        ids = np.flatnonzero(scores >= bound) if bound > -np.inf else None
    if ids is None:
        ids = np.flatnonzero(scores > -np.inf)
    if len(ids) <= count:
        return ids
    values = scores[ids]
    return ids.compress(values >= np.partition(values, -count)[-count])


def ranked(scores: Floats, count: int) -> Ids:
    """The ids of up to `count` of the highest scores, best first."""
    ids = highest(scores, count)
    return ids[np.argsort(-scores[ids], kind="stable")[:count]]


def penalize_repeats(scores: Floats, ids: Ids, penalty: float) -> None:
    ids = ids[ids < len(scores)]  # A prompt may hold tokens that have no logits.
    seen = scores[ids]
    scores[ids] = np.where(seen < 0, seen * penalty, seen / penalty)


def ban_ngrams(scores: Floats, ids: Ids, seen: Ids, size: int) -> None:
    """Rule out each token with which `ids` would end in an n-gram of `seen`."""
    begun = len(ids) - size + 1  # Where the next n-gram starts.
    if begun < 0 or size > len(seen):
        return
    starts = np.arange(len(seen) - size + 1)
    for offset in range(size - 1):
        starts = starts[seen[starts + offset] == ids[begun + offset]]
        if not len(starts):
            return
    banned = seen[starts + size - 1]
    scores[banned[banned < len(scores)]] = -np.inf
