"""`generate`, `stream`, `transcribe` and `logits` for a speech model."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields, replace
from typing import Any

from nspeed.errors import InputError, OptionError
from nspeed.formats.source import Floats, Metadata
from nspeed.media.audio import checked
from nspeed.runtime.base_engine import SequenceInput
from nspeed.runtime.engine import Engine
from nspeed.runtime.generate import GenerationContext
from nspeed.runtime.multimodal.options import is_list
from nspeed.runtime.options import MODEL_SETTINGS, UNTIL_THE_END, Options, checked_values
from nspeed.runtime.results import Result
from nspeed.runtime.whisper.features import Spectrogram, encoder_rows
from nspeed.runtime.whisper.settings import SpeechSettings, WhisperGeneration
from nspeed.runtime.whisper.timestamps import timestamp_ids
from nspeed.runtime.whisper.transcript import Segment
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


@contextmanager
def _blaming(number: int, count: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Recording {number} of {count}: {error}") from None


class Transcriber:
    def __init__(self, metadata: Metadata, engine: Engine) -> None:
        self.settings = SpeechSettings.of(metadata, engine)
        self._generation = WhisperGeneration.of(metadata, engine.vocab_size)
        self._engine = engine

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A caller's options, with the defaults of speech."""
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
        defaults = {name: ids for name, ids in lists.items() if name not in ignored}
        return {**defaults, "max_new_tokens": next(usable, UNTIL_THE_END), **chosen}

    def one(
        self, call: GenerationContext, prompt: object, audio: Any, each_segment: Callable[[Segment], None] | None = None
    ) -> Transcription:
        if audio is None:
            raise InputError("This model transcribes speech, so it needs audio: a file with -f, or audio= in Python.")
        if (several := _recordings(audio)) is not None:
            if len(several) > 1:
                raise InputError("Expected one recording, not a list of them.")
            audio = several[0]
        if prompt is not None and not isinstance(prompt, str):
            raise InputError("Beside audio, this model's prompt is plain text, such as the names that are spoken.")
        hint = call.tokenizer.encode(f" {prompt.strip()}", False) if prompt and prompt.strip() else []
        timestamps = timestamp_ids(self.settings, call.tokenizer.vocabulary, self._engine.vocab_size)
        is_special = call.tokenizer.vocabulary.with_text(hint, skip_special_tokens=True) != hint
        if is_special or any(self.settings.end <= token < timestamps.stop for token in hint):
            raise InputError("The prompt holds one of the model's special tokens. Give plain text.")
        generation = self._generation
        if set(call.options.ignore_generation_config) >= set(MODEL_SETTINGS):
            generation = WhisperGeneration(generation.decoder_start_token_id)
        hint = self._engine.checked(hint) if hint else []
        return Transcription(call, self.settings, generation, timestamps, audio, hint, each_segment)

    def generate(self, call: GenerationContext, prompt: object, audio: object) -> Result | list[Result]:
        """Recordings run in turn: a window's rows fill a step by themselves.

        All are read before the model runs, so that a bad one throws no work away.
        """
        if (several := _recordings(audio)) is None:
            return call.scheduler.run(self.one(call, prompt, audio).job())
        transcripts: list[Result] = []
        with ExitStack() as stack:
            for index in range(len(several)):
                with _blaming(index + 1, len(several)):
                    several[index] = checked(several[index], self.settings.sampling_rate, stack)
            for number, one in enumerate(several, 1):
                with _blaming(number, len(several)):
                    transcription = self.one(replace(call, started=time.perf_counter()), prompt, one)
                transcripts.append(call.scheduler.run(transcription.job()))
        return transcripts

    def logits(self, token_ids: Sequence[int], audio: Any) -> Floats:
        """The decoder's logits after each token, for the recording's first window."""
        engine, ids = self._engine, self._engine.checked(token_ids)
        assert engine.encoder
        with closing(Spectrogram(audio, self.settings)) as sound:
            rows = encoder_rows(sound.window(0), engine.encoder.feature_width)
        source = engine.encoder.new_source()
        sequence = engine.new_sequence(source)
        try:
            engine.step([SequenceInput(source, [0] * len(rows), 0, embeddings=rows)])
            return engine.extend(sequence, ids, logits=len(ids))
        finally:
            sequence.release()
            source.release()
