"""The tasks of a speech model: `generate`, `stream`, `logits` and `transcribe`."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from typing import Any

from nspeed.errors import InputError, OptionError
from nspeed.formats.source import Floats, Metadata
from nspeed.media.audio import checked
from nspeed.runtime.generate import LOGITS_NEED_AUDIO, GenerationContext, TextGenerator, blaming
from nspeed.runtime.multimodal.options import check_options, is_list, split_media
from nspeed.runtime.options import MODEL_SETTINGS, UNTIL_THE_END, Options, checked_values
from nspeed.runtime.results import Result, Stream
from nspeed.runtime.whisper.features import Spectrogram, encoder_rows
from nspeed.runtime.whisper.settings import SpeechSettings, WhisperGeneration
from nspeed.runtime.whisper.timestamps import timestamp_ids
from nspeed.runtime.whisper.transcript import Segment, Transcript
from nspeed.runtime.whisper.transcription import Transcription

_OPTIONS = (
    *("language", "task", "return_timestamps", "max_new_tokens", "min_new_tokens", "logprobs"),
    *("num_beams", "length_penalty", "early_stopping", "repetition_penalty", "no_repeat_ngram_size"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "seed", "logits_processor"),
    *("min_length", "bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_eos_token_id", "exponential_decay_length_penalty", "renormalize_logits", "ignore_generation_config"),
)


def _recordings(audio: Any) -> list[Any] | None:
    """The items of a list of recordings, or None for a single one."""
    return list(audio) if is_list(audio) and len(audio) else None


class Transcriber:
    """Whisper's decoder is a language model, so it runs on the scheduler and the options of a `TextGenerator`."""

    def __init__(self, generator: TextGenerator, metadata: Metadata) -> None:
        self._generator, self._scheduler = generator, generator.scheduler
        self._engine = engine = generator.scheduler.engine
        self.settings = SpeechSettings.of(metadata, engine)
        self._generation = WhisperGeneration.of(metadata, engine.vocab_size)

    def _prepare(self, embeddings: object, options: Mapping[str, Any]) -> GenerationContext:
        """Check a caller's options, and fill in the defaults of speech."""
        if embeddings is not None:
            raise OptionError("A speech model takes audio, not inputs_embeds.")
        given, (media,) = split_media({**options, "audio": None}, None)
        check_options(media, {})
        for medium in media.items:
            self._generator.media.require(medium)
        chosen = {name: value for name, value in given.items() if value is not None}
        for field in fields(Options):
            if field.name in chosen and field.name not in _OPTIONS:
                raise OptionError(f"{field.name} does not apply to a speech model. Leave it out.")
        values = checked_values(chosen)
        ignored, own = values.get("ignore_generation_config", ()), self._generation
        # The file has these lists even if they came from config.json and it has no generation config.
        lists = {"suppress_tokens": self.settings.suppressed, "begin_suppress_tokens": self.settings.suppressed_first}
        limits = {"max_new_tokens": own.max_new_tokens, "max_length": own.max_length}
        least = max(1, values.get("min_new_tokens", 0), values.get("min_length", 0))
        usable = (most for name, most in limits.items() if name not in ignored and (most or 0) >= least)
        defaults: dict[str, Any] = {name: ids for name, ids in lists.items() if name not in ignored}
        defaults["max_new_tokens"] = next(usable, UNTIL_THE_END)
        return self._generator.prepare(defaults | chosen, refused=())

    def _transcription(
        self,
        context: GenerationContext,
        prompt: object,
        audio: Any,
        each_segment: Callable[[Segment], None] | None = None,
    ) -> Transcription:
        if audio is None:
            raise InputError("This model transcribes speech, so it needs audio: a file with -f, or audio= in Python.")
        if (several := _recordings(audio)) is not None:
            if len(several) > 1:
                raise InputError("Expected one recording, not a list of them.")
            audio = several[0]
        if prompt is not None and not isinstance(prompt, str):
            raise InputError("Beside audio, this model's prompt is plain text, such as the names that are spoken.")
        hint = context.tokenizer.encode(f" {prompt.strip()}", False) if prompt and prompt.strip() else []
        timestamps = timestamp_ids(self.settings, context.tokenizer, self._engine.vocab_size)
        is_special = context.tokenizer.with_text(hint, skip_special_tokens=True) != hint
        if is_special or any(self.settings.end <= token < timestamps.stop for token in hint):
            raise InputError("The prompt holds one of the model's special tokens. Give plain text.")
        generation = self._generation
        if set(context.options.ignore_generation_config) >= set(MODEL_SETTINGS):
            generation = WhisperGeneration(generation.decoder_start_token_id)
        hint = self._engine.checked(hint) if hint else []
        return Transcription(context, self.settings, generation, timestamps, audio, hint, each_segment)

    def generate(self, prompt: object, embeddings: object, options: Mapping[str, Any]) -> Result | list[Result]:
        """Recordings run in turn: a window's rows fill a step by themselves.

        All are read before the model runs, so that a bad one throws no work away.
        """
        context, audio = self._prepare(embeddings, options), options.get("audio")
        if (several := _recordings(audio)) is None:
            return self._scheduler.run(self._transcription(context, prompt, audio).job())
        transcripts: list[Result] = []
        with ExitStack() as stack:
            for index in range(len(several)):
                with blaming("Recording", index + 1, len(several)):
                    several[index] = checked(several[index], self.settings.sampling_rate, stack)
            for number, one in enumerate(several, 1):
                with blaming("Recording", number, len(several)):
                    transcription = self._transcription(replace(context, started=time.perf_counter()), prompt, one)
                transcripts.append(self._scheduler.run(transcription.job()))
        return transcripts

    def stream(self, prompt: object, embeddings: object, options: Mapping[str, Any]) -> Stream:
        transcription = self._transcription(self._prepare(embeddings, options), prompt, options.get("audio"))
        return Stream(self._scheduler.steps(transcription.job()), transcription.output.pieces)

    def transcribe(
        self, prompt: object, options: Mapping[str, Any], each_segment: Callable[[Segment], None] | None
    ) -> Transcript:
        context = self._prepare(None, {"return_timestamps": True, **options})
        return self._scheduler.run(self._transcription(context, prompt, options["audio"], each_segment).job())

    def logits(self, token_ids: Sequence[int], decoder_input_ids: Sequence[int] | None, audio: Any) -> Floats:
        """The decoder's logits after each token, for the recording's first window."""
        if audio is None or decoder_input_ids is not None:
            raise InputError(LOGITS_NEED_AUDIO)
        engine, ids = self._engine, self._engine.checked(token_ids)
        assert engine.encoder
        with closing(Spectrogram(audio, self.settings)) as sound:
            return engine.all_logits(ids, source_rows=encoder_rows(sound.window(0), engine.encoder.feature_width))
