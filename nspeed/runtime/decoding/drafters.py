"""The drafters that run a network for each guess: a smaller model, or the model's own MTP layer."""

import math
from typing import Protocol

import numpy as np

from nspeed.formats.source import Floats
from nspeed.runtime.cache.prefix_cache import PrefixCache, shared_length
from nspeed.runtime.runner import Runner, SequenceInput
from nspeed.runtime.scheduler import Scheduler, TokenSequence

_LEAST_CHUNK = 64  # A draft model must read faster than the text grows.
# An MTP layer starts afresh after this many tokens, which bounds a cache that no budget counts,
_MTP_CONTEXT = 2048
_MOST_UNREAD = 32  # and after it has been left out for this many.


class Drafter(Protocol):
    needs_hidden: bool

    def extend(self, tokens: list[int], hidden: Floats) -> None:
        """Take the tokens that have been settled, and the hidden states from which the last ones were chosen."""

    def unread(self, guesses: list[int]) -> int | None:
        """How many tokens it would run for a guess after these, or None if it cannot make one."""

    def logits(self, guesses: list[int]) -> Floats | None:
        """For the token after the settled ones and `guesses`. None if it has none yet."""

    def reset(self) -> None:
        """Forget the tokens so far, and free what was held for them."""


def likeliest(logits: Floats) -> tuple[int, float]:
    """The token and its probability, which is 0 if the logits are not finite."""
    token = int(logits.argmax())
    if not math.isfinite(peak := logits.item(token)):
        return token, 0.0
    near = logits[logits > peak - 6]  # The others add little, and exponentials are slow.
    return token, 1 / max(1.0, float(np.exp(near - peak).sum()))


class DraftModel:
    needs_hidden = False

    def __init__(self, scheduler: Scheduler, prefixes: PrefixCache) -> None:
        self._scheduler, self._prefixes = scheduler, prefixes
        self._sequence: TokenSequence | None = None
        self._tokens: list[int] = []
        self._sure = 0  # How many of the sequence's tokens are known to be settled ones.

    def extend(self, tokens: list[int], hidden: Floats) -> None:
        self._tokens += self._known(tokens)

    def _known(self, tokens: list[int]) -> list[int]:
        """The larger model may have spare rows."""
        known = self._scheduler.engine.known_tokens
        return [token if token < known else 0 for token in tokens]

    def unread(self, guesses: list[int]) -> int | None:
        engine, settled = self._scheduler.engine, len(self._tokens)
        # A wrong guess past LongRoPE's threshold would cost two runs of the whole context.
        if settled + len(guesses) >= min(engine.context_length, engine.rope.next_switch(settled) + 1):
            return None
        return settled + len(guesses) - self._sure

    def logits(self, guesses: list[int]) -> Floats | None:
        if self._sequence is None:
            self._sequence = TokenSequence(self._scheduler, self._prefixes, self._tokens)
            self._sure = self._sequence.cached.length
        sequence, sure, chunk = self._sequence, self._sure, self._scheduler.prompt_chunk
        wanted = self._tokens[sure:] + self._known(guesses)
        kept = shared_length(sequence.tokens[sure : sequence.cached.length], wanted[:-1])
        sequence.truncate(sure + kept)
        # A long prompt is read a chunk in each step, so that it does not stall the other sequences.
        stop = kept + max(chunk, _LEAST_CHUNK, self._scheduler.engine.prefix_length(self._tokens))
        sequence.tokens += wanted[kept:stop]
        logits = self._scheduler.run(sequence.prefill())
        self._sure = min(len(self._tokens) - 1, len(sequence.tokens))
        return logits if stop >= len(wanted) else None

    def reset(self) -> None:
        if self._sequence:
            self._sequence.close()
        self._sequence, self._tokens, self._sure = None, [], 0


class MtpDrafter:
    """Multi-token prediction. The layer reads pairs of a token and the hidden state from which that was chosen.

    Its context begins with the reply. A prefill gives no hidden states, and a reused prefix has none, but the
    decoder's states carry the prompt along. For a further guess, the layer's own state stands for the decoder's.
    """

    needs_hidden = True

    def __init__(self, runner: Runner) -> None:
        self._runner, self._sequence = runner, runner.new_sequence()
        self._pairs: list[tuple[int, Floats]] = []  # Settled, and not yet run.
        self._settled = 0  # The sequence has guesses after this many.
        self._state: Floats | None = None  # After the sequence's last token.

    def extend(self, tokens: list[int], hidden: Floats) -> None:
        if not hidden.size:
            return self.reset()
        if len(self._pairs) > _MOST_UNREAD or self._settled > _MTP_CONTEXT:
            self.reset()
        self._sequence.truncate(self._settled)
        self._pairs += zip(tokens[-len(hidden) :], hidden.copy(), strict=True)
        self._state = None

    def unread(self, guesses: list[int]) -> int | None:
        if not guesses:
            return len(self._pairs) or None
        return 1 if self._state is not None and self._sequence.length == self._settled + len(guesses) - 1 else None

    def logits(self, guesses: list[int]) -> Floats | None:
        pairs = self._pairs if self._state is None else [(guesses[-1], self._state)]
        tokens, extras = [token for token, _ in pairs], np.array([state for _, state in pairs])
        state = np.empty_like(extras[:1])
        try:
            logits: Floats = self._runner.run([SequenceInput(self._sequence, tokens, extras=extras)], hidden=state)[0]
        except ValueError:  # The entry does not fit the decoder, whose output does not depend on it.
            self.reset()
            return None
        self._settled, self._pairs, self._state = self._settled + len(self._pairs), [], state[0]
        return logits

    def reset(self) -> None:
        self._sequence.release()
        self._pairs, self._settled, self._state = [], 0, None
