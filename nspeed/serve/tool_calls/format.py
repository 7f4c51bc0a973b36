"""How a model writes a tool call. It is learned by rendering sample calls, so no list of model families is needed."""

import json
import re
from dataclasses import dataclass
from typing import Any

from nspeed.errors import InputError
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

_WORDS, _OUTCOME, _PURPOSE = "Words of a reply", "Outcome of a call", "Purpose of a tool"
_NAMES = ("first_probe", "second_probe")
_ARGUMENTS = {"probe_key": "probe value"}
_QUESTION = {"role": "user", "content": "A question"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key"}}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": _PURPOSE, "parameters": _PARAMETERS}}
    for name in _NAMES
]
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls read: opening, name, middle, arguments as JSON, then `between` and the next name, or the closing."""

    opening: str
    middle: str
    between: str | None  # None if a reply can hold only one call.
    closing: str

    @property
    def trigger(self) -> str:
        """The start of the opening that tells a call from text."""
        tag = _TAG.search(self.opening)
        return self.opening[: tag.end()] if tag else self.opening

    @property
    def is_bare(self) -> bool:
        """Whether a call has no tag before it, and so begins as any JSON might."""
        return self.opening.startswith(("{", "[{"))

    def text(self, calls: list[tuple[str, Any]]) -> str:
        written = (name + self.middle + json.dumps(arguments, ensure_ascii=False) for name, arguments in calls)
        return self.opening + (self.between or "").join(written) + self.closing


# The Hermes format, for templates that have none of their own. Most open models have met it in training.
HERMES_FORMAT = ToolCallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)


def native_format(tokenizer: Tokenizer, with_tools: bool) -> ToolCallFormat | None:
    """None unless the template shows the tools, calls with their arguments as JSON, and results.

    A chat that offers no tools can still hold earlier calls, and may go through another template.
    """

    def rendered(*messages: dict[str, Any]) -> str:
        try:
            return tokenizer.chat_text([_QUESTION, *messages], False, _TOOLS if with_tools else None)
        except InputError:
            return ""

    result = {"role": "tool", "tool_call_id": "000000000", "name": _NAMES[0], "content": _OUTCOME}
    before, found, after = rendered({"role": "assistant", "content": _WORDS}).partition(_WORDS)
    if not found or (with_tools and _PURPOSE not in before) or _OUTCOME not in rendered(_calling(1), result):
        return None

    def parts(count: int) -> tuple[str, ...] | None:
        text = rendered(_calling(count))
        calls = "".join(f"(.+?){name}(.+?){re.escape(json.dumps(_ARGUMENTS))}" for name in _NAMES[:count])
        match = re.fullmatch(rf"{re.escape(before.rstrip())}\s*{calls}(.*)", text, re.DOTALL)
        return match.groups() if match else None

    if (one := parts(1)) is None:
        return None
    opening, middle, closing = one[0], one[1], one[2].removesuffix(after)
    for token in tokenizer.eos_token_ids:
        closing = closing.partition(tokenizer.decode([token]) or "\0")[0]
    two = parts(2)
    between = two[2] if two and two[:2] == (opening, middle) and two[3] == middle else None
    return ToolCallFormat(opening, middle, between, closing.rstrip())


def takes_system(tokenizer: Tokenizer) -> bool:
    try:
        return _WORDS in tokenizer.chat_text([{"role": "system", "content": _WORDS}, _QUESTION])
    except InputError:
        return False


def _calling(count: int) -> dict[str, Any]:
    calls = [
        {"id": f"{number:09}", "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
        for number, name in enumerate(_NAMES[:count])
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}
