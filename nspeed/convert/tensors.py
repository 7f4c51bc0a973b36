"""Tensors as a checkpoint holds them, and lazy rearrangements that read only the rows asked for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nspeed.formats.source import Floats, Tensor

FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
FP8 = "F8_E4M3"  # It can be read too, but means nothing without its scales.
_CODE_TYPES = (FP8, "U8", "I8", "I32", "I64")  # Only `whole` reads these. Any other type is a mask, not a weight.
_EPSILONS = {"F64": 0.0, "F32": 2.0**-23, "F16": 2.0**-10, "BF16": 2.0**-7}
_LEAST_F16 = 2.0**-24

Arrangement: TypeAlias = Callable[["CheckpointTensor"], Tensor]
Indices: TypeAlias = NDArray[np.intp]


@dataclass(frozen=True)
class CheckpointTensor(Tensor):
    """`columns(start, stop)` reads a matrix's columns as rows. Only a `dtype` in FLOAT_TYPES can be read."""

    columns: Callable[[int, int], Floats]
    dtype: str
    read_stored: Callable[[], NDArray[Any]] | None = field(default=None, kw_only=True)
    spare: bool = field(default=False, kw_only=True)  # The model is the same without it, so it needs no place.
    origin: str = field(default="", kw_only=True)  # Its file, for messages.

    def whole(self) -> NDArray[Any]:
        """All of it in its own type, which may be an integer. FP8 comes as its bytes."""
        return self.read_stored() if self.read_stored else self.read()

    def made_of(self, stored: "CheckpointTensor") -> Self:
        """A tensor that takes the place of a stored one is from its file, and is spare if that is."""
        return replace(self, spare=stored.spare, origin=stored.origin)


def same_values(first: CheckpointTensor, second: CheckpointTensor) -> bool:
    """Whether one is a copy of the other, perhaps in a narrower float type."""
    if first.shape != second.shape:
        return False
    if not first.shape or not {first.dtype, second.dtype} <= {*FLOAT_TYPES}:
        readable = {first.dtype, second.dtype} <= {*FLOAT_TYPES, *_CODE_TYPES}
        return not readable or bool(np.array_equal(first.whole(), second.whole()))
    exact = first.dtype == second.dtype
    rtol, atol = (0, 0) if exact else (max(_EPSILONS[first.dtype], _EPSILONS[second.dtype]), _LEAST_F16)
    ours, theirs = first.matrix(), second.matrix()
    return all(
        np.allclose(ours.rows(*block), theirs.rows(*block), rtol=rtol, atol=atol, equal_nan=True)
        for block in ours.blocks()
    )


@dataclass(frozen=True)
class Rearranged(Tensor):
    """A tensor that knows where its values were, so that a quantized checkpoint's codes can follow them.

    With `keeps_rows`, its rows are those of its parts in turn: all of each part's rows, or those that `choose` picks.
    Each row's values may be in the order of `columns`.
    """

    parts: tuple[Tensor, ...]
    choose: Callable[[Indices], Indices] | None = None
    keeps_rows: bool = True
    columns: Indices | None = field(default=None, compare=False)


def _rows_from(tensor: Tensor, parts: Sequence[Tensor], choose: Callable[[Indices], Indices] | None = None) -> Tensor:
    return Rearranged(tensor.shape, tensor.rows, tuple(parts), choose, matrix_rows=tensor.matrix_rows)


def values_from(tensor: Tensor, *origins: Tensor) -> Tensor:
    """Mark `tensor` as computed from `origins`. Binding does so for whatever else an arrangement returns."""
    return Rearranged(tensor.shape, tensor.rows, origins, keeps_rows=False, matrix_rows=tensor.matrix_rows)


def constant(values: ArrayLike) -> Tensor:
    array = np.asarray(values, np.float32)
    return Tensor(array.shape, lambda start, stop: array[start:stop].copy())


def as_stored(tensor: CheckpointTensor) -> Tensor:
    return tensor


def transposed(tensor: CheckpointTensor) -> Tensor:
    """For layers that keep their weight as [inputs, outputs]. Their bias passes through."""
    return Tensor(tensor.shape[::-1], tensor.columns) if len(tensor.shape) == 2 else tensor


def map_rows(change: Callable[[Floats], Floats]) -> Arrangement:
    """`change` gives the new values of any run of rows, in the same shape."""
    return lambda tensor: Tensor(tensor.shape, lambda start, stop: change(tensor.rows(start, stop)))


def kernel_as_matrix(tensor: CheckpointTensor) -> Tensor:
    """A convolution's [outputs, inputs, *taps] as a matrix over one tap's inputs after another. A bias passes."""
    if len(tensor.shape) == 1:
        return tensor
    shape = (tensor.shape[0], math.prod(tensor.shape[1:]))
    return Tensor(shape, lambda start, stop: np.moveaxis(tensor.rows(start, stop), 1, -1).reshape(-1, shape[1]))


def stacked(parts: Sequence[Tensor]) -> Tensor:
    shape = (len(parts), *parts[0].shape)
    if len(shape) == 3:
        return _rows_from(Tensor.from_matrix(shape, joined(parts).rows), parts)
    return Tensor(shape, lambda start, stop: np.stack([part.read() for part in parts[start:stop]]))


def rows_of_each(count: int, first: int, rows: int, step: int = 1) -> Arrangement:
    """See the tensor as `count` matrices, one below the other, and stack `rows` of each: `first`, `first + step`..."""

    def arrange(tensor: CheckpointTensor) -> Tensor:
        whole = tensor.matrix()
        height, width = whole.shape

        def window(at: int) -> Tensor:
            return Tensor(
                (rows, width), lambda start, stop: whole.rows(at + start * step, at + (stop - 1) * step + 1)[::step]
            )

        stack = stacked([window(at) for at in range(first, height, height // count)])
        return _rows_from(stack, [tensor], lambda every: every.reshape(count, -1)[:, first::step][:, :rows].ravel())

    return arrange


def columns_of_each(columns: slice) -> Arrangement:
    """For a stack of [inputs, outputs]: these columns of each matrix, as the rows of a stack."""

    def arrange(tensor: CheckpointTensor) -> Tensor:
        count, inputs, outputs = tensor.shape

        def one(index: int) -> Tensor:
            shape = (len(range(outputs)[columns]), inputs)
            return Tensor(shape, lambda start, stop: _matrix_of(tensor, index).T[columns][start:stop].copy())

        return values_from(stacked([one(index) for index in range(count)]), tensor)

    return arrange


@lru_cache(maxsize=2)
def _matrix_of(stack: CheckpointTensor, index: int) -> Floats:
    """A run of columns is spread over its whole matrix, so that is kept for the next run."""
    return stack.rows(index, index + 1).squeeze(0)


def joined(parts: Sequence[Tensor]) -> Tensor:
    starts = [0, *accumulate(part.shape[0] for part in parts)]

    def rows(start: int, stop: int) -> Floats:
        spans = (
            (part, max(start - at, 0), min(stop - at, part.shape[0]))
            for part, at in zip(parts, starts[:-1], strict=True)
        )
        return np.concatenate([part.rows(first, last) for part, first, last in spans if first < last])

    return _rows_from(Tensor((starts[-1], *parts[0].shape[1:]), rows), parts)


def pick_rows(choose: Callable[[Indices], Indices]) -> Arrangement:
    """`choose` takes the numbers of the stored rows, and gives those to keep, in their new order."""

    def arrange(tensor: CheckpointTensor) -> Tensor:
        def rows(start: int, stop: int) -> Floats:
            wanted, places = np.unique(choose(np.arange(tensor.shape[0]))[start:stop], return_inverse=True)
            spans = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
            return np.concatenate([tensor.rows(int(span[0]), int(span[-1]) + 1) for span in spans])[places]

        return _rows_from(Tensor((len(choose(np.arange(tensor.shape[0]))), *tensor.shape[1:]), rows), [tensor], choose)

    return arrange


def permuted_columns(order: Indices) -> Arrangement:
    """`order` lists every stored column, in their new order."""

    def arrange(tensor: CheckpointTensor) -> Tensor:
        def rows(start: int, stop: int) -> Floats:
            return tensor.rows(start, stop).take(order, axis=1)

        return Rearranged(tensor.shape, rows, (tensor,), columns=order)

    return arrange


def halves_to_pairs(head_dim: int) -> Arrangement:
    """Permute Q or K for RoPE: the two elements of a pair, half a head apart in transformers, become neighbours."""
    return pick_rows(lambda rows: rows.reshape(-1, 2, head_dim // 2).swapaxes(1, 2).ravel())


def groups_to_qkv(kv_heads: int, head_dim: int) -> Arrangement:
    """A fused QKV in which each key and value head follows its queries becomes all of Q, all of K, all of V."""

    def choose(rows: Indices) -> Indices:
        groups = rows.reshape(kv_heads, -1, head_dim)
        return np.concatenate([groups[:, :-2], groups[:, -2], groups[:, -1]], axis=None)

    return pick_rows(choose)
