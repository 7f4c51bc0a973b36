"""Declares an option once, as a field of a dataclass. The API's checks and the commands' flags derive from that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

# It takes the option's name and a caller's value, and returns the value to keep or raises OptionError.
# `nspeed.utils.validation` has the common ones.
Check: TypeAlias = Callable[[str, Any], Any]


@dataclass(frozen=True)
class Declaration:
    check: Check
    help: str  # The flag's, where {default} stands for the default. An option without help has no flag.
    flags: Sequence[str] = ()  # The flag's spellings, if they are not just --<name>.
    metavar: str | None = None  # By default N for an int, X for a float, or else the choices.
    choices: Sequence[str] = ()  # The words that a shell offers on Tab.
    is_path: bool = False  # Whether a shell offers files.
    mode: str | None = None  # The option counts only in this mode, such as sampling.
    from_model: bool = False  # Whether the model's own settings may replace the default.


def option(default: T, check: Check = lambda name, value: value, help: str = "", **details: Any) -> T:
    """A dataclass field. `details` are the other fields of `Declaration`."""
    return field(default=default, metadata={Declaration: Declaration(check, help, **details)})


def declarations(options: Any) -> dict[str, Declaration]:
    """Those of a dataclass, by name and in its order."""
    return {one.name: one.metadata[Declaration] for one in fields(options) if Declaration in one.metadata}
