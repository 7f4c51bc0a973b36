"""The text of each row of a JSON or Parquet file. Blank lines, and rows whose text is null, are left out."""

import itertools
import json
import logging
from collections.abc import Collection, Iterator
from typing import IO, Any

from nspeed.errors import InputError

log = logging.getLogger("nspeed")

_BATCH_ROWS = 256


def is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def json_rows(lines: Iterator[str], field: str | None, origin: str) -> Iterator[str]:
    """From JSON Lines, or from one JSON list. A row is an object, or the text itself."""
    for place, row in json_values(lines, origin):
        if isinstance(row, dict):
            if all(value is None for value in row.values()):
                continue
            strings = [name for name, value in row.items() if isinstance(value, str)]
            # The first row settles the field, so that a row which lacks it is not read from another.
            field = _text_field(row, strings, field, place)
            row = row[field]
        if isinstance(row, str):
            yield _encodable(row, place)
        elif row is not None:
            raise InputError(f"{place} has {json.dumps(row):.40} in place of text. Correct or remove that row.")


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


def parquet_rows(file: IO[bytes], field: str | None, origin: str) -> Iterator[str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def is_text(kind: Any) -> bool:
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return kind in (pa.string(), pa.large_string(), pa.string_view())

    try:
        table = pq.ParquetFile(file, pre_buffer=False)
        schema = table.schema_arrow
        strings = [column.name for column in schema if is_text(column.type)]
        field = _text_field(schema.names, strings, field, origin)
        if field not in strings:
            kind = schema.types[schema.names.index(field)]
            raise InputError(f"The field {field!r} of {origin} holds {kind}, not text. Name another with --text_field.")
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
        "Every row needs its text in the same field, which --text_field can name."
    )
