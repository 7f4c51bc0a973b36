"""The ways in which media become rows of a prompt. Each is a module here, which a model file names as its `kind`."""

import hashlib
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import Error, ModelFileError
from nspeed.formats.source import Floats
from nspeed.media.settings import MediaSettings

# (an entry's name, a row of features or an id for each token) -> its rows
RunTower: TypeAlias = Callable[[str, NDArray[Any]], Floats]

MOST_ROWS = 1 << 20  # Of one image or sound.
MEDIA = "media"  # Among the options of `prepare`: all media that the prompt has.
_FOR_ANY_KIND = ("kind", "token", "leads", "decoder", "numbered", "before_bos")


@dataclass(frozen=True)
class Prepared:
    """An image or a sound that is ready for the towers. They run only if its rows are not cached."""

    layout: Sequence[int | str]  # What takes its place in the prompt: so many of its rows, or text, in turn.
    key: bytes  # Differs whenever the rows may.
    compute: Callable[[RunTower], Floats]
    padding: int = 0  # How many of its last rows show nothing. Only a decoder that attends to them tells those apart.

    def __post_init__(self) -> None:
        if not 0 < self.count <= MOST_ROWS:
            raise ModelFileError(
                f"The model's settings make {self.count:,} rows of this image or sound, and the limits are 1 and "
                f"{MOST_ROWS:,}. Give a smaller one, or convert the checkpoint again."
            )

    def rows(self, run: RunTower) -> Floats:
        try:
            return self.compute(run)
        except Error:
            raise
        except (ValueError, IndexError) as error:  # NumPy's, where one tower's rows are put together with another's.
            raise ModelFileError(
                f"The model's towers do not fit its settings: {error}. Convert the checkpoint again."
            ) from None

    @property
    def count(self) -> int:
        return sum(part for part in self.layout if isinstance(part, int))


class Preprocessor(Protocol):
    SETTINGS: tuple[str, ...]  # All that it reads. A file with another is refused, since that may change the result.
    OPTIONS: tuple[str, ...]  # The options of `generate` that it heeds.

    def prepare(self, items: Sequence[Any], settings: MediaSettings, options: Mapping[str, Any]) -> list[Prepared]:
        """One for each of a prompt's items, which are as the caller gave them. Or any number, if they `lead` it."""


def kind_of(settings: MediaSettings) -> Preprocessor:
    name = settings.text("kind")
    if name not in {module.name for module in pkgutil.iter_modules(__path__)}:
        raise ModelFileError(f"The model's way to prepare its {settings.medium}, {name!r:.60}, needs a newer nspeed.")
    kind = cast(Preprocessor, importlib.import_module(f"{__name__}.{name}"))
    if unknown := sorted(settings.values.keys() - {*_FOR_ANY_KIND, *kind.SETTINGS}):
        raise ModelFileError(f"The model's {settings.medium} setting {unknown[0]!r:.60} needs a newer nspeed.")
    return kind


def digest(*arrays: NDArray[Any]) -> bytes:
    found = hashlib.sha256()
    for array in arrays:
        found.update(f"{array.dtype}{array.shape}".encode())
        found.update(np.ascontiguousarray(array).data)
    return found.digest()
