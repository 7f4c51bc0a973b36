"""Gathers the windows' tokens into text, segments and a transcript."""

import sys
from collections.abc import Callable, Container, Sequence

from nspeed.runtime.decoding.continuation import Continuation
from nspeed.runtime.results import FinishReason, Timings
from nspeed.runtime.speech.rules import Cut
from nspeed.runtime.speech.settings import SpeechSettings
from nspeed.runtime.text_stream import TextStream
from nspeed.runtime.tokenizer import Tokenizer
from nspeed.runtime.transcript import Segment, Transcript


class _Words(TextStream):
    """Hands the text of every token but the `unwritten` ones to `write`."""

    def __init__(self, tokenizer: Tokenizer, unwritten: Container[int], write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, [])
        self._unwritten, self._write = unwritten, write

    def push(self, token_id: int) -> str:
        self._write("" if token_id in self._unwritten else super().push(token_id))
        return ""

    def flush(self) -> str:
        self._write(super().flush())
        return ""


class Writer:
    """`pieces` grows as text becomes final, and joins to the transcript's text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: SpeechSettings,
        timestamps: range,
        duration: float,
        each_segment: Callable[[Segment], None] | None,
    ) -> None:
        self._tokenizer, self._settings, self._timestamps = tokenizer, settings, timestamps
        self._duration, self._each_segment = duration, each_segment
        self.pieces: list[str] = []
        self._segments: list[Segment] = []
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._windows = 0
        self._last: Continuation | None = None
        self._reason: FinishReason = "eos"
        self._is_written = False  # Whether the window under way writes its own pieces.

    def new_words(self, is_final: bool) -> TextStream:
        """The text stream of the next window. If its tokens are final, their text is written as they come."""
        self._is_written = is_final
        return _Words(self._tokenizer, self._timestamps if is_final else range(sys.maxsize), self._write)

    def _write(self, text: str) -> None:
        if piece := text if self.pieces else text.lstrip():
            self.pieces.append(piece)

    def _seconds(self, frame: int) -> float:
        return round(min(frame * self._settings.hop_length / self._settings.sampling_rate, self._duration), 3)

    def add(self, found: Continuation, cuts: Sequence[Cut], first_frame: int) -> None:
        self._last, self._windows = found, self._windows + 1
        if found.finish_reason in ("length", "context"):
            self._reason = found.finish_reason
        for cut in cuts:
            ids = found.tokens[cut.tokens]
            self._tokens += ids
            self._logprobs += found.logprobs[cut.tokens]
            words = [token for token in ids if token not in self._timestamps]
            if not (text := self._tokenizer.decode(words, skip_special_tokens=True)).strip():
                continue
            if not self._is_written:
                self._write(text)
            start, end = (self._seconds(first_frame + frame) for frame in (cut.first_frame, cut.end_frame))
            self._segments.append(Segment(start, end, text.strip(), ids))
            if self._each_segment:
                self._each_segment(self._segments[-1])

    def transcript(self, prompt: list[int], language: str | None, timings: Timings, logprobs: bool) -> Transcript:
        last = self._last
        ending: tuple[list[int], list[float]] = [], []
        if last and last.finish_reason == "eos":
            ending = last.tokens[-1:], last.logprobs[-1:]
        return Transcript(
            "".join(self.pieces),
            self._tokens + ending[0],
            prompt,
            self._reason,
            timings,
            last.score if last and self._windows == 1 else None,
            self._logprobs + ending[1] if logprobs else None,
            segments=self._segments,
            language=language,
            duration=self._duration,
        )
