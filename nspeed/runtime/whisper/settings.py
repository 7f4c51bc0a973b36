"""What a speech model's file says about its features, its special tokens and its decoding."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from nspeed.errors import ModelFileError, OptionError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_json
from nspeed.formats.source import Metadata
from nspeed.media.mel import LEAST_RATE, MOST_FRAMES_PER_SECOND, MOST_MELS, MOST_RATE
from nspeed.runtime.engine import BaseEngine
from nspeed.utils.typed_values import FLAG, INTEGER, NUMBER, ValueType

SPEECH_KEY = "nspeed.speech"
FRAMES_PER_ROW = 2  # The stride of the encoder's second convolution, and so the step of the timestamps.
ROW_REACH = 2  # Two convolutions of 3 taps see this many frames to each side.

_LONGEST_FFT = 1 << 13
_UNSET_MAX_LENGTH = 20  # transformers 4 wrote this default into configs.


@dataclass(frozen=True)
class SpeechSettings:
    sampling_rate: int
    fft_length: int
    hop_length: int
    mels: int
    window_frames: int
    end: int
    no_timestamps: int  # The timestamps' ids follow it.
    no_speech: int
    previous: int  # It opens text that came before the window.
    suppressed: list[int]
    suppressed_first: list[int]
    latest_first_timestamp: int
    languages: dict[str, int]  # Empty if the model knows only English.
    language_names: dict[str, str]
    tasks: dict[str, int]
    language: str | None  # A fine-tuned model's own. Without one, it is detected.
    task: str

    def to_metadata(self) -> Metadata:
        return {SPEECH_KEY: json.dumps(asdict(self), separators=(",", ":"))}

    @classmethod
    def of(cls, metadata: Metadata, engine: BaseEngine) -> Self:
        try:
            settings = cls(**get_json(metadata, SPEECH_KEY, {}))
            is_valid = settings.is_valid(engine.vocab_size) and settings._fits(engine)
        except (TypeError, ValueError, AttributeError):
            is_valid = False
        if not is_valid:
            raise ModelFileError(
                f"The model file's key {SPEECH_KEY} is damaged, or needs a newer nspeed. Convert the checkpoint again."
            )
        return settings

    def is_valid(self, vocab_size: int) -> bool:
        ids = [self.end, self.no_timestamps, self.no_speech, self.previous, *self.suppressed, *self.suppressed_first]
        ids += [*self.languages.values(), *self.tasks.values()]
        sizes = [self.sampling_rate, self.fft_length, self.hop_length, self.mels, self.window_frames]
        return (
            all(type(number) is int and number >= 0 for number in (*ids, *sizes, self.latest_first_timestamp))
            and type(self.suppressed) is type(self.suppressed_first) is list
            and max(ids) < vocab_size
            and LEAST_RATE <= self.sampling_rate <= min(MOST_RATE, MOST_FRAMES_PER_SECOND * self.hop_length)
            and 0 < self.hop_length <= self.fft_length <= min(_LONGEST_FFT, self.window_frames * self.hop_length)
            and self.fft_length % 2 == 0
            and 0 < self.mels <= MOST_MELS
            and all(code in self.languages for code in self.language_names.values())
            and (not self.languages or (self.task in self.tasks and self.language in (None, *self.languages)))
        )

    def _fits(self, engine: BaseEngine) -> bool:
        encoder = engine.encoder
        return (
            encoder is not None
            and encoder.feature_width > (2 * ROW_REACH + 1) * self.mels
            and self.window_frames == FRAMES_PER_ROW * encoder.most_rows
        )

    def chosen_language(self, given: str | None) -> str | None:
        """The code of a language that is given by its code, name or token. None if it is to be detected."""
        name = None if given is None else given.strip().lower().removeprefix("<|").removesuffix("|>")
        if not self.languages:
            if name not in (None, "auto", "en", "english"):
                raise OptionError(f"This model knows only English, so language cannot be {given!r}.")
            return "en"
        if name is None or name == "auto":
            return self.language if name is None else None
        if (code := self.language_names.get(name, name)) not in self.languages:
            raise OptionError(
                f"This model has no language {given!r:.40}. Use auto, a name such as german, or one of "
                f"{', '.join(sorted(self.languages))}."
            )
        return code

    def task_ids(self, given: str | None) -> list[int]:
        tasks: Mapping[str, int] = self.tasks if self.languages else {}
        if given is not None and given not in (tasks or ["transcribe"]):
            raise OptionError(f"This model cannot {given}. Use a multilingual one.")
        return [tasks[given or self.task]] if tasks else []


@dataclass(frozen=True)
class WhisperGeneration:
    """The settings of a generation config that only Whisper has, or reads in its own way. None stands for unset."""

    decoder_start_token_id: int | None = None
    max_new_tokens: int | None = None
    max_length: int | None = None  # Whisper does not count its prompt in this.
    return_timestamps: bool = False
    condition_on_prev_tokens: bool = False
    # The model's authors count a window as silent by these two.
    no_speech_threshold: float = 0.6
    logprob_threshold: float = -1.0

    @classmethod
    def of(cls, metadata: Metadata, vocab_size: int) -> Self:
        try:
            stored = get_json(metadata, keys.GENERATION_CONFIG, {})
        except ModelFileError:  # The model has warned of it.
            return cls()
        types: dict[str, ValueType[Any]] = {
            "decoder_start_token_id": INTEGER.where(lambda value: 0 <= value < vocab_size),
            "max_new_tokens": INTEGER.where(lambda value: value > 0),
            "max_length": INTEGER.where(lambda value: value > 1 and value != _UNSET_MAX_LENGTH),
            "return_timestamps": FLAG,
            "condition_on_prev_tokens": FLAG,
            "no_speech_threshold": NUMBER.where(lambda value: 0 <= value <= 1),
            "logprob_threshold": NUMBER.where(lambda value: -1e30 < value <= 0),
        }
        return cls(**{name: stored[name] for name, value_type in types.items() if value_type.accepts(stored.get(name))})
