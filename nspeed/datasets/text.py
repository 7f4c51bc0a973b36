"""Lines of text in the encodings that editors, shells and spreadsheets save."""

import io
import logging
import re
from collections.abc import Iterable, Iterator
from typing import IO

from nspeed.errors import InputError, OptionError

log = logging.getLogger("nspeed")

# With more candidates, a short file would fit several. UTF-16 and UTF-32 are taken only with a byte-order mark.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_UNDECODED = re.compile("[\ud800-\udfff]")
_LONGEST_PART = 65536  # Characters. Some data sets, such as text8, are a single line.
_WAY_ON = "Save it as UTF-8, or name its encoding with --encoding"


def check_encoding(encoding: str | None) -> None:
    try:
        if encoding is not None:
            "a".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise OptionError(f"There is no encoding {encoding!r:.60}. Name one such as cp1251 or shift_jis.") from None


def detect_encoding(sample: bytes, origin: str) -> str:
    """`sample` is all of the text, or `whole_characters` of its start."""
    from charset_normalizer import from_bytes

    # With no chunk to score, the first encoding that decodes wins. Scores take odd UTF-8 for Windows-1252, and
    # reject short texts with many accents.
    match = from_bytes(sample, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if (match is None or match.encoding == "cp1252") and _is_damaged_utf8(sample):
        return "utf_8"  # Reading then names the line at fault. As Windows-1252, every other accent would be garbled.
    if match is None:
        raise InputError(f"{origin} is not text in Unicode or Windows-1252. {_WAY_ON}.")
    if "\0" in str(match):
        raise InputError(f"{origin} is binary, or UTF-16 with no byte-order mark. {_WAY_ON}, such as utf-16-le.")
    if match.encoding == "cp1252":
        log.warning("%s is not UTF-8, and is read as Windows-1252. --encoding names another encoding.", origin)
    return match.encoding


def _is_damaged_utf8(sample: bytes) -> bool:
    """Text in another encoding seldom has a sequence that is valid in UTF-8."""
    text = sample.decode(errors="surrogateescape")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return beyond_ascii > 2 * len(_UNDECODED.findall(text))


def whole_characters(head: bytes) -> bytes:
    """The first bytes of a stream, less a character that their end may cut in two."""
    if head.endswith(b"\n"):
        return head
    # In each of the encodings, a character starts where two ASCII bytes follow a multiple of four.
    ends = reversed(range(0, len(head) - 1, 4))
    return head[: next((end for end in ends if head[end : end + 2].isascii()), 0)]


def whole_lines(parts: Iterable[str]) -> Iterator[str]:
    """The lines without their ends."""
    held = []
    for part in parts:
        held.append(part)
        if part.endswith("\n"):
            yield "".join(held)[:-1]
            held = []
    if held:
        yield "".join(held)


def line_parts(file: IO[bytes], encoding: str, origin: str) -> Iterator[str]:
    """Each line with a line feed as its end, if it has an end. A very long one comes in several parts."""
    number, at_start = 0, True
    with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        try:
            while part := text.readline(_LONGEST_PART):
                number += at_start
                if _UNDECODED.search(part):
                    raise InputError(f"{origin} is not {encoding} text: see line {number}. {_WAY_ON}.")
                # Files that were joined end to end have a byte-order mark at the start of each.
                yield part.removeprefix("\ufeff") if at_start else part
                at_start = part.endswith("\n")
        except UnicodeError:
            raise InputError(f"{origin} is not {encoding} text, or is cut short. {_WAY_ON}.") from None
