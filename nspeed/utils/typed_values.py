"""Typed getters for settings that come from a file: a checkpoint's config, GGUF keys, or a model's media settings."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

T = TypeVar("T")


@dataclass(frozen=True)
class ValueType(Generic[T]):
    """What a setting must be. `expected` says so in words, for messages, and `wider` is the type that this narrows."""

    expected: str
    test: Callable[[Any], bool]
    convert: Callable[[Any], T]
    wider: ValueType[Any] | None = None

    def where(self, test: Callable[[Any], bool], expected: str | None = None) -> ValueType[T]:
        return replace(self, expected=expected or self.expected, test=test, wider=self)

    def unmet(self, value: object) -> ValueType[Any] | None:
        """The widest of the types that `value` fails, or None if it is valid."""
        return (self.wider and self.wider.unmet(value)) or (None if self.test(value) else self)

    def accepts(self, value: object) -> bool:
        return self.unmet(value) is None

    def list_of(self, length: int, items: str) -> ValueType[list[T]]:
        def is_list(value: object) -> bool:
            return isinstance(value, list) and len(value) == length and all(map(self.accepts, value))

        return ValueType(f"a list of {length} {items}", is_list, list)


INTEGER = ValueType("a whole number", lambda value: isinstance(value, Integral) and not isinstance(value, bool), int)
NUMBER = ValueType("a number", lambda value: isinstance(value, Real) and not isinstance(value, bool), float)
FLAG = ValueType("true or false", lambda value: isinstance(value, bool | np.bool_), bool)
TEXT = ValueType("text", lambda value: isinstance(value, str), str)


class TypedValues(ABC):
    """A getter gives its default for a key that is absent. Without a default, the key is required.

    A subclass looks keys up and words the errors in `get`, and may replace the types below by those of its format.
    """

    _COUNT: ClassVar[ValueType[int]] = INTEGER.where(lambda value: value > 0, "positive")
    _TOKEN_ID: ClassVar[ValueType[int]] = INTEGER
    _NUMBER: ClassVar[ValueType[float]] = NUMBER.where(lambda value: abs(value) < np.inf, "finite")
    _POSITIVE: ClassVar[ValueType[float]] = _NUMBER.where(lambda value: value > 0, "positive")
    _FLAG: ClassVar[ValueType[bool]] = FLAG
    _TEXT: ClassVar[ValueType[str]] = TEXT

    @abstractmethod
    def get(self, key: str, value_type: ValueType[T], default: T | None = None) -> T: ...

    def count(self, key: str, default: int | None = None) -> int:
        return self.get(key, self._COUNT, default)

    def token_id(self, key: str, default: int | None = None) -> int:
        return self.get(key, self._TOKEN_ID, default)

    def number(self, key: str, default: float | None = None) -> float:
        return self.get(key, self._NUMBER, default)

    def positive(self, key: str, default: float | None = None) -> float:
        return self.get(key, self._POSITIVE, default)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.get(key, self._FLAG, default)

    def text(self, key: str, default: str | None = None) -> str:
        return self.get(key, self._TEXT, default)
