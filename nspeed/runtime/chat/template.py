"""Applies a chat template: checks the messages, and gives them to the template in the form that it reads."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from nspeed.errors import InputError
from nspeed.runtime.chat.worker import render_template

_EXAMPLE = '{"role": "user", "content": "Hi"}'
_PROBE = "Words of a part"  # Rendered to find out which form of content a template reads.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_Render: TypeAlias = Callable[[list[dict[str, Any]]], str]


def render_chat(
    template: str,
    messages: Sequence[Mapping[str, Any]],
    special_tokens: Mapping[str, str],
    add_generation_prompt: bool,
    tools: list[dict[str, Any]] | None = None,
    variables: Mapping[str, Any] | None = None,
) -> str:
    check_chat(messages)
    plain = [_plain_message(message, number) for number, message in enumerate(messages, 1)]

    def render(chat: list[dict[str, Any]], **own: Any) -> str:
        defaults = {"messages": chat, "add_generation_prompt": False, "tools": None, "documents": None}
        return render_template(template, {**special_tokens, **defaults, **(variables or {}), **own})

    if any(isinstance(one.get("content"), list) for one in plain) and not _reads_parts(render):
        plain = [_parts_joined(message, number) for number, message in enumerate(plain, 1)]
    elif "image" in template and _needs_parts(render):
        plain = [_text_as_part(message) for message in plain]
    return render(plain, add_generation_prompt=add_generation_prompt, tools=tools)


def check_chat(messages: object) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError(f"A chat must be a list of one or more messages, such as [{_EXAMPLE}].")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f'Message {number} of the chat has no "role". A message looks like {_EXAMPLE}.')
        content = message.get("content")
        if not isinstance(content, str | list) and (content is not None or message["role"] != "assistant"):
            raise InputError(
                f'Message {number} of the chat has no text as its "content". A message looks like {_EXAMPLE}.'
            )


def _probe(render: _Render, content: object) -> str:
    try:
        return render([{"role": "user", "content": content}])
    except InputError:
        return ""


def _reads_parts(render: _Render) -> bool:
    """Given a list of parts, a template that expects text fails, skips it, or prints it as Python would."""
    parts = [{"type": "text", "text": _PROBE}]
    text = _probe(render, parts)
    return _PROBE in text and str(parts) not in text


def _needs_parts(render: _Render) -> bool:
    """Some templates that were written for images skip a message's text unless it is in a list of parts."""
    return _PROBE not in _probe(render, _PROBE) and _reads_parts(render)


def _text_as_part(message: dict[str, Any]) -> dict[str, Any]:
    text = message.get("content")
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def _parts_joined(message: dict[str, Any], number: int) -> dict[str, Any]:
    if not isinstance(parts := message.get("content"), list):
        return message
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(
            f"Message {number} of the chat has a part that is not text, and this model's chat template takes only "
            "text. Leave that part out."
        )
    return message | {"content": "\n".join(map(str, texts))}


def _plain_message(message: Mapping[str, Any], number: int) -> dict[str, Any]:
    fields = {name: value for name, value in message.items() if value is not None}
    # Templates disagree on the name of this field, so transformers offers it under both of the common ones.
    if reasoning := [fields[name] for name in REASONING_FIELDS if name in fields]:
        fields = {"thinking": reasoning[0], **fields, "reasoning_content": reasoning[0]}
    try:
        return dict(json.loads(json.dumps(fields)))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"Message {number} of the chat must hold only JSON data: {error}.") from None
