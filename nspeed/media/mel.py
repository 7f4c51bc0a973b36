"""Mel spectrograms, computed a block of sound at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from nspeed.formats.source import Floats

LEAST_RATE, MOST_RATE = 1000, 192_000
MOST_FRAMES_PER_SECOND = 1000  # Models use 100.
MOST_MELS = 1024

_HZ_PER_MEL = 200 / 3  # Slaney's scale is linear up to its knee, and logarithmic above.
_KNEE_MEL = 15
_LOG_PER_MEL = np.log(6.4) / 27
_FRAMES_AT_ONCE = 256  # Their spectra stay in the L2 cache.


def slaney_filters(count: int, fft_length: int, rate: int, highest_hz: float) -> Floats:
    """[count, bins]: triangles of equal area, evenly spaced in mels from 0 to `highest_hz`, which is above 1 kHz."""
    knee_hz = _KNEE_MEL * _HZ_PER_MEL
    mels = np.linspace(0, _KNEE_MEL + np.log(highest_hz / knee_hz) / _LOG_PER_MEL, count + 2)
    corners = np.where(mels < _KNEE_MEL, mels * _HZ_PER_MEL, knee_hz * np.exp((mels - _KNEE_MEL) * _LOG_PER_MEL))
    bins = np.linspace(0, rate // 2, fft_length // 2 + 1)
    heights = 2 / (corners[2:] - corners[:-2])
    return np.array([np.interp(bins, corners[i : i + 3], [0, heights[i], 0]) for i in range(count)], np.float32)


class MelBank:
    """Applies filters of [mels, bins] to frames of sound.

    It reads only the few bins under each filter. A matrix product would wake BLAS's threads, which then spin on the
    cores that the model needs.
    """

    def __init__(self, filters: NDArray[Any], window: NDArray[Any]) -> None:
        used = filters != 0
        used[~used.any(axis=1), 0] = True  # reduceat cannot sum an empty run.
        rows, self._bins = np.nonzero(used)
        self._weights = filters[used].astype(np.float32)
        self._starts = np.searchsorted(rows, np.arange(len(filters)))
        self._window = window.astype(np.float32)
        self._fft_length = 2 * (filters.shape[1] - 1)

    def powers(self, frames: Floats) -> Floats:
        """[frames, mels], from [frames, samples]. Frames that are shorter than the FFT are padded with zeros."""
        spectra = np.fft.rfft(frames * self._window, self._fft_length)
        squares = spectra.real**2 + spectra.imag**2
        powers: Floats = np.add.reduceat(squares[:, self._bins] * self._weights, self._starts, axis=1)
        return powers


def framed(blocks: Iterable[Floats], length: int, hop: int) -> Iterator[Floats]:
    """Every whole run of `length` samples that starts at a multiple of `hop`, which is no more than `length`."""
    held = np.empty(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        if len(held) >= length:
            frames = sliding_window_view(held, length)[::hop]
            for at in range(0, len(frames), _FRAMES_AT_ONCE):
                yield frames[at : at + _FRAMES_AT_ONCE]
            held = held[len(frames) * hop :]


def reflected(blocks: Iterable[Floats], margin: int) -> Iterator[Floats]:
    """The sound, which is longer than `margin`, with that many samples mirrored at each end."""
    held, begun = np.empty(0, np.float32), False
    for block in blocks:
        held = np.concatenate([held, block])
        if len(held) > margin:
            if not begun:
                yield held[margin:0:-1]
            begun = True
            yield held[: -margin - 1]
            held = held[-margin - 1 :]
    yield held
    yield held[-2::-1]
