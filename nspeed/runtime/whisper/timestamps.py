"""Which tokens are timestamps, where they may come in a window, and how they cut it into segments."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nspeed.formats.source import Floats
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.runtime.whisper.settings import FRAMES_PER_ROW, SpeechSettings

_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")


def timestamp_ids(settings: SpeechSettings, tokenizer: Tokenizer, vocab_size: int) -> range:
    """The ids of the timestamp tokens. They end at the first word that a fine-tune added.

    An older tokenizer does not list the timestamps, so added words take their ids.
    """
    zero, added = settings.no_timestamps + 1, tokenizer.added_tokens.items()
    words = (token_id for token_id, token in added if token_id >= zero and not _TIMESTAMP.fullmatch(token.content))
    return range(zero, min([vocab_size, *words]))


class TimestampRules:
    """A logits processor for a window whose prompt has `prompt_length` tokens.

    A segment is a timestamp, text and a later timestamp. The next one starts no earlier.
    """

    def __init__(self, settings: SpeechSettings, timestamps: range, prompt_length: int) -> None:
        self._settings, self._timestamps, self._prompt_length = settings, timestamps, prompt_length

    def __call__(self, ids: list[int], scores: Floats) -> None:
        tokens, timestamps = ids[self._prompt_length :], self._timestamps
        words, times, added = np.split(scores, [timestamps.start, timestamps.stop])
        words[self._settings.no_timestamps] = -np.inf
        stamps = [token - timestamps.start for token in tokens if token in timestamps]
        if not stamps:
            words[:] = added[:] = times[self._settings.latest_first_timestamp + 1 :] = -np.inf
        elif tokens[-1] not in timestamps:
            times[: stamps[-1] + 1] = -np.inf
        elif len(tokens) > 1 and tokens[-2] not in timestamps:
            words[: self._settings.end] = added[:] = times[: stamps[-1]] = -np.inf
        else:
            times[:] = -np.inf
        # Neighbouring timestamps share their probability, so they compete with the best word together.
        best_word = added.max(initial=words.max())
        if (best := times.max()) > -np.inf and best + np.log(np.exp(times - best).sum()) > best_word:
            words[:] = added[:] = -np.inf


class Cut(NamedTuple):
    """A run of a window's tokens, and the frames in which it is spoken."""

    tokens: slice
    first_frame: int
    end_frame: int


def cut_window(tokens: Sequence[int], timestamps: range, frames: int) -> tuple[list[Cut], int]:
    """The finished segments, and the frame at which the next window starts.

    Words after the last pair of timestamps were cut off by the window's end, so the next window hears them again.
    """
    is_time = [token in timestamps for token in tokens]

    def frame(index: int) -> int:
        return (tokens[index] - timestamps.start) * FRAMES_PER_ROW if is_time[index] else 0

    borders = [index for index in range(1, len(tokens)) if is_time[index - 1] and is_time[index]]
    if not borders:
        end = max(map(frame, range(len(tokens))), default=0)
        return [Cut(slice(0, len(tokens)), 0, end or frames)], frames
    is_closed = is_time[-1] and not is_time[-2]
    stops = borders + [len(tokens)] * is_closed
    cuts = [Cut(slice(start, stop), frame(start), frame(stop - 1)) for start, stop in pairwise([0, *stops])]
    if is_closed:
        return cuts, frames
    last = cuts.pop()
    return [*cuts, last._replace(tokens=slice(last.tokens.start, last.tokens.stop + 1))], last.end_frame or frames
