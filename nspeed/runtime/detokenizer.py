"""Turns ids into text one at a time, giving out only text that no later id can change."""

import copy
from collections.abc import Iterable
from typing import Self

from nspeed.runtime.vocabulary import Vocabulary

_REPLACEMENT = "\ufffd"

# A token's text depends on what precedes it only through its leading space and a character's first three bytes.
_CONTEXT_TOKENS = 8

# Peeking decodes a whole run of byte tokens, so without a bound a long run would take quadratic time.
_LONGEST_PEEK = 256


class Detokenizer:
    """A new id's text is what it adds to the text of the few ids before it. That works for every kind of decoder."""

    def __init__(self, vocabulary: Vocabulary, prompt_ids: Iterable[int], *, verbatim: bool = False) -> None:
        """With `verbatim`, spaces stay as they are even if the tokenizer would clean them up."""
        self._verbatim = verbatim
        self._vocabulary = vocabulary
        prompt = vocabulary.with_text(prompt_ids, skip_special_tokens=True)
        run_start = len(prompt)
        while run_start and vocabulary.is_byte(prompt[run_start - 1]):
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
        ids = self._vocabulary.with_text([token_id], skip_special_tokens=True)
        self._waiting += ids
        if not ids or self._vocabulary.is_byte(ids[0]):
            return ""
        added = self._added_text()
        self._context = (self._context + self._waiting)[-_CONTEXT_TOKENS:]
        self._waiting = []
        self._unfinished = added.endswith(_REPLACEMENT)
        text = self._unclean + added.removesuffix(_REPLACEMENT)
        if self._verbatim:
            return text
        settled = self._vocabulary.settled_length(text)
        self._unclean = text[settled:]
        return self._vocabulary.clean_up(text[:settled])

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
        return added if self._verbatim else self._vocabulary.clean_up(self._unclean + added)

    def _added_text(self) -> str:
        before = self._vocabulary.raw_text(self._context)
        after = self._vocabulary.raw_text(self._context + self._waiting)
        given = before[:-1] if self._unfinished else before
        if after.startswith(given):
            return after[len(given) :]
        # The prompt ended inside a character, whose text has now changed.
        changed = (index for index, (old, new) in enumerate(zip(given, after, strict=False)) if old != new)
        return after[next(changed, len(after)) :]
