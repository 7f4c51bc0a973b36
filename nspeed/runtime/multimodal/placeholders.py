"""Images and sounds in a chat: the parts of messages that hold them or mark their places."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

from nspeed.errors import InputError
from nspeed.media.sources import is_data_url
from nspeed.runtime.multimodal.options import ARGUMENTS, NOUNS
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

Chat: TypeAlias = Sequence[Any]

_PART_TYPES = {"image": "image", "image_url": "image", "audio": "audio"}  # A part's type -> its medium


def is_chat(prompt: object) -> TypeGuard[Chat]:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _parts(message: object) -> list[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _medium(part: object) -> str | None:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind in ("video", "video_url", "input_video"):  # A template would write a placeholder that nothing fills.
        raise InputError("nspeed does not take video. Give some of its frames as images.")
    return _PART_TYPES.get(kind) if isinstance(kind, str) else None


def _held(part: Mapping[str, Any], medium: str) -> Any:
    """A chat often comes from someone else, who must not make this machine read its files or call its network."""
    item = next((part[key] for key in (medium, part["type"], "url", "path") if part.get(key) is not None), None)
    item = item.get("url") if isinstance(item, Mapping) else item
    if isinstance(item, str) and not is_data_url(item):
        raise InputError(
            f"A message may hold its {NOUNS[medium]} as a data URL, but not name it by a path or an address. "
            f'Write {{"type": "{medium}"}} there, and give the file as {ARGUMENTS[medium]}= or --{medium}.'
        )
    return item


def chat_media(prompt: object) -> list[str]:
    """The media that a chat has parts for. Any other prompt has none."""
    chat = prompt if is_chat(prompt) else ()
    return list(dict.fromkeys(filter(None, (_medium(part) for message in chat for part in _parts(message)))))


def media_parts(chat: Chat, given: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """The items of each medium in the chat's order. A part that holds none takes the next of those that are given."""
    items = dict(given)
    parts = [part for message in chat for part in _parts(message)]
    for medium in chat_media(chat):
        held = [_held(part, medium) for part in parts if _medium(part) == medium]
        own = list(given.get(medium, ()))
        if (places := sum(item is None for item in held)) != len(own):
            raise InputError(
                f'The chat has {places} empty parts of the type "{medium}", and {len(own)} {NOUNS[medium]}s come with '
                "it. Give one for each."
            )
        items[medium] = [own.pop(0) if item is None else item for item in held]
    return items


def chat_with_media(
    chat: Chat, texts: Mapping[str, str], written: Mapping[str, str], counts: Mapping[str, int], tokenizer: Tokenizer
) -> Chat:
    """The chat in a form whose rendering has the placeholder `texts`.

    Media for which the chat marks no place go before the text of the user's last message. `written` has what
    to write for each medium where the template does not know it.
    """
    if not all(isinstance(message, Mapping) for message in chat):
        return chat  # Rendering it says what is wrong.
    contents = [_parts(message) for message in chat]
    last = max((at for at, message in enumerate(chat) if message.get("role") == "user"), default=len(chat) - 1)
    parts = [part for content in contents for part in content]
    typed = "".join(str(part.get("text", "") if isinstance(part, Mapping) else part) for part in parts)
    unplaced = [medium for medium, text in texts.items() if medium not in map(_medium, parts) and text not in typed]
    contents[last] = [*({"type": medium} for medium in unplaced for _ in range(counts[medium])), *contents[last]]

    marks = {medium: _mark(medium, text, written[medium], tokenizer) for medium, text in texts.items()}
    return [
        {**message, "content": [marks.get(_medium(part) or "", part) for part in content]}
        if any(map(_medium, content))
        else message
        for message, content in zip(chat, contents, strict=True)
    ]


def _mark(medium: str, text: str, written: str, tokenizer: Tokenizer) -> dict[str, str]:
    """The part that makes the template write the placeholder. One that was made for text alone gets it as text."""
    if tokenizer.chat_template is not None:
        try:
            probe = [{"role": "user", "content": [{"type": medium}, {"type": "text", "text": "Hi"}]}]
            if text in tokenizer.decode(tokenizer.encode_chat(probe)):
                return {"type": medium}
        except InputError:
            pass
    return {"type": "text", "text": written}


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
    """Join each message's parts by line breaks, except after a placeholder, where the model has never seen one."""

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
