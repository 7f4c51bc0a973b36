"""One recording as a job for the scheduler: each window is encoded once, and then one kind of search takes over."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from nspeed.errors import InputError, OptionError
from nspeed.formats.source import Floats
from nspeed.media.audio import Audio
from nspeed.runtime.decoding.beam import beam_search
from nspeed.runtime.decoding.context import Context
from nspeed.runtime.decoding.continuation import Continuation
from nspeed.runtime.decoding.rules import Limits
from nspeed.runtime.decoding.scores import log_total
from nspeed.runtime.decoding.stepwise import DraftCounts, stepwise
from nspeed.runtime.engine import Feed
from nspeed.runtime.generate import Call
from nspeed.runtime.kv_cache import CachedSequence
from nspeed.runtime.options import UNTIL_THE_END
from nspeed.runtime.results import Timings
from nspeed.runtime.scheduler import Ask, Job
from nspeed.runtime.speech.features import Spectrogram, encoder_rows
from nspeed.runtime.speech.rules import Cut, TimestampRules, cut_window
from nspeed.runtime.speech.settings import SpeechSettings, WhisperGeneration
from nspeed.runtime.speech.silence import is_inaudible, is_invented
from nspeed.runtime.speech.writer import Writer
from nspeed.runtime.transcript import Segment, Transcript

log = logging.getLogger("nspeed")


class Transcription:
    """Making one reads the audio and checks the options. The model does not run until `job` is driven."""

    def __init__(
        self,
        call: Call,
        settings: SpeechSettings,
        generation: WhisperGeneration,
        timestamp_ids: range,
        audio: Audio,
        hint: Sequence[int] = (),
        each_segment: Callable[[Segment], None] | None = None,
    ) -> None:
        """`hint` is text that the model takes to come before each window."""
        engine, options = call.scheduler.engine, call.options
        assert engine.encoder
        self._call, self._settings, self._encoder = call, settings, engine.encoder
        self._language = settings.chosen_language(options.language)
        self._task = settings.task_ids(options.task)
        self._generation, self._timestamp_ids = generation, timestamp_ids
        self._previous, self._most_previous = list(hint), engine.context_length // 2 - 1
        if hint and len(hint) > self._most_previous:
            raise InputError(f"The prompt has {len(hint)} tokens, and beside audio the limit is {self._most_previous}.")
        if len(self._opening()) + 2 * len(self._task) + 1 >= engine.context_length:
            raise OptionError(f"A context of {engine.context_length} tokens leaves no room for a transcript.")
        self._sound = Spectrogram(audio, settings)
        is_long = self._sound.frames > settings.window_frames
        by_default = is_long or generation.return_timestamps
        self._timestamps = by_default if options.return_timestamps is None else options.return_timestamps
        if self._timestamps and not timestamp_ids:
            log.warning("This model's vocabulary has no timestamps, so each segment is a whole window.")
            self._timestamps = False
        self._prompt: list[int] = []
        self._decode_s = 0.0
        self.output = Writer(call.tokenizer, settings, timestamp_ids, self._sound.seconds, each_segment)

    def job(self) -> Job[Transcript]:
        with closing(self._sound) as sound:
            first = 0
            while first < sound.frames:
                frames = min(self._settings.window_frames, sound.frames - first)
                if is_inaudible(sound.levels(first)[:frames]):
                    first += frames
                    continue
                source = self._encoder.new_source()
                try:
                    rows = encoder_rows(sound.window(first), self._encoder.feature_width)
                    yield Ask([Feed(source, [0] * len(rows), 0, embeddings=rows)], len(rows))
                    del rows
                    first += yield from self._window(source, first, frames)
                finally:
                    source.release()
        timings = Timings(time.perf_counter() - self._call.started - self._decode_s, self._decode_s)
        return self.output.transcript(self._prompt, self._language, timings, self._call.options.logprobs)

    def _opening(self) -> list[int]:
        start = self._generation.decoder_start_token_id
        previous = [self._settings.previous, *self._previous] if self._previous else []
        return [*previous, self._encoder.start_token if start is None else start]

    def _context(self, tokens: list[int], source: CachedSequence) -> "closing[Context]":
        return closing(Context(self._call.scheduler, self._call.prefixes, tokens, source=source))

    def _window(self, source: CachedSequence, first: int, frames: int) -> Job[int]:
        """Write what is said in the window from frame `first` on, and return how many frames are done with."""
        settings, generation, language, opening = self._settings, self._generation, self._language, self._opening()
        with self._context(opening, source) as context:
            logits = yield from context.prefill()
            no_speech = math.exp(logits[settings.no_speech] - log_total(logits))
            if language is None:
                if len(opening) > 1:  # The hint would sway it.
                    with self._context(opening[-1:], source) as bare:
                        logits = yield from bare.prefill()
                language = max(settings.languages, key=lambda code: logits[settings.languages[code]])
            context.tokens += [settings.languages[language], *self._task] if settings.languages else []
            context.tokens += [] if self._timestamps else [settings.no_timestamps]
            prompt = list(context.tokens)
            if prompt != opening:
                logits = yield from context.prefill()
            is_doubted = no_speech > generation.no_speech_threshold
            started = time.perf_counter()
            found = yield from self._search(context, logits, is_doubted)
            self._decode_s += time.perf_counter() - started
        if is_doubted and is_invented(found.logprobs, self._sound.levels(first)[:frames], generation.logprob_threshold):
            return frames
        self._language, self._prompt = language, self._prompt or prompt
        tokens = found.tokens[: len(found.tokens) - (found.finish_reason == "eos")]
        cuts, done = [Cut(slice(0, len(tokens)), 0, frames)], frames
        if self._timestamps:
            cuts, done = cut_window(tokens, self._timestamp_ids, frames)
        self.output.add(found, cuts, first)
        if generation.condition_on_prev_tokens:
            for cut in cuts:
                ids = tokens[cut.tokens]
                # A second timestamp at the end opens the segment that the next window hears again.
                self._previous += ids[:-1] if len(ids) > 2 and ids[-2] in self._timestamp_ids else ids
            del self._previous[: -self._most_previous]
        return done

    def _search(self, context: Context, logits: Floats, is_doubted: bool) -> Job[Continuation]:
        given, prompt = self._call.options, list(context.tokens)
        rules = [TimestampRules(self._settings, self._timestamp_ids, len(prompt))] if self._timestamps else []
        options = replace(
            given,
            eos_token_id=tuple(dict.fromkeys((self._settings.end, *given.eos_token_id))),
            logprobs=given.logprobs or is_doubted,
            logits_processor=(*rules, *given.logits_processor),
        )
        most = math.inf if options.max_new_tokens == UNTIL_THE_END else options.max_new_tokens
        # Otherwise a word may yet be taken back: with its beam, with its unfinished segment or with its window.
        is_final = options.num_beams == 1 and not self._timestamps and not is_doubted
        limits = Limits(max(options.min_new_tokens, options.min_length - len(prompt)), most, context.room)
        words = self.output.new_words(is_final)
        output = Continuation(prompt, options, limits, words, None, from_model=self._call.from_model)
        if output.finish_reason:
            return output
        if options.num_beams > 1:
            return (yield from beam_search(context, output, logits, len(prompt)))[0]
        yield from stepwise(context, output, logits, number=0, keep=len(prompt), drafter=None, counts=DraftCounts())
        return output
