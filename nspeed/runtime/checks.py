"""Checks of the values that a caller passes in."""

import functools
import inspect
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, ParamSpec, TypeVar

from nspeed.errors import InputError, OptionError

P = ParamSpec("P")
R = TypeVar("R")


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def whole_number(option: str, value: Any, least: int, most: int | None = None) -> int:
    if not is_integer(value) or value < least or (most is not None and value > most):
        allowed = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise OptionError(f"{option} cannot be {value!r}. Use a whole number {allowed}.")
    return int(value)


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
    known = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in kwargs:
            if name not in known:
                raise OptionError(f"{function.__name__} has no option {name!r}. It takes {', '.join(known)}.")
        return function(*args, **kwargs)

    return checked
