"""A model as lazily read float tensors: what a checkpoint or a model file offers, and what gets encoded and written."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]

# NumPy scalars and arrays carry their GGUF type. A plain int is written as UINT32 and a plain float as FLOAT32.
MetadataValue: TypeAlias = str | bool | int | float | np.generic | NDArray[Any] | Sequence[str]
Metadata: TypeAlias = Mapping[str, MetadataValue]

Progress: TypeAlias = Callable[[int, int], None]  # (work done, work in all)

BLOCK_VALUES = 1 << 20  # 4 MB of floats: memory stays flat, and the passes over a block stay in cache.


@dataclass(frozen=True)
class Tensor:
    """`rows(start, stop)` reads that run of the first axis as float32. It is safe to call from several threads."""

    shape: tuple[int, ...]
    rows: Callable[[int, int], Floats]

    def read(self) -> Floats:
        return self.rows(0, self.shape[0])

    def blocks(self, multiple: int = 1) -> Iterator[tuple[int, int]]:
        """Cut the first axis into runs of a few megabytes, each but the last a multiple of `multiple` rows."""
        row_values = max(1, int(np.prod(self.shape[1:])))
        step = max(1, BLOCK_VALUES // (row_values * multiple)) * multiple
        for start in range(0, self.shape[0], step):
            yield start, min(start + step, self.shape[0])


@dataclass(frozen=True)
class ModelSource:
    """GGUF metadata, with the graph and the tokenizer in it, and tensors under their GGUF names."""

    metadata: Metadata
    tensors: Mapping[str, Tensor]
