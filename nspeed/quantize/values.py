"""Checks of single values among the quantizer's options. Each gives a plain Python value, which a recipe can hold."""

from numbers import Real
from typing import Any

from nspeed.errors import OptionError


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
