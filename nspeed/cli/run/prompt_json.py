"""The records of JSON Lines or of a JSON list, whose prompts are text, token ids or lists of messages."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from nspeed.cli.run.records import ID_FIELDS, TEXT_FIELDS, PromptTemplate, Record, field_name, unmasked
from nspeed.datasets.files import json_values, parse_json
from nspeed.errors import InputError

_FIELDS = (*TEXT_FIELDS, "messages", *ID_FIELDS)
_FIRST_ROWS = 20


def json_records(
    lines: Iterable[str], origin: str, named: str | None = None, template: PromptTemplate | None = None
) -> Iterator[Record]:
    """`named` is the field that holds each row's prompt, if the user has named one."""
    field, rows = None if named is None else field_name(named), _rows(lines, origin)
    first = list(islice(rows, _FIRST_ROWS))
    if named is None and template is None and first and _is_one_prompt([first[0][1]]):
        first += rows
        if _is_one_prompt(whole := [row for _, row in first]):
            first = [(origin, whole)]
    # The first rows settle the field, so that a row which lacks it is not read from another.
    field = field or _usual_field([row for _, row in first if isinstance(row, dict)])
    for place, row in chain(first, rows):
        fields = row if isinstance(row, dict) else {} if isinstance(row, InputError) else {"prompt": row}
        try:
            if isinstance(row, InputError):
                raise row
            if all(value in (None, "") for value in fields.values()):
                record = Record.blank(fields, place, "prompt")
            elif not isinstance(row, dict):
                if named is not None or template:
                    flag = "--prompt_template" if template else "--prompt_field"
                    raise InputError(f"{place} is no object, so it has no field for {flag}. Leave that out.")
                record = _checked(fields, row, place)
            elif template:
                record = _filled(template, row, place)
            else:
                record = _checked(fields, _prompt(row, field, place), place)
        except InputError as error:
            record = Record(fields, error=str(error))
        yield record


def _rows(lines: Iterable[str], origin: str) -> Iterator[tuple[str, Any]]:
    """Each row's place and value. A line that is not JSON has its error as its value."""
    filled = ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
    top = list(islice(filled, 2))
    first = top[0][1] if top else ""
    if first == "{" or (first.startswith("[") and not (len(top) > 1 and first.endswith("]"))):  # One document.
        yield from json_values(iter(lines), origin)
        return
    for number, line in chain(top, filled):
        try:
            value = parse_json(line, number, origin)
        except InputError as error:
            value = error
        yield f"Line {number} of {origin}", value


def _usual_field(rows: list[dict[str, Any]]) -> str | None:
    """One with a usual name, or else the only one."""
    names = [set(map(field_name, row)) for row in rows]
    lone = set().union(*names)
    is_lone = len(lone) == 1 and any(isinstance(value, str | list) for row in rows for value in row.values())
    return next((name for own in names for name in _FIELDS if name in own), lone.pop() if is_lone else None)


def _value(row: dict[str, Any], field: str, place: str) -> Any:
    values = [value for name, value in row.items() if field_name(name) == field]
    if len(values) > 1:
        raise InputError(f"{place} has several fields named {field!r}. Rename all but one.")
    return values[0] if values else None


def _prompt(row: dict[str, Any], field: str | None, place: str) -> Any:
    if field is None or field not in map(field_name, row):
        wanted = "prompt or text" if field is None else repr(field)
        raise InputError(
            f"{place} has no field {wanted}; it has {', '.join(map(repr, row))}. "
            "Every row needs its prompt in the same field, which --prompt_field can name."
        )
    return unmasked(_value(row, field, place), _value(row, "attention_mask", place), place)


def _filled(template: PromptTemplate, row: dict[str, Any], place: str) -> Record:
    if error := template.missing(set(map(field_name, row)), place, f"it has {', '.join(map(repr, row))}"):
        raise InputError(error)
    return template.record(row, {name: cell_text(_value(row, name, place)) for name in template.names}, place)


def cell_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _checked(fields: dict[str, Any], prompt: Any, place: str) -> Record:
    if prompt is None or not (prompt.strip() if isinstance(prompt, str) else prompt != []):
        return Record.blank(fields, place, "prompt")
    if not (isinstance(prompt, str) or _is_one_prompt(prompt)):
        raise InputError(f"{place} has {json.dumps(prompt):.40} in place of text, token ids or messages. Correct it.")
    return Record(fields, prompt)


def _is_one_prompt(items: object) -> bool:
    return isinstance(items, list) and (
        all(type(item) is int for item in items)
        or all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in items)
    )
