"""Finds markers, such as a call's opening tag, in text that is still growing.

Whatever reads a `Scanner` is a generator, which yields when it needs more text. It decides only what no later text can
change, so the result does not depend on where the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import Any, Protocol, TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]

# In a marker's text, these stand for a tool's name, an argument's key, and the word that gives that argument's type.
NAME, KEY, TYPE = "\x01", "\x02", "\x03"
# Each has the name of its group, and its characters. A number in a marker is a call's id or index, and may be any word.
_HOLES = {NAME: ("name", r"[\w.-]"), KEY: ("key", r'[^<>"\n]'), TYPE: ("type", r"\w")}
_TAG = re.compile(r"<[^<>\s\x01-\x03]+>|\[/?[A-Z][A-Z_ ]*\]")
_ATOM = re.compile(rf"{_TAG.pattern}|\w+|\s+|.", re.DOTALL)
_BLANKS = re.compile(r"\s*")


def atoms(text: str) -> list[str]:
    """Its tags, words, runs of blanks and other characters."""
    return _ATOM.findall(text)


def is_tag(atom: str) -> bool:
    return _TAG.fullmatch(atom) is not None


class Pattern(Protocol):
    def find(self, text: str, start: int) -> int:
        """The first place where it matches or may come to, or else the text's length."""

    def match(self, text: str, start: int) -> Any:
        """A match object, or None."""

    def is_undecided(self, text: str, start: int) -> bool:
        """Whether more text could change what `match` gives."""


class Marker:
    """A `Pattern` for some text, with any blanks between its atoms."""

    def __init__(self, text: str) -> None:
        whole, begun, groups = [], list[str](), set()
        self._is_open_ended = False
        for atom in atoms(text):
            if atom.isspace():
                continue
            self._is_open_ended = atom in _HOLES or atom.isdigit()
            if self._is_open_ended:
                group, characters = _HOLES.get(atom, ("", r"[\w-]"))
                hole = f"{characters}{{1,128}}+"
                whole.append(f"(?P<{group}>{hole})" if group and group not in groups else hole)
                groups.add(group)
                steps = [hole]
            else:
                whole.append(re.escape(atom))
                steps = [re.escape(character) for character in atom]
            begun += [r"\s*+", *steps] if begun else steps
        self._whole = re.compile(r"\s*+".join(whole))
        # The text may end before any step but the first.
        self._begun = re.compile("".join(begun[:1]) + "".join(rf"(?:{step}|\Z)" for step in begun[1:]))

    def find(self, text: str, start: int) -> int:
        found = self._begun.search(text, start)
        return found.start() if found else len(text)

    def match(self, text: str, start: int) -> re.Match[str] | None:
        return self._whole.match(text, start)

    def is_undecided(self, text: str, start: int) -> bool:
        if found := self._whole.match(text, start):
            return self._is_open_ended and found.end() == len(text)
        return start == len(text) or self._begun.match(text, start) is not None


marker = lru_cache(maxsize=1024)(Marker)


class Scanner:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text, self.ended = text, ended
        self.at = 0
        self.is_cut = False  # Whether something other than the model has ended it.

    def wait_for(self, count: int) -> Reading[str]:
        """The next characters, which stay unread. They are fewer only at the end."""
        while self.at + count > len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + count]

    def peek(self) -> Reading[str]:
        """Pass any blanks, and give the character after them, or "" at the end."""
        yield from self.run(_BLANKS)
        return self.text[self.at : self.at + 1]

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read all that a pattern such as [a-z]* matches."""
        while (found := characters.match(self.text, self.at)) and found.end() == len(self.text) and not self.ended:
            yield
        self.at = found.end() if found else self.at
        return found.group() if found else ""

    def take(self, text: str) -> Reading[bool]:
        """Read exactly this text, if it comes next."""
        while not self.ended and len(self.text) - self.at < len(text) and text.startswith(self.text[self.at :]):
            yield
        if found := self.text.startswith(text, self.at):
            self.at += len(text)
        return found

    def here(self, pattern: Pattern) -> Reading[Any]:
        """The pattern's match at this very place, which stays unread."""
        while not self.ended and pattern.is_undecided(self.text, self.at):
            yield
        return pattern.match(self.text, self.at)

    def read(self, text: str) -> Reading[Any]:
        """Read a marker, after any blanks, and give its match. If it does not come next, read nothing."""
        start = self.at
        yield from self.peek()
        found = yield from self.here(marker(text))
        self.at = found.end() if found else start
        return found

    def until(
        self, ends: Sequence[Pattern], give: Callable[[int, int], object], is_enough: Callable[[], bool] = bool
    ) -> Reading[Any]:
        """Read up to the first of the `ends`, and give its match, or None. `give` gets each span on the way."""
        while True:
            stop = min((end.find(self.text, self.at) for end in ends), default=len(self.text))
            self._pass(stop, give)
            if is_enough():
                return None
            if stop == len(self.text):
                if self.ended:
                    return None
                yield
                continue
            for end in ends:
                if found := (yield from self.here(end)):
                    return found
            self._pass(self.at + 1, give)

    def _pass(self, stop: int, give: Callable[[int, int], object]) -> None:
        start, self.at = self.at, stop
        if stop > start:
            give(start, stop)


def at_once(reading: Reading[T]) -> T:
    """The outcome of reading a scanner that has ended."""
    try:
        while True:
            next(reading)
    except StopIteration as end:
        outcome: T = end.value
        return outcome
