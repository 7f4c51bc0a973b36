"""transformers' built-in logits processors, in its order: biases, penalties, and tokens that are banned or forced.

A new one goes into `LogitsProcessors.apply`, and its option into `_OPTIONS`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from nspeed.formats.source import Floats
from nspeed.runtime.decoding.sampling import Ids
from nspeed.runtime.options import Options

_HIGHEST_SCORE = 1e20  # It outweighs any logit, and stays finite in float32 under the strongest penalties.
_OPTIONS = (
    *("sequence_bias", "encoder_repetition_penalty", "repetition_penalty", "no_repeat_ngram_size"),
    *("encoder_no_repeat_ngram_size", "bad_words_ids", "forced_bos_token_id", "forced_eos_token_id"),
    *("exponential_decay_length_penalty", "suppress_tokens", "begin_suppress_tokens"),
)


@dataclass(frozen=True)
class Limits:
    """Counts of new tokens, which may be infinite."""

    least: int
    most: float
    room: float  # In the context.


class _Biases:
    """`sequence_bias`: a sequence's last token gets its bias when the text ends in the tokens before that."""

    def __init__(self, biases: Iterable[tuple[tuple[int, ...], float]]) -> None:
        after: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        for sequence, amount in biases:
            after[sequence[:-1]][sequence[-1]] = amount if math.isinf(amount) else _bounded(amount)
        self._after = {start: (list(ends), list(ends.values())) for start, ends in after.items()}
        self._lengths = sorted(set(map(len, after)))

    def add_to(self, scores: Floats, ids: Ids) -> None:
        for length in self._lengths:
            if length <= len(ids) and (found := self._after.get(tuple(ids[len(ids) - length :].tolist()))):
                tokens, amounts = found
                scores[tokens] += np.array(amounts, np.float32)


class LogitsProcessors:
    """For the sequences that go on from one prompt.

    `prompt_length` counts the ids that come before the new ones. `source` is what the encoder_* options see.
    """

    def __init__(self, options: Options, limits: Limits, prompt_length: int, source: Sequence[int]) -> None:
        self._options, self._limits, self._prompt_length = options, limits, prompt_length
        self._source: Ids = np.array(source, np.int64)
        self._biases = _Biases(options.sequence_bias)
        ends = {(token,) for token in options.eos_token_id}
        self._bad_words = _Biases((words, -math.inf) for words in options.bad_words_ids if words not in ends)
        self._suppressed = np.array(options.suppress_tokens, np.int64)
        # A forced BOS is not the beginning of the text.
        self._beginning = int(prompt_length <= 1 and bool(options.forced_bos_token_id))
        self._is_unused = all(getattr(options, name) == getattr(Options, name) for name in _OPTIONS)

    def is_idle(self, ids: Ids) -> bool:
        """Whether `apply` is sure to change nothing."""
        return self._is_unused and len(ids) - self._prompt_length >= self._limits.least

    def apply(self, scores: Floats, ids: Ids) -> None:
        options, count = self._options, len(ids) - self._prompt_length
        self._biases.add_to(scores, ids)
        if options.encoder_repetition_penalty != 1:
            _penalize_repeats(scores, self._source, 1 / options.encoder_repetition_penalty)
        if options.repetition_penalty != 1:
            _penalize_repeats(scores, ids, options.repetition_penalty)
        if options.no_repeat_ngram_size:
            _ban_ngrams(scores, ids, ids, options.no_repeat_ngram_size)
        if options.encoder_no_repeat_ngram_size:
            _ban_ngrams(scores, ids, self._source, options.encoder_no_repeat_ngram_size)
        self._bad_words.add_to(scores, ids)
        if count < self._limits.least:
            scores[self._eos_ids(scores)] = -np.inf
        if options.forced_bos_token_id and len(ids) == 1:
            _force(scores, options.forced_bos_token_id)
        if options.forced_eos_token_id and count == self._limits.most - 1:
            _force(scores, options.forced_eos_token_id)
        if options.exponential_decay_length_penalty:
            self._favour_the_end(scores, count, *options.exponential_decay_length_penalty)
        scores[self._suppressed] = -np.inf
        if count == self._beginning:
            scores[list(options.begin_suppress_tokens)] = -np.inf

    def _eos_ids(self, scores: Floats) -> list[int]:
        return [token for token in self._options.eos_token_id if token < len(scores)]

    def _favour_the_end(self, scores: Floats, count: int, start: int, factor: float) -> None:
        if count > start:
            growth = math.expm1(min((count - start) * math.log(factor), math.log(_HIGHEST_SCORE)))
            for token in set(self._eos_ids(scores)):
                if math.isfinite(score := float(scores[token])):
                    scores[token] = _bounded(score + abs(score) * growth)


def _penalize_repeats(scores: Floats, ids: Ids, penalty: float) -> None:
    ids = ids[ids < len(scores)]  # A prompt may hold tokens that have no logits.
    seen = scores[ids]
    scores[ids] = np.where(seen < 0, seen * penalty, seen / penalty)


def _ban_ngrams(scores: Floats, ids: Ids, seen: Ids, size: int) -> None:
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


def _bounded(score: float) -> float:
    return max(-_HIGHEST_SCORE, min(score, _HIGHEST_SCORE))


def _force(scores: Floats, tokens: Sequence[int]) -> None:
    scores[:] = -np.inf
    scores[list(tokens)] = 0
