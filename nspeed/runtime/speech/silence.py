"""Tells the windows in which nobody speaks. Left to itself, the model makes up a word or two for them."""

from collections.abc import Sequence

import numpy as np

from nspeed.formats.source import Floats

# Levels are in powers of ten. The dither of a silent 16-bit recording stays below this.
_INAUDIBLE = -7.5
# Syllables move the loudness by far more than 6 dB. Hiss and hum do not.
_STEADY = 0.6
_SYLLABLE_FRAMES = 10


def is_inaudible(levels: Floats) -> bool:
    """Such a window is not worth running the model on."""
    return bool(levels.max() < _INAUDIBLE)


def is_invented(logprobs: Sequence[float], levels: Floats, logprob_threshold: float) -> bool:
    """For a window that the model doubts has speech: whether it is unsure of the words too, or the sound is steady."""
    if sum(logprobs) < logprob_threshold * len(logprobs):
        return True
    whole = levels[: len(levels) // _SYLLABLE_FRAMES * _SYLLABLE_FRAMES]
    loudness = whole.reshape(-1, _SYLLABLE_FRAMES * levels.shape[1]).mean(axis=1)
    return len(loudness) < 2 or bool(np.ptp(loudness) < _STEADY)
