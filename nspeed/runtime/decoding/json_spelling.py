"""JSON has several spellings of a character or a number, and llguidance's grammars know only some of them.

A model that is refused its spelling writes another value: `1e-5` would end as `1`. So the grammar is asked about
the plain spelling, which it always knows.
"""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple, Protocol

_HEX = rb"[0-9a-fA-F]"
_HIGH, _LOW = rb"\\u[dD][89abAB]%b{2}" % _HEX, rb"\\u[dD][c-fC-F]%b{2}" % _HEX
_IN_STRING = re.compile(
    # A backslash that begins no escape is text, which the grammar may take or not.
    rb'(?P<text>[^"\\\x7f]+|\\[^"\\/bfnrtu]|\\u(?=[0-9a-fA-F]{0,3}[^0-9a-fA-F]))|(?P<quote>")'
    rb'|(?P<escape>\x7f|\\["\\/bfnrt]|%b%b|\\u(?![dD][89a-fA-F])%b{4})' % (_HIGH, _LOW, _HEX) + rb"|(?P<rest>.+)",
    re.DOTALL,
)
_BETWEEN_STRINGS = re.compile(rb'(?P<quote>")|(?P<word>[\w.+-]+)|(?P<text>[^"\w.+-]+)')
_ESCAPE_START = re.compile(rb"(%b)?(?:\\(?:u(%b{0,3}))?)?" % (_HIGH, _HEX))
_NUMBER = re.compile(rb"-?(?:0|[1-9]\d{0,99})(?:\.\d{1,99})?(?:[eE][+-]?\d{1,3})?")
_NUMBER_START = re.compile(rb"(?P<digits>-?\d{1,100}(?:\.\d{1,99})?)(?:[eE](?P<exponent>[+-]?\d{0,3}))?")

_SURROGATES, _FIRST_LOW, _PAIRED = range(0xD800, 0xE000), 0xDC00, range(0x10000, 0x110000)
# No encoder escapes these. Where only they may come, a model that wants a backslash must not be led to escape them.
_NEVER_ESCAPED = frozenset(b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz _.-")
_LARGEST_EXPONENT = 324  # Of a double.
_LIKELY_EXPONENTS = 40

# With these, every unfinished escape or number can be finished.
FINISHING_BYTES = b"0123456789abcdefABCDEFu\\/+-,]} "


class Grammar(Protocol):
    def length_taken(self, text: bytes) -> int:
        """How many of these bytes may come next."""

    def may_end(self, text: bytes) -> bool:
        """Whether the output may be these bytes more and no other."""


class Spelled(NamedTuple):
    """Some JSON in its plain spelling, but for an escape or a word at its end that may yet go on."""

    plain: bytes
    unfinished: bytes
    in_string: bool

    @property
    def closed(self) -> bytes:
        """All of it, if nothing follows."""
        return self.plain + (self.unfinished if self.in_string else _plain_word(self.unfinished))


def respell(text: bytes, in_string: bool) -> Spelled:
    parts, position = [], 0
    while found := (_IN_STRING if in_string else _BETWEEN_STRINGS).match(text, position):
        kind, part = found.lastgroup, found.group()
        if kind == "rest" or (kind == "word" and found.end() == len(text)):
            break
        if kind == "escape":
            part = _plain_character(json.loads(b'"%b"' % part))
        parts.append(_plain_word(part) if kind == "word" else part)
        in_string, position = in_string != (kind == "quote"), found.end()
    return Spelled(b"".join(parts), text[position:], in_string)


def _plain_character(character: str) -> bytes:
    return rb"\u007f" if character == "\x7f" else json.dumps(character, ensure_ascii=False)[1:-1].encode()


def _plain_word(word: bytes) -> bytes:
    """A number without an exponent, a sign before zero or zeros at the end of its fraction."""
    if not _NUMBER.fullmatch(word) or abs((number := Decimal(word.decode())).adjusted()) > _LARGEST_EXPONENT:
        return word
    digits = f"{number:f}" if number else "0"
    return (digits.rstrip("0").rstrip(".") if "." in digits else digits).encode()


def can_go_on(spelled: Spelled, grammar: Grammar) -> bool:
    """Whether the grammar takes the text, with some way to finish what is unfinished."""
    plain, unfinished = spelled.plain, spelled.unfinished
    if grammar.length_taken(plain) < len(plain):
        return False
    if not unfinished:
        return True
    if spelled.in_string:
        spared = _NEVER_ESCAPED if unfinished in (b"\\", b"\\u") else frozenset()
        return any(_takes_one_of(codes, spared, plain, grammar) for codes in _code_points(unfinished))
    if grammar.length_taken(plain + unfinished) == len(plain + unfinished):
        return True
    return _can_finish_number(plain, unfinished, grammar)


def _code_points(start: bytes) -> Iterator[range]:
    """Those that an escape which starts like this may come to mean."""
    if not (found := _ESCAPE_START.fullmatch(start)):
        return
    high, digits = found.group(1), found.group(2) or b""
    first, last = int(digits.ljust(4, b"0"), 16), int(digits.ljust(4, b"f"), 16)

    def pair(high: int, low: int) -> int:
        return _PAIRED.start + ((high - _SURROGATES.start) << 10) + low - _FIRST_LOW

    if high:
        unit = int(high[2:], 16)
        yield range(pair(unit, max(first, _FIRST_LOW)), pair(unit, min(last + 1, _SURROGATES.stop)))
        return
    yield range(first, min(last + 1, _SURROGATES.start))
    yield range(max(first, _SURROGATES.stop), last + 1)
    yield range(pair(max(first, _SURROGATES.start), _FIRST_LOW), pair(min(last + 1, _FIRST_LOW), _FIRST_LOW))


def _takes_one_of(codes: range, spared: frozenset[int], before: bytes, grammar: Grammar) -> bool:
    code = codes.start
    while code < codes.stop:
        data = _plain_character(chr(code))
        refused = len(data) if code in spared else len(before + data) - grammar.length_taken(before + data)
        if not refused:
            return True
        # Each further byte of UTF-8 holds 6 bits, and a refused byte rules out all that start with it.
        code = (code | (1 << 6 * (refused - 1)) - 1 if code > 0x7F else code) + 1
    return False


def _can_finish_number(before: bytes, start: bytes, grammar: Grammar) -> bool:
    """The digits must start a valid number themselves. Otherwise a 7 where 5 is the most would be made into 7e-1."""
    if not (found := _NUMBER_START.fullmatch(start)):
        return False
    digits, exponent = found["digits"], found["exponent"]
    begun = before + (digits.rstrip(b"0") if b"." in digits else digits)
    if grammar.length_taken(begun) < len(begun):
        return False
    endings = [b""]
    if exponent is not None:
        signs = (b"",) if exponent else (b"", b"-")
        endings += [b"%b%d" % (sign, power) for power in range(_LIKELY_EXPONENTS) for sign in signs]
    numbers = (before + _plain_word(start + ending) for ending in endings if _NUMBER.fullmatch(start + ending))
    return any(
        grammar.may_end(text) or any(grammar.length_taken(text + after) > len(text) for after in (b",", b"]", b"}"))
        for text in numbers
    )
