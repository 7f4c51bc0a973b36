"""Converts between lists of ids and torch tensors, for callers, streamers, stopping criteria and logits processors."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from nspeed.errors import InputError, OptionError
from nspeed.formats.source import Floats
from nspeed.runtime.model import Model
from nspeed.runtime.padding import SIDES, without_padding
from nspeed.runtime.results import Result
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


def generate_with_hooks(
    model: Model, prompt: list[int], shown: list[int], streamer: Any, stopping_criteria: Any, options: Mapping[str, Any]
) -> Result:
    """`shown` is what the returned row starts with. As in neural-speed, the hooks see that and the new ids."""
    logits_processor = options.get("logits_processor")
    streamed = 0

    def stream(new: list[int]) -> None:
        nonlocal streamed
        for token in new[streamed:] if streamer is not None else []:
            streamer.put(tensor([[token]]))
        streamed = len(new)

    def after_token(ids: list[int], scores: Floats) -> bool:
        new = ids[len(prompt) :]
        stream(new)
        criteria = _each(stopping_criteria)
        return any(np.any(np.asarray(stops(tensor([shown + new]), tensor(scores[None])))) for stops in criteria)

    def process(ids: list[int], scores: Floats) -> Floats:
        batch = tensor(scores[None])
        for processor in _each(logits_processor):
            batch = processor(tensor([ids]), batch)
        return np.asarray(batch[0], np.float32)

    hooks: dict[str, Any] = {
        "stopping_criteria": after_token,
        "logits_processor": process if logits_processor else None,
    }
    try:
        with model.stream(prompt, **{**options, **hooks}) as pieces:
            # With skip_prompt, a streamer drops what it gets first, which must not be the reply's first token.
            if streamer is not None and (shown or getattr(streamer, "skip_prompt", False)):
                streamer.put(tensor([shown or prompt]))
            for _ in pieces:
                pass
        assert pieces.result is not None
        stream(pieces.result.token_ids)  # No criterion is asked about an EOS.
        return pieces.result
    finally:
        if streamer is not None:
            streamer.end()  # Another thread may be waiting on it.


def _each(hooks: Any) -> list[Any]:
    """transformers' lists can be called as one, and a plain list cannot."""
    return [] if not hooks else [hooks] if callable(hooks) else list(hooks)
