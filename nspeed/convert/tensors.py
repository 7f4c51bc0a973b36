"""Tensors as a checkpoint holds them, and lazy rearrangements that read only the rows asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nspeed.formats.source import Floats, Tensor

FLOAT_TYPES = ("F32", "F16", "BF16", "F64")


@dataclass(frozen=True)
class CheckpointTensor(Tensor):
    """`columns(start, stop)` reads a matrix's columns as rows. Only a `dtype` in FLOAT_TYPES can be read."""

    columns: Callable[[int, int], Floats]
    dtype: str


Arrangement: TypeAlias = Callable[[CheckpointTensor], Tensor]
_Indices: TypeAlias = NDArray[np.intp]


def constant(values: ArrayLike) -> Tensor:
    array = np.asarray(values, np.float32)
    return Tensor(array.shape, lambda start, stop: array[start:stop].copy())


def as_stored(tensor: CheckpointTensor) -> Tensor:
    return tensor


def transposed(tensor: CheckpointTensor) -> Tensor:
    """For layers that keep their weight as [inputs, outputs]. Their bias passes through."""
    return Tensor(tensor.shape[::-1], tensor.columns) if len(tensor.shape) == 2 else tensor


def stacked(parts: Sequence[Tensor]) -> Tensor:
    shape = (len(parts), *parts[0].shape)
    return Tensor(shape, lambda start, stop: np.stack([part.read() for part in parts[start:stop]]))


def pick_rows(choose: Callable[[_Indices], _Indices]) -> Arrangement:
    """`choose` takes the numbers of the stored rows, and gives those to keep, in their new order."""

    def arrange(tensor: CheckpointTensor) -> Tensor:
        def rows(start: int, stop: int) -> Floats:
            wanted, places = np.unique(choose(np.arange(tensor.shape[0]))[start:stop], return_inverse=True)
            spans = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
            return np.concatenate([tensor.rows(int(span[0]), int(span[-1]) + 1) for span in spans])[places]

        return Tensor((len(choose(np.arange(tensor.shape[0]))), *tensor.shape[1:]), rows)

    return arrange


def regroup_rows(first: int, second: int, run: int) -> Arrangement:
    """See the rows as [any, first, second, run] and put them in the order [any, second, first, run]."""
    return pick_rows(lambda rows: rows.reshape(-1, first, second, run).swapaxes(1, 2).ravel())


def halves_to_pairs(head_dim: int) -> Arrangement:
    """Rope partners, which transformers keeps half a head apart, become neighbours."""
    return regroup_rows(2, head_dim // 2, 1)


def heads_to_qkv(heads: int, head_dim: int) -> Arrangement:
    """A joint projection with Q, K and V head by head becomes all of Q, then all of K, then all of V."""
    return regroup_rows(heads, 3, head_dim)


def groups_to_qkv(kv_heads: int, head_dim: int) -> Arrangement:
    """The same for a projection in which each key and value follow the queries that share them."""

    def choose(rows: _Indices) -> _Indices:
        groups = rows.reshape(kv_heads, -1, head_dim)
        return np.concatenate([groups[:, :-2], groups[:, -2], groups[:, -1]], axis=None)

    return pick_rows(choose)
