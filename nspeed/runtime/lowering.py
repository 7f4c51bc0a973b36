"""Turns the fused ops of a plan into the ops of a native program."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from nspeed import _native
from nspeed.errors import ModelFileError, OptionError
from nspeed.formats.source import Bytes, Floats, matrix_shape
from nspeed.formats.weights.lookup_tables import LazyTable
from nspeed.formats.weights.stored import Loadable
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.trellis import TrellisIntegers
from nspeed.formats.weights.weight_format import DEFAULT_ACTIVATIONS, Grid, LoadedFormat, Plain
from nspeed.ir import Node
from nspeed.runtime.fusion import Attention, Experts, Matmul, Product, RowSteps, Single
from nspeed.runtime.graph import Plan

# The row of a request's indices that each op reads, as native/ops/op.h numbers them. An axis counts on from there.
_INDEX_ROWS = {
    "tokens": 0,
    "positions": 1,
    "infill_positions": 2,
    "prefix_positions": 2,
    "source_reached": 2,
    "token_types": 2,
    "coordinates": 4,
}


class NativeWeights:
    """A model's weights as the kernels take them. Each matrix is made once, however many nodes read it."""

    def __init__(self, weights: Mapping[str, Loadable], *, interleave: bool = False, headroom: bool = False) -> None:
        """With `headroom`, the inputs of 7-bit codes are rounded a little more coarsely, for a faster kernel."""
        self._weights = weights
        self._interleave, self._headroom = interleave, headroom
        self._matrices: dict[str, _native.Weight] = {}
        self._transforms: dict[InputTransform, _native.InputTransform] = {}

    def matrix(self, name: str) -> _native.Weight:
        if name not in self._matrices:
            weight = self._weights[name]
            is_spread = self._interleave and not isinstance(weight, LazyTable)  # A copy would miss its later rows.
            self._matrices[name] = _matrix(weight, _interleaved(weight.data()) if is_spread else weight.data())
            if self._headroom and not isinstance(weight.format, Plain) and weight.format.bits == 7:
                self._matrices[name].leave_headroom()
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


@functools.cache
def _grid(grid: Grid) -> _native.Grid:
    """All weights share a grid, so that it stays in the CPU's cache."""
    return _native.Grid(grid.points.tolist(), grid.index_bits, grid.is_signed)


def _matrix(weight: Loadable, data: Bytes) -> _native.Weight:
    form = weight.format
    rows, columns = matrix_shape(weight.shape)
    compute = _native.Compute[form.compute]
    if isinstance(form, Plain):
        return _native.Weight(data, rows, columns, _native.Number[form.number], compute, None)
    kind, offset = _native.CodeMap[form.map], _native.Offset[form.offset]
    coding = _native.Coding(form.bits, kind, form.bias, form.table, form.group, offset, form.sub_bits, form.sub_bias)
    if isinstance(form, LoadedFormat):
        coding.set_factors(_native.Factors[form.factors], form.sub_step)
    if form.grid:
        coding.set_grid(_grid(form.grid))
    matrix = _native.Weight(data, rows, columns, _native.Number[form.scale], compute, coding)
    if form.activations != DEFAULT_ACTIVATIONS:
        scope = form.activations.removesuffix("_sym")
        matrix.set_rounding(_native.Scope[scope], scope == form.activations, *(weight.input_range or (0.0, 0.0)))
    if isinstance(form, TrellisIntegers):
        matrix.leave_headroom()
    return matrix


def _no_kernel(node: Node) -> ModelFileError:
    return ModelFileError(f"The model has the op {node.op!r}, for which this nspeed has no kernel. Upgrade nspeed.")


def _activation(node: Node | None) -> tuple[_native.Activation, float]:
    if node is None:
        return _native.Activation.none, 0.0
    return _native.Activation[node.attrs.get("kind", node.op)], node.attrs.get("limit", 0.0)


@dataclass
class _Lowering:
    plan: Plan
    weights: NativeWeights
    program: _native.Program
    _channel: _native.Channel | None
    _caches: dict[int, int] = field(default_factory=dict)  # The program's number for each attention node's cache.

    @property
    def channel(self) -> _native.Channel:
        assert self._channel, "only a rank's plan needs it"
        return self._channel

    def view(self, value: int) -> _native.View:
        view = self.plan.views[value]
        return _native.View(view.buffer, view.offset, view.width)

    def vector(self, node: Node, role: str) -> Floats | None:
        return self.weights.vector(node.weights[role]).ravel() if role in node.weights else None

    def norm(self, node: Node) -> _native.Norm:
        # A weight that all heads share is repeated for each.
        width = self.plan.views[node.inputs[0]].width
        stored = self.weights.vector(node.weights["weight"]) if "weight" in node.weights else np.ones(1, np.float32)
        weight, bias = np.resize(stored, width), self.weights.bias(node)
        bias = None if bias is None else np.resize(bias, width)
        return _native.Norm(weight, bias, node.attrs["eps"], node.attrs["center"], node.attrs.get("head_dim", 0))

    def affine(self, linear: Node) -> tuple[_native.Weight, Floats | None]:
        matrix, bias = self.weights.matrix(linear.weights["weight"]), self.weights.bias(linear)
        if (rows := linear.attrs.get("rows")) is None:
            return matrix, bias
        return matrix.rows(rows.start, len(rows)), None if bias is None else bias[rows.start : rows.stop]

    def product(self, product: Product) -> _native.Product:
        activation, limit = _activation(product.activation)
        factor, factor_bias = self.affine(product.factor) if product.factor else (None, None)
        return _native.Product(
            *self.affine(product.linear),
            activation,
            factor,
            factor_bias,
            None if product.addend is None else self.view(product.addend),
            self.view(product.out),
            limit,
            product.scale,
        )

    def attention(self, op: Attention, selected: bool) -> None:
        views, attrs, table = [*map(self.view, op.node.inputs)], op.node.attrs, self.weights.bias(op.node)
        shares = self._caches[attrs["owner"]] if "owner" in attrs else None
        k, v = views[1:3] if shares is None else (None, None)
        self._caches[op.out] = self.program.attention(
            *(views[0], k, v, attrs["heads"], attrs["kv_heads"], attrs["scale"]),
            angles=None if op.interleaved is None else views[-1],
            interleaved=bool(op.interleaved),
            out=self.view(op.out),
            window=attrs.get("window", 0),
            softcap=attrs.get("softcap", 0.0),
            alibi=attrs.get("alibi", []),
            q_norm=self.norm(op.q_norm) if op.q_norm else None,
            k_norm=self.norm(op.k_norm) if op.k_norm else None,
            bias=None if table is None else table[attrs["buckets"]].T.ravel(),
            whole_sequences=not attrs.get("causal", True) or attrs.get("whole", False),
            sinks=self.vector(op.node, "sinks"),
            spans=attrs.get("spans", False),
            shares=shares,
            selected=selected,
            values_in_keys=op.values_in_keys,
            v_norm=self.norm(op.v_norm) if op.v_norm else None,
        )

    def matmul(self, op: Matmul, selected: bool) -> None:
        norm = self.norm(op.norm) if op.norm else None
        # The head's input has the largest outliers, and nothing after it to smooth out their rounding.
        two_terms = op.is_head
        products = [self.product(one) for one in op.products]
        self.program.matmul(self.view(op.x), norm, products, two_terms, selected, self.row_steps(op.prologue))

    def row_steps(self, op: RowSteps) -> _native.RowSteps:
        steps = _native.RowSteps()
        for step in op.steps:
            node, attrs, out = step.node, step.node.attrs, self.view(step.out)
            match node.op, [*map(self.view, node.inputs)]:
                case "norm", [x]:
                    steps.norm(x, self.norm(node), out)
                case "rope", [x, angles]:
                    steps.rope(x, angles, attrs["head_dim"], attrs["interleaved"], attrs.get("sections", 1), out)
                case "concat", parts:
                    steps.concat(parts, out)
                case "clip", [x]:
                    steps.clip(x, attrs["low"], attrs["high"], out)
                case "activation" | "softcap" | "clamp", [x]:
                    steps.elementwise(x, out, *_activation(node))
                case "scale", [x]:
                    steps.elementwise(x, out, scale=attrs["factor"])
                case "mul", [x, factor]:
                    steps.elementwise(x, out, factor=factor)
                case "add", [x, addend]:
                    steps.elementwise(x, out, addend=addend)
                case _:
                    raise _no_kernel(node)
        return steps

    def routing(self, op: Experts) -> _native.Routing:
        attrs, vectors = op.node.attrs, (self.vector(op.node, role) for role in ("bias", "router_bias", "scales"))
        groups = attrs.get("groups", 1), attrs.get("groups_used", 1), attrs.get("group_top", 1)
        choice = attrs["used"], attrs["scoring"] == "sigmoid", attrs["normalize"], op.scale
        lists: list[list[float]] = [[] if vector is None else vector.tolist() for vector in vectors]
        return _native.Routing(*choice, *groups, *lists)

    def experts(self, op: Experts, selected: bool) -> None:
        node, attrs, names = op.node, op.node.attrs, op.node.weights
        x, *router_input = map(self.view, node.inputs)
        gate, up = (self.weights.matrix(names[role]) if role in names else None for role in ("gate", "up"))
        gate_bias, up_bias = self.vector(node, "gate_bias"), self.vector(node, "up_bias")
        if up is None and up_bias is None and gate_bias is not None:
            halves = gate_bias.reshape(self.weights.stacked(names["gate"]), 2, -1)
            gate_bias, up_bias = halves[:, 0].ravel(), halves[:, 1].ravel()
        gating = attrs.get("limit", math.inf), attrs.get("alpha", 1.0), attrs.get("up_offset", 0.0)
        self.program.experts(
            x,
            self.norm(op.norm) if op.norm else None,
            self.weights.matrix(names["router"]),
            self.routing(op),
            gate,
            up,
            self.weights.matrix(names["down"]),
            _native.Activation[attrs["kind"]],
            None if op.addend is None else self.view(op.addend),
            self.view(op.out),
            selected,
            _native.Division(self.channel, attrs["inner_widths"]) if "inner_widths" in attrs else None,
            router_input=router_input[0] if router_input else None,
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=self.vector(node, "down_bias"),
            gating=None if gating == (math.inf, 1, 0) else _native.Gating(*gating),
        )

    def index_row(self, value: int) -> int:
        node = self.plan.nodes[value]
        if node.op not in _INDEX_ROWS:
            raise _no_kernel(node)
        return _INDEX_ROWS[node.op] + int(node.attrs.get("axis", 0))

    def single(self, op: Single, selected: bool) -> None:
        node, attrs, out, program = op.node, op.node.attrs, self.view(op.out), self.program
        views = [] if node.definition.reads_indices else [*map(self.view, node.inputs)]

        def matrix() -> _native.Weight:
            return self.weights.matrix(node.weights["weight"])

        def vector(role: str) -> Floats:
            return self.weights.vector(node.weights[role]).ravel()

        match node.op, views:
            case "features", []:
                program.features(out)
            case "extras", []:
                program.extras(attrs["start"], out)
            case "embed", []:
                lookup = out, attrs.get("factor", 1.0), attrs.get("ids_only", False)
                if "borders" in attrs:
                    program.split_embed(matrix(), self.channel, attrs["borders"], *lookup)
                else:
                    program.embed(matrix(), self.index_row(node.inputs[0]), *lookup)
            case "rope_angles", []:
                scaling = attrs.get("long_after", 0), attrs.get("long_frequencies", []), attrs.get("dynamic_factor", 0)
                frequencies = _native.Frequencies(attrs["frequencies"], attrs["magnitude"], *scaling)
                rows = [_INDEX_ROWS["coordinates"] + axis for axis in attrs.get("axes", ())]
                program.rope_angles(
                    frequencies, rows or [self.index_row(node.inputs[0])] * len(attrs["frequencies"]), out
                )
            case "head_linear", [x]:
                program.head_linear(x, matrix(), self.weights.stacked(node.weights["weight"]), out, selected)
            case "cross_attention", [q]:
                program.cross_attention(q, attrs["store"], attrs["heads"], attrs["scale"], out)
            case "unfold", [x]:
                program.unfold(x, attrs["taps"], out)
            case "conv", [x]:
                activation = _native.Activation[attrs.get("kind", "none")]
                program.conv(x, vector("weight"), self.weights.bias(node), activation, out)
            case "scan", [x, delta, b, c]:
                program.scan(x, delta, b, c, vector("rates"), vector("skip"), out)
            case "ssd", [x, delta, b, c]:
                program.ssd(x, delta, b, c, vector("rates"), vector("bias"), vector("skip"), attrs["groups"], out)
            case "delta_rule", [q, k, v, delta, beta]:
                heads = attrs["key_heads"], attrs["tiled"], attrs["eps"]
                program.delta_rule(q, k, v, delta, beta, vector("rates"), vector("bias"), *heads, out)
            case "select", [x]:
                program.select(x, out)
            case "pool", [x]:
                program.pool(x, _native.Pooling[attrs["kind"]], out)
            case "store", [k, v]:
                program.store(k, v, attrs["kv_heads"])
            case "gather", [x]:
                program.gather(x, _native.Division(self.channel, attrs["widths"]), out, selected)
            case _:
                raise _no_kernel(node)


def lower(
    plan: Plan, weights: NativeWeights, program: _native.Program, channel: _native.Channel | None = None
) -> _native.Program:
    """Give an empty program one native op per fused op of the plan, and a last one that hands out the head's input."""
    lowering = _Lowering(plan, weights, program, channel)
    for op in plan.fused_ops:
        selected = op.writes[0] in plan.selected
        if isinstance(op, Matmul):
            lowering.matmul(op, selected)
        elif isinstance(op, RowSteps):
            program.row_steps(lowering.row_steps(op), selected)
        elif isinstance(op, Experts):
            lowering.experts(op, selected)
        elif isinstance(op, Attention):
            lowering.attention(op, selected)
        else:
            lowering.single(op, selected)
    if head := plan.head:
        program.hidden(lowering.view(head.x), lowering.norm(head.norm) if head.norm else None)
    return program
