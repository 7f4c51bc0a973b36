"""Takes the padding off rows of token ids, so that it costs no work and changes no output."""

import logging
from collections.abc import Sequence
from itertools import takewhile
from typing import Literal, TypeAlias

from nspeed.errors import InputError
from nspeed.runtime.model import Model

Side: TypeAlias = Literal["left", "right"]
SIDES: tuple[Side, Side] = ("left", "right")

log = logging.getLogger("nspeed")


def without_padding(
    rows: Sequence[list[int]], model: Model, pad_id: int | None = None, sides: Sequence[Side] = SIDES
) -> list[list[int]]:
    """The rows, less the run of one id at one end. With no `pad_id`, the ids that people pad with are tried."""
    if not rows or (pad_id is None and len(set(map(len, rows))) > 1):
        return list(rows)
    opening = model.tokenizer.encode("")[:1]
    found: list[tuple[list[int], int, Side]] = []
    for pad in _usual_pads(rows, model) if pad_id is None else [pad_id]:
        for side in sides:
            runs = [_run(row, pad, side) for row in rows]
            for number, (row, run) in enumerate(zip(rows, runs, strict=True), 1):
                if run == len(row) and (run > 1 or pad_id is not None):
                    raise InputError(f"Row {number} of the token ids holds only the padding id {pad}. Remove that row.")
            # The padding id is often BOS or EOS too. The longest row has no padding, so a single one there is meant.
            meant = (side == "left" and opening == [pad]) or (pad >= 0 and min(runs) == 1 and pad_id is None)
            found.append(([max(0, run - meant) for run in runs], pad, side))
    runs, pad, side = max(found, key=lambda one: sum(one[0]), default=([], 0, "left"))
    if not any(runs):
        if pad_id is None and any(_run(row, 0, end) > 1 for row in rows for end in sides):
            log.warning("The id 0 repeats at one end of a row, and is read as text. If it pads, set pad_token_id to 0.")
        return list(rows)
    if pad_id is None:
        log.info("Taking the id %d on the %s of the rows as padding.", pad, side)
    return [row[run:] if side == "left" else row[: len(row) - run] for row, run in zip(rows, runs, strict=True)]


def _usual_pads(rows: Sequence[list[int]], model: Model) -> list[int]:
    """No prompt holds a negative id. Arrays are filled with 0 by default, but that is "!" to many models."""
    own = model.tokenizer.pad_token_id
    negative = sorted({token for row in rows for token in (row[0], row[-1]) if token < 0})
    zero = [] if model.tokenizer.decode([0], skip_special_tokens=True) else [0]
    return negative or [*([] if own is None else [own]), *model.tokenizer.eos_token_ids, *zero]


def _run(row: list[int], pad: int, side: Side) -> int:
    return len(list(takewhile(lambda token: token == pad, row if side == "left" else reversed(row))))
