"""Follows a quantized checkpoint's codes through a mapping's rearrangements, to the tensors of the model file."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.convert.quantized.packed import Packed
from nspeed.convert.tensors import Indices, Rearranged
from nspeed.formats.save import QuantizedTensor, matrix_roles
from nspeed.formats.source import ModelSource, Tensor, matrix_shape
from nspeed.formats.weights.codes import UNIT_COLUMNS, Codes, ceil_div
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import PER_CHANNEL, Tiled, numpy_type
from nspeed.ir import Role

log = logging.getLogger("nspeed")

METHOD_KEY = "nspeed.imported_from"

_LARGEST_GROUP = 1 << 15


class _NotKeptError(Exception):
    """Its message says why a tensor's codes cannot be kept."""


def keep_codes(source: ModelSource, method: str) -> ModelSource:
    """The source with a `QuantizedTensor` for each matrix whose codes a file can hold. The others stay decoded."""
    roles, tensors = matrix_roles(source), dict(source.tensors)
    decoded: dict[str, list[str]] = defaultdict(list)
    for name, tensor in source.tensors.items():
        if any(isinstance(origin, Packed) for origin in origins(tensor)):
            try:
                tensors[name] = _kept(tensor, roles.get(name))
            except _NotKeptError as reason:
                decoded[str(reason)].append(name)
    for why, names in decoded.items():
        log.warning(
            "The codes of %s cannot be kept, because %s. Their decoded values are stored instead: %s weights.",
            names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more",
            why,
            f"{sum(math.prod(tensors[name].shape) for name in names):,}",
        )
    return ModelSource({**source.metadata, METHOD_KEY: method}, tensors)


def origins(tensor: Tensor) -> list[Tensor]:
    """The tensors that this one's values were moved from."""
    return [one for part in tensor.parts for one in origins(part)] if isinstance(tensor, Rearranged) else [tensor]


def _pieces(tensor: Tensor) -> Iterator[tuple[Packed, Indices]]:
    """The tensor's matrix as rows of checkpoint layers, one run after another."""
    if isinstance(tensor, Packed):
        yield tensor, np.arange(matrix_shape(tensor.shape)[0])
    elif not isinstance(tensor, Rearranged):
        raise _NotKeptError("only some of the layers that make up such a tensor are quantized")
    elif not tensor.keeps_rows:
        raise _NotKeptError("the model file holds such a layer transposed or with other values")
    else:
        for part in tensor.parts:
            for layer, rows in _pieces(part):
                yield _taking(tensor.columns, layer), tensor.choose(rows) if tensor.choose else rows


def _taking(columns: Indices | None, layer: Packed) -> Packed:
    """The layer for inputs in another order. They are put back as for act-order, so groups of any size stay whole."""
    if columns is None:
        return layer
    places = np.argsort(columns)
    return replace(
        layer,
        order=places if layer.order is None else places[layer.order],
        input_scales=None if layer.input_scales is None else layer.input_scales[columns],
    )


def _kept(tensor: Tensor, role: Role | None) -> QuantizedTensor:
    if role is None:
        raise _NotKeptError("routers and tables of positions are always floats")
    pieces = list(_pieces(tensor))
    layers = [layer for layer, _ in pieces]
    form, transform = _common_format(layers), _common_transform(layers)
    if transform and role is Role.EMBEDDING:
        raise _NotKeptError("an embedding cannot have an activation order")
    starts = np.cumsum([0, *(len(rows) for _, rows in pieces)])
    assert starts[-1] == matrix_shape(tensor.shape)[0]

    def codes(start: int, stop: int) -> Codes:
        spans = (
            (layer, rows[max(start - at, 0) : stop - at])
            for (layer, rows), at in zip(pieces, starts[:-1], strict=True)
            if start - len(rows) < at < stop
        )
        return Codes.stacked([_in_format(form, layer.form, layer.codes(rows)) for layer, rows in spans])

    return QuantizedTensor.of(tensor.shape, form, codes, transform)


def _common_format(layers: Sequence[Packed]) -> Tiled:
    """The smallest of our formats that holds all these codes. A group may become several with the same scale."""
    forms = list(dict.fromkeys(layer.form for layer in layers))
    if len({(form.map, form.table) for form in forms}) > 1:
        raise _NotKeptError("the layers that make up such a tensor have different types")
    group = math.gcd(*(form.group for form in forms))
    if group != PER_CHANNEL and (group := math.gcd(group, _LARGEST_GROUP)) < UNIT_COLUMNS:
        raise _NotKeptError(f"their groups are not multiples of {UNIT_COLUMNS} inputs")
    widest = max(forms, key=lambda form: form.bits)
    alike = len({(form.bias, form.offset) for form in forms}) == 1
    return replace(
        widest,
        group=group,
        scale=widest.scale if len({form.scale for form in forms}) == 1 else "f32",
        offset=widest.offset if alike else "zero_point",
    )


def _common_transform(layers: Sequence[Packed]) -> InputTransform | None:
    def same(one: NDArray[Any] | None, other: NDArray[Any] | None) -> bool:
        return one is other if one is None or other is None else np.array_equal(one, other)

    order, scales = layers[0].order, layers[0].input_scales
    if not all(same(layer.order, order) and same(layer.input_scales, scales) for layer in layers):
        raise _NotKeptError("the layers that make up such a tensor each order or scale their inputs in their own way")
    if order is None:
        return None if scales is None else InputTransform(scales=scales)
    return InputTransform(order.astype(np.int32), None if scales is None else scales[order])


def _in_format(form: Tiled, own: Tiled, parts: Codes) -> Codes:
    inputs = parts.codes.shape[1]
    size = form.scale_span(inputs)
    groups = np.arange(ceil_div(inputs, size)) * size // own.scale_span(inputs)
    scales = parts.scales.take(groups, axis=1).astype(numpy_type(form.scale), copy=False)
    if form.offset == "none":
        return Codes(parts.codes, scales)
    zeros = np.full(scales.shape, own.bias, np.uint8) if parts.offsets is None else parts.offsets.take(groups, axis=1)
    return Codes(parts.codes, scales, zeros)
