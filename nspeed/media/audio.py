"""Reads sound as mono float32 at the rate that a model wants, a block at a time."""

import io
import numbers
import os
import shutil
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nspeed import extras
from nspeed.errors import InputError
from nspeed.formats.source import Floats
from nspeed.media.sources import is_data_url, is_web_url, name_of, read_bytes

# A file, by its path, its bytes or as an open object; samples at the model's rate; or samples and their rate.
Audio: TypeAlias = str | os.PathLike[str] | bytes | IO[bytes] | NDArray[Any] | tuple[NDArray[Any], int]

MAX_SECONDS = 24 * 3600
_FORMATS = "WAV, FLAC, MP3, OGG or AIFF"
_BLOCK_VALUES = 1 << 18
_MAX_RATE = 1 << 24
_UNKNOWN_LENGTH = 1 << 62  # libsndfile gives the largest int64 for a stream that does not state its length.

_Opened: TypeAlias = tuple[int, int, Iterator[NDArray[Any]]]  # The rate, the frames, and blocks of [frames, channels].


def _block_frames(rate: int, channels: int) -> int:
    """At most 10 seconds, since resampling may make a block many times as long."""
    return max(1, min(10 * rate, _BLOCK_VALUES // channels))


def _seekable(audio: Any, stack: ExitStack) -> IO[bytes]:
    if isinstance(audio, bytes | bytearray | memoryview):
        return io.BytesIO(audio)
    file: IO[bytes] = stack.enter_context(Path(audio).open("rb")) if isinstance(audio, str | os.PathLike) else audio  # noqa: SIM115
    if not isinstance(file.read(0), bytes):
        raise InputError("The audio file is open as text. Open it with the mode 'rb'.")
    if hasattr(file, "seekable") and file.seekable() and file.tell() == 0:
        return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy


def _open_file(audio: object, stack: ExitStack) -> _Opened:
    extras.require("media", "soundfile")
    import soundfile

    name = name_of(audio, "The audio")
    if is_web_url(audio):
        raise InputError(f"{name} is a web address, and audio is not fetched. Download the file first.")
    try:
        file = _seekable(read_bytes(audio, name) if is_data_url(audio) else audio, stack)
        if not file.read(1):
            raise InputError(f"{name} is empty.")
        file.seek(0)
    except (OSError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    try:
        sound = stack.enter_context(soundfile.SoundFile(file))
    except (soundfile.SoundFileError, TypeError):  # A TypeError is for a name that ends in .raw.
        raise InputError(f"{name} is damaged, or is not {_FORMATS}. Convert it to one of those.") from None

    def pieces() -> Iterator[NDArray[Any]]:
        frames, done = _block_frames(sound.samplerate, sound.channels), 0
        try:
            while len(block := sound.read(frames, dtype="float32", always_2d=True)):
                done += len(block)
                yield block
        except soundfile.SoundFileError:
            raise InputError(f"{name} is damaged or cut short after {done / sound.samplerate:.0f} s.") from None

    return sound.samplerate, sound.frames if sound.frames < _UNKNOWN_LENGTH else 0, pieces()


def _open_samples(given: object, rate: object) -> _Opened:
    if not isinstance(rate, numbers.Real) or isinstance(rate, bool) or not 1 <= float(rate) <= _MAX_RATE:
        raise InputError(f"A sampling rate cannot be {rate!r}. Give (samples, rate), with the rate in Hz.")
    try:
        samples = np.asarray(given)
    except ValueError:
        samples = np.asarray(None)
    is_pcm = samples.dtype in (np.int16, np.int32)
    if samples.ndim not in (1, 2) or not (is_pcm or samples.dtype.kind == "f"):
        raise InputError(
            "Audio must be a path, a file's bytes, an open file, an array of float, int16 or int32 samples, "
            "or (samples, rate)."
        )
    if not samples.size:
        return round(float(rate)), 0, iter(())
    # Libraries disagree on which axis has the channels, but it is always the shorter one.
    table = samples[:, None] if samples.ndim == 1 else samples.T if len(samples) < samples.shape[1] else samples
    unit = np.float32(-1 / np.iinfo(samples.dtype).min if is_pcm else 1)
    frames = _block_frames(round(float(rate)), table.shape[1])
    pieces = (table[at : at + frames].astype(np.float32) * unit for at in range(0, len(table), frames))
    return round(float(rate)), len(table), pieces


def _open(audio: object, rate: int, stack: ExitStack) -> _Opened:
    if isinstance(audio, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(audio, "read"):
        return _open_file(audio, stack)
    if isinstance(audio, tuple) and len(audio) == 2:
        return _open_samples(*audio)
    return _open_samples(audio, rate)


def _spoken(seconds: float) -> str:
    return f"{seconds / 3600:.3g} hours" if seconds >= 7200 else f"{seconds:.0f} s"


def blocks(audio: Audio, rate: int, max_seconds: float = MAX_SECONDS) -> Generator[Floats, None, None]:
    """The sound's samples in order, with its channels averaged. Memory does not follow its length."""
    name = name_of(audio, "The audio")
    with ExitStack() as stack:
        own_rate, stated, pieces = _open(audio, rate, stack)
        if own_rate > _MAX_RATE:
            raise InputError(f"{name} is damaged: it states a rate of {own_rate} Hz.")
        resampler = None
        if own_rate != rate:
            extras.require("media", "soxr")
            import soxr

            resampler = soxr.ResampleStream(own_rate, rate, 1, dtype="float32")
        frames = 0
        for piece in pieces:
            frames += len(piece)
            if (seconds := max(frames, stated) / own_rate) > max_seconds:
                raise InputError(
                    f"{name} is too long: it lasts {_spoken(seconds)}, and the limit is {_spoken(max_seconds)}. "
                    "Cut it into parts."
                )
            # Full scale is 1, but float files may hold 32-bit PCM's values. Far beyond those, powers overflow.
            if not (np.abs(piece) <= 2**32).all():
                raise InputError(f"{name} is damaged: some of its samples are infinite, huge or not numbers.")
            mono = piece.mean(axis=1, dtype=np.float32)
            yield resampler.resample_chunk(mono) if resampler else mono
        if not frames:
            raise InputError(f"{name} is empty: it holds no samples.")
        if resampler:
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def read(audio: Audio, rate: int, max_seconds: float = MAX_SECONDS) -> Floats:
    """All of `blocks` in one array."""
    return np.concatenate(list(blocks(audio, rate, max_seconds)))
