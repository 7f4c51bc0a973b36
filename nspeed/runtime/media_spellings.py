"""What some processors do to a prompt's text around the placeholders of images and sounds."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from nspeed.runtime.media_chats import Chat, is_chat
from nspeed.runtime.tokenizer import Tokenizer


def unnumbered(prompt: object, spelling: str, placeholder: str) -> object:
    """Text or a chat, with the placeholder wherever it has `spelling` with a number for its "{n}"."""
    pattern = re.compile(r"\d+".join(map(re.escape, spelling.split("{n}", 1))))

    def respelled(value: Any, keys: tuple[str, ...]) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda _: placeholder, value)
        if isinstance(value, list | tuple):
            return [respelled(item, keys) if isinstance(item, str | Mapping) else item for item in value]
        if isinstance(value, Mapping) and keys and keys[0] in value:
            return {**value, keys[0]: respelled(value[keys[0]], keys[1:])}
        return value

    return respelled(prompt, ("content", "text")) if isinstance(prompt, str) or is_chat(prompt) else prompt


def without_gaps(chat: Chat, placeholders: Collection[str]) -> Chat:
    """Parts of text would be joined by line breaks, which such a model has never seen after a placeholder."""

    def joined(message: Any) -> Any:
        parts = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(parts, list):
            return message
        texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
        if not all(isinstance(text, str) for text in texts):
            return message
        content = "".join(text if text in placeholders else f"{text}\n" for text in texts)
        return {**message, "content": content.removesuffix("\n")}

    return [joined(message) for message in chat]


def before_bos(text: str, placeholder: str, count: int, tokenizer: Tokenizer) -> str:
    """BOS goes after the placeholders that the text begins with. Text without any is left to the chat template."""
    if placeholder not in text:
        if tokenizer.chat_template is not None:
            return text
        text = placeholder * count + text
    bos, start = "" if tokenizer.bos_token_id is None else tokenizer.decode([tokenizer.bos_token_id]), 0
    while placeholder and text.startswith(placeholder, start):
        start += len(placeholder)
    return text if bos in text else text[:start] + bos + text[start:]
