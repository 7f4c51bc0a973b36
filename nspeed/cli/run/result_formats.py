"""How a batch's rows are written: as JSON Lines or as CSV."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from nspeed.cli.run.prompt_json import cell_text

JSON_SUFFIXES = (".jsonl", ".ndjson")

# JSON allows these in a string, and some readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
# Also the full-width signs, which spreadsheets in East Asian locales take for the same.
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"\s*[-+][\d.,]*\d(e[-+]?\d+)?%?\s*", re.IGNORECASE | re.ASCII)


class ResultFormat(Protocol):
    """A row is its `start` and then its `end`. The start is known before the row has run."""

    def start(self, row: int, fields: Mapping[str, Any]) -> bytes: ...
    def end(self, outcome: Mapping[str, Any]) -> bytes: ...
    def is_whole(self, row: bytes) -> bool: ...


def _encoded(text: str) -> bytes:
    """Half of a character, which JSON input may hold, is written as the escape that it came as."""
    return text.encode(errors="backslashreplace")


class JsonLines:
    def start(self, row: int, fields: Mapping[str, Any]) -> bytes:
        return self._object({"row": row, "input": fields})[:-1] + b", "

    def end(self, outcome: Mapping[str, Any]) -> bytes:
        return self._object(outcome)[1:] + b"\n"

    def is_whole(self, row: bytes) -> bool:
        return row.endswith(b"\n")

    @staticmethod
    def _object(fields: Mapping[str, Any]) -> bytes:
        valid = json.loads(json.dumps(fields), parse_constant=lambda _: None)  # Python writes NaN, which JSON lacks.
        return _encoded(json.dumps(valid, ensure_ascii=False).translate(_LINE_BREAKS))


class Csv:
    """The input's columns keep their names, and one of ours that would clash gets a prefix."""

    def __init__(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._inputs, self._outputs = inputs, outputs
        taken = {name.strip().casefold() for name in inputs}

        def free(name: str) -> str:
            return free(f"output_{name}") if name in taken else name

        # Without the byte-order mark, Excel reads the file in the system's legacy encoding.
        self._header = "\ufeff".encode() + self._cells([free("row"), *inputs, *map(free, outputs)], "\r\n")

    def start(self, row: int, fields: Mapping[str, Any]) -> bytes:
        return self._header * (row == 1) + self._cells([row, *map(fields.get, self._inputs)], ",")

    def end(self, outcome: Mapping[str, Any]) -> bytes:
        if outcome.get("cut_short"):
            outcome = {**outcome, "error": "The text does not reach the end of the schema, regex or call."}
        return self._cells(map(outcome.get, self._outputs), "\r\n")

    def is_whole(self, row: bytes) -> bool:
        return row != self._header and row.endswith(b"\n") and row.count(b'"') % 2 == 0

    @staticmethod
    def _cells(values: Iterable[object], end: str) -> bytes:
        """Every cell is quoted, since a spreadsheet may split at semicolons and tabs too."""
        writer = csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL, lineterminator=end)
        writer.writerow(_as_text(cell_text(value)) for value in values)
        return _encoded(line.getvalue())


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
