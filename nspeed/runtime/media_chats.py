"""Images and sounds in a chat: the parts of messages that hold them or mark their places."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

from nspeed.errors import InputError
from nspeed.media.sources import is_data_url
from nspeed.runtime.media_options import ARGUMENTS, NOUNS
from nspeed.runtime.tokenizer import Tokenizer

Chat: TypeAlias = Sequence[Any]

_PART_TYPES = {"image": "image", "image_url": "image", "audio": "audio"}  # A part's type -> its medium


def is_chat(prompt: object) -> TypeGuard[Chat]:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _parts(message: object) -> list[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _medium(part: object) -> str | None:
    kind = part.get("type") if isinstance(part, Mapping) else None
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


def chat_media(chat: Chat) -> list[str]:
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


def chat_with_media(chat: Chat, texts: Mapping[str, str], counts: Mapping[str, int], tokenizer: Tokenizer) -> Chat:
    """The chat in a form whose rendering has the placeholder `texts`.

    Media for which the chat marks no place go before the text of the user's last message.
    """
    if not all(isinstance(message, Mapping) for message in chat):
        return chat  # Rendering it says what is wrong.
    contents = [_parts(message) for message in chat]
    last = max((at for at, message in enumerate(chat) if message.get("role") == "user"), default=len(chat) - 1)
    parts = [part for content in contents for part in content]
    written = "".join(str(part.get("text", "") if isinstance(part, Mapping) else part) for part in parts)
    unplaced = [medium for medium, text in texts.items() if medium not in map(_medium, parts) and text not in written]
    contents[last] = [*({"type": medium} for medium in unplaced for _ in range(counts[medium])), *contents[last]]

    marks = {medium: _mark(medium, text, tokenizer) for medium, text in texts.items()}
    return [
        {**message, "content": [marks.get(_medium(part) or "", part) for part in content]}
        if any(map(_medium, content))
        else message
        for message, content in zip(chat, contents, strict=True)
    ]


def _mark(medium: str, text: str, tokenizer: Tokenizer) -> dict[str, str]:
    """The part that makes the template write the placeholder. One that was made for text alone gets it as text."""
    if tokenizer.chat_template is not None:
        try:
            probe = [{"role": "user", "content": [{"type": medium}, {"type": "text", "text": "Hi"}]}]
            if text in tokenizer.decode(tokenizer.encode_chat(probe)):
                return {"type": medium}
        except InputError:
            pass
    return {"type": "text", "text": text}
