"""Each sound becomes log mel energies as Kaldi has them. Strided convolutions subsample those for a conformer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nspeed.errors import InputError
from nspeed.formats.source import Floats
from nspeed.media import audio
from nspeed.media.mel import LEAST_RATE, MOST_FRAMES_PER_SECOND, MOST_MELS, MOST_RATE, MelBank, framed
from nspeed.media.processors import MEDIA, Prepared, RunTower, digest
from nspeed.media.settings import MediaSettings

_OF_FEATURES = ("rate", "hop", "frame", "fft", "mels", "lowest_hz", "highest_hz", "preemphasis")
SETTINGS = (*_OF_FEATURES, "halvings", "window", "max_seconds")
OPTIONS = ()

# The graph's entries, in running order. Each halving has a stage, and the projector is one of two.
STANDARD, STAGE, EMBEDDING, TOWER = "audio_standard", "audio_stage_", "audio_embedding", "audio"
PROJECTOR, BESIDE_IMAGES = "audio_projector", "audio_projector_beside_images"
_FULL_SCALE = 32768
_ROWS_AT_ONCE = 16  # At the first stages, a row takes a megabyte or two.


def _bank(settings: MediaSettings, rate: int, frame: int) -> MelBank:
    fft, low, high = settings.whole("fft", frame, 1 << 14), settings.number("lowest_hz"), settings.number("highest_hz")
    if not 0 <= low <= high - 1:
        raise settings.damaged("highest_hz")
    corners = np.linspace(np.log1p(low / 700), np.log1p(high / 700), settings.whole("mels", most=MOST_MELS) + 2)
    bins = np.log1p(np.arange(fft // 2 + 1) * rate / fft / 700)
    triangles = 1 - np.abs(bins - corners[1:-1, None]) / (corners[1] - corners[0])
    return MelBank(triangles.clip(0), np.hamming(frame))


def energies(sound: Any, settings: MediaSettings) -> Floats:
    """[frames, mels]"""
    rate, frame = settings.whole("rate", LEAST_RATE, MOST_RATE), settings.whole("frame", 2, 1 << 14)
    bank, emphasis, parts = _bank(settings, rate, frame), settings.number("preemphasis"), []
    if not 0 <= emphasis <= 1:
        raise settings.damaged("preemphasis")
    if (seconds := settings.number("max_seconds")) <= 0:
        raise settings.damaged("max_seconds")
    hop = settings.whole("hop", -(-rate // MOST_FRAMES_PER_SECOND), frame)
    for frames in framed(audio.blocks(sound, rate, min(seconds, audio.MAX_SECONDS)), frame, hop):
        emphasized = (frames - emphasis * np.hstack([frames[:, :1], frames[:, :-1]])) * _FULL_SCALE
        parts.append(np.log(np.maximum(bank.powers(emphasized), 1)))
    if not parts:
        raise InputError(f"The sound is too short: this model needs at least {1000 * frame / rate:g} ms.")
    return np.concatenate(parts)


def _subsampled(run: RunTower, frames: Floats, halvings: int, start: int, stop: int) -> Floats:
    """These frames of [time, bands, channels], after that many convolutions of 3 x 3 with a stride of 2."""
    if not halvings:
        return run(STANDARD, frames[start:stop])[:, :, None]
    first, last = 2 * start - 1, min(2 * stop, -(-len(frames) // 2 ** (halvings - 1)))
    below = _subsampled(run, frames, halvings - 1, max(first, 0), last)
    below = np.pad(below, ((int(first < 0), 2 * stop - last), (1, 1), (0, 0)))
    taps = sliding_window_view(below, (3, 3), axis=(0, 1))[::2, ::2].transpose(0, 1, 3, 4, 2)
    found = run(f"{STAGE}{halvings - 1}", taps.reshape(-1, 9 * below.shape[2]))
    return found.reshape(*taps.shape[:2], -1)


def prepare(items: Sequence[Any], settings: MediaSettings, options: Mapping[str, Any]) -> list[Prepared]:
    projector = BESIDE_IMAGES if "image" in options.get(MEDIA, ()) else PROJECTOR
    return [_prepared(energies(item, settings), projector, settings) for item in items]


def _prepared(frames: Floats, projector: str, settings: MediaSettings) -> Prepared:
    halvings, window = settings.whole("halvings", most=4), settings.whole("window", most=4096)
    count = -(-len(frames) // 2**halvings)

    def embedded(run: RunTower, start: int, stop: int) -> Floats:
        firsts = range(start, stop, _ROWS_AT_ONCE)
        parts = [_subsampled(run, frames, halvings, at, min(at + _ROWS_AT_ONCE, stop)) for at in firsts]
        return run(EMBEDDING, np.concatenate(parts).swapaxes(1, 2).reshape(stop - start, -1))

    def of_window(run: RunTower, start: int) -> Floats:
        states = embedded(run, start, min(start + window, count))
        # As in the original, the last of several windows is filled up with zeros, which it attends to.
        filled = np.pad(states, ((0, window - len(states) if start else 0), (0, 0)))
        return run(projector, run(TOWER, filled)[: len(states)])

    def rows(run: RunTower) -> Floats:
        return np.concatenate([of_window(run, start) for start in range(0, count, window)])

    return Prepared([count], projector.encode() + digest(frames), rows)
