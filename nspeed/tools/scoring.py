"""Scores windows of tokens, a slice at a time, so that only a slice's logits are ever held."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nspeed.formats.source import Floats
from nspeed.runtime.engine import Engine, Feed

# A slice has 64 MB of logits, but at least enough tokens to keep the many-token kernels busy.
_SLICE_VALUES = 1 << 24
_SLICE_TOKENS = (64, 256)


@dataclass
class Tally:
    """Sums over the scored tokens, in float64."""

    tokens: int = 0
    loss: float = 0.0
    squared_loss: float = 0.0
    divergence: float = 0.0
    agreements: int = 0

    def add(self, loss: float, divergence: float, agrees: bool) -> None:
        self.tokens += 1
        self.loss += loss
        self.squared_loss += loss * loss
        self.divergence += divergence
        self.agreements += agrees

    @property
    def perplexity(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(self.loss / self.tokens))

    @property
    def stderr(self) -> float:
        """The mean loss's standard error, carried through the exponential to first order."""
        if self.tokens < 2:
            return math.nan
        variance = self.squared_loss / self.tokens - (self.loss / self.tokens) ** 2
        return self.perplexity * math.sqrt(max(variance, 0.0) / (self.tokens - 1))


class _Softmax:
    """One slice's distributions. It works row by row, so that every pass over a row finds it in the CPU's cache."""

    def __init__(self, rows: int, vocab_size: int) -> None:
        self.logits: Floats = np.empty((rows, vocab_size), np.float32)
        self._best = [0] * rows
        self._log_total = [0.0] * rows
        self._scratch: Floats = np.empty(vocab_size, np.float32)

    def normalize(self, row: int, exponentials: Floats | None = None) -> None:
        """Shift the row's logits so that the largest is 0, and find the log of the sum of their exponentials."""
        logits = self.logits[row]
        self._best[row] = int(logits.argmax())
        logits -= logits[self._best[row]]
        total = np.exp(logits, out=self._scratch if exponentials is None else exponentials).sum(dtype=np.float64)
        self._log_total[row] = math.log(total)

    def loss(self, row: int, token: int) -> float:
        return self._log_total[row] - float(self.logits[row, token])

    def agrees(self, row: int, reference: "_Softmax") -> bool:
        return self._best[row] == reference._best[row]

    def divergence(self, row: int, reference: "_Softmax", exponentials: Floats) -> float:
        """KL(reference, this). Subtracting the logits first keeps it precise when the two are close."""
        terms = np.subtract(reference.logits[row], self.logits[row], out=self._scratch)
        terms *= exponentials
        expected_gap = float(terms.sum(dtype=np.float64)) * math.exp(-reference._log_total[row])
        return expected_gap + self._log_total[row] - reference._log_total[row]


class Scorer:
    """Runs engines side by side over the same windows. Each is compared with the first, which runs only once."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines = engines
        self.tallies = [Tally() for _ in engines]
        vocab_size = engines[0].vocab_size
        self._slice = int(np.clip(_SLICE_VALUES // vocab_size, *_SLICE_TOKENS))
        self._first, self._other = _Softmax(self._slice, vocab_size), _Softmax(self._slice, vocab_size)
        self._exponentials = np.empty_like(self._first.logits) if len(engines) > 1 else None

    def score(self, window: Sequence[int], first: int, advance: Callable[[int], None]) -> None:
        """Score the tokens after position `first`. `advance` hears how many tokens each step has run."""
        sequences = [engine.new_sequence() for engine in self._engines]
        try:
            # The last token is only predicted. It still counts in `remaining`, as rope may depend on the length.
            for start in range(0, len(window) - 1, self._slice):
                stop = min(start + self._slice, len(window) - 1)
                targets = window[max(start, first) + 1 : stop + 1]
                for index, (engine, sequence) in enumerate(zip(self._engines, sequences, strict=True)):
                    logits = (self._other if index else self._first).logits[: len(targets)]
                    engine.step([Feed(sequence, window[start:stop], len(targets), len(window) - stop)], logits)
                    # A damaged model's NaN reaches its result, and is reported there.
                    with np.errstate(all="ignore"):
                        self._tally(index, targets)
                    advance(stop - start)
        finally:
            for sequence in sequences:
                sequence.release()

    def _tally(self, index: int, targets: Sequence[int]) -> None:
        first, other, tally = self._first, self._other, self.tallies[index]
        for row, token in enumerate(targets):
            exponentials = None if self._exponentials is None else self._exponentials[row]
            if index and exponentials is not None:
                other.normalize(row)
                tally.add(other.loss(row, token), other.divergence(row, first, exponentials), other.agrees(row, first))
            else:
                first.normalize(row, exponentials)
                tally.add(first.loss(row, token), 0.0, True)
