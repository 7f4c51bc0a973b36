"""Tells a file's kind, and gives its text piece by piece."""

import gzip
import itertools
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, cast

from nspeed.datasets.rows import is_json_object, json_rows, parquet_rows
from nspeed.datasets.text import text_lines
from nspeed.errors import InputError, OptionError

# As in the transformers guide to perplexity, which most published figures follow.
ROW_SEPARATOR = "\n\n"

_HEAD_BYTES = 4096
_HEAD_LINES = 5
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_KINDS = "plain text, JSON Lines or Parquet"


def file_text(path: Path, field: str | None, origin: str) -> Iterator[str]:
    """Pieces that join to the text. `origin` is what messages call the file."""
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            head = file.peek(_HEAD_BYTES)
            if head.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
                yield from _joined(parquet_rows(file, field, origin), ROW_SEPARATOR)
                return
            if head.startswith(b"\x1f\x8b"):
                unpacked = stack.enter_context(gzip.GzipFile(fileobj=file))
                lines = text_lines(cast(IO[bytes], unpacked), unpacked.peek(_HEAD_BYTES), origin)
            else:
                lines = text_lines(file, head, origin)
            yield from _text_or_json(lines, {suffix.lower() for suffix in path.suffixes[-2:]}, field, origin)
    except FileNotFoundError:
        raise InputError(f"{origin} does not exist. Name a file of {_KINDS}, or a hub data set.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{origin} is a gzip file that is damaged or cut short. Copy it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {origin}: {error.strerror or error}. Name a file of {_KINDS}.") from None


def _text_or_json(lines: Iterator[str], suffixes: set[str], field: str | None, origin: str) -> Iterator[str]:
    if suffixes & {".csv", ".tsv"}:
        raise InputError(f"{origin} is a table, whose other columns would count as text. Save its text as {_KINDS}.")
    first_lines = list(itertools.islice(lines, _HEAD_LINES))
    filled = [line for line in first_lines if line.strip()]
    lines = itertools.chain(first_lines, lines)
    if suffixes & _JSON_SUFFIXES or (filled and all(map(is_json_object, filled))):
        return _joined(json_rows(lines, field, origin), ROW_SEPARATOR)
    if field is not None:
        raise OptionError(f"{origin} is plain text, which has no field {field!r}. Leave --text_field out.")
    return _joined(lines, "\n")


def _joined(parts: Iterable[str], separator: str) -> Iterator[str]:
    for index, part in enumerate(parts):
        yield separator + part if index else part
