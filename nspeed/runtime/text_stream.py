"""Generated ids as pieces of text that end before the first stop string."""

import copy
from collections.abc import Iterable, Sequence
from typing import Self

from nspeed.errors import OptionError
from nspeed.runtime.detokenizer import Detokenizer
from nspeed.runtime.tokenizer import Tokenizer


class TextStream:
    """The pieces from `push`, then `flush`, join to the text that the ids add to the prompt, less special tokens."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Iterable[int], stop: Sequence[str] = ()) -> None:
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        for text in self._stops:
            if not isinstance(text, str) or not text:
                raise OptionError(f"A stop string must be text of one character or more, not {text!r}.")
        self._detokenizer = Detokenizer(tokenizer.vocabulary, prompt_ids)
        self._held = ""  # The start of what may become a stop string.
        self.stopped = False

    def fork(self) -> Self:
        """A stream in the same state, which then goes its own way."""
        child = copy.copy(self)
        child._detokenizer = self._detokenizer.fork()
        return child

    def push(self, token_id: int) -> str:
        """The text that is now certain, which may be none."""
        if self.stopped:
            return ""
        text = self._held + self._detokenizer.push(token_id)
        if not self._stops:
            return text
        # Look into unsettled text too, so that generation ends with the token that completes a stop string.
        before_stop = self._cut(text + self._detokenizer.peek())
        if self.stopped:
            return before_stop
        certain = min(_partial_match(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """The text that was held back. Call it once generation has ended."""
        if self.stopped:
            return ""
        text, self._held = self._held + self._detokenizer.flush(), ""
        return self._cut(text)

    def _cut(self, text: str) -> str:
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        self.stopped = bool(starts)
        return text[: min(starts, default=len(text))]


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts, or the end of `text`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
