"""One sequence as it grows: which tokens it may take next, its text, and its stopping criteria."""

import copy
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np

from nspeed.errors import OptionError
from nspeed.formats.source import Floats
from nspeed.runtime.chat.events import Event
from nspeed.runtime.decoding.constraints import Constraint
from nspeed.runtime.decoding.logits_processors import Limits, LogitsProcessors
from nspeed.runtime.decoding.sampling import Ids, finite_peak, log_total
from nspeed.runtime.options import Options
from nspeed.runtime.results import FinishReason
from nspeed.runtime.tokenizer.detokenizer import TextStream

if TYPE_CHECKING:
    from nspeed.runtime.decoding.reply import ReplyStream
    from nspeed.runtime.decoding.reply_constraint import ReplyConstraint

NO_TOKEN_LEFT = (
    "No token is left to choose: logits_processor, json_schema, regex, the options that ban tokens and the minimum "
    "length together rule out every one. Relax one of them."
)


class Continuation:
    def __init__(
        self,
        prompt: list[int],
        options: Options,
        limits: Limits,
        text: "TextStream | ReplyStream",
        constraint: "Constraint | ReplyConstraint | None",
        source: Sequence[int] = (),
        from_model: Collection[str] = (),
    ) -> None:
        """`source` is what the encoder_* options see. The options `from_model` give way where they leave no token."""
        self.options = options
        self.limits = limits
        self.ids: Ids = np.array(prompt, np.int64)  # The prompt's and the new ones. Forks share it, so it is replaced.
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.events: list[Event] = []
        self.pieces: list[str] = []  # Those of the events that are text.
        self.score: float | None = None
        self.finish_reason: FinishReason | None = None if limits.most else "length"
        self._text = text
        self._constraint = constraint
        self._written = 0  # The tokens past these may be the start of a stop sequence.
        self._may_end = False  # Whether the grammar has let the text end.
        self._processors = [LogitsProcessors(options, limits, len(prompt), source)]
        if from_model:
            callers = replace(options, **{name: getattr(Options, name) for name in from_model})
            least = limits.least if callers.min_new_tokens or callers.min_length else 0
            self._processors.append(LogitsProcessors(callers, replace(limits, least=least), len(prompt), source))

    @property
    def tokens_left(self) -> float:
        return min(self.limits.most, self.limits.room) - len(self.tokens)

    @property
    def cut_short(self) -> bool:
        is_unmet = self._constraint is not None and self._constraint.is_unmet and not self._may_end
        return is_unmet or self._text.has_broken_call

    @property
    def stop_string(self) -> str | None:
        """The one that ended the text."""
        return self._text.stops.found

    @property
    def reasoning_tokens(self) -> int:
        return self._text.reasoning_tokens

    def fork(self) -> Self:
        child = copy.copy(self)
        child.tokens, child.logprobs, child.pieces = list(self.tokens), list(self.logprobs), list(self.pieces)
        child.events, child._text = list(self.events), self._text.fork()
        child._constraint = self._constraint and self._constraint.fork()
        return child

    def scores(self, logits: Floats) -> Floats:
        """A copy of the logits with the penalties applied, and -inf for each token that is ruled out."""
        finite_peak(logits)
        for built_in in self._processors:
            scores = logits.copy()
            built_in.apply(scores, self.ids)
            for processor in self.options.logits_processor:
                scores = _processed(scores, processor(self.ids.tolist(), scores))
            if self._constraint:
                self._constraint.restrict(scores)
            if scores.max() > -np.inf:
                return scores - log_total(scores) if self.options.renormalize_logits else scores
        return scores

    def choices(self, logits: Floats) -> Floats:
        """Like `scores`, for a sequence that has to go on. It makes no copy if nothing could change the logits."""
        options = self.options
        is_watched = options.logits_processor or options.stopping_criteria or self._constraint
        if not (is_watched or options.renormalize_logits) and self._processors[0].is_idle(self.ids):
            finite_peak(logits)
            return logits
        scores = self.scores(logits)
        if scores.max() == -np.inf:
            raise OptionError(NO_TOKEN_LEFT)
        return scores

    def choose(self, token: int, logits: Floats, scores: Floats) -> None:
        """Like `append`, but works out the log-probability, if it is needed."""
        needed = self.options.logprobs or self.options.num_return_sequences > 1
        self.append(token, scores, float(logits[token]) - log_total(logits) if needed else None)
        if needed and self.finish_reason:
            self.score = math.fsum(self.logprobs) / len(self.logprobs)

    def append(self, token: int, scores: Floats, logprob: float | None) -> None:
        self.ids = np.concatenate((self.ids, (token,)))
        self.tokens.append(token)
        if logprob is not None:
            self.logprobs.append(logprob)
        if token in self.options.eos_token_id:
            # An EOS that the length limit has forced does not say that the text is whole.
            forced = token in self.options.forced_eos_token_id and len(self.tokens) == self.limits.most
            self._write(unwritten=1)
            self._add(self._text.end_with(token))
            self._finish("length" if forced else "eos", unwritten=1)
            self._may_end = not forced and not self._text.is_cut
            return
        stops = self.options.stop_token_ids
        if matched := max((len(stop) for stop in stops if self._ends_with(stop)), default=0):
            self._finish("stop", unwritten=matched)
            return
        begun = (count for stop in stops for count in range(1, len(stop)) if self._ends_with(stop[:count]))
        self._write(unwritten=max(begun, default=0))
        complete = self._constraint and self._constraint.completed_by(token)
        halted = [bool(criterion(self.ids.tolist(), scores)) for criterion in self.options.stopping_criteria]
        if self._text.stopped or complete or any(halted):
            self._finish("stop")
            self._may_end = bool(complete) and not self._text.is_cut
        elif not self.tokens_left:
            self._finish("length" if len(self.tokens) == self.limits.most else "context")

    def _ends_with(self, ending: tuple[int, ...]) -> bool:
        return tuple(self.tokens[-len(ending) :]) == ending

    def _write(self, unwritten: int) -> None:
        for token in self.tokens[self._written : len(self.tokens) - unwritten]:
            self._written += 1
            self._add(self._text.push(token))

    def _add(self, new: str | list[Event]) -> None:
        events = [Event("text", new)] * bool(new) if isinstance(new, str) else new
        self.pieces += [event.text for event in events if event.kind == "text"]
        self.events += events

    def _finish(self, reason: FinishReason, unwritten: int = 0) -> None:
        self._write(unwritten)
        self._add(self._text.flush())
        self.finish_reason = "stop" if self._text.is_cut else reason


def _processed(scores: Floats, returned: object) -> Floats:
    """What a caller's processor made of the scores: a new row, or None if it changed them in place."""
    expected = f"A logits_processor must return a row of {len(scores)} numbers, or change its row and return None"
    try:
        row = scores if returned is None or returned is scores else np.asarray(returned).astype(np.float32)
    except (TypeError, ValueError) as error:
        raise OptionError(f"{expected}: {error}.") from None
    if row.shape != scores.shape:
        raise OptionError(f"{expected}. It returned the shape {list(row.shape)}.")
    if not row.max() < np.inf:
        raise OptionError("A logits_processor gave NaN or +inf. To force a token, set the others to -inf.")
    return row
