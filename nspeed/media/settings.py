"""How a model file says that its images or sounds are prepared. Each value is checked as it is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nspeed.errors import ModelFileError
from nspeed.formats.gguf.metadata import damaged_key, get_json
from nspeed.formats.source import Metadata
from nspeed.utils.typed_values import INTEGER, NUMBER, TEXT, T, TypedValues, ValueType

MEDIA_KEY = "nspeed.media"  # JSON: a medium, such as "image" -> its settings
_CONVERT_AGAIN = "Convert the checkpoint again."
LONGEST_TEXT = 256  # One may be repeated for every tile.


@dataclass(frozen=True)
class MediaSettings(TypedValues):
    medium: str
    values: Mapping[str, Any]

    # No setting needs more, and far larger numbers overflow in float32 or in Pillow.
    _NUMBER = NUMBER.where(lambda value: abs(value) < 2**31)
    _TEXT = TEXT.where(lambda value: len(value) <= LONGEST_TEXT)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, value_type: ValueType[T], default: T | None = None) -> T:
        if not value_type.accepts(value := self.values[key] if self.has(key) else default):
            raise self.damaged(key)
        return value_type.convert(value)

    def whole(self, key: str, least: int = 1, most: int = 2**31 - 1) -> int:
        return self.get(key, INTEGER.where(lambda value: least <= value <= most))

    def numbers(self, key: str, length: int) -> list[float]:
        return self.get(key, self._NUMBER.list_of(length, "numbers"))

    def damaged(self, key: str) -> ModelFileError:
        return ModelFileError(f"The model file's {self.medium} setting {key!r} is missing or damaged. {_CONVERT_AGAIN}")


def media_settings(metadata: Metadata) -> dict[str, MediaSettings]:
    """By medium. A model that reads only text has none."""
    media = get_json(metadata, MEDIA_KEY, {})
    if not all(isinstance(values, dict) for values in media.values()):
        raise damaged_key(MEDIA_KEY)
    return {medium: MediaSettings(medium, values) for medium, values in media.items()}
