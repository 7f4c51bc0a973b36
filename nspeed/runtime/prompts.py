"""Tells the kinds of prompt apart: text, token ids, a chat, embeddings, or a list of any of these."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from nspeed.errors import InputError
from nspeed.formats.source import Floats
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]


def _items(prompt: object) -> Sequence[Any]:
    """The items of a list, a NumPy array or a tensor; nothing for anything else."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    return prompt if isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes) else ()


def as_batch(prompt: object) -> Sequence[Any] | None:
    """The prompts of a list of prompts, or None for a single one."""
    items = _items(prompt)
    return items if items and (isinstance(items[0], str | list | tuple) or _items(items[0])) else None


def prompt_ids(prompt: object, tokenizer: Tokenizer) -> Sequence[Any]:
    """The tokens of one prompt. Empty text starts from the BOS token, as in transformers."""
    if isinstance(prompt, str):
        ids = tokenizer.encode(prompt)
        return [tokenizer.bos_token_id] if not ids and tokenizer.bos_token_id is not None else ids
    if as_batch(prompt) is not None:
        raise InputError("Expected one prompt, not a list of prompts.")
    items = _items(prompt)
    if not items and not isinstance(prompt, list | tuple):
        raise InputError(f"A prompt is text, a list of token ids or a list of messages, not {prompt!r:.40}.")
    return tokenizer.encode_chat(items) if items and isinstance(items[0], Mapping) else items


def as_embedding_batch(embeddings: Any) -> Sequence[Any] | None:
    """The arrays of a list of them, or of an array [prompts, tokens, width]. None for a single one."""
    if isinstance(embeddings, list | tuple):
        return embeddings if embeddings and getattr(embeddings[0], "ndim", 0) > 1 else None
    return list(embeddings) if getattr(embeddings, "ndim", 0) == 3 else None


def embedding_rows(embeddings: Any, width: int) -> Floats:
    """A float32 copy of one prompt's embeddings, from a NumPy array or a tensor."""
    expected = f"inputs_embeds must be an array of numbers with the shape [tokens, {width}]"
    try:
        # NumPy can read neither a bfloat16 tensor nor one that tracks gradients.
        values = embeddings.detach().float().numpy() if hasattr(embeddings, "detach") else embeddings
        rows = np.array(values, np.float32, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"{expected}: {error}.") from None
    if rows.ndim != 2 or rows.shape[1] != width:
        raise InputError(f"{expected}, not {list(rows.shape)}.")
    if not np.isfinite(rows).all():
        raise InputError("inputs_embeds holds a NaN or an infinity.")
    return rows
