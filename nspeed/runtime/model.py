"""A loaded model: the engine and the tokenizer behind `generate`, `stream` and `logits`."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

from nspeed.errors import InputError, OptionError, when_out_of_memory
from nspeed.formats.model_file import Completion, ModelFile
from nspeed.formats.source import Floats, Metadata
from nspeed.runtime.base_engine import RAN_OUT, BaseEngine, SequenceInput
from nspeed.runtime.cache.prefix_cache import PrefixCache
from nspeed.runtime.decoding.constraints import Grammars
from nspeed.runtime.decoding.speculative import Drafter, DraftModel, Lookup
from nspeed.runtime.engine import Engine
from nspeed.runtime.generate import Generation, GenerationContext
from nspeed.runtime.generation_config import defaults_for, read_generation_config
from nspeed.runtime.multimodal.options import GivenMedia, MediaOptions, check_options, split_media
from nspeed.runtime.multimodal.processor import MultimodalProcessor
from nspeed.runtime.options import SPEECH_OPTIONS, GenerationOptions, Options, checked_values, named_ids, parse_options
from nspeed.runtime.prompts import Prompt, as_batch, as_embedding_batch, embedding_rows
from nspeed.runtime.results import Result
from nspeed.runtime.scheduler import Scheduler
from nspeed.runtime.stream import Stream
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from nspeed.media.audio import Audio
    from nspeed.runtime.whisper.transcriber import Transcriber
    from nspeed.runtime.whisper.transcript import Segment, Transcript


def checked_options(
    given: Mapping[str, Any], engine: BaseEngine, tokenizer: Tokenizer, settings: Mapping[str, Any], *, is_speech: bool
) -> tuple[Options, frozenset[str]]:
    """The options, and the names of those that come from the model's `settings`."""
    values = checked_values(given)
    from_model = defaults_for(values, settings)
    options = parse_options(values, tokenizer.eos_token_ids, from_model)
    for name in () if is_speech else SPEECH_OPTIONS:
        if given.get(name) is not None:
            raise OptionError(f"{name} applies only to a speech model such as Whisper. Leave it out.")
    for name, value in values.items():
        if (highest := max(named_ids(name, value), default=0)) >= engine.vocab_size:
            raise OptionError(f"{name} has {highest}, and the model's ids end at {engine.vocab_size - 1}.")
    if options.prompt_logprobs and not engine.scores_text:
        raise OptionError("This model reads its prompt in both directions, so it has no prompt_logprobs.")
    return options, frozenset(from_model)


def checked_generation(
    call: GenerationContext, media: MultimodalProcessor, prompt: object, embeddings: object, given: GivenMedia
) -> Generation:
    engine = call.scheduler.engine
    check_options(given, media.settings)
    if embeddings is None:
        ids, attachments = media.join(prompt, given)
        return Generation(call, engine.checked(ids), attachments=attachments)
    if prompt is not None:
        raise OptionError("Give a prompt or inputs_embeds, not both.")
    if given.items:
        raise OptionError(
            "Images and sounds need a prompt's tokens to take their places in, which inputs_embeds lacks."
        )
    if call.options.prompt_logprobs or call.options.draft not in (None, "lookup"):
        raise OptionError("prompt_logprobs and a draft model need the prompt's tokens, which inputs_embeds lacks.")
    if engine.attention_mask and engine.attention_mask.prefix_end_token is not None:
        raise OptionError("This model takes its positions from the prompt's tokens, which inputs_embeds lacks.")
    rows = embedding_rows(embeddings, engine.embedding_size)
    placeholder = engine.leading([0])  # Any token that does not make a prefix.
    return Generation(call, engine.checked([placeholder] * len(rows)), rows)


# Two tokenizers that give this the same ids are as good as equal. Their special tokens may differ at no cost.
_PROBE = "The 12 naïve foxes didn't zigzag;\n\tdef quota(x): return x ** 0.5  # Привет, 世界"


class Model:
    """Made by `nspeed.load`. Use it in a `with` block, or call `close`, to free its memory at a known time.

    Several threads may call it at once, and their calls then share steps.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        threads: int | None = None,
        context_length: int | None = None,
        prompt_chunk: int | None = None,
        memory_dtype: str = "auto",
        pin_threads: bool = False,
        numa: str = "off",
        prefix_cache: bool | int = True,
        complete: Completion | None = None,
    ) -> None:
        too_large = f"{path} is too large for memory: the system refused what loading it needs. Use a smaller file."
        with when_out_of_memory(too_large), ModelFile(path, complete) as file:
            self.path = file.path
            self.engine = Engine(
                file,
                threads=threads,
                context_length=context_length,
                prompt_chunk=prompt_chunk,
                memory_dtype=memory_dtype,
                pin_threads=pin_threads,
                numa=numa,
            )
            self._attach(file.metadata, prefix_cache)
            self.engine.footprint.reclaim_with(self._prefixes.drop_oldest)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        return cls(path, **options)

    @property
    def context_length(self) -> int:
        return self.engine.context_length

    @property
    def vocab_size(self) -> int:
        return self.engine.vocab_size

    def _attach(self, metadata: Metadata, prefix_cache: bool | int) -> None:
        """Set up all that does not depend on the kind of engine."""
        self.tokenizer = Tokenizer(metadata)
        self.media = MultimodalProcessor(metadata, self.engine, self.tokenizer, keeps_rows=bool(prefix_cache))
        self._settings = read_generation_config(metadata, self.engine.vocab_size, has_encoder=bool(self.engine.encoder))
        self.speech: Transcriber | None = None
        if self.engine.encoder and self.engine.encoder.feature_width:
            from nspeed.runtime.whisper import transcriber  # Only a speech model pays for it.

            self.speech = transcriber.Transcriber(metadata, self.engine)
        self._scheduler = Scheduler(self.engine)
        self._prefixes = PrefixCache(self.engine, prefix_cache)
        self._grammars = Grammars(self.tokenizer.vocabulary)

    # A str is also a sequence of str, and the first overload wins.
    @overload
    def generate(self, prompt: Prompt | None, **options: Unpack[MediaOptions]) -> Result: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Unpack[MediaOptions]) -> list[Result]: ...
    @overload
    def generate(self, *, inputs_embeds: Floats | None = None, **options: Unpack[MediaOptions]) -> Result: ...
    @overload
    def generate(self, *, inputs_embeds: Sequence[Floats], **options: Unpack[MediaOptions]) -> list[Result]: ...
    @when_out_of_memory(RAN_OUT)
    def generate(
        self, prompt: object = None, *, inputs_embeds: object = None, **options: Unpack[MediaOptions]
    ) -> Result | list[Result]:
        """Continue text, token ids or embeddings, or answer a list of messages. A list of prompts runs as one batch.

        Decoding is greedy unless the options, which have transformers' names and meanings, ask otherwise.
        `images` are paths, URLs, bytes, PIL images or arrays. For a batch, give one entry for each prompt.
        A speech model takes `audio`, as `transcribe` does, or a list of such. It gives a transcript for each.
        """
        if self.speech:
            return self.speech.generate(*self._speech_request(prompt, inputs_embeds, options))
        if inputs_embeds is None:
            batch = as_batch(prompt)
            inputs = [(one, None) for one in batch or [prompt]]
        else:
            batch = as_embedding_batch(inputs_embeds)
            inputs = [(prompt, one) for one in batch or [inputs_embeds]]
        rest, media = split_media(options, len(batch) if batch else None)
        call, jobs = self.prepare(rest), []
        for number, (one, embeddings) in enumerate(inputs, 1):
            try:
                jobs.append(checked_generation(call, self.media, one, embeddings, media[number - 1]).job())
            except InputError as error:
                if len(inputs) == 1:
                    raise
                raise InputError(f"Prompt {number} of {len(inputs)}: {error}") from None
        results = self._scheduler.run(self._scheduler.together(jobs, call.options.batch_size))
        return results if batch else results[0]

    @when_out_of_memory(RAN_OUT)
    def stream(
        self, prompt: Prompt | None = None, *, inputs_embeds: Floats | None = None, **options: Unpack[MediaOptions]
    ) -> Stream:
        """Like `generate` for one prompt, but gives the text piece by piece."""
        if self.speech:
            return Stream(self._scheduler, self.speech.one(*self._speech_request(prompt, inputs_embeds, options)))
        rest, (given,) = split_media(options, None)
        return Stream(self._scheduler, checked_generation(self.prepare(rest), self.media, prompt, inputs_embeds, given))

    @when_out_of_memory(RAN_OUT)
    def transcribe(
        self,
        audio: "Audio",
        prompt: str | None = None,
        *,
        each_segment: "Callable[[Segment], None] | None" = None,
        **options: Unpack[GenerationOptions],
    ) -> "Transcript":
        """The timed segments of a recording: a path, a file's bytes, an open file, or (samples, rate).

        `prompt` is text to take as said before, such as rare names. `each_segment` gets each as soon as it is final.
        """
        if not self.speech:
            raise InputError("This model is not a speech model, so it cannot transcribe. Use one such as Whisper.")
        request = self._speech_request(prompt, None, {"return_timestamps": True, **options, "audio": audio})
        return self._scheduler.run(self.speech.one(*request, each_segment).job())

    def _speech_request(
        self, prompt: object, embeddings: object, options: Mapping[str, Any]
    ) -> tuple[GenerationContext, object, object]:
        assert self.speech
        if embeddings is not None:
            raise OptionError("A speech model takes audio, not inputs_embeds.")
        rest, (given,) = split_media({**options, "audio": None}, None)
        check_options(given, {})
        for medium in given.items:
            self.media.require(medium)
        return self.prepare(self.speech.options(rest)), prompt, options.get("audio")

    def logits(
        self, token_ids: Sequence[int], *, decoder_input_ids: Sequence[int] | None = None, audio: "Audio | None" = None
    ) -> Floats:
        """The logits after each token, as float32 [tokens, vocabulary].

        An encoder-decoder reads `token_ids`, and gives the logits after each of `decoder_input_ids`. A speech model
        hears the first window of `audio`, and `token_ids` are its decoder's.
        """
        if self.speech and audio is not None and decoder_input_ids is None:
            return self.speech.logits(token_ids, audio)
        if self.speech or audio is not None:
            raise InputError("The logits of a speech model, and of no other, need audio and the decoder's token_ids.")
        engine, ids, source = self.engine, self.engine.checked(token_ids), None
        if engine.encoder and decoder_input_ids is None:
            raise InputError(
                "This model is an encoder-decoder, so its logits need decoder_input_ids too. "
                f"Those begin with {engine.encoder.start_token}."
            )
        with ExitStack() as stack:
            if decoder_input_ids is not None:
                if not engine.encoder:
                    raise OptionError("This model has no encoder. Leave decoder_input_ids out.")
                source = engine.encoder.new_source()
                stack.callback(source.release)
                engine.step([SequenceInput(source, ids, 0)])
                ids = engine.checked(decoder_input_ids)
            sequence = engine.new_sequence(source)
            stack.callback(sequence.release)
            return engine.extend(sequence, ids, logits=len(ids))

    def reset_cache(self) -> None:
        """Drop the kept prefixes, so that the next prompt is run from its start. Calls under way go on."""
        self._prefixes.clear()
        self.media.recent.clear()

    def prepare(self, options: Mapping[str, Any]) -> GenerationContext:
        """Checked options, with the scheduler and the kept prefixes. A server drives generations with it."""
        started = time.perf_counter()
        checked, from_model = checked_options(
            options, self.engine, self.tokenizer, self._settings, is_speech=self.speech is not None
        )
        constraint, new_drafter = self._grammars.compile(checked), self._drafters(checked.draft)
        return GenerationContext(
            self._scheduler, self._prefixes, self.tokenizer, checked, constraint, new_drafter, started, from_model
        )

    def _drafters(self, draft: object) -> Callable[[], Drafter] | None:
        if draft is None:
            return None
        if isinstance(draft, str) and draft == "lookup":
            return Lookup
        if not isinstance(draft, Model):
            raise OptionError(f'draft cannot be {draft!r:.60}. Use "lookup", or a model from nspeed.load.')
        if self.engine.encoder or draft.engine.encoder:
            raise OptionError('An encoder-decoder can neither have nor be a draft model. Use draft="lookup".')
        if draft.tokenizer.encode(_PROBE, False) != self.tokenizer.encode(_PROBE, False):
            raise OptionError(f"The draft model {draft.path} has another tokenizer. Use one of the same family.")
        return lambda: DraftModel(draft._scheduler, draft._prefixes, self.engine.vocab_size)

    def close(self) -> None:
        """Free the weights and the cache, and end the threads. A call under way raises at its next step."""
        self.engine.close()
        self.reset_cache()
        self._grammars.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
