"""Hands a model's weights to the native code."""

import math
from collections.abc import Mapping

from nspeed import _native
from nspeed.errors import OptionError
from nspeed.formats.source import Bytes, Floats, matrix_shape
from nspeed.formats.transform import InputTransform
from nspeed.formats.weight_format import DEFAULT_ACTIVATIONS, Plain
from nspeed.formats.weights import Loadable
from nspeed.ir import Node


class NativeWeights:
    """A model's weights as the kernels take them. Each matrix is made once, however many nodes read it."""

    def __init__(self, weights: Mapping[str, Loadable], *, interleave: bool = False) -> None:
        self._weights = weights
        self._interleave = interleave
        self._matrices: dict[str, _native.Weight] = {}
        self._transforms: dict[InputTransform, _native.InputTransform] = {}

    def matrix(self, name: str) -> _native.Weight:
        if name not in self._matrices:
            weight = self._weights[name]
            self._matrices[name] = _matrix(weight, _interleaved(weight.data()) if self._interleave else weight.data())
            if weight.transform:
                self._matrices[name].set_transform(self._transform(weight.transform))
        return self._matrices[name]

    def _transform(self, transform: InputTransform) -> _native.InputTransform:
        if transform not in self._transforms:
            order = [] if transform.order is None else transform.order.tolist()
            self._transforms[transform] = _native.InputTransform(order, transform.scales, transform.hadamard)
        return self._transforms[transform]

    def stacked(self, name: str) -> int:
        """How many matrices the weight holds."""
        return math.prod(self._weights[name].shape[:-2])

    def vector(self, name: str) -> Floats:
        return self._weights[name].read()

    def bias(self, node: Node | None) -> Floats | None:
        return self.vector(node.weights["bias"]) if node and "bias" in node.weights else None


def _interleaved(data: Bytes) -> Bytes:
    """A copy, since the pages of a mapped file stay on the node that first read them."""
    try:
        return _native.interleaved_copy(data)
    except RuntimeError as error:
        raise OptionError(f"The system refused to spread memory over NUMA nodes: {error}. Set numa to off.") from None


def _matrix(weight: Loadable, data: Bytes) -> _native.Weight:
    form = weight.format
    rows, columns = matrix_shape(weight.shape)
    compute = _native.Compute[form.compute]
    if isinstance(form, Plain):
        return _native.Weight(data, rows, columns, _native.Number[form.number], compute, None)
    kind, offset = _native.CodeMap[form.map], _native.Offset[form.offset]
    coding = _native.Coding(form.bits, kind, form.bias, form.table, form.group, offset, form.sub_bits, form.sub_bias)
    matrix = _native.Weight(data, rows, columns, _native.Number[form.scale], compute, coding)
    if form.activations != DEFAULT_ACTIVATIONS:
        scope = form.activations.removesuffix("_sym")
        matrix.set_rounding(_native.Scope[scope], scope == form.activations, *(weight.input_range or (0.0, 0.0)))
    return matrix
