"""The arguments of `generate` that bring images or sounds, and which prompt each belongs to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from nspeed.errors import InputError, OptionError
from nspeed.media.processors import Prepared
from nspeed.runtime.options import GenerationOptions
from nspeed.utils.validation import whole_number

ARGUMENTS = {"image": "images", "audio": "audio"}  # By medium.
NOUNS = {"image": "image", "audio": "sound"}
_COUNTS = {"image_size": "image"}  # Options that are whole numbers, and the medium of each.
MEDIA_OPTIONS = frozenset((*ARGUMENTS.values(), *_COUNTS))


class MediaOptions(GenerationOptions, total=False):
    images: Any  # A `nspeed.media.images.Picture`, or a list of them. For a batch, one of those for each prompt.
    image_size: int | None
    audio: Any  # A `nspeed.media.audio.Audio`, or a list of them.


@dataclass(frozen=True)
class GivenMedia:
    """What comes with one prompt."""

    items: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # By medium; none is empty.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Shared by the prompts of a call, so that a file which several have is read once.
    prepared: dict[tuple[Any, ...], tuple[Sequence[Any], list[Prepared]]] = field(default_factory=dict)
    salt: bytes = b""  # Only prompts with the same one share the encoder cache, since timing shows what it holds.


def is_list(value: object) -> bool:
    """Whether it is a list of images or sounds. One sound, as samples or as (samples, rate), ends in a number."""
    if isinstance(value, list | tuple):
        return not (value and isinstance(value[-1], Real))
    return getattr(value, "ndim", 0) == 4


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if is_list(value) else [value]


def split_media(given: Mapping[str, Any], batch: int | None) -> tuple[dict[str, Any], list[GivenMedia]]:
    """The other options, and the media of each prompt. `batch` is the length of a list of prompts."""
    rest = dict(given)
    options = {name: whole_number(name, value, 1) for name in _COUNTS if (value := rest.pop(name, None)) is not None}
    items: list[dict[str, list[Any]]] = [{} for _ in range(batch or 1)]
    for medium, argument in ARGUMENTS.items():
        value = rest.pop(argument, None)
        each = list(value) if batch and is_list(value) and len(value) else [value] * len(items)
        if len(items) == 1 and len(each) > 1:
            each = [each]
        if len(each) != len(items):
            raise InputError(
                f"There are {len(items)} prompts, and {argument} has {len(each)} entries. "
                f"Give one for each prompt: one {NOUNS[medium]}, a list of them, or None."
            )
        for own, entry in zip(items, each, strict=True):
            if listed := _listed(entry):
                own[medium] = listed
    prepared: dict[Any, Any] = {}
    return rest, [GivenMedia(own, options, prepared) for own in items]


def check_options(given: GivenMedia, media: Mapping[str, object]) -> None:
    for name in given.options:
        if _COUNTS[name] not in media:
            raise OptionError(f"This model takes no {NOUNS[_COUNTS[name]]}s. Leave {name} out.")
