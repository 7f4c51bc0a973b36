"""Prompts from JSON Lines, or from one JSON list. A prompt is text, token ids or a list of messages."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from nspeed.cli.prompt_tables import ID_FIELDS, TEXT_FIELDS, field_name
from nspeed.datasets.rows import json_values, parse_json
from nspeed.errors import InputError

log = logging.getLogger("nspeed")

_FIELDS = (*TEXT_FIELDS, "messages", *ID_FIELDS)


def json_prompts(lines: Sequence[str], origin: str) -> list[Any]:
    prompts, field = [], None
    for place, row in _rows(lines, origin):
        if row is None or (isinstance(row, dict) and all(value in (None, "") for value in row.values())):
            continue
        if isinstance(row, dict):
            fields = {field_name(name): value for name, value in row.items()}
            # The first row settles the field, so that a row which lacks it is not read from another.
            field = field or next((name for name in _FIELDS if name in fields), None)
            if field is None and len(fields) == 1 and all(isinstance(value, str | list) for value in row.values()):
                (field,) = fields
            if field is None or field not in fields:
                wanted = "prompt or text" if field is None else repr(field)
                raise InputError(
                    f"{place} has no field {wanted}; it has {', '.join(map(repr, row))}. "
                    "Give every row its prompt in the same field, named prompt."
                )
            row = _unmasked(fields[field], fields.get("attention_mask"), place)
        if row is None or not (row.strip() if isinstance(row, str) else row != []):
            log.warning("%s has no prompt, and is left out.", place)
        elif isinstance(row, str) or _is_one_prompt(row):
            prompts.append(row)
        else:
            raise InputError(f"{place} has {json.dumps(row):.40} in place of text, token ids or messages. Correct it.")
    return prompts


def _rows(lines: Sequence[str], origin: str) -> list[tuple[str, Any]]:
    filled = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    if len(filled) > 1 and filled[0][1].startswith("[") and filled[0][1].endswith("]"):
        return [(f"Line {number} of {origin}", parse_json(line, number, origin)) for number, line in filled]
    rows = list(json_values(iter(lines), origin))
    whole = [row for _, row in rows]
    return [(origin, whole)] if _is_one_prompt(whole) else rows


def _is_one_prompt(items: object) -> bool:
    return isinstance(items, list) and (
        all(type(item) is int for item in items)
        or all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in items)
    )


def _unmasked(prompt: Any, mask: Any, place: str) -> Any:
    if mask is None or not isinstance(prompt, list) or not all(type(item) is int for item in prompt):
        return prompt
    if not isinstance(mask, list) or len(mask) != len(prompt):
        raise InputError(f"{place} has an attention_mask that is not as long as its token ids. Correct it.")
    return [token for token, attended in zip(prompt, mask, strict=True) if attended]
