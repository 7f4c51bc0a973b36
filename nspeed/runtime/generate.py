"""Text generation. `TextGenerator` checks the options and tokenizes, and `Generation` is the job for one prompt.

A job first runs the prefill, and then one of the searches in `decoding/` chooses the tokens.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import numpy as np

from nspeed import ir
from nspeed.errors import InputError, OptionError
from nspeed.formats.draft_table import read_draft_table
from nspeed.formats.source import Floats, Metadata
from nspeed.runtime.cache.chat_marks import ChatMarks
from nspeed.runtime.cache.kv_cache import CachedSequence
from nspeed.runtime.cache.prefix_cache import PrefixCache
from nspeed.runtime.chat.events import joined, whole_calls
from nspeed.runtime.decoding.beam_search import beam_search
from nspeed.runtime.decoding.constraints import Constraint, Grammars
from nspeed.runtime.decoding.continuation import Continuation
from nspeed.runtime.decoding.contrastive_search import contrastive_search
from nspeed.runtime.decoding.decode_loop import decode_loop
from nspeed.runtime.decoding.drafters import DraftModel, MtpDrafter
from nspeed.runtime.decoding.logits_processors import Limits
from nspeed.runtime.decoding.sampling import log_total
from nspeed.runtime.decoding.speculative import Speculation
from nspeed.runtime.engine import BaseEngine
from nspeed.runtime.generation_config import read_generation_config
from nspeed.runtime.multimodal.inputs import MultimodalInputs
from nspeed.runtime.multimodal.options import MEDIA_OPTIONS, GivenMedia, check_options, split_media
from nspeed.runtime.multimodal.placeholders import chat_media, is_chat
from nspeed.runtime.multimodal.processor import MultimodalProcessor
from nspeed.runtime.options import (
    CHAT_OPTIONS,
    DRAFT_MODES,
    SPEECH_OPTIONS,
    UNTIL_THE_END,
    WHOLE_PROMPT,
    Options,
    checked_values,
    defaults_for,
    named_ids,
    parse_options,
    with_sampling_mode,
)
from nspeed.runtime.results import Result, Stream, Timings
from nspeed.runtime.runner import SequenceInput
from nspeed.runtime.scheduler import Batch, Job, ScheduledJob, Scheduler, StepOutput, StepRequest, TokenSequence
from nspeed.runtime.tokenizer.detokenizer import TextStream
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from nspeed.runtime.decoding.reply import ReplyStream
    from nspeed.runtime.decoding.reply_constraint import ReplyConstraint, ReplyGrammars

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]

LOGITS_NEED_AUDIO = "The logits of a speech model, and of no other, need audio and the decoder's token_ids."

# A thought or a call is of no use if it is cut, and takes far more tokens than the usual limit.
LONG_REPLY_TOKENS = 8192

# While one prompt takes long, this many batches of later ones may finish and wait for it. A kill loses their work.
_BATCHES_AHEAD = 16

# Two tokenizers that give this the same ids are as good as equal. Their special tokens may differ at no cost.
_PROBE = "The 12 naïve foxes didn't zigzag;\n\tdef quota(x): return x ** 0.5  # Привет, 世界"


@dataclass(frozen=True)
class GenerationContext:
    """What the prompts of one call have in common."""

    scheduler: Scheduler
    prefixes: PrefixCache
    tokenizer: Tokenizer
    options: Options
    constraint: Constraint | None
    speculate: Callable[[bytes], Speculation] | None  # Takes the salt of the prefix cache.
    started: float
    from_model: frozenset[str]  # The options whose values are the model's, not the caller's.
    has_own_limit: bool = True  # Whether the caller or the model has set the length.
    is_streamed: bool = False


class PreparedChat(NamedTuple):
    ids: list[int]
    multimodal: MultimodalInputs | None
    reply: "ReplyGrammars | None"  # None if the prompt was no chat after all.


class TextGenerator:
    """The task of a language model. It holds what lasts between calls: the scheduler and the caches."""

    def __init__(self, engine: BaseEngine, metadata: Metadata, tokenizer: Tokenizer, prefix_cache: bool | int) -> None:
        self._engine, self._tokenizer = engine, tokenizer
        tokenize = partial(prompt_ids, tokenizer=tokenizer)
        self.media = MultimodalProcessor(metadata, engine, tokenizer, tokenize, keeps_rows=bool(prefix_cache))
        self.settings = read_generation_config(metadata, engine.vocab_size, has_encoder=bool(engine.encoder))
        self.scheduler = Scheduler(engine)
        self.prefixes = PrefixCache(engine, prefix_cache, ChatMarks(tokenizer.encode_chat))
        self.grammars = Grammars(tokenizer)
        self._draft_table = read_draft_table(metadata, engine.known_tokens)
        engine.guard.reclaim_with(self.prefixes.drop_oldest)

    def generate(self, prompt: object, embeddings: object, options: Mapping[str, Any]) -> Result | list[Result]:
        return self.scheduler.run(self._job(prompt, embeddings, options))

    def steps(
        self, prompt: object, embeddings: object, options: Mapping[str, Any]
    ) -> Generator[None, None, Result | list[Result]]:
        """Like `generate`, but it pauses after each step."""
        return self.scheduler.steps(self._job(prompt, embeddings, options))

    def _job(self, prompt: object, embeddings: object, options: Mapping[str, Any]) -> Job[Result | list[Result]]:
        if embeddings is None:
            batch = _as_batch(prompt)
            inputs = [(one, None) for one in batch or [prompt]]
        else:
            batch = _as_embedding_batch(embeddings)
            inputs = [(prompt, one) for one in batch or [embeddings]]
        media = [GivenMedia()] * len(inputs)
        if options.keys() & MEDIA_OPTIONS:
            options, media = split_media(options, len(batch) if batch else None)
        context, jobs = self.prepare(options), []
        for index, (one, rows) in enumerate(inputs):
            with numbered_errors("Prompt", index + 1, len(inputs)) if len(inputs) > 1 else nullcontext():
                jobs.append(self._generation(context, one, rows, media[index]).job())
        results = yield from self.scheduler.together(jobs, context.options.batch_size)
        return results if batch else results[0]

    def in_order(
        self, prompts: Iterable[object], options: Mapping[str, Any]
    ) -> Generator[list[Result | InputError], None, None]:
        """Run any number of prompts in bounded memory, and give the results in order as they finish.

        A prompt that cannot run gives its error, and so does an `InputError` in the place of a prompt.
        """
        options, (media,) = split_media(options, None)
        context, prompts = self.prepare(options), iter(prompts)
        size = context.options.batch_size

        def job(prompt: object) -> Job[Result | InputError]:
            try:
                if isinstance(prompt, InputError):
                    return prompt
                return (yield from self._generation(context, prompt, None, media).job())
            except (InputError, OptionError) as error:
                return InputError(str(error))

        batch = Batch(self.scheduler, size)
        window: deque[tuple[Job[Any], ScheduledJob[Any]]] = deque()
        try:
            while True:
                for one in map(job, islice(prompts, _BATCHES_AHEAD * size - len(window))):
                    window.append((one, scheduled := ScheduledJob(one)))
                    batch.waiting.append(scheduled)
                if not window:
                    return
                self.scheduler.run(batch.step())
                finished = []
                while window and window[0][1].ended:
                    finished.append(cast(Result | InputError, window.popleft()[1].result))
                if finished:
                    yield finished
        finally:
            for one, _ in window:
                one.close()

    def stream(self, prompt: object, embeddings: object, options: Mapping[str, Any]) -> Stream:
        options, (media,) = split_media(options, None)
        generation = self._generation(replace(self.prepare(options), is_streamed=True), prompt, embeddings, media)
        return Stream(self.scheduler.steps(generation.job()), generation.output.events)

    def logits(self, token_ids: Sequence[int], decoder_input_ids: Sequence[int] | None, audio: object) -> Floats:
        if audio is not None:
            raise InputError(LOGITS_NEED_AUDIO)
        engine, ids = self._engine, self._engine.checked(token_ids)
        if engine.encoder and decoder_input_ids is None:
            raise InputError(
                "This model is an encoder-decoder, so its logits need decoder_input_ids too. "
                f"Those begin with {engine.encoder.start_token}."
            )
        if decoder_input_ids is None:
            return engine.all_logits(ids)
        if not engine.encoder:
            raise OptionError("This model has no encoder. Leave decoder_input_ids out.")
        return engine.all_logits(engine.checked(decoder_input_ids), source_ids=ids)

    def prepare(self, given: Mapping[str, Any], refused: Collection[str] = SPEECH_OPTIONS) -> GenerationContext:
        """Check the options of one call, and fill in the model's own defaults."""
        started, engine = time.perf_counter(), self._engine
        values = with_sampling_mode(checked_values(given))
        from_model = defaults_for(values, self.settings)
        options = parse_options(values, self._tokenizer.eos_token_ids, from_model)
        for name in refused:
            if name in values:
                raise OptionError(f"{name} applies only to a speech model such as Whisper. Leave it out.")
        for name, value in values.items():
            if (highest := max(named_ids(name, value), default=0)) >= engine.vocab_size:
                raise OptionError(f"{name} has {highest}, and the model's ids end at {engine.vocab_size - 1}.")
        if options.prompt_logprobs and not engine.scores_text:
            raise OptionError("This model reads its prompt in both directions, so it has no prompt_logprobs.")
        constraint = self.grammars.compile(options) if values.keys() & {"json_schema", "regex"} else None
        speculate = self.speculation(options.draft)
        shared = self.scheduler, self.prefixes, self._tokenizer
        has_own_limit = any(name in {*values, *from_model} for name in ("max_new_tokens", "max_length"))
        return GenerationContext(*shared, options, constraint, speculate, started, frozenset(from_model), has_own_limit)

    def chat(
        self,
        context: GenerationContext,
        messages: Any,
        check: Callable[[str], None] | None = None,
        media: GivenMedia | None = None,
    ) -> PreparedChat:
        """The prompt of a chat, and how to read and constrain its reply. `check` sees the prompt's text."""
        from nspeed.runtime.chat.prompt import ChatPrompt, ChatSettings  # Only chats pay for these imports.
        from nspeed.runtime.decoding.reply_constraint import ReplyGrammars

        options, media = context.options, media or GivenMedia()
        settings = ChatSettings(**{name: getattr(options, name) for name in CHAT_OPTIONS})
        prompt = ChatPrompt(self._tokenizer, settings, context.constraint is not None, check)
        if media.items or chat_media(messages):
            ids, multimodal = self.media.join(messages, media, prompt.encode)
        else:
            ids, multimodal = prompt.encode(messages), None
        if prompt.reply is None:
            _refuse_chat_options(options)
            return PreparedChat(ids, multimodal, None)
        reply = ReplyGrammars(prompt.reply, context.constraint, self.grammars, options.eos_token_id)
        return PreparedChat(ids, multimodal, reply)

    def speculation(self, draft: Any) -> Callable[[bytes], Speculation] | None:
        """Check the option `draft`, and give what makes each sequence's speculation."""
        engine, scheduler, table = self._engine, self.scheduler, self._draft_table
        if isinstance(draft, str) and draft in DRAFT_MODES:
            if draft == "off" or (draft == "auto" and not engine.is_reproducible):
                return None
            mtp = engine.mtp if draft == "auto" else None
            return lambda _: Speculation(scheduler, table, MtpDrafter(mtp) if mtp else None)
        if not isinstance(other := getattr(draft, "generator", None), TextGenerator):
            raise OptionError(
                f'draft cannot be {draft!r:.60}. Use "auto", "off", "lookup", or a model from nspeed.load.'
            )
        other._engine.require(ir.LOGITS)
        if engine.encoder or other._engine.encoder:
            raise OptionError('An encoder-decoder can neither have nor be a draft model. Use draft="lookup".')
        if other._tokenizer.encode(_PROBE, False) != self._tokenizer.encode(_PROBE, False):
            raise OptionError(f"The draft model {draft.path} has another tokenizer. Use one of the same family.")
        return lambda salt: Speculation(scheduler, table, DraftModel(other.scheduler, other.prefixes.salted(salt)))

    def _generation(
        self, context: GenerationContext, prompt: object, embeddings: object, media: GivenMedia
    ) -> "Generation":
        if media.options:
            for medium in (*media.items, *chat_media(prompt)):
                self.media.require(medium)  # The first image may bring a tower.
            check_options(media, self.media.settings)
        if embeddings is None and (media.items or (not isinstance(prompt, str) and is_chat(prompt))):
            ids, multimodal, reply = self.chat(context, prompt, media=media)
            if reply and reply.plan.may_be_long and not context.has_own_limit:
                most = max(LONG_REPLY_TOKENS, context.options.max_new_tokens)
                context = replace(context, options=replace(context.options, max_new_tokens=most))
            return Generation(context, ids, multimodal=multimodal, reply=reply)
        _refuse_chat_options(context.options)
        if embeddings is None:
            return Generation(context, prompt_ids(prompt, self._tokenizer))
        if prompt is not None:
            raise OptionError("Give a prompt or inputs_embeds, not both.")
        if media.items:
            raise OptionError(
                "Images and sounds need a prompt's tokens to take their places in, which inputs_embeds lacks."
            )
        if context.options.prompt_logprobs or context.options.draft not in DRAFT_MODES:
            raise OptionError("prompt_logprobs and a draft model need the prompt's tokens, which inputs_embeds lacks.")
        if not self._engine.embedding_size:
            raise OptionError("This model needs the prompt's tokens for a second table, which inputs_embeds lacks.")
        rows = _embedding_rows(embeddings, self._engine.embedding_size)
        return Generation(context, self._engine.placeholder_ids(len(rows)), rows)


class Generation:
    """Making one checks that the prompt and the options fit each other. Nothing runs until `job` is driven."""

    def __init__(
        self,
        context: GenerationContext,
        prompt: Sequence[int],
        embeddings: Floats | None = None,
        multimodal: MultimodalInputs | None = None,
        reply: "ReplyGrammars | None" = None,
    ) -> None:
        """With `embeddings`, the prompt is a placeholder of their length."""
        options, engine = context.options, context.scheduler.engine
        self._context, self._embeddings, self._multimodal, self._reply = context, embeddings, multimodal, reply
        self._tokens = ids = engine.checked(prompt)
        leading = engine.leading(ids)  # Options and results see only the text after these.
        self._prompt = ids[leading:] if embeddings is None else []
        # After an encoder, the decoder goes on from its start token, and options see that in place of the prompt.
        start = [engine.encoder.start_token] if engine.encoder else ids
        self._shown = start if engine.encoder else self._prompt
        # A context shift always keeps the start token, and a prefix whose tokens attend to each other.
        least = 1 if engine.encoder else engine.prefix_length(ids)
        self._keep = max(least, len(start) if options.keep == WHOLE_PROMPT else options.keep or 0)
        if options.keep is not None and self._keep - leading >= engine.context_length:
            raise OptionError(
                f"Keeping {self._keep} tokens leaves no room in a context of {engine.context_length}. Lower keep."
            )
        self._limits = _limits(options, len(start) - leading, engine.context_length)
        self._prompt_logprobs: list[float | None] = [None]
        self._hidden: list[Floats] = []
        self._drafted = self._accepted = 0

    @cached_property
    def output(self) -> Continuation:
        """Made on first use, so that the prompts which wait in a large batch hold no copy of a grammar's state."""
        context, options = self._context, self._context.options
        tokenizer, stop, skips = context.tokenizer, options.stop_strings, options.skip_special_tokens
        text: TextStream | ReplyStream
        constraint: Constraint | ReplyConstraint | None
        if self._reply:
            text, constraint = self._reply.for_sequence(tokenizer, self._shown, stop, skips)
        else:
            constraint = context.constraint and context.constraint.fork()
            # Cleaning up spaces would change a value that the grammar has passed.
            text = TextStream(tokenizer, self._shown, stop, verbatim=bool(constraint), skip_special_tokens=skips)
        return Continuation(self._shown, options, self._limits, text, constraint, self._prompt, context.from_model)

    def job(self) -> Job[Result]:
        encoder = self._context.scheduler.engine.encoder
        if encoder is None:
            with self._multimodal.opened() if self._multimodal else nullcontext(None) as self._multimodal:
                return (yield from self._decode(self._tokens, self._embeddings, None))
        with encoder.new_sequence() as source:
            yield StepRequest([SequenceInput(source, self._tokens, 0, embeddings=self._embeddings)], len(self._tokens))
            return (yield from self._decode([encoder.start_token], None, source))

    def _decode(self, tokens: list[int], embeddings: Floats | None, source: CachedSequence | None) -> Job[Result]:
        context, options = self._context, self._context.options
        if not self._limits.most and not options.prompt_logprobs:
            return self._result([self.output] * options.num_return_sequences, Timings(0.0, 0.0))
        # The cache has neither logits nor hidden states, so a call that needs the prompt's cannot reuse it.
        every_row = options.prompt_logprobs or bool(options.penalty_alpha)
        with closing(
            TokenSequence(
                context.scheduler, context.prefixes, tokens, embeddings, not every_row, source, self._multimodal
            )
        ) as sequence:
            reused = sequence.cached.length
            logits = yield from sequence.prefill(self._read_chunk if every_row else None, bool(options.penalty_alpha))
            outputs, first_at = [self.output] * options.num_return_sequences, time.perf_counter()
            if self._limits.most:
                outputs = yield from self._search(sequence, logits)
            seconds = (first_at - context.started, time.perf_counter() - first_at)
        return self._result(outputs, Timings(*seconds, reused, self._drafted, self._accepted))

    def _read_chunk(self, start: int, output: StepOutput) -> None:
        if self._context.options.penalty_alpha:
            self._hidden.append(output.hidden)
        if self._context.options.prompt_logprobs:
            first = max(start, len(self._tokens) - len(self._prompt))
            followers = zip(output.logits[first - start :], self._tokens[first + 1 :], strict=False)
            self._prompt_logprobs += [
                # A model may read tokens that it has no logits for, such as an image's.
                float(row[token]) - log_total(row) if token < len(row) else None
                for row, token in followers
            ]

    def _search(self, sequence: TokenSequence, logits: Floats) -> Job[list[Continuation]]:
        options = self._context.options
        count = options.num_return_sequences
        speculate = self._context.speculate and partial(self._context.speculate, self._context.prefixes.salt)
        if options.num_beams > 1:
            return (yield from beam_search(sequence, self.output, logits, self._keep))[:count]
        if count > 1:
            jobs = [self._sample(sequence, logits, speculate, number) for number in range(count)]
            samples = yield from self._context.scheduler.together(jobs, Options.batch_size)
            return sorted(samples, key=lambda sample: -(sample.score or 0))
        if options.penalty_alpha:
            hidden, self._hidden = np.concatenate(self._hidden), []
            yield from contrastive_search(sequence, self.output, logits, hidden)
        else:
            self._drafted, self._accepted = yield from decode_loop(
                sequence, self.output, logits, self._keep, speculate, pauses=self._context.is_streamed
            )
        return [self.output]

    def _sample(
        self, prompt: TokenSequence, logits: Floats, speculate: Callable[[], Speculation] | None, number: int
    ) -> Job[Continuation]:
        output, sequence = self.output.fork(), prompt.fork()
        try:
            counts = yield from decode_loop(sequence, output, logits, self._keep, speculate, number)
        finally:
            sequence.release()
        self._drafted, self._accepted = self._drafted + counts[0], self._accepted + counts[1]
        return output

    def _result(self, outputs: list[Continuation], timings: Timings) -> Result:
        options = self._context.options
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
                joined(output.events, "reasoning") or None,
                whole_calls(output.events),
            )
            for output in outputs
        )
        return replace(best, _runners_up=tuple(others))


@contextmanager
def numbered_errors(noun: str, number: int, count: int) -> Iterator[None]:
    """Says in an error which input of a batch is at fault."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{noun} {number} of {count}: {error}") from None


def _refuse_chat_options(options: Options) -> None:
    for name in CHAT_OPTIONS:
        if getattr(options, name) != getattr(Options, name):
            raise OptionError(f"{name} applies only to a chat. Give a list of messages, or leave it out.")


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


def _items(prompt: object) -> Sequence[Any]:
    """The items of a list, a NumPy array or a tensor; nothing for anything else."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    return prompt if isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes) else ()


def _as_batch(prompt: object) -> Sequence[Any] | None:
    """The prompts of a list of prompts, or None for a single one."""
    items = _items(prompt)
    return items if items and (isinstance(items[0], str | list | tuple) or _items(items[0])) else None


def prompt_ids(prompt: object, tokenizer: Tokenizer) -> Sequence[Any]:
    """The tokens of one prompt. Empty text starts from the BOS token, as in transformers."""
    if isinstance(prompt, str):
        ids = tokenizer.encode(prompt)
        return [tokenizer.bos_token_id] if not ids and tokenizer.bos_token_id is not None else ids
    if _as_batch(prompt) is not None:
        raise InputError("Expected one prompt, not a list of prompts.")
    items = _items(prompt)
    if not items and not isinstance(prompt, list | tuple):
        raise InputError(f"A prompt is text, a list of token ids or a list of messages, not {prompt!r:.40}.")
    return tokenizer.encode_chat(items) if items and isinstance(items[0], Mapping) else items


def _as_embedding_batch(embeddings: Any) -> Sequence[Any] | None:
    """The arrays of a list of them, or of an array [prompts, tokens, width]. None for a single one."""
    if isinstance(embeddings, list | tuple):
        return embeddings if embeddings and getattr(embeddings[0], "ndim", 0) > 1 else None
    return list(embeddings) if getattr(embeddings, "ndim", 0) == 3 else None


def _embedding_rows(embeddings: Any, width: int) -> Floats:
    """A float32 copy of one prompt's embeddings, from a NumPy array or a tensor."""
    expected = f"inputs_embeds must be an array of numbers with the shape [tokens, {width}]"
    try:
        # NumPy can read neither a bfloat16 tensor nor one that tracks gradients.
        values = embeddings.detach().float().numpy() if hasattr(embeddings, "detach") else embeddings
        rows = np.array(values, np.float32, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"{expected}: {error}.") from None
    if rows.ndim != 2 or rows.shape[1] != width:
        raise InputError(f"{expected}, not {list(rows.shape)}.")
    if not np.isfinite(rows).all():
        raise InputError("inputs_embeds holds a NaN or an infinity.")
    return rows
