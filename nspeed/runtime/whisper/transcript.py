"""What transcription gives back, and its forms as subtitles."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from nspeed.runtime.results import Result

VTT_HEADER = "WEBVTT\n\n"

_BREAKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
# SRT has no escapes. A word joiner, which is invisible, keeps a tag, an override or an arrow from being read as one.
_SRT_MARKUP = re.compile(r"[<{\\]|--(?=>)|&(?=#?\w+;)")
_VTT_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def _clock(milliseconds: int, point: str) -> str:
    seconds, rest = divmod(milliseconds, 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{rest:03}"


@dataclass(frozen=True)
class Segment:
    """Times are in seconds from the start of the recording. `token_ids` has the timestamps' ids too."""

    start: float
    end: float
    text: str
    token_ids: list[int]

    def _times(self, point: str) -> str:
        start = round(self.start * 1000)  # A cue must end after it starts.
        return f"{_clock(start, point)} --> {_clock(max(start + 1, round(self.end * 1000)), point)}"

    def _one_line(self) -> str:
        return _BREAKS.sub(" ", self.text).strip()

    def line(self) -> str:
        return f"[{self._times('.')}] {self._one_line()}\n"

    def srt(self, number: int) -> str:
        text = _SRT_MARKUP.sub("\\g<0>\u2060", self._one_line())
        return f"{number}\n{self._times(',')}\n{text}\n\n"

    def vtt(self) -> str:
        return f"{self._times('.')}\n{self._one_line().translate(_VTT_ESCAPES)}\n\n"


@dataclass(frozen=True, kw_only=True)
class Transcript(Result):
    """A result that is also the sequence of its segments. `prompt_token_ids` is what the decoder began with."""

    segments: list[Segment] = field(default_factory=list)
    language: str | None = None  # Its code. None if it was to be detected, and nobody spoke.
    duration: float = 0.0  # Of the recording, in seconds.

    def __iter__(self) -> Iterator[Segment]:
        return iter(self.segments)

    def __len__(self) -> int:
        return len(self.segments)

    def __getitem__(self, index: int) -> Segment:
        return self.segments[index]

    def srt(self) -> str:
        return "".join(segment.srt(number) for number, segment in enumerate(self.segments, 1))

    def vtt(self) -> str:
        return VTT_HEADER + "".join(segment.vtt() for segment in self.segments)
