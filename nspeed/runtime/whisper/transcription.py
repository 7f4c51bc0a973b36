"""Speech to text. `Transcriber` is the model's task, and `Transcription` is the job for one recording.

A job encodes each window of the recording once, decodes it with a search from `decoding/`, and hands the tokens to a
`_Writer`, which builds the transcript.
"""

import logging
import math
import sys
import time
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from typing import Any, NamedTuple

from nspeed.errors import InputError, OptionError
from nspeed.formats.source import Floats, Metadata
from nspeed.media.audio import checked
from nspeed.runtime.cache.kv_cache import CachedSequence
from nspeed.runtime.decoding.beam_search import beam_search
from nspeed.runtime.decoding.continuation import Continuation
from nspeed.runtime.decoding.decode_loop import decode_loop
from nspeed.runtime.decoding.logits_processors import Limits
from nspeed.runtime.decoding.sampling import log_total
from nspeed.runtime.generate import LOGITS_NEED_AUDIO, GenerationContext, TextGenerator, numbered_errors
from nspeed.runtime.multimodal.options import check_options, is_list, split_media
from nspeed.runtime.options import MODEL_SETTINGS, UNTIL_THE_END, Options, checked_values
from nspeed.runtime.results import FinishReason, Result, Stream, Timings
from nspeed.runtime.runner import SequenceInput
from nspeed.runtime.scheduler import Job, StepRequest, TokenSequence
from nspeed.runtime.tokenizer.detokenizer import TextStream
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.runtime.whisper.features import Spectrogram, encoder_rows, is_hallucinated, is_inaudible
from nspeed.runtime.whisper.settings import SpeechSettings, WhisperGeneration
from nspeed.runtime.whisper.timestamps import Cut, TimestampRules, cut_window, timestamp_ids
from nspeed.runtime.whisper.transcript import Segment, Transcript

# The generation options that apply to a speech model.
_OPTIONS = (
    *("language", "task", "return_timestamps", "max_new_tokens", "min_new_tokens", "logprobs"),
    *("num_beams", "length_penalty", "early_stopping", "repetition_penalty", "no_repeat_ngram_size"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "seed", "logits_processor"),
    *("min_length", "bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_eos_token_id", "exponential_decay_length_penalty", "renormalize_logits", "ignore_generation_config"),
)

log = logging.getLogger("nspeed")


class Transcriber:
    """Whisper's decoder is a language model, so it runs on the scheduler and the options of a `TextGenerator`."""

    def __init__(self, generator: TextGenerator, metadata: Metadata) -> None:
        self._generator, self._scheduler = generator, generator.scheduler
        self._engine = engine = generator.scheduler.engine
        self.settings = SpeechSettings.of(metadata, engine)
        self.generation = WhisperGeneration.of(metadata, engine.vocab_size)

    def _prepare(self, embeddings: object, options: Mapping[str, Any]) -> GenerationContext:
        """Check a caller's options, and fill in the defaults of speech."""
        if embeddings is not None:
            raise OptionError("A speech model takes audio, not inputs_embeds.")
        given, (media,) = split_media({**options, "audio": None}, None)
        check_options(media, {})
        for medium in media.items:
            self._generator.media.require(medium)
        chosen = {name: value for name, value in given.items() if value is not None}
        if chosen.get("draft") in ("auto", "off"):  # Neither asks for more than a speech model does.
            del chosen["draft"]
        for field in fields(Options):
            if field.name in chosen and field.name not in _OPTIONS:
                raise OptionError(f"{field.name} does not apply to a speech model. Leave it out.")
        values = checked_values(chosen)
        ignored, own = values.get("ignore_generation_config", ()), self.generation
        # The file has these lists even if they came from config.json and it has no generation config.
        lists = {"suppress_tokens": self.settings.suppressed, "begin_suppress_tokens": self.settings.suppressed_first}
        limits = {"max_new_tokens": own.max_new_tokens, "max_length": own.max_length}
        least = max(1, values.get("min_new_tokens", 0), values.get("min_length", 0))
        usable = (most for name, most in limits.items() if name not in ignored and (most or 0) >= least)
        defaults: dict[str, Any] = {name: ids for name, ids in lists.items() if name not in ignored}
        defaults["max_new_tokens"] = next(usable, UNTIL_THE_END)
        return self._generator.prepare(defaults | chosen, refused=())

    def generate(self, prompt: object, embeddings: object, options: Mapping[str, Any]) -> Result | list[Result]:
        """Recordings run in turn: a window's rows fill a step by themselves.

        All are read before the model runs, so that a bad one throws no work away.
        """
        context, audio = self._prepare(embeddings, options), options.get("audio")
        if (several := _recordings(audio)) is None:
            return self._scheduler.run(Transcription(self, context, prompt, audio).job())
        transcripts: list[Result] = []
        with ExitStack() as stack:
            for index in range(len(several)):
                with numbered_errors("Recording", index + 1, len(several)):
                    several[index] = checked(several[index], self.settings.sampling_rate, stack)
            for number, one in enumerate(several, 1):
                with numbered_errors("Recording", number, len(several)):
                    transcription = Transcription(self, replace(context, started=time.perf_counter()), prompt, one)
                transcripts.append(self._scheduler.run(transcription.job()))
        return transcripts

    def transcription(
        self, prompt: object, options: Mapping[str, Any], check: Callable[[float], None]
    ) -> "Transcription":
        """For a caller that drives the job itself. `check` is as for `Spectrogram`."""
        return Transcription(self, self._prepare(None, options), prompt, options.get("audio"), check=check)

    def stream(self, prompt: object, embeddings: object, options: Mapping[str, Any]) -> Stream:
        transcription = Transcription(self, self._prepare(embeddings, options), prompt, options.get("audio"))
        return Stream(self._scheduler.steps(transcription.job()), transcription.output.pieces)

    def transcribe(
        self, prompt: object, options: Mapping[str, Any], each_segment: Callable[[Segment], None] | None
    ) -> Transcript:
        context = self._prepare(None, {"return_timestamps": True, **options})
        return self._scheduler.run(Transcription(self, context, prompt, options["audio"], each_segment).job())

    def logits(self, token_ids: Sequence[int], decoder_input_ids: Sequence[int] | None, audio: Any) -> Floats:
        """The decoder's logits after each token, for the recording's first window."""
        if audio is None or decoder_input_ids is not None:
            raise InputError(LOGITS_NEED_AUDIO)
        engine, ids = self._engine, self._engine.checked(token_ids)
        assert engine.encoder
        with closing(Spectrogram(audio, self.settings)) as sound:
            return engine.all_logits(ids, source_rows=encoder_rows(sound.window(0), engine.encoder.feature_width))


class Transcription:
    """Making one reads the audio and checks the options. The model does not run until `job` is driven."""

    def __init__(
        self,
        task: Transcriber,
        context: GenerationContext,
        prompt: object,
        audio: Any,
        each_segment: Callable[[Segment], None] | None = None,
        check: Callable[[float], None] | None = None,
    ) -> None:
        """`prompt` is text that the model takes to come before each window."""
        engine, options, settings, generation = (
            context.scheduler.engine,
            context.options,
            task.settings,
            task.generation,
        )
        assert engine.encoder
        if audio is None:
            raise InputError("This model transcribes speech, so it needs audio: a file with -f, or audio= in Python.")
        audio, *others = _recordings(audio) or [audio]
        if others:
            raise InputError("Expected one recording, not a list of them.")
        timestamps = timestamp_ids(settings, context.tokenizer, engine.vocab_size)
        hint = _hint_ids(prompt, context, range(settings.end, timestamps.stop))
        if set(options.ignore_generation_config) >= set(MODEL_SETTINGS):
            generation = WhisperGeneration(generation.decoder_start_token_id)
        self._context, self._settings, self._encoder = context, settings, engine.encoder
        self._language = settings.chosen_language(options.language)
        self._task = settings.task_ids(options.task)
        self._generation, self._timestamp_ids = generation, timestamps
        self._previous, self._most_previous = hint, engine.context_length // 2 - 1
        if hint and len(hint) > self._most_previous:
            raise InputError(f"The prompt has {len(hint)} tokens, and beside audio the limit is {self._most_previous}.")
        if len(self._opening()) + 2 * len(self._task) + 1 >= engine.context_length:
            raise OptionError(f"A context of {engine.context_length} tokens leaves no room for a transcript.")
        self._sound = Spectrogram(audio, settings, check)
        self.seconds = self._sound.seconds
        is_long = self._sound.frames > settings.window_frames
        by_default = is_long or generation.return_timestamps
        self._timestamps = by_default if options.return_timestamps is None else options.return_timestamps
        if self._timestamps and not timestamps:
            log.warning("This model's vocabulary has no timestamps, so each segment is a whole window.")
            self._timestamps = False
        self._prompt: list[int] = []
        self._decode_s = 0.0
        self.output = _Writer(context.tokenizer, settings, timestamps, self._sound.seconds, each_segment)

    def job(self) -> Job[Transcript]:
        with closing(self._sound) as sound:
            first = 0
            while first < sound.frames:
                frames = min(self._settings.window_frames, sound.frames - first)
                if is_inaudible(sound.levels(first)[:frames]):
                    first += frames
                    continue
                with self._encoder.new_sequence() as source:
                    rows = encoder_rows(sound.window(first), self._encoder.feature_width)
                    yield StepRequest([SequenceInput(source, [0] * len(rows), 0, embeddings=rows)], len(rows))
                    del rows
                    first += yield from self._window(source, first, frames)
        timings = Timings(time.perf_counter() - self._context.started - self._decode_s, self._decode_s)
        return self.output.transcript(self._prompt, self._language, timings, self._context.options.logprobs)

    def _opening(self) -> list[int]:
        start = self._generation.decoder_start_token_id
        previous = [self._settings.previous, *self._previous] if self._previous else []
        return [*previous, self._encoder.start_token if start is None else start]

    def _sequence(self, tokens: list[int], source: CachedSequence) -> "closing[TokenSequence]":
        return closing(TokenSequence(self._context.scheduler, self._context.prefixes, tokens, source=source))

    def _window(self, source: CachedSequence, first: int, frames: int) -> Job[int]:
        """Write what is said in the window from frame `first` on, and return how many frames are done with."""
        settings, generation, language, opening = self._settings, self._generation, self._language, self._opening()
        with self._sequence(opening, source) as sequence:
            logits = yield from sequence.prefill()
            no_speech = math.exp(logits[settings.no_speech] - log_total(logits))
            if language is None:
                if len(opening) > 1:  # The hint would bias language detection.
                    with self._sequence(opening[-1:], source) as bare:
                        logits = yield from bare.prefill()
                language = max(settings.languages, key=lambda code: logits[settings.languages[code]])
            sequence.tokens += [settings.languages[language], *self._task] if settings.languages else []
            sequence.tokens += [] if self._timestamps else [settings.no_timestamps]
            prompt = list(sequence.tokens)
            if prompt != opening:
                logits = yield from sequence.prefill()
            may_be_silent = no_speech > generation.no_speech_threshold
            started = time.perf_counter()
            found = yield from self._search(sequence, logits, may_be_silent)
            self._decode_s += time.perf_counter() - started
        if may_be_silent and is_hallucinated(
            found.logprobs, self._sound.levels(first)[:frames], generation.logprob_threshold
        ):
            return frames
        self._language, self._prompt = language, self._prompt or prompt
        tokens = found.tokens[: len(found.tokens) - (found.finish_reason == "eos")]
        cuts, done = [Cut(slice(0, len(tokens)), 0, frames)], frames
        if self._timestamps:
            cuts, done = cut_window(tokens, self._timestamp_ids, frames)
        self.output.add(found, cuts, first, no_speech)
        if generation.condition_on_prev_tokens:
            for cut in cuts:
                ids = tokens[cut.tokens]
                # A second timestamp at the end opens the segment that the next window hears again.
                self._previous += ids[:-1] if len(ids) > 2 and ids[-2] in self._timestamp_ids else ids
            del self._previous[: -self._most_previous]
        return done

    def _search(self, sequence: TokenSequence, logits: Floats, may_be_silent: bool) -> Job[Continuation]:
        given, prompt = self._context.options, list(sequence.tokens)
        rules = [TimestampRules(self._settings, self._timestamp_ids, len(prompt))] if self._timestamps else []
        options = replace(
            given,
            eos_token_id=tuple(dict.fromkeys((self._settings.end, *given.eos_token_id))),
            logprobs=given.logprobs or may_be_silent,
            logits_processor=(*rules, *given.logits_processor),
        )
        most = math.inf if options.max_new_tokens == UNTIL_THE_END else options.max_new_tokens
        # Text is not final if its beam, its unfinished segment or its whole window may yet be dropped.
        is_final = options.num_beams == 1 and not self._timestamps and not may_be_silent
        limits = Limits(max(options.min_new_tokens, options.min_length - len(prompt)), most, sequence.room)
        words = self.output.new_words(is_final)
        output = Continuation(prompt, options, limits, words, None, from_model=self._context.from_model)
        if output.finish_reason:
            return output
        if options.num_beams > 1:
            return (yield from beam_search(sequence, output, logits, len(prompt)))[0]
        yield from decode_loop(sequence, output, logits, len(prompt))
        return output


class Evidence(NamedTuple):
    """What a segment was made from."""

    first_frame: int  # Of its window.
    no_speech: float  # The probability that nobody speaks in that window.
    logprobs: list[float]  # Of its tokens, if they were computed.


class _Writer:
    """`pieces` grows as text becomes final, and joins to the transcript's text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: SpeechSettings,
        timestamps: range,
        duration: float,
        each_segment: Callable[[Segment], None] | None,
    ) -> None:
        self._tokenizer, self._settings, self._timestamps = tokenizer, settings, timestamps
        self._duration, self._each_segment = duration, each_segment
        self.pieces: list[str] = []
        self.evidence: list[Evidence] = []  # One for each segment.
        self._segments: list[Segment] = []
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._windows = 0
        self._last: Continuation | None = None
        self._reason: FinishReason = "eos"
        self._is_written = False  # Whether the window under way writes its own pieces.

    def new_words(self, is_final: bool) -> TextStream:
        """The text stream of the next window. If its tokens are final, their text is written as they come."""
        self._is_written = is_final
        return _Words(self._tokenizer, self._timestamps if is_final else range(sys.maxsize), self._write)

    def _write(self, text: str) -> None:
        if piece := text if self.pieces else text.lstrip():
            self.pieces.append(piece)

    def _seconds(self, frame: int) -> float:
        return round(min(frame * self._settings.hop_length / self._settings.sampling_rate, self._duration), 3)

    def add(self, found: Continuation, cuts: Sequence[Cut], first_frame: int, no_speech: float) -> None:
        self._last, self._windows = found, self._windows + 1
        if found.finish_reason in ("length", "context"):
            self._reason = found.finish_reason
        for cut in cuts:
            ids = found.tokens[cut.tokens]
            self._tokens += ids
            self._logprobs += found.logprobs[cut.tokens]
            words = [token for token in ids if token not in self._timestamps]
            if not (text := self._tokenizer.decode(words, skip_special_tokens=True)).strip():
                continue
            if not self._is_written:
                self._write(text)
            start, end = (self._seconds(first_frame + frame) for frame in (cut.first_frame, cut.end_frame))
            self._segments.append(Segment(start, end, text.strip(), ids))
            self.evidence.append(Evidence(first_frame, no_speech, found.logprobs[cut.tokens]))
            if self._each_segment:
                self._each_segment(self._segments[-1])

    def transcript(self, prompt: list[int], language: str | None, timings: Timings, logprobs: bool) -> Transcript:
        last = self._last
        ending: tuple[list[int], list[float]] = [], []
        if last and last.finish_reason == "eos":
            ending = last.tokens[-1:], last.logprobs[-1:]
        return Transcript(
            "".join(self.pieces),
            self._tokens + ending[0],
            prompt,
            self._reason,
            timings,
            last.score if last and self._windows == 1 else None,
            self._logprobs + ending[1] if logprobs else None,
            segments=self._segments,
            language=language,
            duration=self._duration,
        )


class _Words(TextStream):
    """Hands the text of every token but the `unwritten` ones to `write`."""

    def __init__(self, tokenizer: Tokenizer, unwritten: Container[int], write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, [])
        self._unwritten, self._write = unwritten, write

    def push(self, token_id: int) -> str:
        self._write("" if token_id in self._unwritten else super().push(token_id))
        return ""

    def flush(self) -> str:
        self._write(super().flush())
        return ""


def _recordings(audio: Any) -> list[Any] | None:
    """The items of a list of recordings, or None for a single one."""
    return list(audio) if is_list(audio) and len(audio) else None


def _hint_ids(prompt: object, context: GenerationContext, special: range) -> list[int]:
    """The tokens of what Whisper calls the initial prompt."""
    if prompt is not None and not isinstance(prompt, str):
        raise InputError("Beside audio, this model's prompt is plain text, such as the names that are spoken.")
    ids = context.tokenizer.encode(f" {prompt.strip()}", False) if prompt and prompt.strip() else []
    if context.tokenizer.with_text(ids, skip_special_tokens=True) != ids or any(token in special for token in ids):
        raise InputError("The prompt holds one of the model's special tokens. Give plain text.")
    return context.scheduler.engine.checked(ids) if ids else []
