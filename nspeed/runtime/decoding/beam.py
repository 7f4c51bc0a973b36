"""Beam search, with transformers' rules for which beams finish and when the search ends."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import OptionError
from nspeed.formats.source import Floats
from nspeed.runtime.decoding import sampling
from nspeed.runtime.decoding.context import Context
from nspeed.runtime.decoding.continuation import NO_TOKEN_LEFT, Continuation
from nspeed.runtime.decoding.sampling import Ids, highest, log_total, ranked
from nspeed.runtime.options import Options
from nspeed.runtime.scheduler import Job, StepRequest


@dataclass
class _Beam:
    output: Continuation
    total: float  # The sum of its tokens' scores.
    parent: int = 0  # The beam of the step before that it extends.


class _Offers(NamedTuple):
    """The tokens that may extend one beam."""

    tokens: Ids
    gains: NDArray[np.float64]
    noise: NDArray[np.float64]  # Zeros, unless beams are sampled.


def beam_search(context: Context, start: Continuation, logits: Floats, keep: int) -> Job[list[Continuation]]:
    """The finished beams, best first."""
    options = start.options
    random = sampling.generator(options) if options.do_sample else None
    beams, contexts, rows = [_Beam(start, 0.0)], [context.fork()], list(logits[None])
    finished: list[Continuation] = []
    try:
        while True:
            beams, ended = _extend(beams, rows, options, random)
            finished = sorted(finished + ended, key=_score, reverse=True)[: options.num_beams]
            if not beams or _cannot_improve(beams[0], finished, options):
                if not finished:
                    raise OptionError(NO_TOKEN_LEFT)
                return finished
            contexts = _inherit(contexts, beams)
            if contexts[0].room >= 0 and not contexts[0].is_stale():
                rows = list((yield StepRequest([one.feed() for one in contexts])).logits)
                continue
            rows = []
            for one in contexts:
                if one.room < 0:
                    one.shift(keep)
                rows.append((yield from one.prefill()))
    finally:
        for one in contexts:
            one.release()


def _score(output: Continuation) -> float:
    return -math.inf if output.score is None else output.score


def _extend(
    beams: list[_Beam], rows: Sequence[Floats], options: Options, random: np.random.Generator | None
) -> tuple[list[_Beam], list[Continuation]]:
    """The beams that go on, best first, and those that have just ended."""
    # Even if every beam's likeliest tokens are the EOS ids, this leaves enough that go on.
    per_beam = max(2, 1 + len(options.eos_token_id))
    count = per_beam * options.num_beams
    logprobs = [row - log_total(row) for row in rows]
    scores = [beam.output.scores(row) for beam, row in zip(beams, logprobs, strict=True)]
    offers = [_sampled(row, count, per_beam, options, random) if random else _best(row, count) for row in scores]

    running: list[_Beam] = []
    ended: list[Continuation] = []
    for rank, (total, parent, token) in enumerate(_candidates(beams, offers, count)):
        output = beams[parent].output.fork()
        output.append(token, scores[parent], float(logprobs[parent][token]))
        if output.finish_reason is None:
            running.append(_Beam(output, total, parent))
            if len(running) == options.num_beams:
                break
        elif rank < options.num_beams:
            output.score = total / len(output.tokens) ** options.length_penalty
            ended.append(output)
    return running, ended


def _candidates(beams: list[_Beam], offers: list[_Offers], count: int) -> Iterator[tuple[float, int, int]]:
    """The total, parent and token of those that are highest with their noise, best first by the total alone."""
    # The offers grow with the square of the beams, so they stay in arrays.
    tokens, gains, noise = (np.concatenate(column) for column in zip(*offers, strict=True))
    parents = np.repeat(np.arange(len(beams)), [len(offer.tokens) for offer in offers])
    totals = np.array([beam.total for beam in beams])[parents] + gains
    chosen = np.argsort(-(totals + noise), kind="stable")[:count]
    chosen = chosen[np.argsort(-totals[chosen], kind="stable")]
    return zip(totals[chosen].tolist(), parents[chosen].tolist(), tokens[chosen].tolist(), strict=True)


def _best(scores: Floats, count: int) -> _Offers:
    ids = ranked(scores, count)
    return _Offers(ids, scores[ids].astype(np.float64), np.zeros(len(ids)))


def _sampled(scores: Floats, count: int, at_least: int, options: Options, random: np.random.Generator) -> _Offers:
    """The highest scores after adding Gumbel noise are a sample without replacement."""
    if scores.max() == -np.inf:
        return _best(scores, count)  # No offer.
    ids, _ = sampling.survivors(scores, options, at_least)
    ids = np.flatnonzero(scores > -np.inf) if ids is None else ids
    gains = scores[ids].astype(np.float64) / max(options.temperature, sampling.COLDEST)
    if options.renormalize_logits:
        gains -= np.logaddexp.reduce(gains)
    noise = random.gumbel(size=len(ids))
    with np.errstate(over="ignore"):  # Processors often rule a token out with the lowest float.
        drawn = highest((gains + noise).astype(np.float32), count)
    return _Offers(ids[drawn], gains[drawn], noise[drawn])


def _cannot_improve(best: _Beam, finished: list[Continuation], options: Options) -> bool:
    if len(finished) < options.num_beams:
        return False
    if options.early_stopping is True:
        return True
    length: float = len(best.output.tokens)
    if options.early_stopping == "never" and options.length_penalty > 0:
        length += best.output.tokens_left
    return bool(best.total / length**options.length_penalty <= _score(finished[-1]))


def _inherit(contexts: list[Context], beams: list[_Beam]) -> list[Context]:
    """A beam's first child takes over its context. Only the further ones fork, and so copy part of a page."""
    unclaimed = dict(enumerate(contexts))
    heirs = [unclaimed.pop(beam.parent) if beam.parent in unclaimed else contexts[beam.parent].fork() for beam in beams]
    for context in unclaimed.values():
        context.release()
    for context, beam in zip(heirs, beams, strict=True):
        context.tokens.append(beam.output.tokens[-1])
    return heirs
