"""Text to token ids and back, exactly as the checkpoint's own tokenizer does it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nspeed.errors import InputError
from nspeed.formats import tokenizer_keys as keys
from nspeed.formats.json_keys import damaged_key, get_json
from nspeed.formats.metadata import get_bool, get_int, get_ints, get_str
from nspeed.formats.source import Metadata
from nspeed.runtime.tokenizer_limits import check_limit
from nspeed.runtime.vocabulary import Vocabulary

_PAD_ID = "tokenizer.ggml.padding_token_id"
MOST_EOS_IDS = 1024  # Beam search ranks that many candidates for each beam.


class Tokenizer:
    """The tokenizer in a model file. It is safe to use from several threads."""

    def __init__(self, metadata: Metadata) -> None:
        self.vocabulary = Vocabulary(metadata)
        self.eos_token_ids: tuple[int, ...] = eos_token_ids(metadata)
        self.bos_token_id: int | None = _token_id(metadata, keys.BOS_ID)
        self.pad_token_id: int | None = _token_id(metadata, _PAD_ID)
        self.chat_template: str | None = get_str(metadata, keys.CHAT_TEMPLATE, None) or None
        self._tool_template = get_str(metadata, f"{keys.CHAT_TEMPLATE}.tool_use", None)
        self._chat_adds_tokens = get_bool(metadata, keys.CHAT_ADDS_SPECIAL_TOKENS, False)
        self._special_tokens = _special_tokens(metadata)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`. `add_special_tokens` adds those, such as BOS, that the model expects around it."""
        return self.vocabulary.encode(text, add_special_tokens)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of `ids`. A spare row of the embedding, which has no token, adds nothing."""
        vocabulary = self.vocabulary
        return vocabulary.clean_up(vocabulary.raw_text(vocabulary.with_text(ids, skip_special_tokens)))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True) -> list[int]:
        """The ids of a conversation in the model's chat template, by default up to where the reply starts."""
        return self.encode_chat_text(self.chat_text(messages, add_generation_prompt))

    def encode_chat_text(self, text: str) -> list[int]:
        """A tokenizer's template writes BOS itself if the model wants one. A processor's may leave that to us."""
        bos = self._special_tokens.get("bos_token")
        return self.encode(text, self._chat_adds_tokens and not (bos and text.startswith(bos)))

    def chat_text(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        tools: list[dict[str, Any]] | None = None,
    ) -> str:
        """What the chat template makes of a conversation. Some models have a second template for `tools`."""
        template = (self._tool_template if tools else None) or self.chat_template
        if template is None:
            raise InputError("This model has no chat template. Give it plain text, or use a chat or instruct model.")
        from nspeed.runtime.chat import render_chat  # Only a chat pays for importing Jinja.

        return render_chat(template, messages, self._special_tokens, add_generation_prompt, tools)


def eos_token_ids(metadata: Metadata) -> tuple[int, ...]:
    """Every id that ends generation. A file from another tool lists just one."""
    if keys.EOS_IDS not in metadata:
        only = _token_id(metadata, keys.EOS_ID)
        return () if only is None else (only,)
    check_limit(np.size(metadata[keys.EOS_IDS]), MOST_EOS_IDS, "EOS ids")
    ids = tuple(get_ints(metadata, keys.EOS_IDS))
    if not all(0 <= one < 2**32 for one in ids):
        raise damaged_key(keys.EOS_IDS)
    return ids


def _token_id(metadata: Metadata, key: str) -> int | None:
    """Converters have written -1, signed or not, for "none"."""
    token_id = get_int(metadata, key, -1)
    if not -1 <= token_id < 2**32:
        raise damaged_key(key)
    return None if token_id in (-1, 2**32 - 1) else token_id


def _special_tokens(metadata: Metadata) -> dict[str, str]:
    tokens = get_json(metadata, keys.SPECIAL_TOKENS, {})
    if not all(isinstance(text, str) for text in tokens.values()):
        raise damaged_key(keys.SPECIAL_TOKENS)
    return tokens
