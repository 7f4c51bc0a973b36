"""Prompts from flags, files and pipes, in the encodings that editors and shells save."""

import codecs
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from nspeed.errors import InputError

TEXT_SUFFIXES = ("", ".txt", ".md")

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def gather_prompts(typed: Sequence[str], file: str | None) -> list[str]:
    if typed and file is not None:
        raise click.UsageError("Give the prompt with -p or with -f, not both.")
    if typed:
        return list(typed)
    if file is not None:
        return [read_prompt(Path(file))]
    if sys.stdin is not None and not sys.stdin.isatty():
        piped = decode_text(sys.stdin.buffer.read(), "The piped prompt")
        if piped.strip():
            return [piped]
    raise click.UsageError('Give a prompt: -p "some text", -f prompt.txt, or through a pipe.')


def read_prompt(path: Path) -> str:
    if path.suffix.lower() not in TEXT_SUFFIXES:
        raise InputError(f"-f cannot read {path.suffix} files such as {path}. Save the prompt as text in a .txt file.")
    try:
        text = decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"Cannot read the prompt file {path}: {error.strerror}.") from None
    if not text.strip():
        raise InputError(f"{path} is empty. Write the prompt in it.")
    return text


def decode_text(data: bytes, origin: str) -> str:
    """Text with Unix line ends, and without the last one, which editors and `echo` add unasked."""
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InputError(f"{origin} is not UTF-8 or UTF-16 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero byte that is half of each ASCII character.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) // 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"
