"""A recording's log-mel spectrogram, the rows that the encoder takes for a window of it, and tests for silence."""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nspeed.errors import InputError
from nspeed.formats.source import Floats
from nspeed.media import audio as sound
from nspeed.media.mel import MelBank, framed, reflected, slaney_filters
from nspeed.runtime.whisper.settings import FRAMES_PER_ROW, ROW_REACH, SpeechSettings

_HIGHEST_HZ = 8000
_LEAST_POWER = 1e-10
_RANGE = 8  # In powers of ten, below the recording's loudest value.
_BYTES_IN_MEMORY = 1 << 21  # A window's worth. A longer recording's frames wait in a temporary file.
# Levels are in powers of ten. The dither of a silent 16-bit recording stays below this.
_INAUDIBLE = -7.5
# Syllables move the loudness by far more than 6 dB. Hiss and hum do not.
_STEADY = 0.6
_SYLLABLE_FRAMES = 10


class Spectrogram:
    """The loudest moment sets the floor of every frame, so all of the sound is read before any window is given out."""

    def __init__(
        self, audio: sound.Audio, settings: SpeechSettings, check: Callable[[float], None] | None = None
    ) -> None:
        """`check` sees the seconds that have been read so far, and may raise an error."""
        self._settings, self._check = settings, check
        self._store = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._store.close)  # A job that is dropped before its first step closes nothing.
        self._peak = -np.inf
        self.samples = 0
        try:
            self._fill(audio)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise InputError(
                    f"The audio's features cannot be kept in {tempfile.gettempdir()}: {error.strerror or error}. "
                    "Free some space, or set TMPDIR."
                ) from None
            raise
        self.frames = self.samples // settings.hop_length
        self.seconds = self.samples / settings.sampling_rate

    def _fill(self, audio: sound.Audio) -> None:
        rate, length, hop = self._settings.sampling_rate, self._settings.fft_length, self._settings.hop_length
        bank = MelBank(slaney_filters(self._settings.mels, length, rate, _HIGHEST_HZ), np.hanning(length + 1)[:-1])
        with closing(sound.blocks(audio, rate)) as blocks:
            # The frame that is centred past the end does not count.
            for frames in framed(_without_last(reflected(self._padded(blocks), length // 2), hop), length, hop):
                levels = np.log10(np.maximum(bank.powers(frames), _LEAST_POWER), order="C")
                self._peak = max(self._peak, float(levels.max()))
                self._store.write(levels.data)

    def _padded(self, blocks: Iterable[Floats]) -> Iterator[Floats]:
        for block in blocks:
            self.samples += len(block)
            if self._check:
                self._check(self.samples / self._settings.sampling_rate)
            yield block
        yield np.zeros(max(0, self._settings.window_frames * self._settings.hop_length - self.samples), np.float32)

    def levels(self, first: int) -> Floats:
        """Up to a window of frames from `first` on, as [frames, mels], in powers of ten."""
        frame_bytes = self._settings.mels * np.dtype(np.float32).itemsize
        self._store.seek(first * frame_bytes)
        data = self._store.read(self._settings.window_frames * frame_bytes)
        return np.frombuffer(data, np.float32).reshape(-1, self._settings.mels)

    def window(self, first: int) -> Floats:
        """A whole window as the model was trained on it. Frames past the end are zeros."""
        scaled = (np.maximum(self.levels(first), np.float32(self._peak - _RANGE)) + 4) / 4
        return np.pad(scaled, ((0, self._settings.window_frames - len(scaled)), (0, 0)))

    def close(self) -> None:
        self._store.close()


def _without_last(blocks: Iterable[Floats], count: int) -> Iterator[Floats]:
    held = np.empty(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        yield held[:-count]
        held = held[-count:]


def encoder_rows(window: Floats, width: int) -> Floats:
    """Each row has the frames that its convolutions see, and then ones, or zeros if no frame precedes it."""
    padded = np.pad(window, ((ROW_REACH, ROW_REACH), (0, 0)))
    seen = sliding_window_view(padded.ravel(), (2 * ROW_REACH + 1) * window.shape[1])
    seen = seen[:: FRAMES_PER_ROW * window.shape[1]]
    rows = np.ones((len(seen), width), np.float32)
    rows[:, : seen.shape[1]] = seen
    rows[0, seen.shape[1] :] = 0
    return rows


def is_inaudible(levels: Floats) -> bool:
    """Such a window is not worth running the model on."""
    return bool(levels.max() < _INAUDIBLE)


def is_hallucinated(logprobs: Sequence[float], levels: Floats, logprob_threshold: float) -> bool:
    """For a window with a high no-speech probability: whether its tokens are unlikely too, or the sound is steady."""
    if sum(logprobs) < logprob_threshold * len(logprobs):
        return True
    whole = levels[: len(levels) // _SYLLABLE_FRAMES * _SYLLABLE_FRAMES]
    loudness = whole.reshape(-1, _SYLLABLE_FRAMES * levels.shape[1]).mean(axis=1)
    return len(loudness) < 2 or bool(np.ptp(loudness) < _STEADY)
