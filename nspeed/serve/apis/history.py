"""The messages of a request, in the form of the runtime's chat layer."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nspeed.errors import InputError
from nspeed.media.images import stated_pixels
from nspeed.media.sources import is_data_url, read_bytes
from nspeed.serve.errors import ApiError, Document
from nspeed.serve.fields import unsupported

# Each image is decoded and scaled before its tokens can be counted, and a small file can hold a huge one.
MOST_IMAGES = 32
MOST_PIXELS = 400 * 10**6

# Claude Code starts its system prompt with this, and proxies pass it on. No prefix could be reused, since it varies.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\s]*;)*\s*")
_THOUGHT_PREFIX = "nspeed:"


def content(parts: Iterable[str | bytes]) -> str | list[Document]:
    """A message's content, from its texts and the files of its images."""
    parts = list(parts)
    if len(texts := [part for part in parts if isinstance(part, str)]) == len(parts):
        return "\n".join(texts)
    return [{"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one} for one in parts]


def image_file(url: str, param: str) -> bytes:
    """Only bytes go on to the runtime, which would take a string for a path or an address."""
    if not is_data_url(url):
        raise unsupported(param, "this server opens no URL or file, so send the image itself, in base64")
    try:
        return read_bytes(url, f"The image in {param}")
    except InputError as error:
        raise ApiError(str(error), param, code="invalid_value") from None


def tool_call(call_id: str, name: str, arguments: str | Mapping[str, Any]) -> Document:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_messages(given: Iterable[Document], param: str) -> list[Document]:
    """The last step of every API's translation."""
    messages = list(_with_images_after_results(given))
    images = [part["image"] for message in messages for part in _parts(message, "image")]
    if len(images) > MOST_IMAGES:
        raise ApiError(
            f"There are {len(images)} images in {param}, and the limit is {MOST_IMAGES}. Leave some out.", param
        )
    if sum(map(stated_pixels, images)) > MOST_PIXELS:
        raise ApiError(
            f"The images in {param} have more than {MOST_PIXELS / 1e6:g} million pixels together. Scale them down.",
            param,
        )
    match messages:
        case [{"role": "system" | "developer", "content": str(text)} as first, *rest] if _BILLING_LINE.match(text):
            text = _BILLING_LINE.sub("", text)
            return [first | {"content": text}, *rest] if text or not rest else rest
    return messages


def _parts(message: Document, kind: str) -> list[Document]:
    return [part for part in message["content"] if part["type"] == kind] if isinstance(message["content"], list) else []


def _with_images_after_results(messages: Iterable[Document]) -> Iterator[Document]:
    """Templates take only text from a tool, so its images follow the results as the user's."""
    waiting: list[Document] = []
    for message in messages:
        if waiting and message["role"] != "tool":
            yield {"role": "user", "content": waiting}
            waiting = []
        if message["role"] == "tool" and (images := _parts(message, "image")):
            waiting += images
            message = message | {"content": content(part["text"] for part in _parts(message, "text"))}
        yield message
    if waiting:
        yield {"role": "user", "content": waiting}


def packed_thought(thought: str) -> str:
    """For the opaque fields in which clients carry a thought to the next turn. The client's own text is no secret."""
    return _THOUGHT_PREFIX + base64.b64encode(thought.encode()).decode()


def unpacked_thought(packed: str) -> str:
    """Nothing, if another provider made it."""
    try:
        return base64.b64decode(packed[len(_THOUGHT_PREFIX) :]).decode() if packed.startswith(_THOUGHT_PREFIX) else ""
    except ValueError:
        return ""
