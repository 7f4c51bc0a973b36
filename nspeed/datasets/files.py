"""Tells a file's kind, and gives its text piece by piece."""

import gzip
import io
import itertools
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, cast

from nspeed.datasets.rows import is_json_object, json_rows, parquet_rows
from nspeed.datasets.text import detect_encoding, line_parts, whole_characters, whole_lines
from nspeed.errors import InputError, OptionError

# As in the transformers guide to perplexity, which most published figures follow.
ROW_SEPARATOR = "\n\n"

_HEAD_BYTES = 4096
_SAMPLE_BYTES = 2**18  # The encoding is that of this much, since a data set may be too large to read whole.
_HEAD_LINES = 5
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_KINDS = "plain text, JSON Lines or Parquet"


class _Content(NamedTuple):
    items: Iterator[str]
    has_rows: bool  # Otherwise the items are the `line_parts` of plain text.


def file_text(path: Path, field: str | None, encoding: str | None, origin: str) -> Iterator[str]:
    """Pieces that join to the text, which has no final line end. `origin` is what messages call the file."""
    with _opened(path, field, encoding, origin) as (items, has_rows):
        separator = ""
        for item in items:
            yield separator + (item if has_rows else item.removesuffix("\n"))
            separator = ROW_SEPARATOR if has_rows else "\n" * item.endswith("\n")


def file_rows(path: Path, encoding: str | None = None) -> Generator[str, None, None]:
    """The text of each row, or each line of plain text."""
    with _opened(path, None, encoding, str(path)) as (items, has_rows):
        yield from items if has_rows else whole_lines(items)


@contextmanager
def _opened(path: Path, field: str | None, encoding: str | None, origin: str) -> Iterator[_Content]:
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            head = file.peek(_HEAD_BYTES)
            if head.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
                if encoding is not None:
                    raise OptionError(f"{origin} is Parquet, whose text is always UTF-8. Leave --encoding out.")
                yield _Content(parquet_rows(file, field, origin), True)
                return
            unpacked = stack.enter_context(gzip.GzipFile(fileobj=file)) if head.startswith(b"\x1f\x8b") else file
            # Over a buffered file, a peek waits for the whole sample, even from a pipe.
            buffered = io.BufferedReader(cast(io.RawIOBase, unpacked), _SAMPLE_BYTES)
            sample = buffered.peek()
            sample = whole_characters(sample) if len(sample) == _SAMPLE_BYTES else sample
            parts = line_parts(buffered, encoding or detect_encoding(sample, origin), origin)
            yield _text_or_json(parts, {suffix.lower() for suffix in path.suffixes[-2:]}, field, origin)
    except FileNotFoundError:
        raise InputError(f"{origin} does not exist. Name a file of {_KINDS}, or a hub data set.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{origin} is a gzip file that is damaged or cut short. Copy it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {origin}: {error.strerror or error}. Name a file of {_KINDS}.") from None


def _text_or_json(parts: Iterator[str], suffixes: set[str], field: str | None, origin: str) -> _Content:
    if suffixes & {".csv", ".tsv"}:
        raise InputError(f"{origin} is a table, whose other columns would count as text. Save its text as {_KINDS}.")
    parts, ahead = itertools.tee(parts)
    if suffixes & _JSON_SUFFIXES or _starts_with_objects(ahead):
        return _Content(json_rows(whole_lines(parts), field, origin), True)
    if field is not None:
        raise OptionError(f"{origin} is plain text, which has no field {field!r}. Leave --text_field out.")
    return _Content(parts, False)


def _starts_with_objects(parts: Iterator[str]) -> bool:
    first = list(itertools.islice(parts, _HEAD_LINES))
    if not "".join(first).lstrip().startswith("{"):  # Then a long line need not be read to its end.
        return False
    lines = itertools.islice(whole_lines(itertools.chain(first, parts)), _HEAD_LINES)
    return all(is_json_object(line) for line in lines if line.strip())
