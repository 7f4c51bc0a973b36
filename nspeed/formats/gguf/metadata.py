"""Typed reads of GGUF metadata. A key that is missing and has no default, or has the wrong type, is an error."""

import json
from collections.abc import Callable
from enum import Enum
from typing import Any, Protocol, TypeVar, overload

import numpy as np

from nspeed.errors import ModelFileError
from nspeed.formats.source import Metadata, MetadataValue

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Default = TypeVar("Default")


class _Required(Enum):
    KEY = 0


class _Getter(Protocol[T_co]):
    @overload
    def __call__(self, metadata: Metadata, key: str) -> T_co: ...
    @overload
    def __call__(self, metadata: Metadata, key: str, default: Default) -> T_co | Default: ...


def _getter(expected: str, convert: Callable[[MetadataValue], T | None]) -> _Getter[T]:
    def get(metadata: Metadata, key: str, default: object = _Required.KEY) -> object:
        if key not in metadata:
            if default is _Required.KEY:
                raise ModelFileError(f"The model file lacks the key {key}. Convert the checkpoint again.")
            return default
        value = convert(metadata[key])
        if value is None:
            raise ModelFileError(f"The model file's key {key} is not {expected}. Convert the checkpoint again.")
        return value

    return get  # type: ignore[return-value]  # mypy cannot match one signature to a generic overload.


def _as_int(value: MetadataValue) -> int | None:
    return int(value) if isinstance(value, int | np.integer) and not isinstance(value, bool) else None


def _as_float(value: MetadataValue) -> float | None:
    if isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool):
        return float(value)
    return None


def _as_ints(value: MetadataValue) -> list[int] | None:
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu":
        return list(value.tolist())
    return None


get_str: _Getter[str] = _getter("text", lambda value: value if isinstance(value, str) else None)
get_bool: _Getter[bool] = _getter(
    "true or false", lambda value: bool(value) if isinstance(value, bool | np.bool_) else None
)
get_int: _Getter[int] = _getter("a whole number", _as_int)
get_float: _Getter[float] = _getter("a number", _as_float)
get_ints: _Getter[list[int]] = _getter("a list of whole numbers", _as_ints)


Document = TypeVar("Document", dict[str, Any], list[Any])

MOST_CHARACTERS = 1 << 20


def damaged_key(key: str) -> ModelFileError:
    return ModelFileError(f"The model file's key {key} is damaged. Convert the checkpoint again.")


def get_json(metadata: Metadata, key: str, empty: Document) -> Document:
    """The key's object or list, whichever `empty` is. An absent key gives `empty`."""
    if (text := get_str(metadata, key, None)) is None:
        return empty
    if len(text) > MOST_CHARACTERS:
        raise ModelFileError(
            f"The model file's key {key} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}. "
            "Convert the checkpoint again."
        )
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, type(empty)):
        raise damaged_key(key)
    return value
