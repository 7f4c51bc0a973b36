"""Prompts from a CSV file: a column of text, or rows of token ids."""

import csv
import logging
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nspeed.errors import InputError

log = logging.getLogger("nspeed")

TEXT_FIELDS = ("prompt", "text")
ID_FIELDS = ("input_ids", "prompt_token_ids", "token_ids")

# What else people call a file's only column. Any other first row there is a prompt.
_LONE_HEADERS = {"prompts", "texts", "question", "questions", "input", "inputs", "instruction", "query", "sentence"}
_DELIMITERS = (";", "\t", ",")
_UNSPLIT = "\x01"  # No text file holds it.
_TITLE_ROWS = 10
# Also as numpy.savetxt and pandas write them. 6.000 is left out: it may be 6000.
_NUMBER = re.compile(r"-?\d{1,18}(\.0|\.0{4,}|(\.\d+)?e\+\d\d)?", re.ASCII | re.IGNORECASE)

csv.field_size_limit(2**31 - 1)  # A long prompt is over the default of 128 kB.


class Row(NamedTuple):
    line: int
    cells: list[str]


def field_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().casefold())


def table_prompts(lines: Sequence[str], origin: str) -> list[str] | list[list[int]]:
    delimiters: Sequence[str] = _DELIMITERS
    if lines and lines[0].startswith("```"):
        raise InputError(f"{origin} starts with a Markdown code fence. Remove the lines of ``` around the table.")
    if lines and (hint := re.fullmatch(r'"?sep=([^"])"?', lines[0], re.IGNORECASE)):  # Excel's way to name it.
        lines, delimiters = ["", *lines[1:]], [hint[1]]
    if header := _find_header(lines, delimiters):
        return _named_column(lines, *header, origin)
    return _rows_of_ids(lines, delimiters, origin) or _only_column(lines, delimiters, origin)


def _rows(lines: Iterable[str], delimiter: str, origin: str = "", start: int = 1, spaced: bool = True) -> list[Row]:
    """The rows that are not blank. Bad quoting is an error if there is an `origin` to name."""
    ended = (line + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=spaced, strict=bool(origin))
    rows, line = [], start
    try:
        for cells in reader:
            if "".join(cells).strip("".join(_DELIMITERS) if delimiter == _UNSPLIT else "").strip():
                rows.append(Row(line, cells))
            line = start + reader.line_num
    except csv.Error:
        raise InputError(
            f"The row at line {line} of {origin} has a quote that is not closed at the end of its cell. "
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from None
    return rows


def _find_header(lines: Sequence[str], delimiters: Sequence[str]) -> tuple[Row, str, str] | None:
    """The first row that names a column of prompts, its delimiter, and that name."""
    for number, line in enumerate(lines[:_TITLE_ROWS], 1):
        for delimiter in delimiters:
            for row in _rows([line], delimiter, start=number):
                for name in (*TEXT_FIELDS, *ID_FIELDS):
                    if name in map(field_name, row.cells):
                        return row, delimiter if len(row.cells) > 1 else _UNSPLIT, name
    return None


def _named_column(
    lines: Sequence[str], header: Row, delimiter: str, name: str, origin: str
) -> list[str] | list[list[int]]:
    names = [field_name(cell) for cell in header.cells]
    if names.count(name) > 1:
        raise InputError(f"{origin} has several columns named {name!r}. Rename all but one.")
    if any(line.strip() for line in lines[: header.line - 1]):
        log.info("Line %d of %s is its header, so the lines above it are left out.", header.line, origin)
    column, cells = names.index(name), []
    width = max(index for index, other in enumerate(names, 1) if other)
    # A prompt may start with a space, unless the header shows that one follows each delimiter.
    spaced = f"{delimiter} " in lines[header.line - 1]
    for row in _rows(lines[header.line :], delimiter, origin, header.line + 1, spaced):
        if [field_name(cell) for cell in row.cells] == names:  # Files that were joined end to end.
            continue
        if "".join(row.cells[width:]).strip():
            raise InputError(
                f"Line {row.line} of {origin} has more cells than the header. "
                f"Put each cell that holds {delimiter!r} in quotes."
            )
        if column < len(row.cells) and row.cells[column].strip():
            cells.append((row.line, row.cells[column]))
        else:
            log.warning("Line %d of %s has no %s, and is left out.", row.line, origin, name)
    if name in TEXT_FIELDS:
        return [cell for _, cell in cells]
    return _joined_if_single([_ids(_words(cell), f"Line {line} of {origin}") for line, cell in cells], origin)


def _words(text: str) -> list[str]:
    return re.findall(r"[^ \t\n,;\"\[\]]+", text)


def _ids(words: Sequence[str], place: str) -> list[int]:
    for word in words:
        if not _NUMBER.fullmatch(word) or not float(word).is_integer():
            raise InputError(
                f"{place} has {word!r:.40} among its token ids. Write each as plain digits, "
                "or if the file holds text, head its column with the word prompt."
            )
    return [int(float(word)) for word in words]


def _rows_of_ids(lines: Sequence[str], delimiters: Sequence[str], origin: str) -> list[list[int]] | None:
    """None if this is no table of numbers."""
    delimiter = next((one for one in delimiters if any(one in line for line in lines)), " ")
    rows, gaps = [], []
    for line, cells in _rows(lines, delimiter):
        # Only a list is split further, since a comma or space in any other cell may separate thousands.
        is_list = cells[0].startswith("[")
        filled = _words(" ".join(cells)) if is_list else [cell.strip() for cell in cells if cell.strip()]
        rows += [Row(line, filled)] if filled else []
        # Empty cells at either end only pad a short row.
        gaps += [line] if "_" in "".join("x" if cell.strip() else "_" for cell in cells).strip("_") else []
    numeric = [bool(_NUMBER.fullmatch(word)) for row in rows for cell in row.cells for word in _words(cell)]
    if len(rows) > 1 and _numbers_the_columns(rows[0].cells):
        header, *rows = rows
        log.info("Line %d of %s numbers the columns, so it is taken as a header.", header.line, origin)
        if lines[header.line - 1].lstrip('"').startswith(_DELIMITERS):  # The index that pandas writes has no name.
            rows = [Row(row.line, row.cells[1:]) for row in rows]
    elif 2 * sum(numeric) <= len(numeric):
        return None
    for line in gaps:
        log.warning("Line %d of %s has an empty cell between its token ids, which is left out.", line, origin)
    return _joined_if_single([_ids(row.cells, f"Line {row.line} of {origin}") for row in rows if row.cells], origin)


def _joined_if_single(prompts: list[list[int]], origin: str) -> list[list[int]]:
    if len(prompts) > 1 and all(len(prompt) == 1 for prompt in prompts):
        log.info("%s has one token id on each line, so they are taken as one prompt.", origin)
        return [[token for (token,) in prompts]]
    return prompts


def _numbers_the_columns(names: Sequence[str]) -> bool:
    """Such as 0,1,2 or token_1,token_2. Plain 1,2,3 is more likely a prompt."""
    stem = names[0][:-1]
    starts = (0, 1) if stem.isidentifier() else (0,) if not stem else ()
    return len(names) > 1 and any(names == [f"{stem}{start + n}" for n in range(len(names))] for start in starts)


def _only_column(lines: Sequence[str], delimiters: Sequence[str], origin: str) -> list[str]:
    delimiter = _UNSPLIT
    for candidate in delimiters:
        rows = _rows(lines, candidate)
        filled = [[cell for cell in row.cells if cell.strip()] for row in rows]
        if 2 * sum(len(cells) > 1 for cells in filled) > len(rows) and field_name(filled[0][0]) not in _LONE_HEADERS:
            widest = max(filled[:_TITLE_ROWS], key=len)
            raise InputError(
                f"{origin} has several columns, such as {', '.join(f'{cell!r:.30}' for cell in widest[:4])}, and none "
                "is named prompt or text. Name one so; if each line is one prompt, add the first line: prompt"
            )
        if rows and len(filled[0]) > 1 and field_name(filled[0][0]) in _LONE_HEADERS:
            raise InputError(f"{origin} has several columns, and none is named prompt or text. Name one so.")
        if rows and all(len(row.cells) > 1 and len(cells) == 1 for row, cells in zip(rows, filled, strict=True)):
            delimiter = candidate  # A spreadsheet saved empty columns beside the prompts.
    prompts = ["".join(row.cells) for row in _rows(lines, delimiter, origin, spaced=False)]
    if prompts and field_name(prompts[0]) in _LONE_HEADERS:
        return prompts[1:]
    if prompts:
        log.info("%s has no header named prompt or text, so its first row is a prompt too.", origin)
    return prompts
