"""Prompts from a file of rows: CSV, JSON Lines or a JSON list. A prompt is text, token ids or a list of messages.

Whether a row is the header decides what runs, so a file that leaves it unclear is refused, and a flag settles it.
`csv.Sniffer` cannot take this over: it fails on a lone column, and misses a header above cells of text.
The lines are read several times in place of being kept, so texts take the same memory however many there are.
"""

import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from nspeed.datasets.files import json_values, parse_json
from nspeed.errors import InputError

log = logging.getLogger("nspeed")

_TEXT_FIELDS = ("prompt", "text")
_ID_FIELDS = ("input_ids", "prompt_token_ids", "token_ids")
_JSON_FIELDS = (*_TEXT_FIELDS, "messages", *_ID_FIELDS)
# What else people call a file's only column.
_LONE_HEADERS = ("prompts", "texts", "question", "questions", "input", "inputs", "instruction", "query", "sentence")
_SPREADSHEET_DELIMITERS = ";\t,"
_DELIMITERS = _SPREADSHEET_DELIMITERS + "|"
_UNSPLIT = "\x1f"  # For a single column, whose commas people leave unquoted.
_HEADER_ROWS = 20
# Also as numpy.savetxt and pandas write them. 6.000 is left out: it may be 6000.
_ID = re.compile(r"-?\d{1,18}(\.0|\.0{4,}|(\.\d+)?e\+\d\d)?", re.ASCII | re.IGNORECASE)
_LIST_OF_IDS = re.compile(r"\[[\d\s,-]+\]|\d+([\s,;]+\d+)+")
_SENTENCE = re.compile(r".+\s.+[.?!]", re.DOTALL)
_NUMBER_OR_SENTENCE = re.compile(rf"[-+]?\d[\d.,:/ -]*|{_SENTENCE.pattern}", re.DOTALL)

csv.field_size_limit(2**31 - 1)  # A long prompt is over the default of 128 kB.


class UnpaddedIds(list[int]):
    """Token ids whose attention mask has said what is padding, so that nothing more is taken for it."""


def _field_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def _unmasked(prompt: Any, mask: Any, place: str) -> Any:
    if mask is None or not isinstance(prompt, list) or not all(type(item) is int for item in prompt):
        return prompt
    if not isinstance(mask, list) or len(mask) != len(prompt) or any(one not in (0, 1) for one in mask):
        raise InputError(f"{place} has an attention_mask that is not a 0 or a 1 for each token id. Correct it.")
    if not any(mask):
        raise InputError(f"{place} has an attention_mask that leaves no token. Correct it, or remove that row.")
    return UnpaddedIds(token for token, attended in zip(prompt, mask, strict=True) if attended)


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [_field_name(cell) for cell in self.cells]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


class Table(NamedTuple):
    lines: Iterable[str]
    delimiter: str
    origin: str
    first_line: int = 1  # What is above it is not part of the table.

    def line(self, number: int) -> str:
        return next(islice(self.lines, number - 1, None), "")

    def rows(self, start: int = 1, *, spaced: bool = True, strict: bool = True) -> Iterator[Row]:
        """From the line `start` on, and not the blank ones. With `spaced`, spaces may follow each delimiter."""
        start = max(start, self.first_line)
        ended = (line + "\n" for line in islice(self.lines, start - 1, None))
        reader = csv.reader(ended, delimiter=self.delimiter, skipinitialspace=spaced, strict=strict)
        padding, line = _SPREADSHEET_DELIMITERS if self.delimiter == _UNSPLIT else "", start
        try:
            for cells in reader:
                if "".join(cells).strip().strip(padding):
                    yield Row(line, cells)
                line = start + reader.line_num
        except csv.Error:
            raise InputError(
                f"The row at line {line} of {self.origin} has a quote that is not closed at the end of its cell. "
                'Put the whole cell in quotes, and write each quote inside it as "".'
            ) from None

    def first_rows(self) -> list[Row]:
        """The rows among which a header may be. The delimiter may be the wrong one, so any quoting passes."""
        return list(islice(self.rows(strict=False), _HEADER_ROWS))

    def place(self, line: int) -> str:
        return f"Line {line} of {self.origin}"


def table_prompts(
    lines: Iterable[str], origin: str, field: str | None = None, header: bool | None = None, *, every_row: bool = False
) -> Iterable[str | list[int]]:
    """`field` names the column. `header` says whether the first row is one, and None leaves that to the file.

    With `every_row`, a row that lacks its prompt is an error. Otherwise it is left out.
    """
    delimiters, first_line, top = _DELIMITERS, 1, next(iter(lines), "")
    if top.startswith("```"):
        raise InputError(f"{origin} starts with a Markdown code fence. Remove the lines of ``` around the table.")
    if hint := re.fullmatch(r'"?sep=([^"])"?[;,]*', top, re.IGNORECASE):  # Excel's way to name it.
        delimiters, first_line = hint[1], 2
    tables = [Table(lines, delimiter, origin, first_line) for delimiter in delimiters]
    if not all(table.first_rows() for table in tables):
        return []
    wanted = (*_TEXT_FIELDS, *_ID_FIELDS) if field is None else (_field_name(field),)
    found = [(row, table) for table in tables for row in table.first_rows() if set(row.names) & set(wanted)]
    if found and header is not False:
        row, table = min(found, key=lambda pair: (pair[0].line, -len(pair[0].cells)))
        name = next(name for name in wanted if name in row.names)
        certain = field is not None or bool(header)
        _check_header(table, row, name, certain=certain)
        return _column(table, row, name, certain=certain, every_row=every_row)

    table = max(tables, key=lambda table: sum(len(row.cells) > 1 for row in table.first_rows()))
    if field is not None:
        raise InputError(f"{origin} has no column {field!r}: {_columns(table)}. Name one with --prompt_field.")
    if (ids := _rows_of_ids(table, header)) is not None:
        return ids
    return _only_column(table, header)


def _listed(row: Row) -> str:
    return ", ".join(f"{cell.strip()[:40]!r}" for cell in row.filled[:20])


def _columns(table: Table) -> str:
    """The first row, and the first of several cells if that is another, since a title may stand above the header."""
    top = table.first_rows()
    wide = next((row for row in top if len(row.filled) > 1), top[0])
    return "; ".join(f"line {row.line} has {_listed(row)}" for row in ([wide] if wide is top[0] else [top[0], wide]))


def _check_header(table: Table, header: Row, name: str, *, certain: bool) -> None:
    """A data cell may say "text" too. `certain` is for a name or a header that the user vouches for."""
    above = [row for row in table.first_rows() if row.line < header.line]
    if any(len(row.filled) > 1 for row in above):
        raise InputError(
            f"{table.origin} has no column {name!r}: {_columns(table)}. Name one with "
            f"--prompt_field, or if line {header.line} is the header, delete the lines above it."
        )
    if not certain:
        below = partial(table.rows, header.line + 1, strict=False)
        column, width = header.names.index(name), len(header.cells)
        # A title stands apart from a table of several columns. Otherwise it may be the header, or a prompt.
        apart = not above or (
            len(header.filled) > 1
            and not table.line(header.line - 1).strip(table.delimiter + '" ')
            and {len(row.cells) for row in below()} == {width}
        )
        like_data = any(_NUMBER_OR_SENTENCE.fullmatch(cell.strip()) for cell in header.cells) or any(
            row.names[column : column + 1] == [name] and row.names != header.names for row in below()
        )
        if like_data or not apart:
            first = f", and line {above[0].line} has {_listed(above[0])}" if above else ""
            raise InputError(
                f"{table.place(header.line)} may be the header or data: it has {_listed(header)}{first}. "
                "Name the column of prompts with --prompt_field. If there is no header, add one."
            )
    if header.names.count(name) > 1:
        raise InputError(f"{table.origin} has several columns named {name!r}. Rename all but one.")
    if above:
        log.info("%s is its header, so the lines above it are left out.", table.place(header.line))


def _check_not_title(table: Table, header: Row) -> None:
    """A title may say "Questions" too, and then the real header would run as a prompt."""
    for delimiter in _DELIMITERS:
        below = table._replace(delimiter=delimiter).first_rows()[1:]
        widths = {len(row.cells) for row in below}
        if len(below) > 1 and below[0].line > header.line + 1 and len(widths) == 1 and widths != {1}:
            raise InputError(
                f"{table.place(header.line)} may be the header, or a title above the columns {_listed(below[0])}. "
                f"Name the column of prompts with --prompt_field, or delete that line."
            )


def _column(
    table: Table, header: Row, name: str, *, certain: bool, every_row: bool = False
) -> Iterator[str | list[int]]:
    names = header.names
    column = names.index(name)
    # A prompt may start with a space, unless the header shows that one follows each delimiter.
    spaced = len(names) > 1 and f"{table.delimiter} " in table.line(header.line)
    if len(names) == 1:
        if not certain and name not in _ID_FIELDS:
            _check_not_title(table, header)
        table = table._replace(delimiter=_UNSPLIT)
    rows = _data_rows(table, header, name, spaced=spaced, certain=certain, every_row=every_row)
    if name in _ID_FIELDS:
        mask_column = names.index("attention_mask") if "attention_mask" in names else None
        yield from _column_of_ids(table, list(rows), column, mask_column)
        return
    look_like_ids = set()
    for row in rows:
        look_like_ids.add(name not in _TEXT_FIELDS and bool(_LIST_OF_IDS.fullmatch(row.cells[column].strip())))
        yield row.cells[column]
    if look_like_ids == {True}:
        raise InputError(f"The column {name!r} of {table.origin} may hold token ids. Rename it input_ids or prompt.")


def _leave_out(place: str, what: str, every_row: bool) -> None:
    if every_row:
        raise InputError(
            f"{place} has no {what}, so later results would not match their rows. Fill it in or delete it."
        )
    log.warning("%s has no %s, and is left out.", place, what)


def _data_rows(table: Table, header: Row, name: str, *, spaced: bool, certain: bool, every_row: bool) -> Iterator[Row]:
    names = header.names
    column, width = names.index(name), max(index for index, other in enumerate(names, 1) if other)
    for row in table.rows(header.line + 1, spaced=spaced):
        place = table.place(row.line)
        if row.names == names and width > 1:
            log.info("%s repeats the header, as in files that were joined, and is left out.", place)
        elif row.names == names and not certain:
            raise InputError(f"{place} repeats the header. Delete it, or if it is a prompt, add --prompt_field {name}.")
        elif "".join(row.cells[width:]).strip() or len(row.cells) <= column:
            raise InputError(
                f"{place} has {'more' if len(row.cells) > width else 'fewer'} cells than the header has names. "
                f"Put each cell that holds {table.delimiter!r} or a line break in quotes, and name every column."
            )
        elif row.cells[column].strip():
            yield row
        elif name in _ID_FIELDS:
            raise InputError(f"{place} has an empty cell in place of token ids. Fill it in, or delete the row.")
        else:
            _leave_out(place, name, every_row)


def _only_column(table: Table, header: bool | None) -> Iterable[str | list[int]]:
    top = table.first_rows()
    if header is not False and len(top[0].filled) == 1:
        named = _field_name(top[0].filled[0])
        if header or named in _LONE_HEADERS:
            return _column(table, top[0], named, certain=bool(header))
    several = 2 * sum(len(row.filled) > 1 for row in top) > len(top)
    if header is not False and (several or not _starts_with_a_prompt(top)):
        raise InputError(
            f"{table.origin} has {'several columns, and none is' if several else 'no header'} named prompt or text: "
            f"{_columns(table)}. Name the column of prompts with --prompt_field, "
            "or if each row is one prompt, add --no_header."
        )
    rows = table.rows(spaced=False, strict=False)
    if all(len(row.cells) > 1 and len(row.filled) == 1 for row in rows):  # A spreadsheet saved empty columns too.
        return (row.filled[0] for row in table.rows(spaced=False))
    return (_UNSPLIT.join(row.cells) for row in table._replace(delimiter=_UNSPLIT).rows(spaced=False))


def _starts_with_a_prompt(top: Sequence[Row]) -> bool:
    """Whether a lone column's first row is a sentence among sentences. A survey's question heads its answers."""
    first, *rest = texts = [" ".join(row.filled).strip() for row in top]
    if not rest:
        return " " in first
    sentences = [text for text in texts if _SENTENCE.fullmatch(text)]
    heads_answers = first.endswith("?") and not any(text.endswith("?") for text in rest)
    return first in sentences and 2 * len(sentences) > len(texts) and not heads_answers


def _is_mostly_numbers(rows: Iterable[Row], *, or_half: bool = False) -> bool:
    words = (word for row in rows for word in re.findall(r"[^\s,;\[\]]+", " ".join(row.cells)))
    is_number = Counter(bool(_ID.fullmatch(word)) for word in words)
    return is_number[True] + or_half > is_number[False]


def _rows_of_ids(table: Table, header: bool | None) -> list[list[int]] | None:
    """None if this is no table of numbers."""
    if all(len(row.cells) == 1 for row in table.first_rows()):
        table = table._replace(delimiter=" ")
    # Only a table that may hold ids is kept in memory.
    if not _is_mostly_numbers(islice(table.rows(strict=False), 1, None), or_half=True):
        return None
    rows = list(table.rows(strict=False))
    first = rows[0]
    # pandas numbers the columns from 0, and leaves its index without a name.
    counts = [cell.strip() for cell in first.filled] == [str(number) for number in range(len(first.filled))]
    indexed = not first.cells[0].strip() and all(row.cells[0].strip() for row in rows[1:])
    if header is None and len(rows) > 1:
        stems = {name.rstrip("0123456789") for name in first.names if name}
        numbered = len(first.filled) > 1 and len(stems) == 1 and all(map(str.isidentifier, stems))
        header = True if numbered or (counts and indexed) else None
    if header:
        rows = [Row(row.line, row.cells[indexed:]) for row in rows[1:]]
    if not _is_mostly_numbers(rows) or (header is None and not re.search(r"\d", "".join(first.cells))):
        return None
    if header is None and len(rows) > 1 and counts:
        raise InputError(
            f"{table.place(first.line)} may number the columns, or hold token ids: it has {_listed(first)}. "
            "Say which with --header or --no_header."
        )
    if header is not False and len(rows) > 1 and all(len(row.filled) > 1 for row in rows):
        starts = [row.cells[0].strip() for row in rows]
        # Two prompts may well begin with the ids 1 and 2.
        if any(starts == [str(n + start) for n in range(len(rows))] for start in ((0, 1) if len(rows) > 2 else (0,))):
            raise InputError(
                f"The first column of {table.origin} counts the rows, so it may be an index. "
                "Delete it, or if it holds token ids, give the rows with no header and add --no_header."
            )
    if header:
        log.info("%s is its header, and is left out.", table.place(first.line))
    # Only a list is split further, since a comma or space in any other cell may separate thousands.
    texts = [table.delimiter.join(row.cells) for row in rows]
    cells = [_words(text) if text.startswith("[") else row.cells for row, text in zip(rows, texts, strict=True)]
    prompts = [_ids(one, table.place(row.line)) for row, one in zip(rows, cells, strict=True)]
    return [_as_one_prompt(table, rows, prompts)] if _has_one_id_per_row(prompts) else prompts


def _column_of_ids(table: Table, rows: Sequence[Row], column: int, mask_column: int | None) -> list[list[int]]:
    def read(index: int) -> list[list[int]]:
        return [_ids(_words("".join(row.cells[index : index + 1])), table.place(row.line)) for row in rows]

    prompts = read(column)
    masks: Sequence[list[int] | None] = [None] * len(rows) if mask_column is None else read(mask_column)
    if _has_one_id_per_row(prompts):
        mask = None if mask_column is None else [attended for one in masks for attended in one or ()]
        return [_unmasked(_as_one_prompt(table, rows, prompts), mask, table.origin)]
    return [_unmasked(ids, mask, table.place(row.line)) for row, ids, mask in zip(rows, prompts, masks, strict=True)]


def _words(text: str) -> list[str]:
    """The items of a list such as [5, 6] or 5 6, with an empty one for each gap."""
    return re.split(r"[ \n]*[,;\t][ \n]*|[ \n]+", text.strip(' \n"[],;\t'))


def _ids(cells: Sequence[str], place: str) -> list[int]:
    filled = [index for index, cell in enumerate(cells) if cell.strip()]
    if not filled:
        raise InputError(f"{place} has no token ids. Fill them in, or delete the row.")
    words = [cell.strip() for cell in cells[filled[0] : filled[-1] + 1]]  # Empty cells at an end pad a short row.
    for word in words:
        if not word:
            raise InputError(f"{place} has an empty cell between its token ids. Fill it in, or delete it.")
        if not _ID.fullmatch(word) or not float(word).is_integer():
            raise InputError(
                f"{place} has {word!r:.40} among its token ids. Write each as plain digits, "
                "or if the file holds text, head its column with the word prompt."
            )
    return [int(float(word)) for word in words]


def _has_one_id_per_row(prompts: Sequence[list[int]]) -> bool:
    return len(prompts) > 1 and all(len(prompt) == 1 for prompt in prompts)


def _as_one_prompt(table: Table, rows: Sequence[Row], prompts: Sequence[list[int]]) -> list[int]:
    for before, row in pairwise(rows):
        if row.line > before.line + 1:
            raise InputError(
                f"{table.place(before.line + 1)} has an empty cell between token ids. Fill it in or delete it. "
                "For several prompts, put each one's ids in one row."
            )
    log.info("%s has one token id on each line, so they are taken as one prompt.", table.origin)
    return [token for (token,) in prompts]


def json_prompts(
    lines: Iterable[str], origin: str, named: str | None = None, *, every_row: bool = False
) -> Iterator[Any]:
    """`named` is the field that holds each row's prompt, if the user has named one."""
    field = None if named is None else _field_name(named)
    rows = _json_rows(lines, origin)
    first = list(islice(rows, 1))
    if named is None and first and _is_one_prompt([first[0][1]]):
        first += rows
        if _is_one_prompt(whole := [row for _, row in first]):
            first = [(origin, whole)]
    for place, row in chain(first, rows):
        if row is None or (isinstance(row, dict) and all(value in (None, "") for value in row.values())):
            if every_row:
                _leave_out(place, "prompt", every_row)
            continue
        if isinstance(row, dict):
            fields = {_field_name(name): value for name, value in row.items()}
            # The first row settles the field, so that a row which lacks it is not read from another.
            field = field or next((name for name in _JSON_FIELDS if name in fields), None)
            if field is None and len(fields) == 1 and all(isinstance(value, str | list) for value in row.values()):
                (field,) = fields
            if field is None or field not in fields:
                wanted = "prompt or text" if field is None else repr(field)
                raise InputError(
                    f"{place} has no field {wanted}; it has {', '.join(map(repr, row))}. "
                    "Every row needs its prompt in the same field, which --prompt_field can name."
                )
            if sum(_field_name(name) == field for name in row) > 1:
                raise InputError(f"{place} has several fields named {field!r}. Rename all but one.")
            row = _unmasked(fields[field], fields.get("attention_mask"), place)
        elif named is not None:
            raise InputError(f"{place} is no object, so it has no field {named!r}. Leave --prompt_field out.")
        if row is None or not (row.strip() if isinstance(row, str) else row != []):
            _leave_out(place, "prompt", every_row)
        elif isinstance(row, str) or _is_one_prompt(row):
            yield row
        else:
            raise InputError(f"{place} has {json.dumps(row):.40} in place of text, token ids or messages. Correct it.")


def _json_rows(lines: Iterable[str], origin: str) -> Iterator[tuple[str, Any]]:
    filled = ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
    top = list(islice(filled, 2))
    if len(top) > 1 and top[0][1].startswith("[") and top[0][1].endswith("]"):
        return ((f"Line {at} of {origin}", parse_json(line, at, origin)) for at, line in chain(top, filled))
    return json_values(iter(lines), origin)


def _is_one_prompt(items: object) -> bool:
    return isinstance(items, list) and (
        all(type(item) is int for item in items)
        or all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in items)
    )
