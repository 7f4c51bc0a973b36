"""Reads the metadata keys that hold a few settings as JSON."""

import json
from typing import Any, TypeVar

from nspeed.errors import ModelFileError
from nspeed.formats.metadata import get_str
from nspeed.formats.source import Metadata

T = TypeVar("T", dict[str, Any], list[Any])

MOST_CHARACTERS = 1 << 20


def damaged_key(key: str) -> ModelFileError:
    return ModelFileError(f"The model file's key {key} is damaged. Convert the checkpoint again.")


def get_json(metadata: Metadata, key: str, empty: T) -> T:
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
