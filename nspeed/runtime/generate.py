"""Generation for one prompt as a job for the scheduler: the prompt is run, and then one kind of search takes over."""

import math
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from nspeed.errors import InputError, OptionError
from nspeed.formats.source import Floats
from nspeed.runtime.base_engine import SequenceInput
from nspeed.runtime.cache.kv_cache import CachedSequence
from nspeed.runtime.cache.prefix_cache import PrefixCache
from nspeed.runtime.decoding.beam import beam_search
from nspeed.runtime.decoding.constraints import Constraint
from nspeed.runtime.decoding.context import Context
from nspeed.runtime.decoding.continuation import Continuation
from nspeed.runtime.decoding.contrastive import contrastive_search
from nspeed.runtime.decoding.logits_processors import Limits
from nspeed.runtime.decoding.sampling import log_total
from nspeed.runtime.decoding.speculative import Drafter
from nspeed.runtime.decoding.stepwise import DraftCounts, stepwise
from nspeed.runtime.multimodal.inputs import MultimodalInputs
from nspeed.runtime.options import UNTIL_THE_END, WHOLE_PROMPT, Options
from nspeed.runtime.results import Result, Timings
from nspeed.runtime.scheduler import Job, Scheduler, StepOutput, StepRequest
from nspeed.runtime.tokenizer.detokenizer import TextStream
from nspeed.runtime.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class GenerationContext:
    """What the prompts of one call have in common."""

    scheduler: Scheduler
    prefixes: PrefixCache
    tokenizer: Tokenizer
    options: Options
    constraint: Constraint | None
    new_drafter: Callable[[], Drafter] | None
    started: float
    from_model: frozenset[str]  # The options whose values are the model's, not the caller's.


class Generation:
    """Making one checks that the prompt and the options fit each other. Nothing runs until `job` is driven."""

    def __init__(
        self,
        call: GenerationContext,
        prompt: list[int],
        embeddings: Floats | None = None,
        attachments: MultimodalInputs | None = None,
    ) -> None:
        """With `embeddings`, the prompt is a placeholder of their length."""
        options, engine = call.options, call.scheduler.engine
        self._call, self._tokens, self._embeddings = call, prompt, embeddings
        self._attachments = attachments
        leading = engine.leading(prompt)  # Options and results see only the text after these.
        self._prompt = prompt[leading:] if embeddings is None else []
        # After an encoder, the decoder goes on from its start token, and options see that in place of the prompt.
        start = [engine.encoder.start_token] if engine.encoder else prompt
        shown = start if engine.encoder else self._prompt
        # A shift of the context always keeps the start token, and a prefix that sees itself.
        least = 1 if engine.encoder else engine.attention_mask.first_step(prompt) if engine.attention_mask else 0
        self._keep = max(least, len(start) if options.keep == WHOLE_PROMPT else options.keep or 0)
        if options.keep is not None and self._keep - leading >= engine.context_length:
            raise OptionError(
                f"Keeping {self._keep} tokens leaves no room in a context of {engine.context_length}. Lower keep."
            )
        # Cleaning up spaces would change a value that the grammar has passed.
        text = TextStream(call.tokenizer, shown, options.stop_strings, verbatim=call.constraint is not None)
        limits = _limits(options, len(start) - leading, engine.context_length)
        constraint = call.constraint and call.constraint.fork()
        self.output = Continuation(shown, options, limits, text, constraint, self._prompt, call.from_model)
        self._prompt_logprobs: list[float | None] = [None]
        self._hidden: list[Floats] = []
        self._counts = DraftCounts()

    def job(self) -> Job[Result]:
        encoder = self._call.scheduler.engine.encoder
        if encoder is None:
            with self._attachments.opened() if self._attachments else nullcontext(None) as self._attachments:
                return (yield from self._decode(self._tokens, self._embeddings, None))
        source = encoder.new_source()
        try:
            yield StepRequest([SequenceInput(source, self._tokens, 0, embeddings=self._embeddings)], len(self._tokens))
            return (yield from self._decode([encoder.start_token], None, source))
        finally:
            source.release()

    def _decode(self, tokens: list[int], embeddings: Floats | None, source: CachedSequence | None) -> Job[Result]:
        call, options = self._call, self._call.options
        outputs = [self.output] * options.num_return_sequences
        if self.output.finish_reason and not options.prompt_logprobs:
            return self._result(outputs, Timings(0.0, 0.0))
        # The cache has neither logits nor hidden states, so a call that needs the prompt's cannot reuse it.
        every_row = options.prompt_logprobs or bool(options.penalty_alpha)
        context = Context(call.scheduler, call.prefixes, tokens, embeddings, not every_row, source, self._attachments)
        with closing(context):
            reused = context.sequence.length
            logits = yield from context.prefill(self._read_chunk if every_row else None, bool(options.penalty_alpha))
            first_at = time.perf_counter()
            if not self.output.finish_reason:
                outputs = yield from self._search(context, logits)
            seconds = (first_at - call.started, time.perf_counter() - first_at)
        return self._result(outputs, Timings(*seconds, reused, self._counts.drafted, self._counts.accepted))

    def _read_chunk(self, start: int, answer: StepOutput) -> None:
        if self._call.options.penalty_alpha:
            self._hidden.append(answer.hidden)
        if self._call.options.prompt_logprobs:
            first = max(start, len(self._tokens) - len(self._prompt))
            followers = zip(answer.logits[first - start :], self._tokens[first + 1 :], strict=False)
            self._prompt_logprobs += [
                # A model may read tokens that it has no logits for, such as an image's.
                float(row[token]) - log_total(row) if token < len(row) else None
                for row, token in followers
            ]

    def _search(self, context: Context, logits: Floats) -> Job[list[Continuation]]:
        options = self._call.options
        count = options.num_return_sequences
        if options.num_beams > 1:
            return (yield from beam_search(context, self.output, logits, self._keep))[:count]
        if count > 1:
            jobs = [self._sample(context, logits, number) for number in range(count)]
            samples = yield from self._call.scheduler.together(jobs, Options.batch_size)
            return sorted(samples, key=lambda sample: -(sample.score or 0))
        if options.penalty_alpha:
            hidden, self._hidden = np.concatenate(self._hidden), []
            yield from contrastive_search(context, self.output, logits, hidden)
        else:
            yield from self._stepwise(context, self.output, logits, 0)
        return [self.output]

    def _sample(self, prompt: Context, logits: Floats, number: int) -> Job[Continuation]:
        output, context = self.output.fork(), prompt.fork()
        try:
            yield from self._stepwise(context, output, logits, number)
        finally:
            context.release()
        return output

    def _stepwise(self, context: Context, output: Continuation, logits: Floats, number: int) -> Job[None]:
        drafter = self._call.new_drafter() if self._call.new_drafter else None
        return stepwise(context, output, logits, number=number, keep=self._keep, drafter=drafter, counts=self._counts)

    def _result(self, outputs: list[Continuation], timings: Timings) -> Result:
        options = self._call.options
        best, *others = (
            Result(
                "".join(output.pieces),
                list(output.tokens),
                list(self._prompt),
                output.finish_reason or "length",
                timings,
                output.score,
                list(output.logprobs) if options.logprobs else None,
                list(self._prompt_logprobs) if options.prompt_logprobs else None,
                output.cut_short,
            )
            for output in outputs
        )
        return replace(best, _runners_up=tuple(others))


def _limits(options: Options, prompt_length: int, context_length: int) -> Limits:
    least = max(options.min_new_tokens, options.min_length - prompt_length)
    most = math.inf if options.max_new_tokens == UNTIL_THE_END else options.max_new_tokens
    if options.max_length is not None:
        most = options.max_length - prompt_length
        if most < 1:
            raise InputError(
                f"The prompt has {prompt_length} tokens, and max_length, which counts them, is {options.max_length}. "
                "Raise it, or use max_new_tokens."
            )
    # The last token is not run, so it needs no place in the cache.
    return Limits(least, most, context_length - prompt_length + 1 if options.keep is None else math.inf)
