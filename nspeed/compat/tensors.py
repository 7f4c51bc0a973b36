"""Between torch's tensors and lists of ids. torch is used only if the calling program has imported it."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from nspeed.errors import InputError, OptionError
from nspeed.runtime.model import Model
from nspeed.runtime.padding import SIDES, without_padding
from nspeed.utils.validation import is_integer, whole_number


def tensor(values: Any) -> Any:
    torch = sys.modules.get("torch")
    return np.array(values) if torch is None else torch.tensor(values)


def id_rows(values: Any, name: str = "input_ids") -> list[list[int]]:
    rows = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(rows, list | tuple) and rows:
        rows = [rows] if is_integer(rows[0]) else [row.tolist() if hasattr(row, "tolist") else row for row in rows]
        if all(isinstance(row, list | tuple) and row and all(map(is_integer, row)) for row in rows):
            return [list(map(int, row)) for row in rows]
    raise InputError(f"{name} must hold whole numbers in the shape [batch, tokens], not {values!r:.60}.")


def pad_id(options: Mapping[str, Any], tokenizer: Any) -> int | None:
    given = options.get("pad_token", options.get("pad_token_id", -1))
    given = getattr(tokenizer, "pad_token_id", None) if given == -1 else given
    return None if given is None else whole_number("pad_token", given, 0)


def unpadded(rows: list[list[int]], model: Model, options: Mapping[str, Any], tokenizer: Any) -> list[list[int]]:
    """As in neural-speed, a single row is never taken to be padded."""
    side = options.get("padding_side")
    if side not in (None, *SIDES):
        raise OptionError(f"padding_side cannot be {side!r}. Use left or right.")
    if "attention_mask" in options:
        given = options["attention_mask"]
        mask = id_rows(np.asarray(given, np.int64) if hasattr(given, "shape") else given, "attention_mask")
        if list(map(len, mask)) != list(map(len, rows)):
            raise InputError("attention_mask must have the shape of input_ids.")
        return [[token for token, seen in zip(*pair, strict=True) if seen] for pair in zip(rows, mask, strict=True)]
    if len(rows) == 1 or options.get("ignore_padding"):
        return rows
    return without_padding(rows, model, pad_id(options, tokenizer), SIDES if side is None else [side])
