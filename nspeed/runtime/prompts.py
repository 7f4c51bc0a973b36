"""Tells the kinds of prompt apart: text, token ids, a chat, or a list of any of these."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from nspeed.errors import InputError
from nspeed.runtime.tokenizer import Tokenizer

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
