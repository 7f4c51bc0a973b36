"""Incremental detokenization and stop strings: gives out, id by id, only text that no later id can change."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Self

from nspeed.errors import OptionError
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"

# A token's text depends on what precedes it only through its leading space and a character's first three bytes.
_CONTEXT_TOKENS = 8

# Peeking decodes a whole run of byte tokens, so without a bound a long run would take quadratic time.
_LONGEST_PEEK = 256


class Detokenizer:
    """A new id's text is what it adds to the text of the few ids before it. That works for every kind of decoder."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Iterable[int], *, verbatim: bool = False, skips: bool = True
    ) -> None:
        """With `verbatim`, spaces stay as they are even if the tokenizer would clean them up."""
        self._verbatim, self._skips = verbatim, skips
        self._tokenizer = tokenizer
        prompt = tokenizer.with_text(prompt_ids, skip_special_tokens=skips)
        run_start = len(prompt)
        while run_start and tokenizer.is_byte(prompt[run_start - 1]):
            run_start -= 1
        self._context = prompt[max(0, run_start - _CONTEXT_TOKENS) :]
        # Byte tokens wait for the end of their run, because one bad byte turns the whole run into U+FFFD.
        self._waiting: list[int] = []
        self._unfinished = False  # The context's text ends in a U+FFFD that may yet become a character.
        self._unclean = ""  # Text whose spaces may yet be cleaned up.

    def fork(self) -> Self:
        child = copy.copy(self)
        child._context, child._waiting = list(self._context), list(self._waiting)
        return child

    def push(self, token_id: int) -> str:
        ids = self._tokenizer.with_text([token_id], skip_special_tokens=self._skips)
        self._waiting += ids
        if not ids or self._tokenizer.is_byte(ids[0]):
            return ""
        added = self._added_text()
        self._context = (self._context + self._waiting)[-_CONTEXT_TOKENS:]
        self._waiting = []
        self._unfinished = added.endswith(_REPLACEMENT)
        text = self._unclean + added.removesuffix(_REPLACEMENT)
        if self._verbatim:
            return text
        settled = self._tokenizer.settled_length(text)
        self._unclean = text[settled:]
        return self._tokenizer.clean_up(text[:settled])

    def peek(self) -> str:
        """What `flush` would give now, or nothing inside a very long run of byte tokens."""
        return self._rest() if len(self._waiting) <= _LONGEST_PEEK else ""

    def flush(self) -> str:
        """The text that was held back, now that no id follows."""
        rest = self._rest()
        self._context += self._waiting
        self._waiting, self._unfinished, self._unclean = [], False, ""
        return rest

    def _rest(self) -> str:
        added = self._added_text() if self._waiting or self._unfinished else ""
        return added if self._verbatim else self._tokenizer.clean_up(self._unclean + added)

    def _added_text(self) -> str:
        before = self._tokenizer.raw_text(self._context)
        after = self._tokenizer.raw_text(self._context + self._waiting)
        given = before[:-1] if self._unfinished else before
        if after.startswith(given):
            return after[len(given) :]
        # The prompt ended inside a character, whose text has now changed.
        changed = (index for index, (old, new) in enumerate(zip(given, after, strict=False)) if old != new)
        return after[next(changed, len(after)) :]


class TextStream:
    """The pieces from `push`, then `flush`, join to the text that the ids add to the prompt, up to a stop string."""

    reasoning_tokens, has_broken_call = 0, False  # Only a chat's reply has such.

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Iterable[int],
        stop: Sequence[str] = (),
        *,
        verbatim: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        self.stops = StopStrings(stop)
        self._detokenizer = Detokenizer(tokenizer, prompt_ids, verbatim=verbatim, skips=skip_special_tokens)
        self._tokenizer, self._skips = tokenizer, skip_special_tokens

    @property
    def stopped(self) -> bool:
        return self.stops.stopped

    @property
    def is_cut(self) -> bool:
        return self.stops.is_cut

    def fork(self) -> Self:
        """A stream in the same state, which then goes its own way."""
        child = copy.copy(self)
        child._detokenizer, child.stops = self._detokenizer.fork(), copy.copy(self.stops)
        return child

    def push(self, token_id: int) -> str:
        """The text that is now certain, which may be none."""
        if self.stopped:
            return ""
        text = self._detokenizer.push(token_id)
        if not self.stops.strings:
            return text
        special = self._tokenizer.special_text(token_id) if self._skips else ""
        return self.stops.push(text, self._detokenizer.peek(), special)

    def end_with(self, token_id: int) -> str:
        """Like `push` for an EOS, which adds no text. A stop string may end in a special one."""
        special = self._tokenizer.special_text(token_id)
        return self.stops.push("", self._detokenizer.peek(), special) if special else ""

    def flush(self) -> str:
        """The text that was held back. Call it once generation has ended."""
        return self.stops.flush(self._detokenizer.flush())


class StopStrings:
    """Holds back text that may begin one. They match the text with or without its special tokens spelled out."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.strings = (strings,) if isinstance(strings, str) else tuple(strings)
        for text in self.strings:
            if not isinstance(text, str) or not text:
                raise OptionError(f"A stop string must be text of one character or more, not {text!r}.")
        self._held = ""  # The start of what may become a stop string.
        self._specials: tuple[tuple[int, str], ...] = ()  # The place of each in the held text, and its spelling.
        self.found: str | None = None
        self.is_cut = False  # Whether the stop took text away, and not just special tokens.

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, text: str, unsettled: str = "", special: str = "") -> str:
        """The text that is now certain. `unsettled` text may follow, and then a `special` token's spelling."""
        if self.stopped or not self.strings:
            return "" if self.stopped else text
        text = self._held + text
        # Look into unsettled text too, so that generation ends with the token that completes a stop string.
        so_far = text + unsettled
        if special:
            self._specials += ((len(so_far), special),)
        before_stop = self._cut(so_far)
        if self.stopped:
            return before_stop
        spelled = self._spelled(text)
        begun = min(_partial_match(spelled, stop) for stop in self.strings)
        certain = min(self._place(begun), *(_partial_match(text, stop) for stop in self.strings))
        # Special tokens before the held text stay only if they may begin a stop string. Otherwise they would pile up.
        ends = itertools.accumulate(len(spelling) for _, spelling in self._specials)
        self._specials = tuple(
            (place - certain, spelling)
            for (place, spelling), end in zip(self._specials, ends, strict=True)
            if place > certain or place + end > begun
        )
        self._held = text[certain:]
        return text[:certain]

    def flush(self, text: str = "") -> str:
        """The text that was held back, with this last piece."""
        if self.stopped:
            return ""
        text, self._held = self._cut(self._held + text), ""
        self._specials = ()
        return text

    def _cut(self, text: str) -> str:
        starts = [(start, stop) for stop in self.strings if (start := text.find(stop)) >= 0]
        if self._specials:
            spelled = self._spelled(text)
            starts += [(self._place(start), stop) for stop in self.strings if (start := spelled.find(stop)) >= 0]
        end, self.found = min(starts, default=(len(text), None))
        self.is_cut = end < len(text)
        return text[:end]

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
