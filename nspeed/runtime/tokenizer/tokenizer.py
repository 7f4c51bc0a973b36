"""Text to token ids and back, exactly as the checkpoint's own tokenizer does it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from nspeed.errors import InputError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import damaged_key, get_bool, get_int, get_ints, get_json, get_str
from nspeed.formats.source import Metadata
from nspeed.runtime.chat.control_tokens import ControlTokens
from nspeed.runtime.tokenizer.limits import check_limit
from nspeed.runtime.tokenizer.vocabulary import Vocabulary

Messages: TypeAlias = Sequence[Mapping[str, Any]]

MOST_EOS_IDS = 1024  # Beam search ranks that many candidates for each beam.


class Tokenizer:
    """The tokenizer in a model file. It is safe to use from several threads."""

    def __init__(self, metadata: Metadata) -> None:
        self.vocabulary = Vocabulary(metadata)
        self._special_tokens = _special_tokens(metadata)
        self.eos_token_ids: tuple[int, ...] = eos_token_ids(metadata)
        self.bos_token_id: int | None = _token_id(metadata, keys.BOS_ID)
        self.pad_token_id: int | None = _token_id(metadata, keys.PAD_ID)
        self.chat_template: str | None = get_str(metadata, keys.CHAT_TEMPLATE, None) or None
        self._tool_template = get_str(metadata, f"{keys.CHAT_TEMPLATE}.tool_use", None)
        self._chat_adds_tokens = get_bool(metadata, keys.CHAT_ADDS_SPECIAL_TOKENS, False)
        self._chat_starts_with_bos = get_bool(metadata, keys.CHAT_STARTS_WITH_BOS, False)
        self.allow_special_tokens = False  # Whether the text of messages is trusted to spell them.

    def own_token_id(self, role: str) -> int | None:
        """The id that the tokenizer itself gives a role such as "bos". `bos_token_id` may be the config's."""
        token = self._special_tokens.get(f"{role}_token")
        return self.vocabulary.id_of(token) if token else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`. `add_special_tokens` adds those, such as BOS, that the model expects around it."""
        return self.vocabulary.encode(text, add_special_tokens)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of `ids`. A spare row of the embedding, which has no token, adds nothing."""
        vocabulary = self.vocabulary
        return vocabulary.clean_up(vocabulary.raw_text(vocabulary.with_text(ids, skip_special_tokens)))

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True) -> list[int]:
        """The ids of a conversation in the model's chat template, by default up to where the reply starts."""
        return self.encode_rendered(lambda chat, _: self.chat_text(chat, add_generation_prompt), messages)

    def encode_rendered(
        self,
        render: Callable[[Any, Any], str],
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] = (),
        placeholders: Collection[str] = (),
        check: Callable[[str], None] | None = None,
    ) -> list[int]:
        """The ids of `render(messages, tools)`, which goes through `chat_text`. `check` sees that text first.

        Only `render` makes control tokens. What the messages and tools hold stays text, but for `placeholders`.
        """
        text, bos = render(messages, tools), self._special_tokens.get("bos_token")
        if check:
            check(text)
        # A tokenizer's template writes BOS itself if the model wants one. A processor's may leave that to us.
        framed = self._chat_adds_tokens and not (bos and text.startswith(bos))
        ids = self.encode(text, framed)
        if not self.allow_special_tokens:
            marked = [[self._controls.marked(one, placeholders) for one in given] for given in (messages, tools)]
            if marked != [list(messages), list(tools)]:
                spelled = self._controls.others_spell(messages, placeholders)
                ids = self._controls.only_templates(ids, render(*marked), framed, spelled)
        if self._chat_starts_with_bos and self.bos_token_id is not None and ids[:1] != [self.bos_token_id]:
            ids.insert(0, self.bos_token_id)
        return ids

    @cached_property
    def _controls(self) -> ControlTokens:
        return ControlTokens(self.vocabulary, f"{self.chat_template} {self._tool_template}")

    def chat_text(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        tools: list[dict[str, Any]] | None = None,
    ) -> str:
        """What the chat template makes of a conversation. Some models have a second template for `tools`."""
        template = (self._tool_template if tools else None) or self.chat_template
        if template is None:
            raise InputError("This model has no chat template. Give it plain text, or use a chat or instruct model.")
        from nspeed.runtime.chat.messages import render_chat  # Only a chat pays for importing Jinja.

        return render_chat(template, messages, self._special_tokens, add_generation_prompt, tools)


def eos_token_ids(metadata: Metadata) -> tuple[int, ...]:
    """Every id that ends generation: those that the configs list, and the tokenizer's own."""
    check_limit(np.size(metadata.get(keys.EOS_IDS, ())), MOST_EOS_IDS, "EOS ids")
    ids, own = tuple(get_ints(metadata, keys.EOS_IDS, ())), _token_id(metadata, keys.EOS_ID)
    if not all(0 <= one < 2**32 for one in ids):
        raise damaged_key(keys.EOS_IDS)
    return ids if own is None or own in ids else (*ids, own)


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
