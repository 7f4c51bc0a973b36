"""The records of a CSV file, whose prompts are text or token ids.

Whether a row is the header decides what runs, so a file that leaves it unclear is refused, and a flag settles it.
`csv.Sniffer` cannot take this over: it fails on a lone column, and misses a header above cells of text.
The lines are read several times in place of being kept, so texts take the same memory however many there are.
"""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, pairwise, zip_longest
from typing import NamedTuple

from nspeed.cli.run.records import ID_FIELDS, TEXT_FIELDS, PromptTemplate, Record, field_name, unique_names, unmasked
from nspeed.errors import InputError

log = logging.getLogger("nspeed")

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


class Row(NamedTuple):
    line: int
    cells: list[str]
    error: str | None = None  # Why the line could not be split into cells.

    @property
    def names(self) -> list[str]:
        return [field_name(cell) for cell in self.cells]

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

    def rows(
        self, start: int = 1, *, spaced: bool = True, strict: bool = True, with_errors: bool = False, width: int = 1
    ) -> Iterator[Row]:
        """From the line `start` on, and not the blank ones. With `spaced`, spaces may follow each delimiter."""
        start = max(start, self.first_line)
        unread, again, taken = islice(self.lines, start - 1, None), deque[str](), list[str]()

        def ended() -> Iterator[str]:
            while (text := again.popleft() if again else next(unread, None)) is not None:
                taken.append(text)
                yield text + "\n"

        read = partial(csv.reader, delimiter=self.delimiter, skipinitialspace=spaced)
        reader = read(ended(), strict=strict)
        padding, line = _SPREADSHEET_DELIMITERS if self.delimiter == _UNSPLIT else "", start
        while True:
            try:
                if (cells := next(reader, None)) is None:
                    return
                if "".join(cells).strip().strip(padding):
                    yield Row(line, cells)
            except csv.Error:
                error = (
                    f"The row at line {line} of {self.origin} has a quote that is not closed at the end of its cell. "
                    'Put the whole cell in quotes, and write each quote inside it as "".'
                )
                # Further lines that the quote took in may be rows or the rest of its cell, so each must show which.
                if not with_errors or not all(_is_whole_row(next(read([one])), width) for one in taken[1:] if one):
                    raise InputError(error) from None
                yield Row(line, [], error)
                again.extendleft(reversed(taken[1:]))
                del taken[1:]
                reader = read(ended(), strict=strict)
            line += len(taken)
            taken.clear()

    def first_rows(self) -> list[Row]:
        """The rows among which a header may be. The delimiter may be the wrong one, so any quoting passes."""
        return list(islice(self.rows(strict=False), _HEADER_ROWS))

    def place(self, line: int) -> str:
        return f"Line {line} of {self.origin}"


def _is_whole_row(cells: Sequence[str], width: int) -> bool:
    return len(cells) == width > 1 and not any(cell.endswith('"') for cell in cells)


def table_records(
    lines: Iterable[str],
    origin: str,
    field: str | None = None,
    header: bool | None = None,
    template: PromptTemplate | None = None,
) -> Iterable[Record]:
    """`field` names the column. `header` says whether the first row is one, and None leaves that to the file."""
    delimiters, first_line, top = _DELIMITERS, 1, next(iter(lines), "")
    if top.startswith("```"):
        raise InputError(f"{origin} starts with a Markdown code fence. Remove the lines of ``` around the table.")
    if hint := re.fullmatch(r'"?sep=([^"])"?[;,]*', top, re.IGNORECASE):  # Excel's way to name it.
        delimiters, first_line = hint[1], 2
    tables = [Table(lines, delimiter, origin, first_line) for delimiter in delimiters]
    if not all(table.first_rows() for table in tables):
        return []
    wanted: Sequence[str] = (*TEXT_FIELDS, *ID_FIELDS) if field is None else (field_name(field),)
    wanted = tuple(template.names) if template else wanted
    found = [(row, table) for table in tables for row in table.first_rows() if set(row.names) & set(wanted)]
    if found and header is not False:
        row, table = min(found, key=lambda pair: (pair[0].line, -len(pair[0].cells)))
        name = next(name for name in wanted if name in row.names)
        certain = field is not None or bool(header or template)
        if template and (error := template.missing(row.names, origin, _columns(table))):
            raise InputError(error)
        for one in wanted if template else [name]:
            _check_header(table, row, one, certain=certain)
        return _column(table, row, name, certain=certain, template=template)

    table = max(tables, key=lambda table: sum(len(row.cells) > 1 for row in table.first_rows()))
    if template:
        raise InputError(template.missing((), origin, _columns(table)))
    if field is not None:
        raise InputError(f"{origin} has no column {field!r}: {_columns(table)}. Name one with --prompt_field.")
    if (ids := _rows_of_ids(table, header)) is not None:
        return map(Record.of, ids)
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
    table: Table, header: Row, name: str, *, certain: bool, template: PromptTemplate | None = None
) -> Iterator[Record]:
    names = header.names
    column, width = names.index(name), max(index for index, other in enumerate(names, 1) if other)
    columns = {one: names.index(one) for one in template.names} if template else {name: column}
    titles = unique_names(header.cells[:width])
    # A prompt may start with a space, unless the header shows that one follows each delimiter.
    spaced = len(names) > 1 and f"{table.delimiter} " in table.line(header.line)
    if len(names) == 1:
        if not certain and name not in ID_FIELDS:
            _check_not_title(table, header)
        table = table._replace(delimiter=_UNSPLIT)

    def fields(row: Row) -> dict[str, str]:
        return dict(zip_longest(titles, row.cells[:width], fillvalue=""))

    def data_rows() -> Iterator[Row]:
        for row in table.rows(header.line + 1, spaced=spaced, with_errors=True, width=len(names)):
            place = table.place(row.line)
            if row.names == names and width > 1:
                log.info("%s repeats the header, as in files that were joined, and is left out.", place)
            elif row.names == names and not certain:
                raise InputError(
                    f"{place} repeats the header. Delete it, or if it is a prompt, add --prompt_field {name}."
                )
            elif row.cells and ("".join(row.cells[width:]).strip() or len(row.cells) <= max(columns.values())):
                yield row._replace(
                    error=f"{place} has {'more' if len(row.cells) > width else 'fewer'} cells than the header has "
                    f"names. Put each cell that holds {table.delimiter!r} or a line break in quotes, and name every "
                    "column."
                )
            else:
                yield row

    if name in ID_FIELDS and not template:
        rows, mask_column = list(data_rows()), names.index("attention_mask") if "attention_mask" in names else None
        prompts = _column_of_ids(table, rows, column, mask_column)
        yield from map(Record, map(fields, rows), prompts) if len(prompts) == len(rows) else map(Record.of, prompts)
        return
    look_like_ids = set()
    for row in data_rows():
        if row.error:
            yield Record(fields(row), error=row.error)
        elif template:
            cells = {one: row.cells[index] for one, index in columns.items()}
            yield template.record(fields(row), cells, table.place(row.line))
        elif text := row.cells[column].strip():
            look_like_ids.add(name not in TEXT_FIELDS and bool(_LIST_OF_IDS.fullmatch(text)))
            yield Record(fields(row), row.cells[column])
        else:
            yield Record.blank(fields(row), table.place(row.line), name)
    if look_like_ids == {True}:
        raise InputError(f"The column {name!r} of {table.origin} may hold token ids. Rename it input_ids or prompt.")


def _only_column(table: Table, header: bool | None) -> Iterable[Record]:
    top = table.first_rows()
    if header is not False and len(top[0].filled) == 1:
        named = field_name(top[0].filled[0])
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
        return (Record.of(row.filled[0]) for row in table.rows(spaced=False))
    rows = table._replace(delimiter=_UNSPLIT).rows(spaced=False, with_errors=True)
    return (Record({}, error=row.error) if row.error else Record.of(_UNSPLIT.join(row.cells)) for row in rows)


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

    for row in rows:
        if row.error or not row.cells[column].strip():
            empty = f"{table.place(row.line)} has an empty cell in place of token ids. Fill it in, or delete the row."
            raise InputError(row.error or empty)
    prompts = read(column)
    masks: Sequence[list[int] | None] = [None] * len(rows) if mask_column is None else read(mask_column)
    if _has_one_id_per_row(prompts):
        mask = None if mask_column is None else [attended for one in masks for attended in one or ()]
        return [unmasked(_as_one_prompt(table, rows, prompts), mask, table.origin)]
    return [unmasked(ids, mask, table.place(row.line)) for row, ids, mask in zip(rows, prompts, masks, strict=True)]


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
