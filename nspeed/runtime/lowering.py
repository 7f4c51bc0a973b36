"""Turns the steps of a plan into the ops of a native program."""

import math
from collections.abc import Mapping

import numpy as np

from nspeed import _native
from nspeed.errors import OptionError
from nspeed.formats.source import Bytes, Floats, matrix_shape
from nspeed.formats.weights.stored import Loadable
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import DEFAULT_ACTIVATIONS, Plain
from nspeed.ir import RECURRENT_OPS, Node
from nspeed.runtime.graph import Attention, Experts, Matmul, Plan, Product, Single, Step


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


# As native/ops/op.h numbers them.
_INDICES = {"tokens": 0, "positions": 1, "infill_positions": 2, "prefix_positions": 2, "source_reached": 2}


def _curve(node: Node | None) -> tuple[_native.Activation, float]:
    if node is None:
        return _native.Activation.none, 0.0
    return _native.Activation[node.attrs.get("kind", node.op)], node.attrs.get("limit", 0.0)


class _Lowering:
    def __init__(
        self, plan: Plan, weights: NativeWeights, program: _native.Program, channel: _native.Channel | None
    ) -> None:
        self.plan = plan
        self.weights = weights
        self.program = program
        self._channel = channel

    @property
    def channel(self) -> _native.Channel:
        assert self._channel, "only a rank's plan needs it"
        return self._channel

    def view(self, value: int) -> _native.View:
        place = self.plan.places[value]
        return _native.View(place.buffer, place.offset, place.width)

    def norm(self, node: Node) -> _native.Norm:
        # A weight that all heads share is repeated for each.
        width = self.plan.places[node.inputs[0]].width
        weight, bias = np.resize(self.weights.vector(node.weights["weight"]), width), self.weights.bias(node)
        bias = None if bias is None else np.resize(bias, width)
        return _native.Norm(weight, bias, node.attrs["eps"], node.attrs["center"], node.attrs.get("head_dim", 0))

    def product(self, product: Product) -> _native.Product:
        activation, limit = _curve(product.curve)
        return _native.Product(
            self.weights.matrix(product.linear.weights["weight"]),
            self.weights.bias(product.linear),
            activation,
            self.weights.matrix(product.factor.weights["weight"]) if product.factor else None,
            self.weights.bias(product.factor),
            None if product.addend is None else self.view(product.addend),
            self.view(product.out),
            limit,
            product.scale,
        )

    def attention(self, step: Attention) -> None:
        q, k, v, *angles = map(self.view, step.node.inputs)
        attrs, table = step.node.attrs, self.weights.bias(step.node)
        self.program.attention(
            *(q, k, v, attrs["heads"], attrs["kv_heads"], attrs["scale"]),
            angles=angles[0] if angles else None,
            interleaved=bool(step.interleaved),
            out=self.view(step.out),
            window=attrs.get("window", 0),
            softcap=attrs.get("softcap", 0.0),
            alibi=attrs.get("alibi", []),
            q_norm=self.norm(step.q_norm) if step.q_norm else None,
            k_norm=self.norm(step.k_norm) if step.k_norm else None,
            bias=None if table is None else table[attrs["buckets"]].T.ravel(),
            whole_sequences=not attrs.get("causal", True),
        )

    def recurrent(self, node: Node, out: _native.View) -> None:
        x, *others = map(self.view, node.inputs)
        weights = {role: self.weights.vector(name).ravel() for role, name in node.weights.items()}
        if node.op == "unfold":
            self.program.unfold(x, node.attrs["taps"], out)
        elif node.op == "conv":
            self.program.conv(x, weights["weight"], weights.get("bias"), out)
        else:
            step, b, c = others
            self.program.scan(x, step, b, c, weights["rates"], weights["skip"], out)

    def matmul(self, step: Matmul, selected: bool) -> None:
        norm = self.norm(step.norm) if step.norm else None
        # The head's input has the largest outliers, and nothing after it to smooth out their rounding.
        two_terms = step.is_head
        self.program.matmul(self.view(step.x), norm, [self.product(one) for one in step.products], two_terms, selected)

    def experts(self, step: Experts, selected: bool) -> None:
        node, attrs = step.node, step.node.attrs
        x, *addend = map(self.view, node.inputs)
        bias = self.weights.bias(node)
        groups = attrs.get("groups", 1), attrs.get("groups_used", 1), attrs.get("group_top", 1)
        choice = attrs["used"], attrs["scoring"] == "sigmoid", attrs["normalize"], step.scale
        self.program.experts(
            x,
            self.norm(step.norm) if step.norm else None,
            self.weights.matrix(node.weights["router"]),
            _native.Routing(*choice, *groups, [] if bias is None else bias.tolist()),
            self.weights.matrix(node.weights["gate"]),
            self.weights.matrix(node.weights["up"]) if "up" in node.weights else None,
            self.weights.matrix(node.weights["down"]),
            _native.Activation[attrs["kind"]],
            addend[0] if addend else None,
            self.view(step.out),
            selected,
            _native.Division(self.channel, attrs["inner_widths"]) if "inner_widths" in attrs else None,
        )

    def lookup(self, node: Node, out: _native.View) -> None:
        source = self.plan.nodes[node.inputs[0]]
        index = _INDICES[source.op] + source.attrs.get("axis", 0)
        if node.op == "embed":
            table, factor = self.weights.matrix(node.weights["weight"]), node.attrs.get("factor", 1.0)
            if "borders" in node.attrs:
                self.program.split_embed(table, self.channel, node.attrs["borders"], out, factor)
            else:
                self.program.embed(table, index, out, factor)
            return
        attrs = node.attrs
        long_rule = attrs.get("long_after", 0), attrs.get("long_frequencies", []), attrs.get("dynamic_factor", 0.0)
        frequencies = _native.Frequencies(attrs["frequencies"], attrs["magnitude"], *long_rule)
        self.program.rope_angles(frequencies, index, out)

    def single(self, step: Single, selected: bool) -> None:
        node, out, program = step.node, self.view(step.out), self.program
        if node.op in ("embed", "rope_angles"):
            self.lookup(node, out)
            return
        if node.op == "features":
            program.features(out)
            return
        x, *others = map(self.view, node.inputs)
        match node.op:
            case "select":
                program.select(x, out)
            case "gather":
                program.gather(x, _native.Division(self.channel, node.attrs["widths"]), out, selected)
            case "store":
                program.store(x, others[0], node.attrs["kv_heads"])
            case "cross_attention":
                program.cross_attention(x, node.attrs["store"], node.attrs["heads"], node.attrs["scale"], out)
            case op if op in RECURRENT_OPS:
                self.recurrent(node, out)
            case "norm":
                program.norm(x, self.norm(node), out, selected, *others)
            case "rope":
                program.rope(x, others[0], node.attrs["head_dim"], node.attrs["interleaved"], out, selected)
            case "activation" | "softcap" | "clamp":
                activation, limit = _curve(node)
                program.elementwise(x, activation, None, None, out, selected, limit)
            case "scale":
                program.elementwise(x, _native.Activation.none, None, None, out, selected, scale=node.attrs["factor"])
            case "concat":
                program.concat([x, *others], out, selected)
            case "head_linear":
                name = node.weights["weight"]
                program.head_linear(x, self.weights.matrix(name), self.weights.stacked(name), out, selected)
            case "mul":
                program.elementwise(x, _native.Activation.none, others[0], None, out, selected)
            case "add":
                program.elementwise(x, _native.Activation.none, None, others[0], out, selected)
            case _:
                raise AssertionError(f"no kernel for {node.op}")


def lower(
    plan: Plan, weights: NativeWeights, program: _native.Program, channel: _native.Channel | None = None
) -> _native.Program:
    """Give an empty program one native op per step of the plan, and a last one that hands out the head's input."""
    lowering = _Lowering(plan, weights, program, channel)
    for step in plan.steps:
        selected = step.writes[0] in plan.selected
        if isinstance(step, Matmul):
            lowering.matmul(step, selected)
        elif isinstance(step, Experts):
            lowering.experts(step, selected)
        elif isinstance(step, Attention):
            lowering.attention(step)
        else:
            lowering.single(step, selected)
    if head := plan.head:
        program.hidden(lowering.view(head.x), lowering.norm(head.norm) if head.norm else None)
    return program


def step_label(step: Step) -> str:
    """A name that the same step of every layer shares, such as "matmul attn_q+attn_k+attn_v"."""
    if not isinstance(step, Matmul):
        return step.node.op
    if step.is_head:
        return "matmul head"
    linears = [node for product in step.products for node in (product.linear, product.factor) if node]
    return "matmul " + "+".join(node.weights["weight"].removesuffix(".weight").rpartition(".")[2] for node in linears)
