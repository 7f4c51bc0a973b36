"""The closed set of ops: what each one takes, and the width of what it gives.

docs/file-format.md states the arithmetic. entries.py has the checks that span many nodes.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from nspeed import limits
from nspeed.errors import ModelFileError
from nspeed.ir import rules
from nspeed.ir.documents import UPGRADE, UnknownError, require_at_most, require_known
from nspeed.ir.graph import Entry, Node
from nspeed.ir.rules import INDICES, Shapes, require

_LARGEST_FLOAT = 3.4028235e38  # Of the native code's float32.


@dataclass(frozen=True)
class _Op:
    # (attributes, input widths, weight shapes by role) -> output width
    width: Callable[[Mapping[str, Any], list[int], Shapes], int]
    inputs: int | None = 1  # None for any number from 1.
    reads_indices: bool = False
    weights: tuple[str, ...] = ()
    attrs: Mapping[str, type] = field(default_factory=dict)
    optional: tuple[str, ...] = ()


_HEADS: dict[str, type] = {"heads": int, "kv_heads": int, "scale": float}
_ATTENTION_OPTIONS: dict[str, type] = {
    "window": int,
    "softcap": float,
    "alibi": list,
    "buckets": list,
    "causal": bool,
    "prefix_before": int,
    "restart_after": int,
    "prefix_of": int,
}

_OPS = {
    "tokens": _Op(lambda *_: INDICES, inputs=0),
    "positions": _Op(lambda *_: INDICES, inputs=0),
    "infill_positions": _Op(rules.infill_positions, inputs=0, attrs={"axis": int, "blanks": list}),
    "features": _Op(rules.features, inputs=0, attrs={"width": int}),
    "prefix_positions": _Op(rules.prefix_positions, inputs=0, attrs={"axis": int}),
    "embed": _Op(
        lambda _attrs, _widths, shapes: rules.matrix(shapes)[1],
        reads_indices=True,
        weights=("weight",),
        attrs={"factor": float},
        optional=("factor",),
    ),
    "linear": _Op(rules.linear, weights=("weight", "bias"), optional=("bias",)),
    "norm": _Op(
        rules.norm,
        weights=("weight", "bias"),
        attrs={"eps": float, "center": bool, "head_dim": int},
        optional=("bias", "head_dim"),
    ),
    "slice": _Op(rules.slice, attrs={"start": int, "stop": int}),
    "rope_angles": _Op(
        rules.rope_angles,
        reads_indices=True,
        attrs={
            "frequencies": list,
            "magnitude": float,
            "long_after": int,
            "long_frequencies": list,
            "dynamic_factor": float,
        },
        optional=("long_after", "long_frequencies", "dynamic_factor"),
    ),
    "rope": _Op(rules.rope, inputs=2, attrs={"head_dim": int, "interleaved": bool}),
    "attention": _Op(
        rules.attention,
        inputs=3,
        weights=("bias",),
        attrs=_HEADS | _ATTENTION_OPTIONS,
        optional=("bias", *_ATTENTION_OPTIONS),
    ),
    "source": _Op(rules.source, inputs=0, attrs={"width": int, "start_token": int}, optional=("start_token",)),
    "source_reached": _Op(lambda *_: INDICES, inputs=0),
    "cross_attention": _Op(rules.attention, inputs=3, attrs=_HEADS),
    "unfold": _Op(rules.unfold, attrs={"taps": int}),
    "conv": _Op(rules.conv, weights=("weight", "bias"), optional=("bias",)),
    "scan": _Op(rules.scan, inputs=4, weights=("rates", "skip")),
    "activation": _Op(rules.activation, attrs={"kind": str}),
    "scale": _Op(lambda _attrs, widths, _shapes: widths[0], attrs={"factor": float}),
    "softcap": _Op(rules.limited, attrs={"limit": float}),
    "clamp": _Op(rules.limited, attrs={"limit": float}),
    "head_linear": _Op(rules.head_linear, weights=("weight",)),
    "experts": _Op(
        rules.experts,
        weights=("router", "bias", "gate", "up", "down"),
        attrs={
            "kind": str,
            "used": int,
            "scoring": str,
            "normalize": bool,
            "groups": int,
            "groups_used": int,
            "group_top": int,
        },
        optional=("bias", "up", "groups", "groups_used", "group_top"),
    ),
    "concat": _Op(lambda _attrs, widths, _shapes: sum(widths), inputs=None),
    "add": _Op(rules.binary, inputs=2),
    "mul": _Op(rules.binary, inputs=2),
}


def _has_type(value: Any, kind: type) -> bool:
    if kind is list:
        return isinstance(value, list) and all(_has_type(item, float) for item in value)
    if kind is float and type(value) is float:
        return abs(value) <= _LARGEST_FLOAT
    if kind in (int, float):
        return type(value) is int and abs(value) < 2**31
    return type(value) is kind


def _check_names(kind: str, given: Mapping[str, Any], known: Collection[str], optional: tuple[str, ...]) -> None:
    require_known(kind, given, known)
    for name in known:
        if name not in given and name not in optional:
            raise ValueError(f"it lacks the {kind} {name!r}")


def _node_width(node: Node, earlier: list[int], shapes: Shapes) -> int:
    require_known("op", [node.op], _OPS)
    op = _OPS[node.op]
    # A later release may give a known op more inputs along with a new attribute, so the names go first.
    _check_names("weight", node.weights, op.weights, op.optional)
    _check_names("attribute", node.attrs, op.attrs, op.optional)
    inputs = max(1, len(node.inputs)) if op.inputs is None else op.inputs
    require(len(node.inputs) == inputs, f"it has {len(node.inputs)} inputs, not {inputs}")
    precede = not inputs or 0 <= min(node.inputs) <= max(node.inputs) < len(earlier)
    require(precede, "it reads a node that does not precede it")
    widths = [earlier[source] for source in node.inputs]
    require(widths.count(INDICES) == (inputs if op.reads_indices else 0), "it mixes up indices and activations")
    for name, value in node.attrs.items():
        if not _has_type(value, op.attrs[name]):
            raise ValueError(f"its attribute {name!r} is not a valid {op.attrs[name].__name__}")
    for tensor in node.weights.values():
        require(tensor in shapes, f"there is no tensor {tensor!r}")
    width = op.width(node.attrs, widths, {role: shapes[tensor] for role, tensor in node.weights.items()})
    require_at_most(width, limits.MAX_WIDTH, "columns")
    return width


def infer_widths(entry: Entry, shapes: Shapes) -> list[int]:
    """Check every node against the tensors' shapes, and return the width of each node's value."""
    widths: list[int] = []
    for index, node in enumerate(entry.nodes):
        try:
            widths.append(_node_width(node, widths, shapes))
        except ValueError as problem:
            where = f"node {index} ({', '.join([node.op, *node.weights.values()]):.300})"
            if isinstance(problem, UnknownError):
                raise ModelFileError(f"The model's graph cannot be read at {where}: {problem}. {UPGRADE}") from None
            raise ModelFileError(f"The model's graph is not valid at {where}: {problem}.") from None
    for name, source in entry.outputs.items():
        if not 0 <= source < len(widths) or widths[source] == INDICES:
            raise ModelFileError(f"The model's graph is not valid: its output {name!r} is no computed value.")
    return widths
