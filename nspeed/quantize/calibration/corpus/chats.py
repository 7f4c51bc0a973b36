"""Puts a chat of the corpus through a model's template, and rewrites the parts that the template has no place for."""

import json
from collections import Counter
from contextlib import suppress
from datetime import date
from itertools import accumulate, groupby
from typing import Any

from nspeed.errors import Error
from nspeed.quantize.calibration.corpus import Chat
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

# Some templates state the date, and the same command should give the same file on any day.
TODAY = date(2025, 3, 14)


def templated(tokenizer: Tokenizer, chat: Chat) -> list[int] | None:
    """The ids of the least rewritten form that the template shows in full, if there is one."""

    def render(messages: Any, tools: Any) -> str:
        return tokenizer.chat_text(messages, False, tools or None, TODAY)

    rewrites = (_calls_as_text, _tools_as_text, _system_as_user)
    for form in accumulate(rewrites, lambda last, rewrite: rewrite(last), initial=chat):
        messages, tools = form["messages"], form.get("tools", [])
        with suppress(Error):
            if _shows_all(render(messages, tools), messages, tools):
                return tokenizer.encode_rendered(render, messages, tools)
    return None


def transcript(chat: Chat) -> str:
    """The chat for a model that has no template."""
    messages = _tools_as_text(_calls_as_text(chat))["messages"]
    return "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)


def _shows_all(text: str, messages: list[Chat], tools: list[Chat]) -> bool:
    """Many templates skip what they do not know, and raise nothing. Some quote a tool's result as JSON."""
    wanted = [one["content"] for one in messages] + [tool["function"]["description"] for tool in tools]
    calls = Counter(call["function"]["name"] for one in messages for call in one.get("tool_calls", ()))
    shows_calls = all(text.count(name) > count for name, count in calls.items())  # The definition has the name too.
    return shows_calls and all(one in text or _json(one) in text for one in wanted)


def _calls_as_text(chat: Chat) -> Chat:
    def rewritten(message: Chat) -> Chat:
        if "tool_calls" not in message:
            return message
        calls = _json([call["function"] for call in message["tool_calls"]])
        return {"role": "assistant", "content": f"{message['content']}\n{calls}".strip()}

    return chat | {"messages": list(map(rewritten, chat["messages"]))}


def _tools_as_text(chat: Chat) -> Chat:
    if "tools" not in chat:
        return chat
    offer = f"You can call these functions by replying in JSON:\n{_json([one['function'] for one in chat['tools']])}"
    return _as_user([{"role": "system", "content": offer}, *chat["messages"]], "tool")


def _system_as_user(chat: Chat) -> Chat:
    return _as_user(chat["messages"], "system")


def _as_user(messages: list[Chat], role: str) -> Chat:
    """Gives the user the messages of `role`, and joins neighbours, since some templates want turns to alternate."""
    turns = groupby(messages, lambda message: "user" if message["role"] == role else message["role"])
    return {"messages": [{"role": who, "content": "\n\n".join(one["content"] for one in turn)} for who, turn in turns]}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
