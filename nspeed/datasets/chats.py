"""The rows of fine-tuning data as chats: `messages`, ShareGPT, Alpaca, and a prompt with its completion."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nspeed.errors import InputError

log = logging.getLogger("nspeed")

_TURN_FIELDS = ("messages", "conversations", "conversation")
# The fields of a question, and those of its answer.
_PAIRS = {"instruction": ("output", "response"), "prompt": ("completion",)}
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
_MEND = "Correct or remove that row."


@dataclass(frozen=True)
class Chat:
    place: str  # What messages call its row.
    messages: list[dict[str, Any]]
    tools: list[Any]


def chat_field(row: Mapping[str, Any], wanted: str | None, place: str) -> str | None:
    """The field with the turns or the question, by a data set's first row. None if the rows are text."""
    fields = _by_plain_name(row)
    if wanted is not None:
        return _plain(wanted) if _are_turns(_parsed(fields.get(_plain(wanted)))) else None
    listed = (name for name in _TURN_FIELDS if _are_turns(_parsed(fields.get(name))))
    asked = (name for name, answers in _PAIRS.items() if name in fields and fields.keys() & answers)
    found = next(listed, None) or next(asked, None)
    if found and "text" in fields:
        log.info("%s is read as a chat, from %r. To read its field 'text' instead, name that field.", place, found)
    return found


def read_chat(row: Any, field: str, place: str) -> Chat | None:
    """None for a row with nothing in it."""
    fields = _by_plain_name(row) if isinstance(row, Mapping) else {}
    if row is None or (isinstance(row, Mapping) and not any(fields.values())):
        return None
    if field not in fields:
        raise InputError(f"{place} has no field {field!r}, which holds the first row's chat. {_MEND}")
    turns = _question_and_answer(fields, field, place) if field in _PAIRS else _parsed(fields[field])
    if turns in (None, [], ""):
        return None
    if not isinstance(turns, list):
        raise InputError(f"{place} has {turns!r:.40} in place of a list of messages. {_MEND}")
    messages = [_message(turn, place) for turn in turns]
    if (system := fields.get("system") or fields.get("system_prompt")) and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": system}, place))
    tools = _parsed(fields.get("tools")) or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{place} has {tools!r:.40} in place of a list of tools. {_MEND}")
    return Chat(place, messages, [one if "function" in one else {"type": "function", "function": one} for one in tools])


def _plain(name: str) -> str:
    return name.strip().casefold()


def _by_plain_name(row: Mapping[str, Any]) -> dict[str, Any]:
    return {_plain(name): value for name, value in row.items()}


def _parsed(value: Any) -> Any:
    """Tables often hold a list as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _are_turns(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(turn, Mapping) for turn in value)


def _question_and_answer(fields: Mapping[str, Any], field: str, place: str) -> list[Any]:
    name = next((name for name in _PAIRS[field] if name in fields), None)
    if name is None:
        raise InputError(f"{place} has no field {_PAIRS[field][0]!r} with the answer. {_MEND}")
    question, answer = fields[field], fields[name]
    if all(turns and _are_turns(turns) and "role" in turns[0] for turns in map(_parsed, (question, answer))):
        return [*_parsed(question), *_parsed(answer)]
    if isinstance(question, list) and isinstance(answer, list):
        return [*question, *answer]
    parts = (_text(one, place) for one in (question, fields.get("input") or fields.get("context")))
    history = _parsed(fields.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError(f"{place} has a history that is not a list of questions with their answers. {_MEND}")
    pairs = [*history, ("\n\n".join(filter(None, parts)), answer)]
    roles = "user", "assistant"
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _message(turn: Any, place: str) -> dict[str, Any]:
    fields = _by_plain_name(turn) if isinstance(turn, Mapping) else {}
    fields = {name: value for name, value in fields.items() if value is not None}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(speaker, str) or _plain(speaker) not in _ROLES:
        raise InputError(f"{place} has a message from {speaker!r:.40}. Use system, user, assistant or tool.")
    role, content = _ROLES[_plain(speaker)], fields.pop("content", fields.pop("value", None))
    if _plain(speaker) == "function_call":
        calls = _parsed(content)
        return {"role": role, "content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}
    if content is None and "tool_calls" not in fields:
        raise InputError(f"{place} has a message with no 'content' or 'value'. {_MEND}")
    return fields | {"role": role, "content": _text(content, place)}


def _text(value: Any, place: str) -> str:
    """A spreadsheet saves an answer such as 42 as a number, and pandas an empty cell as NaN."""
    if value is None or value != value:
        return ""
    if isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, list) and all(isinstance(part, Mapping) and part.get("text") is not None for part in value):
        return "\n".join(_text(part["text"], place) for part in value)
    raise InputError(f"{place} has {value!r:.40} in place of a message's text. {_MEND}")
