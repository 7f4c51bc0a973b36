"""A model's matrices in an ONNX graph. Each is stored once, however many nodes read it, and no value changes.

A quantized matrix is restated as MatMulNBits has it: scale x (code - zero point).
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import ModelFileError
from nspeed.formats.source import Bytes, Floats, Tensor, matrix_shape
from nspeed.formats.weights.codes import PANEL_ROWS, Codes, ceil_div, code_values
from nspeed.formats.weights.stored import Weight
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import LoadedFormat, Plain, Tiled, numpy_type
from nspeed.tools.onnx.builder import CONTRIB, FLOAT, Builder

_INT8_INPUTS = 4  # MatMulNBits's accuracy_level.
_LARGEST_BLOCK = 256
_CHANNEL_BLOCK = 128  # MatMulNBits has no scale per row, so that is repeated in blocks that every provider takes.


@dataclass(frozen=True)
class _Blocks:
    """Rows of a packed matrix. `offsets` are added to a block's values, which takes a product of its own."""

    codes: Bytes  # [rows, blocks, bytes]
    scales: Floats  # [rows, blocks], as are the offsets
    zero_points: Bytes | None  # [rows, bytes]
    offsets: Floats | None


@dataclass(frozen=True)
class _Packing:
    weight: Weight
    format: Tiled
    rows: range
    bits: int
    # For a table or a trellis: the byte for each code, with the zero point 128, and what that does to the scale.
    table: tuple[Bytes, float] | None = None

    @staticmethod
    def of(weight: Weight, rows: range) -> "_Packing | None":
        """None if the values are not evenly spaced, or are floats already."""
        form = weight.format
        if not isinstance(form, Tiled):
            return None
        if form.map == "linear":
            packing = _Packing(weight, form, rows, 4 if form.bits <= 4 and form.bias < 16 else 8)
            may_overflow = packing.bits == 4 and form.offset == "zero_point"
            if may_overflow and any(np.max(parts.offsets) > 15 for parts in packing._stored()):  # type: ignore[arg-type]
                return replace(packing, bits=8)
            return packing
        for factor in (1, 2) if form.map in ("table", "trellis") and form.offset != "zero_point" else ():
            values = code_values(form) * factor
            if np.array_equal(values, values.round().clip(-128, 127)):
                return _Packing(weight, form, rows, 8, ((values + 128).astype(np.uint8), 1 / factor))
        return None

    @property
    def block(self) -> int:
        return min(self.format.group, _LARGEST_BLOCK) or _CHANNEL_BLOCK

    @property
    def blocks(self) -> int:
        return ceil_div(self.weight.shape[-1], self.block)

    @property
    def middle(self) -> int:
        """The zero point where none is given."""
        return 1 << self.bits - 1

    @property
    def has_zero_points(self) -> bool:
        form = self.format
        return form.offset == "zero_point" or (form.offset == "none" and not self.table and form.bias != self.middle)

    def runs(self) -> Iterator[_Blocks]:
        return map(self._restated, self._stored())

    def _stored(self) -> Iterator[Codes]:
        for start, stop in Tensor((len(self.rows), self.weight.shape[-1]), self.weight.rows).blocks(PANEL_ROWS):
            yield self.weight.codes(self.rows.start + start, self.rows.start + stop)

    def _restated(self, parts: Codes) -> _Blocks:
        form, (rows, columns) = self.format, parts.codes.shape
        if not all(some is None or np.isfinite(some).all() for some in parts.as_floats()):
            raise ModelFileError(f"{self.weight.file.path} is damaged: {self.weight.name} holds NaN or infinity.")
        scales, offsets = parts.per_group(form)
        if offsets is None:
            offsets = np.full_like(scales, form.bias)
        groups = np.arange(self.blocks) * self.block // (form.group or columns)
        codes, scales, offsets = parts.codes, scales[:, groups], offsets[:, groups]
        if self.table:
            codes, scales = self.table[0][codes], scales * np.float32(self.table[1])
        elif form.offset == "float":
            offsets = offsets + scales * np.float32(self.middle - form.bias)
        codes = np.pad(codes, ((0, 0), (0, -columns % self.block)))
        return _Blocks(
            self._packed(codes).reshape(rows, self.blocks, -1),
            scales,
            self._packed(offsets.astype(np.uint8)) if self.has_zero_points else None,
            offsets if form.offset == "float" else None,
        )

    def _packed(self, codes: Bytes) -> Bytes:
        if self.bits == 8:
            return codes
        codes = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
        return (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8, copy=False)


@dataclass(frozen=True)
class _Packed:
    packing: _Packing
    codes: str
    scales: str
    zero_points: str  # Empty for none, as ONNX has it.
    offsets: str


class Matrices:
    def __init__(self, graph: Builder, weights: Mapping[str, Weight], *, int8_inputs: bool) -> None:
        self._graph, self._weights, self._int8_inputs = graph, weights, int8_inputs
        self._stored: dict[tuple[str, range], _Packed | str] = {}
        self._inputs: dict[tuple[str, InputTransform], str] = {}
        self.decoded: set[str] = set()  # The quantized formats that had to become floats.
        self.widened: set[str] = set()  # The trellises and ggml's small tables, whose values take a byte each.

    def multiply(self, x: str, name: str, rows: range | None = None, *, precise: bool = False) -> str:
        """x, of [tokens, inputs], times those rows of a matrix or a stack. `precise` gives x twice int8's bits."""
        g, weight = self._graph, self._weights[name]
        stored, columns = self._matrix(weight, rows), weight.shape[-1]
        if weight.transform:
            x = self._transformed(x, weight.transform, columns)
        if isinstance(stored, str):
            return g("Gemm", x, stored, transB=1)
        packing = stored.packing
        sizes = {"K": columns, "N": len(packing.rows), "bits": packing.bits, "block_size": packing.block}
        if rounds := self._int8_inputs and packing.format.compute == "int8":
            sizes["accuracy_level"] = _INT8_INPUTS
        terms = self._two_terms(x, packing) if rounds and precise else x
        zero_points = [stored.zero_points] if stored.zero_points else []
        product = g("MatMulNBits", terms, stored.codes, stored.scales, *zero_points, domain=CONTRIB, **sizes)
        if terms != x:
            product = g("Add", *g.several("Split", 2, product, num_outputs=2))
        if not stored.offsets:
            return product
        # MatMulNBits's float zero points cannot hold an offset where the scale is 0, and few providers take them.
        sums = g("ReduceSum", self._in_blocks(x, packing), [2], keepdims=0)
        return g("Add", product, g("Gemm", sums, stored.offsets, transB=1))

    def _in_blocks(self, x: str, packing: _Packing) -> str:
        g, spare = self._graph, -packing.weight.shape[-1] % packing.block
        return g("Reshape", g("Pad", x, [0, 0, 0, spare]) if spare else x, [-1, packing.blocks, packing.block])

    def _two_terms(self, x: str, packing: _Packing) -> str:
        """The rows of x rounded to int8, and below them their rounding errors, which int8 holds on a finer scale."""
        g, blocks = self._graph, self._in_blocks(x, packing)
        scale = g("Max", g("Mul", g("ReduceMax", g("Abs", blocks), [2]), 1 / 127), 1e-30)
        rounded = g("Mul", g("Round", g("Div", blocks, scale)), scale)
        coarse = g.columns(g("Flatten", rounded), 0, packing.weight.shape[-1])
        return g("Concat", coarse, g("Sub", x, coarse), axis=0)

    def look_up(self, indices: str, name: str) -> str:
        g, weight = self._graph, self._weights[name]
        stored, columns = self._matrix(weight, None), weight.shape[-1]
        rows = g("Gather", stored, indices) if isinstance(stored, str) else self._decoded(stored, indices, columns)
        if (transform := weight.transform) is None:
            return rows
        rows = self._rotated(rows, transform.hadamard, columns)
        if transform.scales is not None:
            rows = g("Mul", rows, transform.scales)
        return rows if transform.order is None else g("Gather", rows, np.argsort(transform.order), axis=1)

    def _decoded(self, stored: _Packed, indices: str, columns: int) -> str:
        g, packing = self._graph, stored.packing

        def integers(tensor: str, count: int) -> str:
            values = g("Cast", g("Flatten", g("Gather", tensor, indices)), to=FLOAT)
            if packing.bits == 4:
                values = g("Unsqueeze", values, [2])
                high = g("Floor", g("Mul", values, 1 / 16))
                values = g("Flatten", g("Concat", g("Sub", values, g("Mul", high, 16.0)), high, axis=2))
            return g("Reshape", g.columns(values, 0, packing.blocks * count), [-1, packing.blocks, count])

        def per_block(tensor: str) -> str:
            return g("Unsqueeze", g("Gather", tensor, indices), [2])

        zero = integers(stored.zero_points, 1) if stored.zero_points else float(packing.middle)
        values = g("Mul", g("Sub", integers(stored.codes, packing.block), zero), per_block(stored.scales))
        if stored.offsets:
            values = g("Add", values, per_block(stored.offsets))
        return g.columns(g("Flatten", values), 0, columns)

    def _transformed(self, x: str, transform: InputTransform, columns: int) -> str:
        if (x, transform) not in self._inputs:
            value = x if transform.order is None else self._graph("Gather", x, transform.order, axis=1)
            if transform.scales is not None:
                value = self._graph("Mul", value, transform.scales)
            self._inputs[x, transform] = self._rotated(value, transform.hadamard, columns)
        return self._inputs[x, transform]

    def _rotated(self, x: str, size: int, columns: int) -> str:
        if not size:
            return x
        g, matrix = self._graph, InputTransform(hadamard=size).inputs(np.eye(size, dtype=np.float32))
        return g("Reshape", g("MatMul", g("Reshape", x, [-1, size]), matrix), [-1, columns])

    def _matrix(self, weight: Weight, rows: range | None) -> _Packed | str:
        name = weight.name if rows is None else f"{weight.name}.{rows.start}-{rows.stop}"
        rows = range(matrix_shape(weight.shape)[0]) if rows is None else rows
        if (weight.name, rows) not in self._stored:
            packing = _Packing.of(weight, rows)
            self._stored[weight.name, rows] = self._pack(name, packing) if packing else self._floats(name, weight, rows)
        return self._stored[weight.name, rows]

    def _floats(self, name: str, weight: Weight, rows: range) -> str:
        shape = (len(rows), weight.shape[-1])
        number = weight.format.number if isinstance(weight.format, Plain) else "f32"
        if not isinstance(weight.format, Plain):
            self.decoded.add(weight.format.name)

        def chunks() -> Iterator[NDArray[Any]]:
            for start, stop in Tensor(shape, weight.rows).blocks():
                yield weight.stored_values(rows.start + start, rows.start + stop).astype(numpy_type(number), copy=False)

        tensor = self._graph.streamed(name, numpy_type(number), shape, chunks)
        return tensor if number == "f32" else self._graph("Cast", tensor, to=FLOAT)

    def _pack(self, name: str, packing: _Packing) -> _Packed:
        if packing.format.map == "trellis" or (packing.table and isinstance(packing.format, LoadedFormat)):
            self.widened.add(packing.format.name)
        # The small parts wait here while the codes are written, so that the matrix is read once.
        waiting: dict[str, list[NDArray[Any]]] = defaultdict(list)

        def codes() -> Iterator[Bytes]:
            for run in packing.runs():
                for part in ("scales", "zero_points", "offsets"):
                    waiting[part].append(getattr(run, part))
                yield run.codes

        def beside(part: str, dtype: type, width: int) -> str:
            return self._graph.streamed(f"{name}.{part}", dtype, (rows, width), partial(waiting.pop, part))

        rows, blocks, per_byte = len(packing.rows), packing.blocks, 8 // packing.bits
        return _Packed(
            packing,
            self._graph.streamed(name, np.uint8, (rows, blocks, packing.block // per_byte), codes),
            beside("scales", np.float32, blocks),
            beside("zero_points", np.uint8, -(-blocks // per_byte)) if packing.has_zero_points else "",
            beside("offsets", np.float32, blocks) if packing.format.offset == "float" else "",
        )
