"""Turns the chats of a user's data set into tokens, as the model saw them in training."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from nspeed.errors import InputError
from nspeed.quantize.calibration.corpus.chats import TODAY, transcript
from nspeed.runtime.chat.messages import standard_messages, uses_tools, with_system, with_tools
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from nspeed.datasets.chats import Chat

_log = logging.getLogger("nspeed")


def chat_encoder(tokenizer: Tokenizer) -> Callable[["Chat"], list[int]]:
    if tokenizer.chat_template is None:
        _log.warning("This model has no chat template, so the chats are read as 'User: ...' and 'Assistant: ...'.")
    return partial(_encoded, tokenizer)


def _encoded(tokenizer: Tokenizer, chat: "Chat") -> list[int]:
    def render(messages: Any, tools: Any) -> str:
        probe, messages = tokenizer.probe(tokenizer.template_for(bool(tools))), list(messages)
        if tools or uses_tools(messages):
            messages = with_tools(messages, tools, probe.tool_use)
        listed = tools if tools and probe.tool_use.lists_tools else None
        return tokenizer.chat_text(with_system(messages, probe), False, listed, TODAY)

    try:
        messages = standard_messages(chat.messages)
        if tokenizer.chat_template is None:
            return tokenizer.encode(transcript({"messages": messages}) + "\n\n")
        return tokenizer.encode_rendered(render, messages, chat.tools)
    except InputError as error:
        raise InputError(f"{chat.place} cannot be used: {error}") from None
