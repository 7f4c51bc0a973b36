"""Guesses that need no model: from what followed the text's ending earlier in the text, and from the file's table."""

import math
import sys
from collections.abc import Sequence

from nspeed.formats.draft_table import ANY_TOKEN, DraftTable
from nspeed.formats.source import Floats

_OCCURRENCES = 8
_LONGEST_MATCH = 16

# A candidate's log-odds are a weighted sum, which a logistic regression fitted to a small chat model's replies.
_BASE = -1.4
_PER_LOG_MATCH = 1.4  # The logarithm of the length of the longest ending that it has followed.
_PER_SHARE = 2.7  # Its share of what followed the last token's latest occurrences.
_PER_PERCENT = 0.058  # Its chance by the table.
# Its logit where the last token was chosen, less that token's. A word that nearly came then often comes next.
_PER_LOGIT = 0.1
_USUAL_LOGIT, _LOWEST_LOGIT = -14.0, -30.0


def _spelled(tokens: Sequence[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])


class NgramLookup:
    """Prompt lookup. It holds the tokens as a string too, whose search is so fast that they need no index."""

    def __init__(self, table: DraftTable) -> None:
        self._table = table
        self._tokens: list[int] = []
        self._text = ""

    def extend(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens
        self._text += _spelled(tokens)

    def truncate(self, length: int) -> None:
        del self._tokens[length:]
        self._text = self._text[:length]

    def guess(self, logits: Floats | None) -> tuple[int, float]:
        """The likeliest next token and its chance, which may be 0. The last token was chosen from `logits`."""
        if not (scores := self._candidates()):
            return 0, 0.0
        chosen = 0.0 if logits is None else logits.item(self._tokens[-1])
        best, most, total = 0, 0.0, 1.0
        for token, score in scores.items():
            logit = _USUAL_LOGIT if logits is None or token >= len(logits) else logits.item(token) - chosen
            odds = math.exp(_BASE + score + _PER_LOGIT * (min(logit, 0.0) if logit > _LOWEST_LOGIT else _LOWEST_LOGIT))
            total += odds
            if odds > most:
                best, most = token, odds
        return best, most / total

    def _candidates(self) -> dict[int, float]:
        tokens, text = self._tokens, self._text
        followers, end = list[int](), len(text) - 1
        while len(followers) < _OCCURRENCES and (end := text.rfind(text[-1], 0, end)) >= 0:
            followers.append(tokens[end + 1])
        scores, end = dict[int, float](), len(text) - 1
        for length in range(2, min(_LONGEST_MATCH + 1, len(text)) if followers else 0):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end = start + length  # A longer match cannot end later.
            scores[tokens[end]] = _PER_LOG_MATCH * math.log(length)
        for token in followers:
            scores[token] = scores.get(token, 0.0) + _PER_SHARE / (len(followers) + 1)
        before = tokens[-2] if len(tokens) > 1 else ANY_TOKEN
        if row := self._table.get((before, tokens[-1])) or self._table.get((ANY_TOKEN, tokens[-1])):
            scores[row[0]] = scores.get(row[0], 0.0) + _PER_PERCENT * row[1]
        return scores
