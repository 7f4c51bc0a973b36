"""Declares options and checks the values that a caller gives them. Also turns what libraries raise into our errors."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeAlias, TypeVar

from nspeed.errors import Error, InputError, OptionError, OutOfMemoryError

P = ParamSpec("P")
R = TypeVar("R")
Name = TypeVar("Name", bound=str)

# A check takes the option's name and a caller's value, and returns the value to keep or raises OptionError.
Check: TypeAlias = Callable[[str, Any], Any]

_SPELLINGS = {
    **dict.fromkeys(("f32", "float32", "float"), "fp32"),
    **dict.fromkeys(("f16", "float16", "half"), "fp16"),
    **dict.fromkeys(("fp8_e4m3", "float8_e4m3", "float8_e4m3fn", "fp8_e8m0"), "fp8"),
    "float8_e5m2": "fp8_e5m2",
    "fp4_e2m1": "fp4",
    "bfloat16": "bf16",
    "symmetric": "sym",
    "asymmetric": "asym",
}


@dataclass(frozen=True)
class Declaration:
    """All that is said about an option. `nspeed.cli.flags` makes its flag from this."""

    check: Check
    help: str  # The flag's, where {default} stands for the default. An option without help has no flag.
    flags: Sequence[str] = ()  # The flag's spellings, if they are not just --<name>.
    metavar: str | None = None  # By default N for an int, X for a float, or else the choices.
    choices: Sequence[str] = ()  # The words that a shell offers on Tab.
    is_path: bool = False  # Whether a shell offers files.
    mode: str | None = None  # The option counts only in this mode, such as sampling.
    from_model: bool = False  # Whether the model's own settings may replace the default.


def option(default: R, check: Check = lambda name, value: value, help: str = "", **details: Any) -> R:
    """A dataclass field. `details` are the other fields of `Declaration`."""
    return field(default=default, metadata={Declaration: Declaration(check, help, **details)})


def declarations(options: Any) -> dict[str, Declaration]:
    """The declarations of a dataclass's fields, by name and in their order."""
    return {one.name: one.metadata[Declaration] for one in fields(options) if Declaration in one.metadata}


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def whole_number(option: str, value: Any, least: int, most: int | None = None) -> int:
    if not is_integer(value) or value < least or (most is not None and value > most):
        allowed = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise OptionError(f"{option} cannot be {value!r}. Use a whole number {allowed}.")
    return int(value)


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


def token_list(values: Any, vocab_size: int) -> list[int]:
    """Token ids from a list, a NumPy array or a tensor."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputError(f"Expected a list of token ids, not {type(values).__name__}.")
    ids = list(values)
    # A chat's whole history passes here several times in each turn, so the usual case has no loop in Python.
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:
        return ids
    for token in ids:
        if not is_integer(token):
            raise InputError(f"Token ids are whole numbers in a flat list, and this one holds {token!r:.40}.")
        if not 0 <= token < vocab_size:
            raise InputError(
                f"Token id {token} is outside the model's vocabulary, which runs from 0 to {vocab_size - 1}."
            )
    return [int(token) for token in ids]


def refuses_unknown_options(function: Callable[P, R]) -> Callable[P, R]:
    """Raise OptionError in place of TypeError. A `**options` parameter would hide the mistake from type checkers."""
    known = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in kwargs:
            if name not in known:
                raise OptionError(f"{function.__name__} has no option {name!r}. It takes {', '.join(known)}.")
        return function(*args, **kwargs)

    return checked


def listed(choices: Iterable[object]) -> str:
    *first, last = map(str, choices)
    return f"{', '.join(first)} or {last}" if first else last


def choose(option: str, value: object, choices: Iterable[Name]) -> Name:
    """The choice that `value` spells."""
    by_name: dict[str, Name] = {}
    for choice in choices:
        by_name.setdefault(_SPELLINGS.get(choice, choice), choice)
    name = str(value).lower().replace("-", "_")
    try:
        return by_name[_SPELLINGS.get(name, name)]
    except KeyError:
        raise OptionError(f"{option} cannot be {value!r}. Use {listed(by_name.values())}.") from None


def flag(option: str, value: Any) -> bool:
    if value not in (True, False):
        raise OptionError(f"{option} cannot be {value!r:.40}. Use True or False.")
    return bool(value)


def share(option: str, value: Any, other: str = "", least: float = 0) -> float:
    """A number up to 1, which may come as text."""
    try:
        number = float(value) if isinstance(value, Real | str) and not isinstance(value, bool) else -1
    except (OverflowError, ValueError):
        number = -1
    if not least <= number <= 1:
        raise OptionError(f"{option} cannot be {value!r:.40}. Use a number from {least:g} to 1{other}.")
    return number


@contextmanager
def failing_as(kind: type[Error], what: str, way_out: str = "") -> Iterator[None]:
    """Raises `kind` in place of whatever a library raises."""
    try:
        yield
    except Error:
        raise
    except BaseException as error:
        # Libraries raise plain Exception, and for a Rust panic a BaseException that cannot be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise kind(f"{what}: {str(error)[:200]!r}. {way_out}".rstrip()) from None


@contextmanager
def when_out_of_memory(message: str) -> Iterator[None]:
    """Turns an allocation that fails into our error. It also serves as a decorator."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except MemoryError:
        raise OutOfMemoryError(message) from None
