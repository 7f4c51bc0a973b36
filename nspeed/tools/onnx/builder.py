"""Collects an ONNX graph's nodes, and the large tensors that are streamed into its data file later."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from nspeed.formats.gguf.writer import Chunks

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
CONTRIB = "com.microsoft"
_OPSETS = {"": 21, CONTRIB: 1}
_IR_VERSION = 10  # The one that came with that opset. The onnx package would write its latest, which runtimes refuse.
_ALIGNMENT = 4096  # A page, so that a runtime can map each tensor.

Operand: TypeAlias = str | float | list[int] | NDArray[Any]  # A value's name, or a constant.


class Builder:
    def __init__(self, data_file: str) -> None:
        self._data_file = data_file
        self._nodes: list[NodeProto] = []
        self._tensors: list[TensorProto] = []
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []
        self._constants: dict[object, str] = {}
        self._streamed: list[tuple[int, Chunks]] = []  # With their offsets in the data file.
        self.data_bytes = 0

    def __call__(self, op: str, *operands: Operand, domain: str = "", **attributes: Any) -> str:
        """Add a node, and return its value's name."""
        return self.several(op, 1, *operands, domain=domain, **attributes)[0]

    def several(self, op: str, count: int, *operands: Operand, domain: str = "", **attributes: Any) -> list[str]:
        name = f"{op}_{len(self._nodes)}"
        inputs, outputs = list(map(self._named, operands)), [f"{name}_{index}" for index in range(count)]
        self._nodes.append(helper.make_node(op, inputs, outputs, name, domain=domain, **attributes))
        return outputs

    def columns(self, x: str, start: int, stop: int, step: int = 1) -> str:
        return self("Slice", x, [start], [stop], [-1], [step])

    def _named(self, operand: Operand) -> str:
        """A float becomes a float32, and a list int64."""
        if isinstance(operand, str):
            return operand
        dtype = np.int64 if isinstance(operand, list) else None if isinstance(operand, np.ndarray) else np.float32
        array = np.asarray(operand, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = f"constant_{len(self._constants)}"
            self._tensors.append(numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]

    def streamed(self, name: str, dtype: DTypeLike, shape: Sequence[int], chunks: Chunks) -> str:
        """A tensor in the data file. `chunks` is called when that is written, in the order of these calls."""
        offset, kind = self.data_bytes + -self.data_bytes % _ALIGNMENT, np.dtype(dtype)
        length = int(np.prod(shape)) * kind.itemsize
        tensor = TensorProto(name=name, dims=shape, data_type=helper.np_dtype_to_tensor_dtype(kind))
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (("location", self._data_file), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
        self._tensors.append(tensor)
        self._streamed.append((offset, chunks))
        self.data_bytes = offset + length
        return name

    def input(self, name: str, kind: int, shape: Sequence[int | str]) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: str, shape: Sequence[int | str]) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name], name))
        self._outputs.append(helper.make_tensor_value_info(name, FLOAT, shape))

    def model(self, **fields: str) -> ModelProto:
        outputs = sorted(self._outputs, key=lambda output: "." in output.name)  # The cache comes last.
        graph = helper.make_graph(self._nodes, "decoder", self._inputs, outputs, self._tensors)
        opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, **fields)

    def data(self) -> Iterator[bytes | memoryview]:
        """The data file, piece by piece."""
        position = 0
        for offset, chunks in self._streamed:
            yield bytes(offset - position)
            position = offset
            for chunk in chunks():
                yield np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data
                position += chunk.nbytes
