"""Typed reads of GGUF metadata. A key that is missing and has no default, or has the wrong type, is an error."""

import json
from typing import Any, Generic, TypeVar, overload

import numpy as np

from nspeed.errors import ModelFileError
from nspeed.formats.source import Metadata
from nspeed.utils.typed_values import FLAG, INTEGER, NUMBER, TEXT, T, ValueType

Default = TypeVar("Default")
Document = TypeVar("Document", dict[str, Any], list[Any])

MOST_CHARACTERS = 1 << 20
_INTEGERS: ValueType[list[int]] = ValueType(
    "a list of whole numbers",
    lambda value: isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu",
    np.ndarray.tolist,
)


def get_value(metadata: Metadata, key: str, value_type: ValueType[T]) -> T:
    if key not in metadata:
        raise ModelFileError(f"The model file lacks the key {key}. Convert the checkpoint again.")
    if not value_type.accepts(value := metadata[key]):
        raise ModelFileError(f"The model file's key {key} is not {value_type.expected}. Convert the checkpoint again.")
    return value_type.convert(value)


class _Getter(Generic[T]):
    def __init__(self, value_type: ValueType[T]) -> None:
        self._value_type = value_type

    @overload
    def __call__(self, metadata: Metadata, key: str) -> T: ...
    @overload
    def __call__(self, metadata: Metadata, key: str, default: Default) -> T | Default: ...
    def __call__(self, metadata: Metadata, key: str, default: object = ...) -> object:
        return get_value(metadata, key, self._value_type) if key in metadata or default is ... else default


get_str = _Getter(TEXT)
get_bool = _Getter(FLAG)
get_int = _Getter(INTEGER)
get_float = _Getter(NUMBER)
get_ints = _Getter(_INTEGERS)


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
