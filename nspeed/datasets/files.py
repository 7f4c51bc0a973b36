"""Reads the text of a plain, JSON Lines, CSV or Parquet file piece by piece, and tells which of those a file is."""

import csv
import gzip
import io
import itertools
import json
import logging
import zlib
from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, cast

from nspeed.datasets.chats import Chat, chat_field, read_chat
from nspeed.datasets.text import detect_encoding, line_parts, whole_characters, whole_lines
from nspeed.errors import InputError, OptionError

log = logging.getLogger("nspeed")

# As in the transformers guide to perplexity, which most published figures follow.
ROW_SEPARATOR = "\n\n"

_HEAD_BYTES = 4096
_SAMPLE_BYTES = 2**18  # The encoding is that of this much, since a data set may be too large to read whole.
_HEAD_LINES = 5
_BATCH_ROWS = 256
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_FIELD_FLAG = "--text_field (in calibration, --calib_field)"
_KINDS = "plain text, JSON Lines, CSV or Parquet"

csv.field_size_limit(2**31 - 1)  # A long text is over the default of 128 kB.


def file_text(path: Path, field: str | None, encoding: str | None, origin: str) -> Iterator[str | Chat]:
    """Chats, or pieces that join to the text, which has no final line end. `origin` is what messages call the file."""
    with _opened(path, field, encoding, origin) as (items, has_rows):
        separator = ""
        for item in items:
            if isinstance(item, Chat):
                yield item
                continue
            yield separator + (item if has_rows else item.removesuffix("\n"))
            separator = ROW_SEPARATOR if has_rows else "\n" * item.endswith("\n")


def file_rows(path: Path, encoding: str | None = None) -> Generator[str, None, None]:
    """The text of each row, or each line of plain text."""
    with _opened(path, None, encoding, str(path)) as (items, has_rows):
        texts = (_as_text(item) for item in items)
        yield from texts if has_rows else whole_lines(texts)


def _as_text(item: str | Chat) -> str:
    if isinstance(item, Chat):
        raise InputError(f"{item.place} is a chat. Name a file with a text in each row.")
    return item


@contextmanager
def _opened(
    path: Path, field: str | None, encoding: str | None, origin: str
) -> Iterator[tuple[Iterator[str | Chat], bool]]:
    """The items, and whether they are rows. Otherwise they are the `line_parts` of plain text."""
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            head = file.peek(_HEAD_BYTES)
            if head.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
                if encoding is not None:
                    raise OptionError(f"{origin} is Parquet, whose text is always UTF-8. Leave --encoding out.")
                yield _parquet_rows(file, field, origin), True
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


def _text_or_json(
    parts: Iterator[str], suffixes: set[str], field: str | None, origin: str
) -> tuple[Iterator[str | Chat], bool]:
    if suffixes & {".csv", ".tsv"}:
        return _row_items(_table_rows(whole_lines(parts), origin), field), True
    parts, ahead = itertools.tee(parts)
    if suffixes & _JSON_SUFFIXES or _starts_with_objects(ahead):
        return _row_items(json_values(whole_lines(parts), origin), field), True
    if field is not None:
        raise OptionError(f"{origin} is plain text, which has no field {field!r}. Leave {_FIELD_FLAG} out.")
    return parts, False


def _starts_with_objects(parts: Iterator[str]) -> bool:
    first = list(itertools.islice(parts, _HEAD_LINES))
    if not "".join(first).lstrip().startswith("{"):  # Then a long line need not be read to its end.
        return False
    lines = itertools.islice(whole_lines(itertools.chain(first, parts)), _HEAD_LINES)
    return all(_is_json_object(line) for line in lines if line.strip())


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _table_rows(lines: Iterator[str], origin: str) -> Iterator[tuple[str, dict[str, str]]]:
    """The first line names the columns. In a single column, people leave commas unquoted."""
    top = next((line for line in lines if line.strip()), "")
    delimiter = max("\x1f,;\t", key=lambda one: len(next(csv.reader([top], delimiter=one))))
    reader = csv.reader((line + "\n" for line in itertools.chain([top], lines)), delimiter=delimiter, strict=True)
    way_on, number = 'Put each cell in quotes, and write a quote inside it as "".', 0
    try:
        names = next(reader)
        for number, cells in enumerate(reader, 1):
            if "".join(cells[len(names) :]).strip():
                raise InputError(f"Row {number} of {origin} has more cells than the header has names. {way_on}")
            if "".join(cells).strip():
                yield f"Row {number} of {origin}", dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
    except csv.Error:
        raise InputError(f"Row {number + 1} of {origin} has a quote that is not closed. {way_on}") from None


def _row_items(placed: Iterator[tuple[str, Any]], field: str | None) -> Iterator[str | Chat]:
    """A row is an object, or the text itself."""
    filled = (pair for pair in placed if not _is_blank(pair[1]))
    first = list(itertools.islice(filled, 1))
    rows = itertools.chain(first, filled)
    if first and isinstance(first[0][1], dict) and (turns := chat_field(first[0][1], field, first[0][0])):
        yield from filter(None, (read_chat(row, turns, place) for place, row in rows))
    for place, row in rows:
        if isinstance(row, dict):
            strings = [name for name, value in row.items() if isinstance(value, str)]
            # The first row settles the field, so that a row which lacks it is not read from another.
            field = _text_field(row, strings, field, place)
            row = row[field]
        if isinstance(row, str):
            yield _encodable(row, place)
        elif row is not None:
            raise InputError(f"{place} has {json.dumps(row):.40} in place of text. Correct or remove that row.")


def _is_blank(row: Any) -> bool:
    return row is None or (isinstance(row, dict) and all(value is None for value in row.values()))


def json_values(lines: Iterator[str], origin: str) -> Iterator[tuple[str, Any]]:
    for index, (number, line) in enumerate(pair for pair in enumerate(lines, 1) if pair[1].strip()):
        if index == 0 and (line.lstrip().startswith("[") or line.strip() == "{"):
            document = parse_json("\n".join(itertools.chain([line], lines)), number, origin)
            rows = document if isinstance(document, list) else [document]
            yield from ((f"Row {position} of {origin}", row) for position, row in enumerate(rows, 1))
            return
        yield f"Line {number} of {origin}", parse_json(line, number, origin)


def parse_json(text: str, first_line: int, origin: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        line, cause = first_line + error.lineno - 1, f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError):
        line, cause = first_line, "it nests too deeply or has too long a number"
    raise InputError(f"Line {line} of {origin} is not valid JSON: {cause}. Correct it, so that each line is one row.")


def _encodable(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        escape = f"\\u{ord(text[error.start]):04x}"
        raise InputError(f"{place} has half of a character, {escape}. Correct or remove that row.") from None
    return text


def _parquet_rows(file: IO[bytes], field: str | None, origin: str) -> Iterator[str | Chat]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def is_text(kind: Any) -> bool:
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return kind in (pa.string(), pa.large_string(), pa.string_view())

    try:
        table = pq.ParquetFile(file, pre_buffer=False)
        schema = table.schema_arrow
        # A chat is known by its columns, and by what a column of lists of objects would hold.
        kinds = {one.name: [] if "list<" in str(one.type) and "struct<" in str(one.type) else "" for one in schema}
        if turns := chat_field(kinds, field, origin):
            rows = (row for batch in table.iter_batches(_BATCH_ROWS, use_threads=False) for row in batch.to_pylist())
            yield from filter(None, (read_chat(row, turns, f"Row {n} of {origin}") for n, row in enumerate(rows, 1)))
            return
        strings = [column.name for column in schema if is_text(column.type)]
        field = _text_field(schema.names, strings, field, origin)
        if field not in strings:
            kind = schema.types[schema.names.index(field)]
            raise InputError(
                f"The field {field!r} of {origin} holds {kind}, not text. Name another with {_FIELD_FLAG}."
            )
        for batch in table.iter_batches(_BATCH_ROWS, columns=[field], use_threads=False):
            yield from (text for text in batch.column(0).to_pylist() if text is not None)
    except InputError:  # It is a ValueError, as most of Arrow's errors are.
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"{origin} cannot be read as Parquet: {cause}. Copy or save it again.") from None


def _text_field(names: Collection[str], strings: list[str], wanted: str | None, place: str) -> str:
    """The field `wanted`, or else `text` or the only one of `strings`. Case and spaces around a name do not matter."""
    target = "text" if wanted is None else wanted
    if target in names:
        return target
    alike = [name for name in names if name.strip().casefold() == target.strip().casefold()]
    if len(alike) == 1:
        return alike[0]
    if wanted is None and len(strings) == 1:
        log.info("%s has no field 'text', so the text is taken from %r.", place, strings[0])
        return strings[0]
    raise InputError(
        f"{place} has no field {target!r}; it has {', '.join(map(repr, names)) or 'none'}. "
        f"Every row needs its text in the same field, which {_FIELD_FLAG} can name."
    )
