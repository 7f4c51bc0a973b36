"""The parts of a reply: events while it streams, and tool calls once it is whole."""

import json
import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class Event(NamedTuple):
    """A piece of the reasoning or of the text, the name of a new call, or a piece of its arguments as JSON."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)


def joined(events: Iterable[Event], kind: str) -> str:
    return "".join(event.text for event in events if event.kind == kind)


def whole_calls(events: Iterable[Event]) -> list[ToolCall]:
    """A call whose arguments were cut short is left out, so that nobody runs it."""
    begun: list[tuple[str, list[str]]] = []
    for kind, text in events:
        if kind == "call":
            begun.append((text, []))
        elif kind == "arguments":
            begun[-1][1].append(text)
    calls = []
    for name, pieces in begun:
        with suppress(ValueError):
            calls.append(ToolCall(name, json.loads("".join(pieces))))
    return calls


def assistant_message(text: str, reasoning: str | None, calls: Iterable[ToolCall]) -> dict[str, Any]:
    listed = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in calls
    ]
    optional = {"reasoning_content": reasoning, "tool_calls": listed}
    return {"role": "assistant", "content": text} | {name: value for name, value in optional.items() if value}
