"""The samplers: temperature, top-k, top-p and min-p, in transformers' order. A new one goes into `survivors`."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import ModelFileError
from nspeed.formats.source import Floats
from nspeed.runtime.options import Options

Ids: TypeAlias = NDArray[np.int64]

COLDEST = 1e-20  # A lower temperature is no different, and would overflow float32.
_LANES = 1024
_SPAN = 256


def finite_peak(logits: Floats) -> np.float32:
    peak: np.float32 = logits.max()
    if not np.isfinite(peak):
        raise ModelFileError("The model's logits are not finite, so its weights are damaged. Convert it again.")
    return peak


def log_total(logits: Floats) -> float:
    """The logsumexp: what to subtract from the logits to get log-probabilities."""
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


def generator(options: Options, sequence: int = 0) -> np.random.Generator:
    """Each sequence has its own, so that its text does not depend on what runs beside it."""
    return np.random.default_rng(None if options.seed is None else [options.seed, sequence])


def survivors(scores: Floats, options: Options, at_least: int = 1) -> tuple[Ids | None, Floats]:
    """The ids that pass the filters, or None for all, and weights that are proportional to their probabilities."""
    ids = highest(scores, max(options.top_k, at_least)) if options.top_k else None
    values = scores if ids is None else scores[ids]
    with np.errstate(over="ignore", under="ignore"):
        weights = values - values.max()
        weights /= max(options.temperature, COLDEST)
        np.exp(weights, out=weights)
    # The likeliest token weighs 1, so min_p is a weight too.
    lightest = max(options.min_p, _nucleus_edge(weights, options.top_p) if options.top_p < 1 else 0)
    if not lightest:
        return ids, weights
    kept = np.flatnonzero(weights >= lightest)
    if len(kept) < at_least:
        kept = highest(values, at_least)
    return kept if ids is None else ids[kept], weights[kept]


def _nucleus_edge(weights: Floats, top_p: float) -> float:
    """The least weight among the fewest tokens that hold `top_p` of the total."""
    total = float(weights.sum())
    # All the tokens below this bound together hold less than 1 - top_p, so they need no sorting.
    bound = min(1.0, (1 - top_p) * total / len(weights))
    heavy = np.sort(weights.compress(weights >= bound))[::-1]
    last = np.searchsorted(np.cumsum(heavy, dtype=np.float64), top_p * total)
    return float(heavy[min(int(last), len(heavy) - 1)])


def draw(scores: Floats, options: Options, random: np.random.Generator) -> int:
    ids, weights = survivors(scores, options)
    # A running sum is slow, so a span of ids is drawn first, and then a token in it.
    start = _SPAN * _pick(np.add.reduceat(weights, np.arange(0, len(weights), _SPAN)), random)
    index = start + _pick(weights[start : start + _SPAN], random)
    return index if ids is None else int(ids[index])


def _pick(weights: Floats, random: np.random.Generator) -> int:
    totals = np.cumsum(weights, dtype=np.float64)
    return int(np.searchsorted(totals, random.random() * totals[-1], side="right"))
