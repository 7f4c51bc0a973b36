"""One recording as a job for the scheduler: each window is encoded once, and then one kind of search takes over."""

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
from nspeed.runtime.decoding.continuation import Continuation, Limits
from nspeed.runtime.decoding.scores import log_total
from nspeed.runtime.decoding.stepwise import DraftCounts, stepwise
from nspeed.runtime.engine import Feed
from nspeed.runtime.generate import Call
from nspeed.runtime.kv_cache import CachedSequence
from nspeed.runtime.options import UNTIL_THE_END
from nspeed.runtime.results import Timings
from nspeed.runtime.scheduler import Ask, Job
from nspeed.runtime.speech.features import Spectrogram, encoder_rows
from nspeed.runtime.speech.rules import Cut, TokenRules, cut_window
from nspeed.runtime.speech.settings import SpeechSettings
from nspeed.runtime.speech.silence import NO_SPEECH_PROBABILITY, is_inaudible, is_invented
from nspeed.runtime.speech.writer import Writer
from nspeed.runtime.transcript import Segment, Transcript


class Transcription:
    """Making one reads the audio and checks the options. The model does not run until `job` is driven."""

    def __init__(
        self,
        call: Call,
        settings: SpeechSettings,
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
        self._opening = [*([settings.previous, *hint] if hint else []), engine.encoder.start_token]
        if hint and len(hint) >= (most := engine.context_length // 2):
            raise InputError(f"The prompt has {len(hint)} tokens, and beside audio the limit is {most - 1}.")
        if len(self._opening) + 2 * len(self._task) + 1 >= engine.context_length:
            raise OptionError(f"A context of {engine.context_length} tokens leaves no room for a transcript.")
        self._sound = Spectrogram(audio, settings)
        is_long = self._sound.frames > settings.window_frames
        self._timestamps = is_long if options.return_timestamps is None else options.return_timestamps
        self._prompt: list[int] = []
        self._decode_s = 0.0
        self.output = Writer(call.tokenizer, settings, self._sound.seconds, each_segment)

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

    def _context(self, tokens: list[int], source: CachedSequence) -> "closing[Context]":
        return closing(Context(self._call.scheduler, self._call.prefixes, tokens, source=source))

    def _window(self, source: CachedSequence, first: int, frames: int) -> Job[int]:
        """Write what is said in the window from frame `first` on, and return how many frames are done with."""
        settings, language = self._settings, self._language
        with self._context(self._opening, source) as context:
            logits = yield from context.prefill()
            no_speech = math.exp(logits[settings.no_speech] - log_total(logits))
            if language is None:
                if len(self._opening) > 1:  # The hint would sway it.
                    with self._context(self._opening[-1:], source) as bare:
                        logits = yield from bare.prefill()
                language = max(settings.languages, key=lambda code: logits[settings.languages[code]])
            context.tokens += [settings.languages[language], *self._task] if settings.languages else []
            context.tokens += [] if self._timestamps else [settings.no_timestamps]
            prompt = list(context.tokens)
            if prompt != self._opening:
                logits = yield from context.prefill()
            is_doubted = no_speech > NO_SPEECH_PROBABILITY
            started = time.perf_counter()
            found = yield from self._search(context, logits, is_doubted)
            self._decode_s += time.perf_counter() - started
        if is_doubted and is_invented(found.logprobs, self._sound.levels(first)[:frames]):
            return frames
        self._language, self._prompt = language, self._prompt or prompt
        tokens = found.tokens[: len(found.tokens) - (found.finish_reason == "eos")]
        cuts, done = [Cut(slice(0, len(tokens)), 0, frames)], frames
        if self._timestamps:
            cuts, done = cut_window(tokens, settings.no_timestamps + 1, frames)
        self.output.add(found, cuts, first)
        return done

    def _search(self, context: Context, logits: Floats, is_doubted: bool) -> Job[Continuation]:
        given, prompt = self._call.options, list(context.tokens)
        options = replace(
            given,
            eos_token_id=(self._settings.end,),
            logprobs=given.logprobs or is_doubted,
            logits_processor=(TokenRules(self._settings, len(prompt), self._timestamps), *given.logits_processor),
        )
        most = math.inf if options.max_new_tokens == UNTIL_THE_END else options.max_new_tokens
        # Otherwise a word may yet be taken back: with its beam, with its unfinished segment or with its window.
        is_final = options.num_beams == 1 and not self._timestamps and not is_doubted
        limits = Limits(options.min_new_tokens, most, context.room)
        output = Continuation(prompt, options, limits, self.output.new_words(is_final), None)
        if output.finish_reason:
            return output
        if options.num_beams > 1:
            return (yield from beam_search(context, output, logits, len(prompt)))[0]
        yield from stepwise(context, output, logits, number=0, keep=len(prompt), drafter=None, counts=DraftCounts())
        return output
