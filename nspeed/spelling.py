"""Reads an option's value in any letter case, and under its long names."""

from collections.abc import Iterable
from typing import TypeVar

from nspeed.errors import OptionError

Name = TypeVar("Name", bound=str)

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
