"""Declares an option once, as a field of a dataclass. The API's checks and the commands' flags derive from that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, TypeAlias, TypeVar

from nspeed.errors import OptionError
from nspeed.utils.validation import whole_number

T = TypeVar("T")

# It takes the option's name and a caller's value, and returns the value to keep or raises OptionError.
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


@dataclass(frozen=True)
class Number:
    """A check whose bounds the server's request bodies and flags can read."""

    least: float
    most: float | None = None

    def __call__(self, name: str, value: Any) -> float:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not is_number or not self.least <= float(value) <= (1e30 if self.most is None else self.most):
            allowed = f"of at least {self.least}" if self.most is None else f"from {self.least} to {self.most}"
            raise OptionError(f"{name} cannot be {value!r}. Use a number {allowed}.")
        return float(value)


@dataclass(frozen=True)
class WholeNumber(Number):
    least: int
    most: int | None = None

    def __call__(self, name: str, value: Any) -> int:
        return whole_number(name, value, self.least, self.most)
