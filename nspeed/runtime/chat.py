"""Renders a chat template. It comes from the model file, so it runs in Jinja's sandbox and sees only plain data."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nspeed.errors import InputError, ModelFileError

_EXAMPLE = '{"role": "user", "content": "Hi"}'
_PROBE = "Words of a part"
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def render_chat(
    template: str,
    messages: Sequence[Mapping[str, Any]],
    special_tokens: Mapping[str, str],
    add_generation_prompt: bool,
    tools: list[dict[str, Any]] | None = None,
) -> str:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError(f"A chat must be a list of one or more messages, such as [{_EXAMPLE}].")
    plain = [_plain_message(message, number) for number, message in enumerate(messages, 1)]
    if any(isinstance(one.get("content"), list) for one in plain) and not _reads_parts(template, special_tokens):
        plain = [_parts_joined(message, number) for number, message in enumerate(plain, 1)]
    elif "image" in template and _needs_parts(template, special_tokens):
        plain = [_text_as_part(message) for message in plain]
    return _render(template, plain, special_tokens, add_generation_prompt, tools)


def _reads_parts(template: str, special_tokens: Mapping[str, str]) -> bool:
    """Given a list of parts, a template that expects text fails, skips it, or prints it as Python would."""
    parts = [{"type": "text", "text": _PROBE}]
    try:
        text = _render(template, [{"role": "user", "content": parts}], special_tokens, False)
    except InputError:
        return False
    return _PROBE in text and str(parts) not in text


def _needs_parts(template: str, special_tokens: Mapping[str, str]) -> bool:
    """Some templates that were written for images skip a message's text unless it is in a list of parts."""
    with suppress(InputError):
        if _PROBE in _render(template, [{"role": "user", "content": _PROBE}], special_tokens, False):
            return False
    return _reads_parts(template, special_tokens)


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


def _render(
    template: str,
    messages: list[dict[str, Any]],
    special_tokens: Mapping[str, str],
    add_generation_prompt: bool,
    tools: list[dict[str, Any]] | None = None,
) -> str:
    variables = {
        **special_tokens,
        "messages": messages,
        "add_generation_prompt": add_generation_prompt,
        "tools": tools,
        "documents": None,
    }
    compiled = _compile(template)
    try:
        return compiled.render(variables)
    except InputError:
        raise
    except SecurityError as error:
        raise ModelFileError(
            f"The model's chat template tried something unsafe and was stopped: {_quoted(error)}. Give it plain text."
        ) from None
    except Exception as error:  # A template is a program, and can fail in any way.
        raise InputError(f"The model's chat template cannot render these messages: {_quoted(error)}.") from None


def _plain_message(message: object, number: int) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'Message {number} of the chat has no "role". A message looks like {_EXAMPLE}.')
    fields = {name: value for name, value in message.items() if value is not None}
    if not isinstance(fields.get("content", "" if "tool_calls" in fields else None), str | list):
        raise InputError(f'Message {number} of the chat has no text as its "content". A message looks like {_EXAMPLE}.')
    # Templates disagree on the name of this field, so transformers offers it under both of the common ones.
    if reasoning := [fields[name] for name in _REASONING_FIELDS if name in fields]:
        fields = {"thinking": reasoning[0], **fields, "reasoning_content": reasoning[0]}
    try:
        return dict(json.loads(json.dumps(fields)))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"Message {number} of the chat must hold only JSON data: {error}.") from None


@lru_cache(maxsize=8)
def _compile(template: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    try:
        return environment.from_string(template)
    except Exception as error:  # Jinja folds constants while it compiles, so this is not only syntax.
        raise ModelFileError(f"The model's chat template is damaged: {_quoted(error)}. Give it plain text.") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only has to render what it encloses."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable.)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {_quoted(reason)}.")


def _quoted(reason: object) -> str:
    """Words from the file, with their control characters made harmless."""
    return repr(str(reason)[:300])
