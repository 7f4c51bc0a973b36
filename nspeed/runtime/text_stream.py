"""Generated ids as pieces of text that end before the first stop string."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Self

from nspeed.errors import OptionError
from nspeed.runtime.detokenizer import Detokenizer
from nspeed.runtime.tokenizer import Tokenizer


class TextStream:
    """The pieces from `push`, then `flush`, join to the text that the ids add to the prompt, less special tokens.

    A stop string matches that text, and also the text with the special tokens spelled out in their places.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Iterable[int], stop: Sequence[str] = (), *, verbatim: bool = False
    ) -> None:
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        for text in self._stops:
            if not isinstance(text, str) or not text:
                raise OptionError(f"A stop string must be text of one character or more, not {text!r}.")
        self._detokenizer = Detokenizer(tokenizer.vocabulary, prompt_ids, verbatim=verbatim)
        self._vocabulary = tokenizer.vocabulary
        self._held = ""  # The start of what may become a stop string.
        self._specials: tuple[tuple[int, str], ...] = ()  # The place of each in the held text, and its spelling.
        self.stopped = False
        self.is_cut = False  # Whether the stop took text away, and not just special tokens.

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
        so_far = text + self._detokenizer.peek()
        if spelling := self._spelling(token_id):
            self._specials += ((len(so_far), spelling),)
        before_stop = self._cut(so_far)
        if self.stopped:
            return before_stop
        spelled = self._spelled(text)
        begun = min(_partial_match(spelled, stop) for stop in self._stops)
        certain = min(self._place(begun), *(_partial_match(text, stop) for stop in self._stops))
        # Those at the edge stay only if a stop string may begin with them, or a run of them would be held for ever.
        ends = itertools.accumulate(len(spelling) for _, spelling in self._specials)
        self._specials = tuple(
            (place - certain, spelling)
            for (place, spelling), end in zip(self._specials, ends, strict=True)
            if place > certain or place + end > begun
        )
        self._held = text[certain:]
        return text[:certain]

    def end_with(self, token_id: int) -> str:
        """Like `push` for an EOS, which adds no text. A stop string may end in a special one."""
        return self.push(token_id) if self._spelling(token_id) else ""

    def flush(self) -> str:
        """The text that was held back. Call it once generation has ended."""
        if self.stopped:
            return ""
        text, self._held = self._held + self._detokenizer.flush(), ""
        return self._cut(text)

    def _cut(self, text: str) -> str:
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if self._specials:
            spelled = self._spelled(text)
            starts += [self._place(start) for stop in self._stops if (start := spelled.find(stop)) >= 0]
        end = min(starts, default=len(text))
        self.stopped, self.is_cut = bool(starts), end < len(text)
        return text[:end]

    def _spelling(self, token_id: int) -> str:
        added = self._vocabulary.added_tokens.get(token_id)
        return added.content if added and added.special else ""

    def _spelled(self, text: str) -> str:
        """`text` with the special tokens that stand in it or at its end."""
        parts, done = [], 0
        for place, spelling in self._specials:
            if place <= len(text):
                parts += [text[done:place], spelling]
                done = max(done, place)
        return "".join([*parts, text[done:]])

    def _place(self, index: int) -> int:
        """How much text comes before an index into the spelled text."""
        for place, spelling in self._specials:
            if index <= place:
                break
            index = max(place, index - len(spelling))
        return index


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts, or the end of `text`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
