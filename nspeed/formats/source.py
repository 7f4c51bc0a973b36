"""A model as lazily read float tensors: what a checkpoint or a model file offers, and what gets encoded and written."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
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


def progress_counter(progress: Progress | None, total: int) -> Callable[[int], None]:
    """A function that adds some work to that done so far, and reports the sum."""
    done = 0

    def advance(work: int) -> None:
        nonlocal done
        done += work
        if progress:
            progress(done, total)

    return advance


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """A stack of matrices is stored and run as one, with each below the last."""
    return math.prod(shape[:-1]), shape[-1]


@dataclass(frozen=True)
class Tensor:
    """`rows(start, stop)` reads that run of the first axis as float32. It is safe to call from several threads."""

    shape: tuple[int, ...]
    rows: Callable[[int, int], Floats]
    # Reads the rows of a stack's `matrix`. One of its matrices can take hundreds of megabytes.
    matrix_rows: Callable[[int, int], Floats] | None = field(default=None, kw_only=True)

    @staticmethod
    def from_matrix(shape: tuple[int, ...], rows: Callable[[int, int], Floats]) -> "Tensor":
        """The tensor whose `matrix` has these rows."""
        if len(shape) < 3:
            return Tensor(shape, rows)
        each = math.prod(shape[1:-1])
        return Tensor(
            shape, lambda start, stop: rows(start * each, stop * each).reshape(-1, *shape[1:]), matrix_rows=rows
        )

    def matrix(self) -> "Tensor":
        """A stack in its `matrix_shape`. A matrix or a vector stays as it is."""
        if len(self.shape) < 3:
            return self
        each = math.prod(self.shape[1:-1])

        def from_whole_matrices(start: int, stop: int) -> Floats:
            first, skipped = divmod(start, each)
            return self.rows(first, -(-stop // each)).reshape(-1, self.shape[-1])[skipped : skipped + stop - start]

        return Tensor(matrix_shape(self.shape), self.matrix_rows or from_whole_matrices)

    def read(self) -> Floats:
        return self.rows(0, self.shape[0])

    def blocks(self, multiple: int = 1, values: int = 0) -> Iterator[tuple[int, int]]:
        """Cut the first axis into runs of a few megabytes, or of `values`. All but the last have whole `multiple`s."""
        row_values = max(1, math.prod(self.shape[1:]))
        step = max(1, (values or BLOCK_VALUES) // (row_values * multiple)) * multiple
        for start in range(0, self.shape[0], step):
            yield start, min(start + step, self.shape[0])


@dataclass(frozen=True)
class ModelSource:
    """GGUF metadata, with the graph and the tokenizer in it, and tensors under their GGUF names."""

    metadata: Metadata
    tensors: Mapping[str, Tensor]
