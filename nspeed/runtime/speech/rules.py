"""Which tokens may come next in a window, and how its timestamps cut it into segments."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nspeed.formats.source import Floats
from nspeed.runtime.speech.settings import FRAMES_PER_ROW, SpeechSettings


class TokenRules:
    """A logits processor for a window whose prompt has `prompt_length` tokens."""

    def __init__(self, settings: SpeechSettings, prompt_length: int, timestamps: bool) -> None:
        self._settings, self._prompt_length, self._timestamps = settings, prompt_length, timestamps
        self._suppressed = np.array(settings.suppressed + [settings.no_timestamps] * timestamps, np.intp)

    def __call__(self, ids: list[int], scores: Floats) -> None:
        tokens = ids[self._prompt_length :]
        scores[self._suppressed] = -np.inf
        if not tokens:
            scores[self._settings.suppressed_first] = -np.inf
        if self._timestamps:
            self._keep_time(tokens, scores)

    def _keep_time(self, tokens: list[int], scores: Floats) -> None:
        """A segment is a timestamp, text and a later timestamp. The next one starts no earlier."""
        zero = self._settings.no_timestamps + 1
        words, times = scores[:zero], scores[zero:]
        stamps = [token - zero for token in tokens if token >= zero]
        if not stamps:
            words[:] = times[self._settings.latest_first_timestamp + 1 :] = -np.inf
        elif tokens[-1] < zero:
            times[: stamps[-1] + 1] = -np.inf
        elif len(tokens) > 1 and tokens[-2] < zero:
            words[: self._settings.end] = times[: stamps[-1]] = -np.inf
        else:
            times[:] = -np.inf
        # Neighbouring timestamps share their probability, so they compete with the best word together.
        if (best := times.max(initial=-np.inf)) > -np.inf and best + np.log(np.exp(times - best).sum()) > words.max():
            words[:] = -np.inf


class Cut(NamedTuple):
    """A run of a window's tokens, and the frames in which it is spoken."""

    tokens: slice
    first_frame: int
    end_frame: int


def cut_window(tokens: Sequence[int], zero: int, frames: int) -> tuple[list[Cut], int]:
    """The finished segments, and the frame at which the next window starts. `zero` is the first timestamp's id.

    Words after the last pair of timestamps were cut off by the window's end, so the next window hears them again.
    """

    def frame(index: int) -> int:
        return max(0, tokens[index] - zero) * FRAMES_PER_ROW

    borders = [index for index in range(1, len(tokens)) if min(tokens[index - 1 : index + 1]) >= zero]
    if not borders:
        end = max(map(frame, range(len(tokens))), default=0)
        return [Cut(slice(0, len(tokens)), 0, end or frames)], frames
    is_closed = tokens[-2] < zero <= tokens[-1]
    stops = borders + [len(tokens)] * is_closed
    cuts = [Cut(slice(start, stop), frame(start), frame(stop - 1)) for start, stop in pairwise([0, *stops])]
    if is_closed:
        return cuts, frames
    last = cuts.pop()
    return [*cuts, last._replace(tokens=slice(last.tokens.start, last.tokens.stop + 1))], last.end_frame or frames
