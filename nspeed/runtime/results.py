"""What generation gives back."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

FinishReason: TypeAlias = Literal["eos", "stop", "length", "context"]


@dataclass(frozen=True)
class Timings:
    prefill_s: float  # From the start of the call to the first token.
    decode_s: float  # From the first token to the last.
    reused_tokens: int = 0  # Prompt tokens that came from a kept prefix.
    drafted_tokens: int = 0  # Draft tokens that speculative decoding verified.
    accepted_tokens: int = 0  # Those of them that were right.


@dataclass(frozen=True)
class Result:
    """`text` and `token_ids` hold only what was generated. A final EOS is among the ids, and not in the text."""

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    timings: Timings
    score: float | None = None  # A beam's score. Otherwise the mean of the log-probabilities, if they were computed.
    logprobs: list[float] | None = None  # Of each of `token_ids`, by the model alone: before penalties and filters.
    prompt_logprobs: list[float | None] | None = None  # Of each of `prompt_token_ids`. The first has none.
    cut_short: bool = False  # A limit or a stop ended the text before its json_schema or regex did.
    _runners_up: tuple["Result", ...] = field(default=(), repr=False)

    @property
    def sequences(self) -> list["Result"]:
        """All `num_return_sequences` results, best first. This one is the first."""
        return [self, *self._runners_up]
