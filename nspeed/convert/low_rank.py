"""The arithmetic of an adapter: each function gives a tensor whose rows are computed as they are read."""

import functools
from dataclasses import replace

import numpy as np

from nspeed.convert.adapter import MERGE_IN_PEFT, Adapter
from nspeed.convert.tensors import CheckpointTensor
from nspeed.errors import CheckpointError
from nspeed.formats.source import Floats

ADVICE = "Check that the adapter was trained on this model."


def check_shape(name: str, tensor: CheckpointTensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise CheckpointError(
            f"The adapter's {name} has shape {list(tensor.shape)}, but the model and the adapter's config give "
            f"{list(shape)}. {ADVICE}"
        )


def _flipped(tensor: CheckpointTensor) -> CheckpointTensor:
    return replace(tensor, shape=tensor.shape[::-1], rows=tensor.columns, columns=tensor.rows)


def merge_layer(
    adapter: Adapter, module: str, base: CheckpointTensor, parts: dict[str, CheckpointTensor], flip: bool
) -> CheckpointTensor:
    """W + scale B A, with W as [outputs, inputs]. DoRA then gives each output's row a length of its own."""
    kind = "lora_embedding" if "lora_embedding_A" in parts else "lora"
    expected = [f"{kind}_A", f"{kind}_B", *["lora_magnitude_vector"] * adapter.config.flag("use_dora", False)]
    if sorted(parts) != sorted(expected):
        raise CheckpointError(
            f"The adapter has {', '.join(sorted(parts))} for {module}, and its config calls for {', '.join(expected)}. "
            "Download it again."
        )
    if len(base.shape) != 2:
        raise CheckpointError(f"The adapter changes {module}, which is not a matrix. {MERGE_IN_PEFT}")
    flip = flip or kind == "lora_embedding"
    weight = _flipped(base) if flip else base
    (outputs, inputs), rank, scale = weight.shape, adapter.rank(module), np.float32(adapter.scale(module))
    for role, shape in zip(expected, ((rank, inputs), (outputs, rank), (outputs,)), strict=False):
        check_shape(f"{module}.{role}", parts[role], shape)
    a, b = parts[expected[0]], parts[expected[1]]

    def rows(start: int, stop: int) -> Floats:
        return weight.rows(start, stop) + (scale * b.rows(start, stop)) @ a.read()

    def columns(start: int, stop: int) -> Floats:
        return weight.columns(start, stop) + a.columns(start, stop) @ (scale * b.read()).T

    merged = replace(weight, rows=rows, columns=columns)
    if "lora_magnitude_vector" in parts:
        merged = _with_lengths(merged, parts["lora_magnitude_vector"], stored_as_columns=flip)
    return _flipped(merged) if flip else merged


def _with_lengths(weight: CheckpointTensor, lengths: CheckpointTensor, *, stored_as_columns: bool) -> CheckpointTensor:
    @functools.cache
    def factors() -> Floats:
        stored = _flipped(weight) if stored_as_columns else weight  # One more pass, in the order of the file.
        blocks = (np.square(stored.rows(*block), dtype=np.float64) for block in stored.blocks())
        sums = [block.sum(axis=0 if stored_as_columns else 1) for block in blocks]
        squares = np.sum(sums, axis=0) if stored_as_columns else np.concatenate(sums)
        return np.asarray(lengths.read() / np.sqrt(squares), np.float32)

    return replace(
        weight,
        rows=lambda start, stop: weight.rows(start, stop) * factors()[start:stop, None],
        columns=lambda start, stop: weight.columns(start, stop) * factors(),
    )


def add_bias(adapter: Adapter, module: str, base: CheckpointTensor, bias: CheckpointTensor) -> CheckpointTensor:
    check_shape(f"{module}.lora_B.bias", bias, base.shape)
    scale = np.float32(adapter.scale(module))
    return replace(base, rows=lambda start, stop: base.rows(start, stop) + scale * bias.rows(start, stop))


def replace_rows(module: str, base: CheckpointTensor, ids: list[int], new: CheckpointTensor) -> CheckpointTensor:
    check_shape(f"{module}.trainable_tokens_delta", new, (len(ids), *base.shape[1:]))
    if not all(0 <= token_id < base.shape[0] for token_id in ids):
        raise CheckpointError(f"The adapter trains tokens beyond the {base.shape[0]} of {module}. {ADVICE}")
    places = np.array(ids, np.int64)

    def rows(start: int, stop: int) -> Floats:
        values, inside = base.rows(start, stop), (start <= places) & (places < stop)
        values[places[inside] - start] = new.read()[inside]
        return values

    def columns(start: int, stop: int) -> Floats:
        values = base.columns(start, stop)
        values[:, places] = new.columns(start, stop)
        return values

    return replace(base, rows=rows, columns=columns)
