"""Speculative decoding: which guesses at the next tokens are worth verifying, all in one step.

There is one rule. A guess is made if the chance that it and those before it are right is more than the tokens that its
time would otherwise bring. The same rule says when a drafter is worth running in place of the n-gram lookup.
"""

import math
from typing import NamedTuple

from nspeed.formats.draft_table import DraftTable
from nspeed.formats.source import Floats
from nspeed.runtime.decoding.drafters import Drafter, likeliest
from nspeed.runtime.decoding.ngram_lookup import NgramLookup
from nspeed.runtime.scheduler import Scheduler

# Guesses fill a step up to this many tokens. Past that it is bound by arithmetic, and they cost their full price.
FULL_STEP = 8

_MEMORY = 0.1  # The weight of the latest value in a running mean.
_BIAS_MEMORY = 0.025
_FIRST_INFORMATION = 0.7
_LARGEST_BIAS = 4.0
# What is expected of a drafter at first: the share of its guesses that are right, and a call's cost in steps.
_FIRST_HIT_RATE, _FIRST_COST = 0.65, 0.1
_FIRST_TRIES = 3  # That share counts as much as this many guesses.
# While it is left out, those creep back with each hit of the lookup. So it is tried again if the text can be guessed.
_RECOVERY = 0.01
_LEAST_CHANCE = 0.08  # Two models often agree on a token that neither is sure of.
_LOWEST_PRICE = 0.08  # Below this, a hit hardly repays the work in Python on all the misses.


class _Calibration:
    """Shifts a source's log-odds by how its guesses have fared, which sampling or a kind of text can change."""

    def __init__(self) -> None:
        self._bias = 0.0
        self._information = _FIRST_INFORMATION  # For Newton's step, which is large while little is known.

    def chance(self, claimed: float) -> float:
        weighted = claimed * math.exp(self._bias)
        return weighted / (weighted + 1 - claimed)

    def learn(self, chance: float, is_right: bool) -> None:
        error = is_right - chance
        self._information += max(chance * (1 - chance), error * error) - _BIAS_MEMORY * self._information
        self._bias = max(-_LARGEST_BIAS, min(self._bias + error / self._information, _LARGEST_BIAS))


class _Guess(NamedTuple):
    token: int
    chance: float


class Speculation:
    """For one sequence. It also scores the guesses that it has not used, so it learns at no cost when to go on."""

    def __init__(self, scheduler: Scheduler, table: DraftTable, drafter: Drafter | None = None) -> None:
        self._costs, engine = scheduler.costs, scheduler.engine
        self._vocab_size = min(engine.vocab_size, engine.known_tokens)
        self._lookup, self._drafter = NgramLookup(table), drafter
        self._lookup_odds, self._drafter_odds = _Calibration(), _Calibration()
        self._hit_rate, self._drafter_cost = _FIRST_HIT_RATE, _FIRST_COST
        self._tries = _FIRST_TRIES
        self._settled = 0
        self._offers: list[tuple[_Guess, _Guess | None]] = []  # The lookup's and the drafter's, for the last draft.
        # Running means of a step's tokens and of its cost, both relative to a step without guesses.
        self._gained = self._spent = 1.0

    @property
    def needs_hidden(self) -> bool:
        return self._drafter is not None and self._drafter.needs_hidden

    def guess(self, tokens: list[int], most: int, logits: Floats, hidden: Floats) -> list[int]:
        """Up to `most` tokens to follow these, which extend those of the last call.

        The last token was chosen from `logits`. `hidden` has a row for each that the last step gave, or is empty.
        """
        self._settle(tokens[self._settled :], hidden)
        costs, sequences = self._costs, self._costs.sequences
        plain = costs.of(sequences)
        share = plain / sequences  # The cost of a token without guesses.
        worth = max(1.0, self._gained / self._spent) / share  # The tokens that a unit of time brings.
        guesses, chance, spent = list[int](), 1.0, 0.0
        while len(guesses) < min(most, FULL_STEP // sequences - 1):
            added = costs.of(sequences + len(guesses) + 1) - costs.of(sequences + len(guesses))
            needed = max(_LOWEST_PRICE, worth * added) / chance
            if needed >= 1:
                break
            token, claimed = self._lookup.guess(None if guesses else logits)
            best = cheap = _Guess(token, self._lookup_odds.chance(claimed))
            drafted = None
            if self._drafter and self._hit_rate - worth * self._drafter_cost / chance > max(needed, cheap.chance):
                drafted = self._draft(self._drafter, guesses)
                spent += self._drafter_cost * bool(drafted)
                best = _confirmed(drafted, cheap) if drafted else cheap
            self._offers.append((cheap, drafted))
            if best.chance <= needed or best.token >= self._vocab_size:
                break
            guesses.append(best.token)
            self._lookup.extend(guesses[-1:])
            chance, spent = chance * best.chance, spent + added
        if guesses:
            self._lookup.truncate(self._settled)
        self._spent += _MEMORY * (1 + spent / share - self._spent)
        return guesses

    def _settle(self, new: list[int], hidden: Floats) -> None:
        self._gained += _MEMORY * ((len(new) if self._settled else 1) - self._gained)
        self._settled += len(new)
        self._lookup.extend(new)
        if self._drafter:
            self._drafter.extend(new, hidden)
        for token, (cheap, drafted) in zip(new, self._offers, strict=False):
            if cheap.chance:
                self._lookup_odds.learn(cheap.chance, cheap.token == token)
            if drafted:
                self._drafter_odds.learn(drafted.chance, drafted.token == token)
                self._tries += 1
                self._hit_rate += max(_MEMORY, 1 / self._tries) * ((drafted.token == token) - self._hit_rate)
            elif cheap.token == token:
                self._hit_rate += _RECOVERY * max(0, _FIRST_HIT_RATE - self._hit_rate)
                self._drafter_cost -= _RECOVERY * max(0, self._drafter_cost - _FIRST_COST)
        self._offers = []

    def _draft(self, drafter: Drafter, guesses: list[int]) -> _Guess | None:
        if (unread := drafter.unread(guesses)) is None:
            return None
        started = self._costs.clock()
        try:
            logits = drafter.logits(guesses)
        except MemoryError:  # The text needs the memory more.
            drafter.reset()
            self._drafter = None
            return None
        if logits is None:
            return None
        token, probability = likeliest(logits[: self._vocab_size])
        if self._costs.unit_seconds and unread <= FULL_STEP:
            # A first call pays for page faults, so no one call counts for much.
            cost = min((self._costs.clock() - started) / self._costs.unit_seconds, 3 * self._drafter_cost)
            self._drafter_cost += _MEMORY * (cost - self._drafter_cost)
        return _Guess(token, self._drafter_odds.chance(_LEAST_CHANCE + (0.98 - _LEAST_CHANCE) * probability))

    def reset(self) -> None:
        """Forget the tokens so far, and free what was held for them."""
        self._settled, self._offers = 0, []
        self._lookup.truncate(0)
        if self._drafter:
            self._drafter.reset()


def _confirmed(guess: _Guess, other: _Guess) -> _Guess:
    """A guess is likelier if another source agrees."""
    return guess._replace(chance=1 - (1 - guess.chance) * (1 - other.chance)) if guess.token == other.token else guess
