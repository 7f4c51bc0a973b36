"""OpenAI's messages and tools as a prompt, whatever the model's chat template can take."""

import hashlib
import json
from functools import cache, cached_property, partial
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from nspeed.errors import InputError
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.serve.protocol import ApiError, Function, Message, ToolCall
from nspeed.serve.tool_calls import HERMES_FORMAT, ToolCallFormat, native_format, takes_system

_CHARACTERS_PER_TOKEN = 16  # Usual texts have 3 or 4, so one that fits is seldom encoded twice.
_LEAST_PART = 1 << 16

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write this, and wait for its result:
<tool_call>
{{"name": "<the function's name>", "arguments": <a JSON object>}}
</tool_call>"""


def refuse_if_far_too_long(text: str, tokenizer: Tokenizer, most_tokens: int, param: str) -> None:
    """Encode only the start of a huge text, so that refusing it is cheap."""
    length = max(_LEAST_PART, _CHARACTERS_PER_TOKEN * most_tokens)
    while length < len(text):
        # What follows can change only the last few tokens of a part.
        if (tokens := len(tokenizer.encode(text[:length], False))) > 2 * most_tokens:
            raise ApiError(
                f"This server's maximum context length is {most_tokens} tokens. The prompt has {tokens} in the first "
                f"{length} of its {len(text)} characters. Reduce {param}.",
                param,
                code="context_length_exceeded",
            )
        length *= 4


class ChatPromptBuilder:
    """Builds the prompts of chat completions for one model."""

    def __init__(self, tokenizer: Tokenizer, most_tokens: int) -> None:
        self._tokenizer, self._most_tokens = tokenizer, most_tokens
        self._native = cache(partial(native_format, tokenizer))

    @cached_property
    def _takes_system(self) -> bool:
        return takes_system(self._tokenizer)

    def call_format(self, with_tools: bool, beside_json: bool) -> ToolCallFormat:
        """The template's own format if it has one. Beside a reply in JSON, a call needs a tag that tells it apart."""
        native = self._native(with_tools)
        return HERMES_FORMAT if native is None or (beside_json and native.is_bare) else native

    def prompt(self, messages: list[Message], functions: list[Function], form: ToolCallFormat) -> list[int]:
        def render(plain: list[dict[str, Any]], tools: list[dict[str, Any]]) -> str:
            if form is HERMES_FORMAT:
                plain, tools = _as_text(plain, tools), []
            if not self._takes_system:
                plain = _merged([one | {"role": "user"} if one["role"] == "system" else one for one in plain])
            return self._tokenizer.chat_text(plain, True, tools or None)

        def check(text: str) -> None:
            refuse_if_far_too_long(text, self._tokenizer, self._most_tokens, "messages")

        tools = [{"type": "function", "function": one.model_dump(exclude={"strict"})} for one in functions]
        try:
            return self._tokenizer.encode_rendered(render, _plain(messages), tools, check=check)
        except InputError as error:
            raise ApiError(str(error), "messages") from None


def _plain(messages: list[Message]) -> list[dict[str, Any]]:
    """The messages as chat templates expect them."""
    plain: list[dict[str, Any]] = []
    names: dict[str | None, str] = {}
    for index, message in enumerate(messages):
        param = f"messages[{index}]"
        if message.content is None and message.role != "assistant":
            raise ApiError(f"{param}.content is missing.", f"{param}.content", code="missing_required_parameter")
        one = message.model_dump(include={"name", "reasoning_content"}, exclude_none=True)
        one |= {"role": "system" if message.role == "developer" else message.role, "content": message.content or ""}
        if message.tool_calls:
            if message.role != "assistant":
                raise ApiError(f"{param} has tool_calls, which only the assistant makes.", f"{param}.tool_calls")
            one["tool_calls"] = [_plain_call(call, f"{param}.tool_calls") for call in message.tool_calls]
            names |= {call.id: call.function.name for call in message.tool_calls}
        if message.role == "tool":
            if message.tool_call_id not in names:
                raise ApiError(f"{param}.tool_call_id is not the id of an earlier call.", f"{param}.tool_call_id")
            one |= {"name": names[message.tool_call_id], "tool_call_id": _short(message.tool_call_id or "")}
        plain.append(one)
    return plain


def _plain_call(call: ToolCall, param: str) -> dict[str, Any]:
    try:
        arguments = from_json(call.function.arguments or "{}", allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The arguments in {param} are not valid JSON: {error}.", param) from None
    return {"id": _short(call.id), "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _short(call_id: str) -> str:
    """Some templates refuse any id but nine letters and digits."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _as_text(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Tools, calls and results inside the text of the three roles that every template knows."""
    written: list[dict[str, Any]] = []
    for message in map(dict, messages):
        if calls := [
            (call["function"]["name"], call["function"]["arguments"]) for call in message.pop("tool_calls", [])
        ]:
            message["content"] = f"{message['content']}\n{HERMES_FORMAT.text(calls)}".lstrip()
        if message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        written.append(message)
    if tools:
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        instructions = {"role": "system", "content": _INSTRUCTIONS.format(tools=listed)}
        written.insert(int(written[0]["role"] == "system"), instructions)
    return written if written == messages else _merged(written)


def _merged(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Many templates insist that roles alternate."""
    merged: list[dict[str, Any]] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        same = list(run)
        if role in ("system", "user"):
            same = [same[0] | {"content": "\n\n".join(message["content"] for message in same)}]
        merged += same
    return merged
