"""Where in a chat's prompt a later prompt is likely to branch off, so that a recurrent state is worth saving there.

The places are found in the tokens, by what the model's template writes before them. So it does not matter who
rendered the chat. A wrong guess costs time, and changes no output.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nspeed.errors import Error
from nspeed.runtime.cache.prefix_cache import shared_length

# What follows the opening of a reply in its prompt is short: the start of a thought, or an empty one.
_LONGEST_TAIL = 64


def _ends_of(part: list[int], tokens: Sequence[int]) -> list[int]:
    if not 0 < len(part) <= len(tokens):
        return []
    windows = np.lib.stride_tricks.sliding_window_view(np.array(tokens, np.int64), len(part))
    return [int(start) + len(part) for start in np.flatnonzero((windows == part).all(axis=1))]


class ChatMarks:
    def __init__(self, encode_chat: Callable[[Sequence[Mapping[str, Any]], bool], list[int]]) -> None:
        self._encode_chat = encode_chat

    def _encode(self, *turns: tuple[str, str], opens_reply: bool = True) -> list[int]:
        try:
            return self._encode_chat([{"role": role, "content": text} for role, text in turns], opens_reply)
        except Error:  # There is no template, or it has no such role.
            return []

    @cached_property
    def _before_reply(self) -> list[int]:
        """As much of a reply's opening as stays once it is history. A template may then drop the thought."""
        question = ("user", "a")
        asked, prompt = self._encode(question, opens_reply=False), self._encode(question)
        history = self._encode(question, ("assistant", "b"), ("user", "c"))
        return prompt[shared_length(asked, prompt) : shared_length(prompt, history)]

    @cached_property
    def _after_system(self) -> list[int]:
        texts = (("a", "c"), ("b", "c"), ("a", "d"))
        chat, other_system, other_user = (self._encode(("system", system), ("user", user)) for system, user in texts)
        return chat[shared_length(chat, other_system) + 1 : shared_length(chat, other_user)]

    def reply_start(self, tokens: Sequence[int]) -> int:
        """Where the reply that a prompt asks for starts in the next turn's prompt, or else the prompt's length."""
        tail = tokens[-_LONGEST_TAIL - len(self._before_reply) :]
        return len(tokens) - len(tail) + max(_ends_of(self._before_reply, tail), default=len(tail))

    def system_end(self, tokens: Sequence[int]) -> int:
        """Where the user's first words start, or else 0."""
        return min(_ends_of(self._after_system, tokens), default=0)
