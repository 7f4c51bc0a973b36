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
    """The rows, less the runs of one id at their ends. With no `pad_id`, the ids that people pad with are tried."""
    if not rows or (pad_id is None and len(set(map(len, rows))) > 1):
        return list(rows)
    tokenizer = model.tokenizer
    opening = tokenizer.encode("")[:1]
    markers = {*opening, tokenizer.bos_token_id, *tokenizer.eos_token_ids}
    found: dict[tuple[int, Side], list[int]] = {}
    for pad in _usual_pads(rows, model) if pad_id is None else [pad_id]:
        for side in sides:
            runs = [_run(row, pad, side) for row in rows]
            for number, (row, run) in enumerate(zip(rows, runs, strict=True), 1):
                if run == len(row) and (run > 1 or pad_id is not None or pad not in markers):
                    raise InputError(f"Row {number} of the token ids holds only the padding id {pad}. Remove that row.")
            # The padding id is often BOS or EOS too. The longest row has no padding, so a single one there is meant.
            meant = (side == "left" and opening == [pad]) or (pad in markers and min(runs) == 1 and pad_id is None)
            if max(runs) > meant:
                found[pad, side] = [max(0, run - meant) for run in runs]
    # Beside an id that can only pad, a BOS or an EOS is part of its prompt.
    certain = {(pad, side): runs for (pad, side), runs in found.items() if pad not in markers}
    # A single BOS or EOS in some rows may be meant, but a run of them is not.
    found = certain or {key: runs for key, runs in found.items() if max(runs) > 1} or found
    pads = sorted({pad for pad, _ in found})
    if len(pads) > 1:
        raise InputError(f"Both {pads[0]} and {pads[1]} may pad the rows of token ids. Set pad_token_id to the one.")
    if len(found) > 1 and not certain:
        raise InputError(
            f"The id {pads[0]} may pad the rows of token ids on the left or on the right, and be BOS or EOS at the "
            "other end. Give an attention_mask, or pad with -1."
        )
    if not found and pad_id is None and any(_run(row, 0, side) > 1 for row in rows for side in sides):
        raise InputError(
            "The id 0 repeats at one end of a row of token ids, and is text to this model. "
            "Set pad_token_id to 0 if it pads, or else to an id that the rows lack."
        )
    if found and pad_id is None:
        log.info("Taking the id %d on the %s of the rows as padding.", pads[0], " and ".join(side for _, side in found))
    left, right = ({end: runs for (_, end), runs in found.items()}.get(side, [0] * len(rows)) for side in SIDES)
    return [row[start : len(row) - end] for row, start, end in zip(rows, left, right, strict=True)]


def _usual_pads(rows: Sequence[list[int]], model: Model) -> list[int]:
    """No prompt holds a negative id. Arrays are filled with 0 by default, but that is "!" to many models."""
    own = model.tokenizer.pad_token_id
    negative = sorted({token for row in rows for token in (row[0], row[-1]) if token < 0})
    zero = [] if model.tokenizer.decode([0], skip_special_tokens=True) else [0]
    return negative or [*([] if own is None else [own]), *model.tokenizer.eos_token_ids, *zero]


def _run(row: list[int], pad: int, side: Side) -> int:
    return len(list(takewhile(lambda token: token == pad, row if side == "left" else reversed(row))))
