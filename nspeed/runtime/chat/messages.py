"""Fits a chat's messages, as apps send them, to what one template can take."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from nspeed.errors import InputError
from nspeed.runtime.chat.probe import Message, TemplateProbe, ToolUse
from nspeed.runtime.chat.template import REASONING_FIELDS, check_chat

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and its arguments like this, and wait for the result:
{example}"""


def standard_messages(messages: Sequence[Any]) -> list[Message]:
    """Copies in one form: each call has an id and a dict of arguments, and each result the name of its tool."""
    check_chat(messages)
    standard, names, unanswered = [], dict[str, str](), list[str]()
    for number, given in enumerate(messages, 1):
        message = {name: value for name, value in given.items() if value is not None}
        role = message["role"] = "system" if given["role"] == "developer" else given["role"]
        if role == "assistant":
            message.setdefault("content", "")
            if reasoning := next(filter(None, map(message.get, REASONING_FIELDS)), None):
                message = {"reasoning": reasoning} | message
        if role != "user" and isinstance(parts := message.get("content"), list) and all(map(_is_text, parts)):
            message["content"] = "\n".join(part["text"] for part in parts)
        if calls := message.pop("tool_calls", None):
            if role != "assistant" or not isinstance(calls, list | tuple):
                raise InputError(f"Message {number} of the chat cannot have these tool_calls: an assistant lists them.")
            message["tool_calls"] = [_standard_call(call, number, index) for index, call in enumerate(calls)]
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
            unanswered = [call["id"] for call in message["tool_calls"]]
        if role == "tool":
            call_id = _short(message["tool_call_id"]) if "tool_call_id" in message else next(iter(unanswered), None)
            unanswered = [other for other in unanswered if other != call_id]
            if call_id in names:
                message |= {"tool_call_id": call_id, "name": names[call_id]}
        standard.append(message)
    return standard


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _standard_call(call: Any, number: int, index: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(
            f"A call in message {number} of the chat has no name. "
            'One looks like {"function": {"name": "look", "arguments": {"city": "Oslo"}}}.'
        )
    arguments = given = function.get("arguments") or {}
    if isinstance(given, str):
        try:
            arguments = json.loads(given)
        except (ValueError, RecursionError):  # A limit may have cut the call short, and the chat goes on.
            arguments = given
    function = {"name": function["name"], "arguments": arguments if isinstance(arguments, Mapping) else {"_": given}}
    return {"id": _short(call.get("id") or f"{number} {index}"), "type": "function", "function": function}


def _short(call_id: object) -> str:
    """Some templates refuse any id but nine letters and digits."""
    if isinstance(call_id, str) and re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


def uses_tools(messages: Sequence[Message]) -> bool:
    return any("tool_calls" in message or message["role"] == "tool" for message in messages)


def with_tools(messages: list[Message], tools: Sequence[Any], use: ToolUse) -> list[Message]:
    """Whatever the template lacks of tools, calls and results goes into the text of the roles that all know."""
    fitted: list[Message] = []
    for message in _one_call_each(messages) if use.writes_calls and use.form.between is None else messages:
        calls = message.get("tool_calls", [])
        if calls and not use.writes_calls:
            written = use.form.written([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
            content = _joined([message["content"], written], "\n")
            message = {name: value for name, value in message.items() if name != "tool_calls"} | {"content": content}
        elif calls and use.takes_json_text:
            message = message | {"tool_calls": [_with_json_text(call) for call in calls]}
        elif message["role"] == "tool" and not use.shows_results:
            content = _joined(["<tool_response>", message.get("content", ""), "</tool_response>"], "\n")
            message = {"role": "user", "content": content}
        fitted.append(message)
    if tools and not use.lists_tools:
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        instructions = {"role": "system", "content": _INSTRUCTIONS.format(tools=listed, example=use.example)}
        fitted.insert(int(fitted[0]["role"] == "system"), instructions)
    return fitted if use.shows_results and use.lists_tools else _merged(fitted)


def _with_json_text(call: Mapping[str, Any]) -> dict[str, Any]:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return {**call, "function": call["function"] | {"arguments": text}}


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """A message with several calls becomes one for each, which its result follows."""
    rest = messages[::-1]
    while rest:
        if len(calls := (message := rest.pop()).get("tool_calls", ())) < 2:
            yield message
            continue
        results = []
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        for index, call in enumerate(calls):
            yield ({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [call]}
            yield from (one for one in results if one.get("tool_call_id") == call["id"])
            results = [one for one in results if one.get("tool_call_id") != call["id"]]
        yield from results


def with_system(messages: list[Message], probe: TemplateProbe) -> list[Message]:
    """A system message that the template would refuse or drop becomes the user's."""
    places = [index for index, message in enumerate(messages) if message["role"] == "system"]
    if not places or (probe.takes_system and (places == [0] or probe.takes_late_system)):
        return messages
    kept = sum(index == place for index, place in enumerate(places)) if probe.takes_system else 0
    later = [one | {"role": "user"} if one["role"] == "system" else one for one in messages[kept:]]
    return _merged(messages[:kept] + later)


def _merged(messages: list[Message], roles: Sequence[str] = ("system", "user")) -> list[Message]:
    """Many templates insist that roles alternate."""
    merged: list[Message] = []
    for role, run in groupby(messages, lambda message: "tool_calls" not in message and message["role"]):
        same = list(run)
        if role in roles and len(same) > 1:
            same = [same[0] | {"content": _joined([message.get("content") for message in same], "\n\n")}]
        merged += same
    return merged


def _joined(contents: Sequence[Any], separator: str) -> Any:
    if all(isinstance(content, str) for content in contents):
        return separator.join(filter(None, contents))
    return [part for one in contents for part in (one if isinstance(one, list) else [{"type": "text", "text": one}])]


def _all_with_reasoning(messages: list[Message]) -> list[Message]:
    return [{"reasoning_content": ""} | one if one["role"] == "assistant" else one for one in messages]


def _reasoning_or_text(messages: list[Message]) -> list[Message]:
    return [
        {name: value for name, value in one.items() if name not in REASONING_FIELDS}
        if "tool_calls" in one and one["content"]
        else one
        for one in messages
    ]


def _alternating(messages: list[Message]) -> list[Message]:
    spoken = [one for one in messages if one["role"] != "assistant" or one["content"] or "tool_calls" in one]
    return _merged(spoken or messages, ("system", "user", "assistant"))


def _answered_results(messages: list[Message]) -> list[Message]:
    """For a template that takes a user's message after a result only once the assistant has spoken."""
    answered: list[Message] = []
    for message in messages:
        if message["role"] == "user" and answered and answered[-1]["role"] == "tool":
            answered.append({"role": "assistant", "content": " "})
        answered.append(message)
    return answered


# If a template refuses a chat, these are applied one after the other until it takes it. Templates variously want
# reasoning in each reply, not both that and text beside a call, no empty reply, and the user and assistant in turns.
REPAIRS: tuple[Callable[[list[Message]], list[Message]], ...] = (
    _all_with_reasoning,
    _reasoning_or_text,
    _alternating,
    _answered_results,
)
