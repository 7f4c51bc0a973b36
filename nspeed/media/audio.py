"""Reads sound as mono float32 at the rate that a model wants, a block at a time."""

import io
import logging
import numbers
import os
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import groupby
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import InputError
from nspeed.formats.source import Floats
from nspeed.media.mel import LEAST_RATE
from nspeed.media.sources import is_data_url, is_web_url, name_of, read_bytes, reading
from nspeed.utils import extras

if TYPE_CHECKING:
    from nspeed.media.containers import Piece

log = logging.getLogger("nspeed")

# A file, by its path, its bytes or as an open object; samples at the model's rate; or samples and their rate.
Audio: TypeAlias = str | os.PathLike[str] | bytes | IO[bytes] | NDArray[Any] | tuple[NDArray[Any], int]

MAX_SECONDS = 24 * 3600
_BLOCK_VALUES = 100_000
_MAX_RATE = 1 << 24
_MOST_CHANNELS = 64  # Of an array. One with more holds features, or a batch.
# Full scale is 1. Floats have headroom, and samples that were scaled to unit variance reach about 20.
_LOUDEST = 64
_QUIETEST = 2**-15  # One step of 16-bit PCM.
# The power of the channels' sum over the sum of their powers is 1 if they are unrelated, and 0 if they cancel.
_CANCELLING = 0.6


def _is_file(audio: object) -> bool:
    return isinstance(audio, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(audio, "read")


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


def _file_pieces(audio: object, name: str, warn: Callable[[str], None]) -> Generator["Piece", None, None]:
    extras.require("media", "av")
    from nspeed.media.containers import decoded

    if is_web_url(audio):
        raise InputError(f"{name} is a web address, and audio is not fetched. Download the file first.")
    with reading(name), ExitStack() as stack:
        file = _seekable(read_bytes(audio, name) if is_data_url(audio) else audio, stack)
        if not file.read(1):
            raise InputError(f"{name} is empty.")
        yield from _gathered(decoded(file, name, warn))


def _gathered(pieces: Iterable["Piece"]) -> Iterator["Piece"]:
    """A codec's frames last some milliseconds, which is too short to compare channels over."""
    for (rate, *_), alike in groupby(pieces, lambda piece: (piece[0], piece[1].shape[1], piece[1].dtype)):
        held: list[NDArray[Any]] = []
        count = 0
        for _, table in alike:
            if held and count + table.size > _BLOCK_VALUES:
                yield rate, held[0] if len(held) == 1 else np.concatenate(held)
                held, count = [], 0
            held.append(table)
            count += table.size
        yield rate, held[0] if len(held) == 1 else np.concatenate(held)


def _array_pieces(given: object, rate: object) -> Generator["Piece", None, None]:
    if not isinstance(rate, numbers.Real) or isinstance(rate, bool) or not LEAST_RATE <= float(rate) <= _MAX_RATE:
        raise InputError(f"A sampling rate cannot be {rate!r:.60}. Give (samples, rate), with the rate in Hz.")
    try:
        samples = np.asarray(given)
    except ValueError:
        samples = np.asarray(None)
    if samples.ndim not in (1, 2) or not (samples.dtype in (np.int16, np.int32) or samples.dtype.kind == "f"):
        raise InputError(
            "Audio must be a path, a file's bytes, an open file, an array of float, int16 or int32 samples, "
            "or (samples, rate)."
        )
    if not samples.size:
        return
    # Libraries disagree on which axis has the channels, but it is always the shorter one.
    table = samples[:, None] if samples.ndim == 1 else samples.T if len(samples) < samples.shape[1] else samples
    if table.shape[1] > _MOST_CHANNELS:
        raise InputError(
            f"An array of the shape {list(samples.shape)} would have {table.shape[1]} channels. "
            "Give samples rather than features, and several recordings as a list."
        )
    if table.dtype == np.int32 and 0 < max(int(table.max()), -int(table.min())) <= 2**15:
        raise InputError("The audio's samples are 16-bit values in an int32 array, too quiet to hear. Give int16.")
    yield round(float(rate)), table


def _at_full_scale(table: NDArray[Any], name: str) -> Floats:
    if table.dtype.kind != "f":
        half = 2 ** (8 * table.itemsize - 1)
        return table.astype(np.float32) / np.float32(half) - np.float32(table.dtype.kind == "u")
    if not np.isfinite(peak := np.abs(table).max()):
        raise InputError(f"{name} is damaged: some of its samples are infinite or not numbers.")
    if peak > _LOUDEST:
        raise InputError(
            f"{name} has float samples as large as {peak:.6g}, and full scale is 1. "
            "Divide them by their own full scale, such as 32768, or give them as int16 or int32."
        )
    return table.astype(np.float32, copy=False)


def _mono(table: Floats) -> Floats:
    """The mean of the channels, unless they cancel in it, as when one is wired the wrong way round."""
    if table.shape[1] == 1:
        return table[:, 0]
    channels = np.ascontiguousarray(table.T)
    centred = channels - channels.mean(axis=1, keepdims=True)
    powers = np.square(centred).sum(axis=1)
    weights = np.ones(len(channels), np.float32)
    if np.square(centred.sum(axis=0)).sum() < _CANCELLING * powers.sum():
        lead = centred[np.argmax(powers >= powers.max() / 2)]
        # At its full weight, an inverted channel would cancel whatever the channels do share.
        weights[(centred * lead).sum(axis=1) < 0] = -0.5
    mono: Floats = (channels * weights[:, None]).sum(axis=0) / np.abs(weights).sum()
    return mono


def _duration_text(seconds: float) -> str:
    return f"{seconds / 3600:.3g} hours" if seconds >= 7200 else f"{seconds:.0f} s"


def _mono_pieces(
    audio: object, rate: int, max_seconds: float, warn: Callable[[str], None]
) -> Generator[tuple[int, Floats], None, None]:
    """Each lasts a second at most, since resampling may make it many times as long."""
    name, seconds, peak = name_of(audio, "The audio"), 0.0, 0.0
    samples, stated_rate = audio if isinstance(audio, tuple) and len(audio) == 2 else (audio, rate)
    pieces = _file_pieces(audio, name, warn) if _is_file(audio) else _array_pieces(samples, stated_rate)
    with closing(pieces):
        for own_rate, table in pieces:
            if own_rate > _MAX_RATE:
                raise InputError(f"{name} is damaged: it states a rate of {own_rate} Hz.")
            seconds += len(table) / own_rate
            if round(seconds, 6) > max_seconds:
                raise InputError(
                    f"{name} is too long: it lasts {_duration_text(seconds)} or more, and the limit is "
                    f"{_duration_text(max_seconds)}. Cut it into parts."
                )
            for at in range(0, len(table), step := min(own_rate, _BLOCK_VALUES)):
                mono = _mono(_at_full_scale(table[at : at + step], name))
                peak = max(peak, float(np.abs(mono).max()))
                yield own_rate, mono
    if not seconds:
        raise InputError(f"{name} is empty: it holds no samples.")
    if 0 < peak <= _QUIETEST:
        warn(f"{name} is too quiet to hear: its largest sample is {peak:.1g}, and full scale is 1.")


def blocks(audio: Audio, rate: int, max_seconds: float = MAX_SECONDS) -> Generator[Floats, None, None]:
    """The sound's samples in order, with its channels mixed. Memory does not follow its length."""
    with closing(_mono_pieces(audio, rate, max_seconds, log.warning)) as pieces:
        for own_rate, alike in groupby(pieces, lambda piece: piece[0]):
            if own_rate == rate:
                yield from (mono for _, mono in alike)
                continue
            extras.require("media", "soxr")
            import soxr

            resampler = soxr.ResampleStream(own_rate, rate, 1, dtype="float32")
            yield from (resampler.resample_chunk(np.ascontiguousarray(mono)) for _, mono in alike)
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def read(audio: Audio, rate: int, max_seconds: float = MAX_SECONDS) -> Floats:
    """All of `blocks` in one array."""
    return np.concatenate(list(blocks(audio, rate, max_seconds)))


def checked(audio: Any, rate: int, stack: ExitStack) -> Any:
    """Read the sound through, and return it in a form that can be read again. A pipe's copy lasts as `stack` does."""
    is_path = isinstance(audio, str | os.PathLike) and not is_data_url(audio)
    with reading(name_of(audio, "The audio")):
        if hasattr(audio, "read") or (is_path and Path(audio).is_fifo()):
            audio = _seekable(audio, stack)
    for _ in _mono_pieces(audio, rate, MAX_SECONDS, warn=lambda _: None):  # The second reading warns.
        pass
    if hasattr(audio, "read"):
        audio.seek(0)
    return audio
