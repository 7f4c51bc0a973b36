"""Prompts from JSON Lines, or from one JSON list. A prompt is text, token ids or a list of messages."""

import json
import logging
import re
from collections.abc import Sequence
from typing import Any

from nspeed.datasets.files import json_values, parse_json
from nspeed.errors import InputError

log = logging.getLogger("nspeed")

TEXT_FIELDS = ("prompt", "text")
ID_FIELDS = ("input_ids", "prompt_token_ids", "token_ids")
_FIELDS = (*TEXT_FIELDS, "messages", *ID_FIELDS)


class UnpaddedIds(list[int]):
    """Token ids whose attention mask has said what is padding, so that nothing more is taken for it."""


def field_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def json_prompts(lines: Sequence[str], origin: str, named: str | None = None) -> list[Any]:
    """`named` is the field that holds each row's prompt, if the user has named one."""
    prompts, field = [], None if named is None else field_name(named)
    rows = _rows(lines, origin)
    if named is None and _is_one_prompt(whole := [row for _, row in rows]):
        rows = [(origin, whole)] if whole else []
    for place, row in rows:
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
                    "Every row needs its prompt in the same field, which --prompt_field can name."
                )
            if sum(field_name(name) == field for name in row) > 1:
                raise InputError(f"{place} has several fields named {field!r}. Rename all but one.")
            row = unmasked(fields[field], fields.get("attention_mask"), place)
        elif named is not None:
            raise InputError(f"{place} is no object, so it has no field {named!r}. Leave --prompt_field out.")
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
    return list(json_values(iter(lines), origin))


def _is_one_prompt(items: object) -> bool:
    return isinstance(items, list) and (
        all(type(item) is int for item in items)
        or all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in items)
    )


def unmasked(prompt: Any, mask: Any, place: str) -> Any:
    if mask is None or not isinstance(prompt, list) or not all(type(item) is int for item in prompt):
        return prompt
    if not isinstance(mask, list) or len(mask) != len(prompt) or any(one not in (0, 1) for one in mask):
        raise InputError(f"{place} has an attention_mask that is not a 0 or a 1 for each token id. Correct it.")
    if not any(mask):
        raise InputError(f"{place} has an attention_mask that leaves no token. Correct it, or remove that row.")
    return UnpaddedIds(token for token, attended in zip(prompt, mask, strict=True) if attended)
