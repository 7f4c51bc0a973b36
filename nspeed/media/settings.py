"""How a model file says that its images or sounds are prepared. Each value is checked as it is read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nspeed.errors import ModelFileError
from nspeed.formats.gguf.metadata import damaged_key, get_json
from nspeed.formats.source import Metadata

MEDIA_KEY = "nspeed.media"  # JSON: a medium, such as "image" -> its settings
_CONVERT_AGAIN = "Convert the checkpoint again."
LONGEST_TEXT = 256  # One may be repeated for every tile.


def _is_number(value: Any) -> bool:
    """No setting needs more, and far larger ones overflow in float32 or in Pillow."""
    return type(value) in (int, float) and -(2**31) < value < 2**31


@dataclass(frozen=True)
class MediaSettings:
    medium: str
    values: Mapping[str, Any]

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def whole(self, key: str, least: int = 1, most: int = 2**31 - 1) -> int:
        return int(self._get(key, lambda value: type(value) is int and least <= value <= most))

    def number(self, key: str) -> float:
        return float(self._get(key, _is_number))

    def numbers(self, key: str, length: int) -> list[float]:
        def is_list(value: object) -> bool:
            return isinstance(value, list) and len(value) == length and all(map(_is_number, value))

        return list(self._get(key, is_list))

    def text(self, key: str) -> str:
        return str(self._get(key, lambda value: isinstance(value, str) and len(value) <= LONGEST_TEXT))

    def flag(self, key: str) -> bool:
        """False if it is absent."""
        return self.has(key) and bool(self._get(key, lambda value: isinstance(value, bool)))

    def damaged(self, key: str) -> ModelFileError:
        return ModelFileError(f"The model file's {self.medium} setting {key!r} is missing or damaged. {_CONVERT_AGAIN}")

    def _get(self, key: str, is_valid: Callable[[Any], bool]) -> Any:
        if not is_valid(self.values.get(key)):
            raise self.damaged(key)
        return self.values[key]


def media_settings(metadata: Metadata) -> dict[str, MediaSettings]:
    """By medium. A model that reads only text has none."""
    media = get_json(metadata, MEDIA_KEY, {})
    if not all(isinstance(values, dict) for values in media.values()):
        raise damaged_key(MEDIA_KEY)
    return {medium: MediaSettings(medium, values) for medium, values in media.items()}
