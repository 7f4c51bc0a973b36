"""What rank 0 tells the other ranks. `None` dismisses them."""

import zlib
from pathlib import Path
from typing import NamedTuple

from nspeed import __version__, _native
from nspeed.formats.model_file import ModelFile

_SAMPLED_BYTES = 64


class Load(NamedTuple):
    model: int
    path: Path
    fingerprint: int
    graph: str  # Sent along, because another tool's GGUF file holds no graph.
    isa: str
    threads: int | None
    cache_type: str
    pin_threads: bool
    interleave: bool


class Run(NamedTuple):
    model: int
    program: int
    calls: list[tuple[str, tuple[int, ...]]]  # Those that have changed the program's cache since its last step.
    requests: list[_native.Request]
    out_shape: tuple[int, ...]


class Drop(NamedTuple):
    model: int


def fingerprint(file: ModelFile) -> int:
    """Enough to tell another model or another quantization under the same name, without reading it all."""
    value = zlib.crc32(__version__.encode())
    for name, weight in file.weights.items():
        value = zlib.crc32(f"{name} {weight.shape} {weight.format}".encode(), value)
        value = zlib.crc32(weight.file.read(name, 0, min(weight.nbytes, _SAMPLED_BYTES)).data, value)
    return value
