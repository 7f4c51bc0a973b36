"""Image and audio processors: each turns a prompt's media into embeddings, by way of the model's towers.

To add one, write a module with what `Preprocessor` lists, and give it a name in `_MODULES`.
"""

import hashlib
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import Error, ModelFileError
from nspeed.formats.source import Floats
from nspeed.media.settings import MediaSettings


class RunTower(Protocol):
    def __call__(self, name: str, features: NDArray[Any], coordinates: NDArray[Any] | None = None) -> Floats:
        """An entry's rows, given a row of features or an id for each token, and perhaps coordinates [axes, tokens]."""


# The `kind` in a model file -> its module here, which is imported on first use. The keys are part of the file format.
_MODULES = {
    "square": "square",  # LLaVA, MAIRA-2
    "frames": "frames",  # GIT
    "tiles": "tiles",  # Idefics 3, SmolVLM
    "canvas": "canvas",  # Llama 3.2 Vision
    "crops": "crops",  # Phi-4-multimodal's images
    "grid": "grid",  # Qwen3-VL, Qwen3.5
    "pooled": "pooled",  # Gemma 3
    "scaled": "scaled",  # Gemma 4
    "filterbank": "filterbank",  # Phi-4-multimodal's audio
}
_MAX_ROWS = 1 << 20  # Of one image or sound.
MEDIA = "media"  # Among the options of `prepare`: all media that the prompt has.
_COMMON_SETTINGS = ("kind", "token", "placeholder", "leads", "decoder", "numbered", "before_bos")


@dataclass(frozen=True)
class Prepared:
    """An image or a sound that is ready for the towers. They run only if its rows are not cached."""

    layout: Sequence[int | str]  # What replaces its placeholder: counts of embedding rows, and text between them.
    key: bytes  # A hash of its input, under which its rows are cached.
    compute: Callable[[RunTower], Floats]
    padding: int = 0  # How many of its last rows are padding. Only cross-attention masks them.
    two_way: bool = False  # Whether the tokens of each run of its rows attend to each other in both directions.
    columns: int = 0  # For M-RoPE: its rows are a grid that is this wide, and take their positions from that.
    deepstack: int = 0  # Each row goes on with this many more, which are added after the decoder's first blocks.
    runs_as: int | None = None  # The id that a per-layer table looks up for its rows, if not their token's.

    def __post_init__(self) -> None:
        if not 0 < self.count <= _MAX_ROWS:
            raise ModelFileError(
                f"The model's settings make {self.count:,} rows of this image or sound, and the limits are 1 and "
                f"{_MAX_ROWS:,}. Give a smaller one, or convert the checkpoint again."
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
    OPTIONS: tuple[str, ...]  # The options of `generate` that it uses.

    def prepare(self, items: Sequence[Any], settings: MediaSettings, options: Mapping[str, Any]) -> list[Prepared]:
        """One result for each of a prompt's images or sounds, or any number if the setting `leads` puts them first."""


def processor_for(settings: MediaSettings) -> Preprocessor:
    name = settings.text("kind")
    if name not in _MODULES:
        raise ModelFileError(f"The model's way to prepare its {settings.medium}, {name!r:.60}, needs a newer nspeed.")
    processor = cast(Preprocessor, importlib.import_module(f"{__name__}.{_MODULES[name]}"))
    if unknown := sorted(settings.values.keys() - {*_COMMON_SETTINGS, *processor.SETTINGS}):
        raise ModelFileError(f"The model's {settings.medium} setting {unknown[0]!r:.60} needs a newer nspeed.")
    return processor


def digest(*arrays: NDArray[Any]) -> bytes:
    found = hashlib.sha256()
    for array in arrays:
        found.update(f"{array.dtype}{array.shape}".encode())
        found.update(np.ascontiguousarray(array).data)
    return found.digest()
