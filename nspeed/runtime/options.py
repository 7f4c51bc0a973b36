"""The options of one call of `generate`. They have transformers' names and meanings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from nspeed.errors import OptionError
from nspeed.runtime.checks import whole_number

UNTIL_THE_END = -1


@dataclass(frozen=True)
class Options:
    max_new_tokens: int = 256
    stop_strings: tuple[str, ...] = ()
    eos_token_id: tuple[int, ...] | None = None  # None stands for the model's own.


def _several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


def parse_options(given: Mapping[str, Any]) -> Options:
    """Check a caller's options. None leaves an option at its default."""
    known = [field.name for field in fields(Options)]
    for name in given:
        if name not in known:
            raise OptionError(f"{name!r} is not a generation option. The options are {', '.join(known)}.")
    values = {name: value for name, value in given.items() if value is not None}
    if "max_new_tokens" in values:
        values["max_new_tokens"] = whole_number("max_new_tokens", values["max_new_tokens"], UNTIL_THE_END)
    if "eos_token_id" in values:
        values["eos_token_id"] = tuple(whole_number("eos_token_id", one, 0) for one in _several(values["eos_token_id"]))
    if "stop_strings" in values:
        values["stop_strings"] = _several(values["stop_strings"])
        if not all(isinstance(stop, str) and stop for stop in values["stop_strings"]):
            raise OptionError("Each stop string must be text that is not empty.")
    return Options(**values)
