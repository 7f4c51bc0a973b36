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
from nspeed.runtime.decoding.continuation import NO_TOKEN_LEFT, Continuation
from nspeed.runtime.decoding.sampling import Ids, highest, log_total, ranked
from nspeed.runtime.options import Options
from nspeed.runtime.scheduler import Job, StepRequest, TokenSequence


@dataclass
class _Beam:
    output: Continuation
    total: float  # The sum of its tokens' scores.
    parent: int = 0  # The beam of the step before that it extends.


class _Candidates(NamedTuple):
    """The tokens that may extend one beam."""

    tokens: Ids
    gains: NDArray[np.float64]
    noise: NDArray[np.float64]  # Zeros, unless beams are sampled.


def beam_search(sequence: TokenSequence, start: Continuation, logits: Floats, keep: int) -> Job[list[Continuation]]:
    """The finished beams, best first."""
    options = start.options
    random = sampling.generator(options) if options.do_sample else None
    beams, sequences, rows = [_Beam(start, 0.0)], [sequence.fork()], list(logits[None])
    finished: list[Continuation] = []
    try:
        while True:
            beams, ended = _extend(beams, rows, options, random)
            finished = sorted(finished + ended, key=_score, reverse=True)[: options.num_beams]
            if not beams or _cannot_improve(beams[0], finished, options):
                if not finished:
                    raise OptionError(NO_TOKEN_LEFT)
                return finished
            sequences = _inherit(sequences, beams)
            if sequences[0].room >= 0 and not sequences[0].is_stale():
                rows = list((yield StepRequest([one.next_input() for one in sequences])).logits)
                continue
            rows = []
            for one in sequences:
                if one.room < 0:
                    one.shift(keep)
                rows.append((yield from one.prefill()))
    finally:
        for one in sequences:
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
    candidates = [_sampled(row, count, per_beam, options, random) if random else _best(row, count) for row in scores]

    running: list[_Beam] = []
    ended: list[Continuation] = []
    for rank, (total, parent, token) in enumerate(_top_candidates(beams, candidates, count)):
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


def _top_candidates(beams: list[_Beam], candidates: list[_Candidates], count: int) -> Iterator[tuple[float, int, int]]:
    """The total, parent and token of those that are highest with their noise, best first by the total alone."""
    # The candidates grow with the square of the beams, so they stay in arrays.
    tokens, gains, noise = (np.concatenate(column) for column in zip(*candidates, strict=True))
    parents = np.repeat(np.arange(len(beams)), [len(own.tokens) for own in candidates])
    totals = np.array([beam.total for beam in beams])[parents] + gains
    chosen = np.argsort(-(totals + noise), kind="stable")[:count]
    chosen = chosen[np.argsort(-totals[chosen], kind="stable")]
    return zip(totals[chosen].tolist(), parents[chosen].tolist(), tokens[chosen].tolist(), strict=True)


def _best(scores: Floats, count: int) -> _Candidates:
    ids = ranked(scores, count)
    return _Candidates(ids, scores[ids].astype(np.float64), np.zeros(len(ids)))


def _sampled(scores: Floats, count: int, at_least: int, options: Options, random: np.random.Generator) -> _Candidates:
    """The highest scores after adding Gumbel noise are a sample without replacement."""
    if scores.max() == -np.inf:
        return _best(scores, count)  # No candidate.
    ids, _ = sampling.survivors(scores, options, at_least)
    ids = np.flatnonzero(scores > -np.inf) if ids is None else ids
    gains = scores[ids].astype(np.float64) / max(options.temperature, sampling.COLDEST)
    if options.renormalize_logits:
        gains -= np.logaddexp.reduce(gains)
    noise = random.gumbel(size=len(ids))
    with np.errstate(over="ignore"):  # Processors often rule a token out with the lowest float.
        drawn = highest((gains + noise).astype(np.float32), count)
    return _Candidates(ids[drawn], gains[drawn], noise[drawn])


def _cannot_improve(best: _Beam, finished: list[Continuation], options: Options) -> bool:
    if len(finished) < options.num_beams:
        return False
    if options.early_stopping is True:
        return True
    length: float = len(best.output.tokens)
    if options.early_stopping == "never" and options.length_penalty > 0:
        length += best.output.tokens_left
    return bool(best.total / length**options.length_penalty <= _score(finished[-1]))


def _inherit(sequences: list[TokenSequence], beams: list[_Beam]) -> list[TokenSequence]:
    """A beam's first child takes over its sequence. Only the further ones fork, and so copy part of a page."""
    unclaimed = dict(enumerate(sequences))
    heirs = [
        unclaimed.pop(beam.parent) if beam.parent in unclaimed else sequences[beam.parent].fork() for beam in beams
    ]
    for sequence in unclaimed.values():
        sequence.release()
    for sequence, beam in zip(heirs, beams, strict=True):
        sequence.tokens.append(beam.output.tokens[-1])
    return heirs
