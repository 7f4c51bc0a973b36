"""The tools that a request offers, and its choice among them, as options of the runtime's chat layer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeAlias

from pydantic import Field

from nspeed.serve.errors import ApiError, Document
from nspeed.serve.fields import unsupported

MOST_TOOLS = 1024

ToolName: TypeAlias = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


def function_tool(name: str, description: str, parameters: Mapping[str, Any], strict: bool) -> Document:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def tool_options(
    tools: list[Document], mode: str, names: Sequence[str] | None, parallel: bool, forced: bool = False
) -> dict[str, Any]:
    """`names` are those that may be called, if not all. If `forced`, the reply is one call of the only name."""
    if not tools and (mode == "required" or names):
        raise ApiError("tool_choice asks for a call, and tools has no function.", "tool_choice")
    if unknown := set(names or ()) - {tool["function"]["name"] for tool in tools}:
        raise ApiError(f"tool_choice names {min(unknown)!r:.60}, and tools has no such function.", "tool_choice")
    if names is not None and not names:
        if mode == "required":
            raise ApiError("tool_choice asks for a call, and allows no tool.", "tool_choice")
        mode, names = "none", None
    if not tools:
        return {}
    if forced and names:
        return {"tools": tools, "tool_choice": {"type": "function", "function": {"name": names[0]}}}
    return {"tools": tools, "tool_choice": mode, "allowed_tools": names, "parallel_tool_calls": parallel}


def leave_out_tools(kinds: Iterable[str], others_are_left: bool, ignored: set[str]) -> None:
    """Agents offer a provider's own tools, such as web search, beside theirs. Alone, such a tool is the request."""
    for kind in kinds:
        if not others_are_left:
            raise unsupported("tools", f"this server runs no tool itself, so give functions in place of {kind!r:.60}")
        ignored.add(f"tools of the type {kind}")
