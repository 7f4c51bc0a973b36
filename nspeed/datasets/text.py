"""Lines of text in the encodings that editors and shells save."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from typing import IO

from nspeed.errors import InputError

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\ud800-\udfff]")
_BINARY = re.compile("[\0-\x06]")
_LONGEST_PART = 65536  # Characters. Some data sets, such as text8, are a single line.


def text_lines(file: IO[bytes], head: bytes, origin: str) -> Iterator[str]:
    """The lines without their ends, whichever system wrote those. `head` is a copy of the file's first bytes."""
    return whole_lines(line_parts(file, head, origin))


def whole_lines(parts: Iterable[str]) -> Iterator[str]:
    held = []
    for part in parts:
        held.append(part)
        if part.endswith("\n"):
            yield "".join(held)[:-1]
            held = []
    if held:
        yield "".join(held)


def line_parts(file: IO[bytes], head: bytes, origin: str) -> Iterator[str]:
    """Each line with a line feed as its end, if it has an end. A very long one comes in several parts."""
    number, at_start = 0, True
    with io.TextIOWrapper(file, _encoding(head), errors="surrogateescape") as text:
        try:
            while part := text.readline(_LONGEST_PART):
                number += at_start
                if _BINARY.search(part):
                    raise InputError(f"{origin} is binary, not text: see line {number}. Use a text file in UTF-8.")
                if _UNDECODED.search(part):
                    raise InputError(f"{origin} is not UTF-8 or UTF-16 text: see line {number}. Save it as UTF-8.")
                # Files that were joined end to end keep their marks.
                yield part.removeprefix("\ufeff") if at_start else part
                at_start = part.endswith("\n")
        except UnicodeError:
            raise InputError(f"{origin} is binary, or damaged UTF-16. Use a text file in UTF-8.") from None


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero byte that is half of each ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
