"""Turns `reasoning_effort` into the variables that one template reads."""

import re
from typing import Any

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
EFFORTS = ("none", "auto", *_LEVELS)
_USUAL_LEVELS = ("low", "medium", "high")


def effort_variables(effort: str | None, template: str) -> dict[str, Any]:
    if effort is None:
        return {}

    def quoted(words: tuple[str, ...]) -> list[str]:
        return [word for word in words if f'"{word}"' in template or f"'{word}'" in template]

    is_on = effort != "none"
    has_other_switch = "enable_thinking" not in template and re.search(r"(?<![.\w])thinking is (not )?def", template)
    variables: dict[str, Any] = {"thinking" if has_other_switch else "enable_thinking": is_on}
    if "reasoning_effort" not in template:
        return variables
    # A template that names no levels prints whichever it is given, and its model knows the usual three.
    levels = named if len(named := quoted(_LEVELS)) > 1 else _USUAL_LEVELS
    off = quoted(("no_think", "none"))
    if not is_on:
        return variables | (
            {"reasoning_effort": (off or levels)[0]} if off or "enable_thinking" not in template else {}
        )
    if effort == "auto":
        return variables | ({"reasoning_effort": levels[-1]} if "no_think" in off else {})
    wanted = _LEVELS.index(effort)
    return variables | {"reasoning_effort": min(reversed(levels), key=lambda one: abs(_LEVELS.index(one) - wanted))}
