"""Speculative decoding's drafters: cheap guesses at the next tokens, which one step then verifies all at once."""

import math
from typing import Protocol

from nspeed.runtime.cache.prefix_cache import PrefixCache, shared_length
from nspeed.runtime.decoding.sampling import log_total
from nspeed.runtime.scheduler import Scheduler, TokenSequence

# With the token before the draft, a step has 8 tokens. Up to that many, it is bound by reading the weights.
LONGEST_DRAFT = 7

# Length of the match -> tokens to guess. Free text has only short matches, so it wastes little; a copy's match grows.
_GUESSES = {8: LONGEST_DRAFT, 5: 4, 3: 2, 2: 1}

# Once a draft is less likely than this to be right so far, one more step of the draft model is not worth its time.
_LEAST_CONFIDENCE = 0.4


class Drafter(Protocol):
    def guess(self, tokens: list[int], most: int) -> list[int]:
        """Up to `most` tokens that may follow these, which extend those of the last call."""

    def reset(self) -> None:
        """Forget the tokens so far, and free what was held for them."""


class PromptLookup:
    """N-gram prompt lookup: guesses that the text goes on as it did the last time that its ending came up."""

    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}  # An n-gram -> the position after its latest occurrence.
        self._indexed = 0

    def guess(self, tokens: list[int], most: int) -> list[int]:
        for position in range(self._indexed, len(tokens)):
            for size in _GUESSES:
                if size <= position:
                    self._follower[tuple(tokens[position - size : position])] = position
        self._indexed = len(tokens)
        for size, count in _GUESSES.items():
            if start := self._follower.get(tuple(tokens[-size:])):
                period = len(tokens) - start  # A match that runs into the end of the text repeats itself.
                return [tokens[start + offset % period] for offset in range(min(count, most))]
        return []

    def reset(self) -> None:
        self._follower, self._indexed = {}, 0


class DraftModel:
    """Guesses a smaller model's likeliest tokens, for as long as it is confident and has lately been right."""

    def __init__(self, scheduler: Scheduler, prefixes: PrefixCache, vocab_size: int) -> None:
        self._scheduler, self._prefixes = scheduler, prefixes
        self._vocab_size = min(vocab_size, scheduler.engine.vocab_size)  # Either model may have spare rows.
        self._sequence: TokenSequence | None = None
        self._length = 3
        self._settled = 0  # The tokens of the last call. The sequence has its guesses after them.

    def guess(self, tokens: list[int], most: int) -> list[int]:
        engine = self._scheduler.engine
        # A wrong guess past LongRoPE's threshold would cost two runs of the whole context.
        most = int(min(most, min(engine.context_length, engine.rope.next_switch(len(tokens)) + 1) - len(tokens)))
        if most < 1:
            return []
        sequence = self._catch_up([token if token < self._vocab_size else 0 for token in tokens[self._settled :]])
        self._settled = len(tokens)
        confidence = 1.0
        for _ in range(min(most, self._length)):
            logits = self._scheduler.run(sequence.prefill())[: self._vocab_size]
            sequence.tokens.append(int(logits.argmax()))
            confidence *= math.exp(logits[sequence.tokens[-1]] - log_total(logits))
            if confidence < _LEAST_CONFIDENCE:
                break
        return sequence.tokens[len(tokens) :]

    def _catch_up(self, new: list[int]) -> TokenSequence:
        if self._sequence is None:
            self._sequence = TokenSequence(self._scheduler, self._prefixes, new)
            return self._sequence
        guesses = self._sequence.tokens[self._settled :]
        right = shared_length(guesses, new[:-1])
        self._length = min(self._length + 2, LONGEST_DRAFT) if right == len(guesses) else max(self._length - 1, 1)
        self._sequence.truncate(self._settled + right)
        self._sequence.tokens += new[right:]
        return self._sequence

    def reset(self) -> None:
        if self._sequence:
            self._sequence.close()
        self._sequence, self._settled = None, 0
