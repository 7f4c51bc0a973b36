"""What an operator, a filter or a method will cost, in characters, for those that can far outgrow their arguments.

They run in C, where nothing can stop them, so the cost must be known first. Any other is measured by its result.
"""

import re
from collections.abc import Callable, Sized
from typing import Any, TypeAlias

from nspeed.runtime.chat.budget import ITEM, MOST_BITS, Budget

# It takes the budget, and then the operation's own arguments. A method's object is the first of those.
Cost: TypeAlias = Callable[..., float]

_COMPARISONS_PER_CHARACTER = 256  # For what takes time and no memory.
_NUMBER = re.compile(r"\d+")
_PERCENT_FIELD = re.compile(r"[%)][-+ #]*([\d.*]+)")


def widest_field(specification: str) -> int:
    """The largest width or precision in a format."""
    return max((int(digits[:20]) for digits in map(_significant, _NUMBER.findall(specification))), default=0)


def _significant(digits: str) -> str:
    return digits.lstrip("0") or "0"


def _widest(budget: Budget, *given: Any, **named: Any) -> int:
    """An argument may be a width, or the text to fill in."""
    return max((abs(one) if isinstance(one, int) else budget.size(one) for one in (*given, *named.values())), default=0)


def _count(value: object) -> int:
    return len(value) if isinstance(value, Sized) else 0


def _padded(budget: Budget, value: Any, *given: Any, **named: Any) -> int:
    return ITEM * _count(value) + _widest(budget, *given, **named)


def _listed(budget: Budget, value: Any, *given: Any, **named: Any) -> int:
    return ITEM * _count(value)


def _batched(budget: Budget, value: Any, *given: Any, **named: Any) -> int:
    return ITEM * (_count(value) + _widest(budget, *given, **named))


def _at_each_character(budget: Budget, value: Any, *given: Any, **named: Any) -> int:
    return budget.size(value) * _widest(budget, *given, **named)


def _searched(budget: Budget, value: Any, *given: Any, **named: Any) -> float:
    """At worst, each character is compared with each of the argument's."""
    texts = [one for one in (*given, *named.values()) if not isinstance(one, int)]
    return _at_each_character(budget, value, *texts) / _COMPARISONS_PER_CHARACTER


def _quadratic(budget: Budget, value: Any, *given: Any, **named: Any) -> float:
    return _searched(budget, value, str(value)) + _at_each_character(budget, value, *given, **named)


def _coded(budget: Budget, value: Any, encoding: str = "", errors: str = "") -> int:
    return len(value) ** 2 if re.search("puny|idna", encoding, re.IGNORECASE) else 0


def _indented(budget: Budget, s: Any, *given: Any, **named: Any) -> int:
    return (len(str(s).splitlines()) + 1) * _widest(budget, *given, **named)


def _replaced(budget: Budget, s: Any, old: Any, new: Any, count: Any = None) -> int:
    text, old, new = (one if isinstance(s, bytes) and isinstance(one, bytes) else str(one) for one in (s, old, new))
    found = text.count(old)
    # Markup escapes what it is given, so `old` may be found where it is not now.
    found = len(text) + 1 if hasattr(s, "__html__") and re.search("[&<>'\"]", str(old)) else found
    return (min(found, count) if isinstance(count, int) and count >= 0 else found) * len(new)


def _joined(budget: Budget, separator: Any, items: Any) -> int:
    return _count(items) * (ITEM + budget.size(separator))


def _as_json(budget: Budget, value: Any, *given: Any, **named: Any) -> int:
    extent = budget.extent(value)
    return extent.size // ITEM * extent.depth * _widest(budget, *given, **named) // 2


def _percent(budget: Budget, form: Any, values: Any = ()) -> int:
    if not isinstance(form, str | bytes):
        return 0
    text = form if isinstance(form, str) else form.decode("latin-1")
    fields = " ".join(_PERCENT_FIELD.findall(text))
    starred = _widest(budget, *values) if "*" in fields and isinstance(values, tuple) else 0
    repeats = text.count("%(") or 1  # Only a named value can be used twice.
    return text.count("%") * max(widest_field(fields), starred) + repeats * budget.size(values)


def _times(budget: Budget, left: Any, right: Any) -> int:
    count, value = (left, right) if isinstance(left, int) else (right, left)
    return count * budget.size(value) if isinstance(count, int) and isinstance(value, Sized) else 0


def _power(budget: Budget, base: Any, exponent: Any) -> float:
    if isinstance(base, int) and isinstance(exponent, int) and (abs(base).bit_length() - 1) * exponent > MOST_BITS:
        return float("inf")
    return 0


def _formatted(budget: Budget, value: Any, *given: Any, **named: Any) -> float:
    return _percent(budget, str(value), named or given)


def _rounded(budget: Budget, value: Any, precision: Any = 0, method: Any = "") -> float:
    return _power(budget, 10, abs(precision))


OPERATORS: dict[str, Cost] = {"*": _times, "**": _power, "%": _percent}

TESTS: dict[str, Cost] = dict.fromkeys(
    ("odd", "even", "divisibleby"), lambda budget, value, num=2: _percent(budget, value, num)
)

METHODS: dict[str, Cost] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), _padded),
    **dict.fromkeys(("expandtabs", "translate"), _at_each_character),
    **dict.fromkeys(("strip", "lstrip", "rstrip", "rfind", "rindex", "rpartition", "rsplit"), _searched),
    **dict.fromkeys(("encode", "decode"), _coded),
    "striptags": _quadratic,
    "replace": _replaced,
    "join": _joined,
}

FILTERS: dict[str, Cost] = {
    "batch": _batched,
    "center": _padded,
    "format": _formatted,
    "indent": _indented,
    "replace": _replaced,
    "round": _rounded,
    "tojson": _as_json,
    "trim": _searched,
}
FILTERS |= dict.fromkeys(("list", "slice", "sort", "groupby", "join", "sum"), _listed)
FILTERS |= dict.fromkeys(("pprint", "striptags", "urlize", "wordwrap"), _quadratic)
