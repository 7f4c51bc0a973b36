"""What a further token adds to the time of a decode step, which tells speculative decoding whether a guess pays.

That depends on the CPU, the threads, the weights' format, the kind of layers and the length of the context. So it is
measured, from steps that run anyway. It decides only how many tokens are guessed, and never which are chosen.
"""

import math
import time

# The shares of a one-token step that the second token and each later one are taken to add, until they are measured.
_DENSE = 0.1, 0.25
_EXPERTS = 0.5, 0.4  # A further token reads other experts.
_LEARNING_RATE = 0.1
_LARGEST_ERROR = 0.25  # Of a logarithm. More than that is likelier the work of another program.
_LEAST_SHARE = 0.02
# An estimate that noise has driven too high stops the guesses that would correct it. So it drifts back.
_DRIFT = 0.002


class StepCosts:
    """Costs are in units of a step of one token."""

    clock = staticmethod(time.perf_counter)

    def __init__(self, has_experts: bool) -> None:
        self._prior = self._second, self._later = _EXPERTS if has_experts else _DENSE
        self.sequences = 1  # Those of the latest step.
        self.unit_seconds = 0.0  # By the latest decode step, or 0 if none has been timed.
        self._tokens, self._seconds = 0, 0.0

    def of(self, tokens: int) -> float:
        return 1 + self._second + self._later * (tokens - 2) if tokens > 1 else 1.0

    def record(self, sequences: int, tokens: int, seconds: float) -> None:
        """`seconds` is 0 for a step with prompt tokens.

        Only neighbouring steps are compared, since those have the same contexts and the same load on the machine.
        """
        if seconds > 0:
            if self._seconds > 0 and sequences == self.sequences:
                self._learn(tokens, seconds / self._seconds)
            self.unit_seconds = seconds / self.of(tokens)
        self.sequences, self._tokens, self._seconds = sequences, tokens, seconds

    def _learn(self, tokens: int, ratio: float) -> None:
        """A step of normalised least mean squares, on the logarithm of the ratio of the two steps' times."""
        before = self._tokens
        if tokens == before:
            if tokens == self.sequences:
                self._second -= _DRIFT * max(0, self._second - self._prior[0])
                self._later -= _DRIFT * max(0, self._later - self._prior[1])
            return
        cost, cost_before = self.of(tokens), self.of(before)
        error = max(-_LARGEST_ERROR, min(math.log(ratio * cost_before / cost), _LARGEST_ERROR))
        by_second = (tokens > 1) / cost - (before > 1) / cost_before
        by_later = max(0, tokens - 2) / cost - max(0, before - 2) / cost_before
        move = _LEARNING_RATE * error / max(1.0, by_second**2 + by_later**2)
        self._second = max(_LEAST_SHARE, self._second + move * by_second)
        self._later = max(_LEAST_SHARE, self._later + move * by_later)
