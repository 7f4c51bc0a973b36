"""The closed set of ops: what each one takes, and the width of what it gives.

docs/file-format.md states the arithmetic. entries.py has the checks that span many nodes.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from nspeed.errors import ModelFileError
from nspeed.ir.graph import Entry, Node

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "sigmoid", "silu", "tanh")
INDICES = 0  # The width of a value that holds one integer per token.
MAX_HEAD_DIM = 1024
_MAX_TAPS = 64


class _MismatchError(Exception):
    """What is wrong with a node; `infer_widths` adds which node."""


@dataclass(frozen=True)
class _Op:
    # (attributes, input widths, weight shapes by role) -> output width
    width: Callable[[Mapping[str, Any], list[int], Shapes], int]
    inputs: int | None = 1  # None for any number from 1.
    reads_indices: bool = False
    weights: tuple[str, ...] = ()
    attrs: Mapping[str, type] = field(default_factory=dict)
    optional: tuple[str, ...] = ()


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise _MismatchError(problem)


def _require_shape(shapes: Shapes, role: str, expected: tuple[int, ...]) -> None:
    found = shapes.get(role, expected)
    _require(found == expected, f"its {role} has shape {list(found)}, not {list(expected)}")


def _require_heads(width: int, head_dim: int) -> None:
    _require(head_dim > 0 and width % head_dim == 0, f"a width of {width} is not whole heads of {head_dim}")


def _matrix(shapes: Shapes) -> tuple[int, int]:
    shape = shapes["weight"]
    _require(len(shape) == 2 and min(shape) > 0, f"its weight has shape {list(shape)}, which is no matrix")
    return shape[0], shape[1]


def _linear(_attrs: Mapping[str, Any], widths: list[int], shapes: Shapes) -> int:
    rows, _ = _matrix(shapes)
    _require_shape(shapes, "weight", (rows, widths[0]))
    _require_shape(shapes, "bias", (rows,))
    return rows


def _norm(attrs: Mapping[str, Any], widths: list[int], shapes: Shapes) -> int:
    _require(attrs["eps"] >= 0, "eps is negative")
    head_dim = attrs.get("head_dim", widths[0])
    _require_heads(widths[0], head_dim)
    for role in shapes:
        if shapes[role] not in ((head_dim,), (widths[0] // head_dim, head_dim)):
            _require_shape(shapes, role, (widths[0],))
    return widths[0]


def _slice(attrs: Mapping[str, Any], widths: list[int], _shapes: Shapes) -> int:
    start, stop = attrs["start"], attrs["stop"]
    _require(0 <= start < stop <= widths[0], f"columns {start} to {stop} are not inside a width of {widths[0]}")
    return int(stop - start)


def _rope_angles(attrs: Mapping[str, Any], _widths: list[int], _shapes: Shapes) -> int:
    pairs = len(attrs["frequencies"])
    _require(0 < 2 * pairs <= MAX_HEAD_DIM, f"it has {pairs} frequencies")
    long_rules = {"long_frequencies", "dynamic_factor"} & attrs.keys()
    _require(
        len(long_rules) == ("long_after" in attrs), "long_after goes with one of long_frequencies and dynamic_factor"
    )
    _require(attrs.get("long_after", 1) > 0, "long_after is not positive")
    _require(attrs.get("dynamic_factor", 1) > 0, "dynamic_factor is not positive")
    _require(len(attrs.get("long_frequencies", attrs["frequencies"])) == pairs, "its frequency lists differ in length")
    return 2 * pairs


def _rope(attrs: Mapping[str, Any], widths: list[int], _shapes: Shapes) -> int:
    head_dim, turned = attrs["head_dim"], widths[1]
    _require_heads(widths[0], head_dim)
    _require(turned % 2 == 0 and turned <= head_dim, f"it turns {turned} of a head's {head_dim} values")
    return widths[0]


def _attention(attrs: Mapping[str, Any], widths: list[int], shapes: Shapes) -> int:
    heads, kv_heads = attrs["heads"], attrs["kv_heads"]
    _require(0 < kv_heads <= heads and heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} KV heads")
    head_dim, value_dim = widths[0] // heads, widths[2] // kv_heads
    expected = [heads * head_dim, kv_heads * head_dim, kv_heads * value_dim]
    _require(widths == expected, f"Q, K and V of widths {widths} do not fit {heads} heads and {kv_heads} KV heads")
    widest = max(head_dim, value_dim)
    _require(widest <= MAX_HEAD_DIM, f"its heads have {widest} values, and the limit is {MAX_HEAD_DIM}")
    _require(attrs.get("window", 1) > 0, "window is not positive")
    _require(attrs.get("softcap", 1) > 0, "softcap is not positive")
    _require("alibi" not in attrs or len(attrs["alibi"]) == heads, f"alibi has not one slope for each of {heads} heads")
    _require(("bias" in shapes) == ("buckets" in attrs), "a bias goes with buckets")
    if "bias" in shapes:
        buckets, rows = attrs["buckets"], shapes["bias"][0]
        _require_shape(shapes, "bias", (rows, heads))
        is_row = [type(bucket) is int and 0 <= bucket < rows for bucket in buckets]
        _require(len(buckets) % 2 == 1 and all(is_row), "buckets is not an odd number of its bias's rows")
    if "prefix_before" in attrs or not attrs.get("causal", True):
        _require(attrs.keys().isdisjoint({"window", "alibi"}), "a window or ALiBi needs causal attention")
    return int(heads * value_dim)


def _source(attrs: Mapping[str, Any], _widths: list[int], _shapes: Shapes) -> int:
    _require(attrs["width"] > 0 and attrs["start_token"] >= 0, "its width or its start token is out of range")
    return int(attrs["width"])


def _infill_positions(attrs: Mapping[str, Any], _widths: list[int], _shapes: Shapes) -> int:
    _require(attrs["axis"] in (0, 1) and bool(attrs["blanks"]), "it needs the axis 0 or 1, and a blank")
    return INDICES


def _unfold(attrs: Mapping[str, Any], widths: list[int], _shapes: Shapes) -> int:
    _require(0 < attrs["taps"] <= _MAX_TAPS, f"it has {attrs['taps']} taps, and the limit is {_MAX_TAPS}")
    return int(attrs["taps"] * widths[0])


def _conv(_attrs: Mapping[str, Any], widths: list[int], shapes: Shapes) -> int:
    taps = math.prod(shapes["weight"][1:])
    _require(0 < taps <= _MAX_TAPS, f"it has {taps} taps, and the limit is {_MAX_TAPS}")
    if shapes["weight"] != (widths[0],):  # llama.cpp drops the second axis of a single tap.
        _require_shape(shapes, "weight", (widths[0], taps))
    _require_shape(shapes, "bias", (widths[0],))
    return widths[0]


def _scan(_attrs: Mapping[str, Any], widths: list[int], shapes: Shapes) -> int:
    channels, _, size, _ = widths
    _require(widths == [channels, channels, size, size], f"its inputs have widths {widths}")
    _require_shape(shapes, "rates", (channels, size))
    _require_shape(shapes, "skip", (channels,))
    return channels


def _limited(attrs: Mapping[str, Any], widths: list[int], _shapes: Shapes) -> int:
    _require(attrs["limit"] > 0, "limit is not positive")
    return widths[0]


def _activation(attrs: Mapping[str, Any], widths: list[int], _shapes: Shapes) -> int:
    _require(attrs["kind"] in ACTIVATIONS, f"{attrs['kind']!r} is not one of {', '.join(ACTIVATIONS)}")
    return widths[0]


def _stack(shapes: Shapes, role: str) -> tuple[int, ...]:
    """[matrices, outputs, inputs]. A plain matrix is a stack of one."""
    shape = shapes[role]
    _require(
        len(shape) in (2, 3) and min(shape) > 0, f"its {role} has shape {list(shape)}, which is no stack of matrices"
    )
    return (1, *shape)[-3:]


def _head_linear(_attrs: Mapping[str, Any], widths: list[int], shapes: Shapes) -> int:
    heads, outputs, inputs = _stack(shapes, "weight")
    fits = widths[0] % heads == 0 and widths[0] >= heads * inputs
    _require(fits, f"a width of {widths[0]} is not {heads} heads of at least {inputs}")
    return widths[0] + heads * (outputs - inputs)


def _experts(attrs: Mapping[str, Any], widths: list[int], shapes: Shapes) -> int:
    count, outputs, inner = _stack(shapes, "down")
    expanding = {"gate": inner, "up": inner} if "up" in shapes else {"gate": 2 * inner}
    for role, rows in expanding.items():
        if _stack(shapes, role) != (count, rows, widths[0]):
            _require_shape(shapes, role, (count, rows, widths[0]))
    if (1, *shapes["router"]) != (count, widths[0]):  # llama-quantize stores a single row as a vector.
        _require_shape(shapes, "router", (count, widths[0]))
    _require_shape(shapes, "bias", (count,))
    _activation(attrs, widths, shapes)
    _require(attrs["scoring"] in ("softmax", "sigmoid"), f"the scoring {attrs['scoring']!r} is unknown")
    groups, kept, top = (attrs.get(name, 1) for name in ("groups", "groups_used", "group_top"))
    fits = 0 < kept <= groups and count % groups == 0 and 0 < top <= count // groups
    _require(fits, f"it cannot choose {kept} of {groups} groups of {count} experts by the best {top} of each")
    _require(0 < attrs["used"] <= count // groups * kept, f"it cannot choose {attrs['used']} of its experts")
    return outputs


def _binary(_attrs: Mapping[str, Any], widths: list[int], _shapes: Shapes) -> int:
    _require(widths[0] == widths[1], f"its inputs have widths {widths[0]} and {widths[1]}")
    return widths[0]


_HEADS: dict[str, type] = {"heads": int, "kv_heads": int, "scale": float}
_ATTENTION_OPTIONS: dict[str, type] = {
    "window": int,
    "softcap": float,
    "alibi": list,
    "buckets": list,
    "causal": bool,
    "prefix_before": int,
    "restart_after": int,
}

_OPS = {
    "tokens": _Op(lambda *_: INDICES, inputs=0),
    "positions": _Op(lambda *_: INDICES, inputs=0),
    "infill_positions": _Op(_infill_positions, inputs=0, attrs={"axis": int, "blanks": list}),
    "embed": _Op(
        lambda _attrs, _widths, shapes: _matrix(shapes)[1],
        reads_indices=True,
        weights=("weight",),
        attrs={"factor": float},
        optional=("factor",),
    ),
    "linear": _Op(_linear, weights=("weight", "bias"), optional=("bias",)),
    "norm": _Op(
        _norm,
        weights=("weight", "bias"),
        attrs={"eps": float, "center": bool, "head_dim": int},
        optional=("bias", "head_dim"),
    ),
    "slice": _Op(_slice, attrs={"start": int, "stop": int}),
    "rope_angles": _Op(
        _rope_angles,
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
    "rope": _Op(_rope, inputs=2, attrs={"head_dim": int, "interleaved": bool}),
    "attention": _Op(
        _attention,
        inputs=3,
        weights=("bias",),
        attrs=_HEADS | _ATTENTION_OPTIONS,
        optional=("bias", *_ATTENTION_OPTIONS),
    ),
    "source": _Op(_source, inputs=0, attrs={"width": int, "start_token": int}),
    "cross_attention": _Op(_attention, inputs=3, attrs=_HEADS),
    "unfold": _Op(_unfold, attrs={"taps": int}),
    "conv": _Op(_conv, weights=("weight", "bias"), optional=("bias",)),
    "scan": _Op(_scan, inputs=4, weights=("rates", "skip")),
    "activation": _Op(_activation, attrs={"kind": str}),
    "scale": _Op(lambda _attrs, widths, _shapes: widths[0], attrs={"factor": float}),
    "softcap": _Op(_limited, attrs={"limit": float}),
    "clamp": _Op(_limited, attrs={"limit": float}),
    "head_linear": _Op(_head_linear, weights=("weight",)),
    "experts": _Op(
        _experts,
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
    "add": _Op(_binary, inputs=2),
    "mul": _Op(_binary, inputs=2),
}


def _has_type(value: object, kind: type) -> bool:
    if kind is list:
        return isinstance(value, list) and all(_has_type(item, float) for item in value)
    if kind is float and type(value) is float:
        return math.isfinite(value)
    if kind in (int, float):
        return type(value) is int and abs(value) < 2**31
    return type(value) is kind


def _check_names(kind: str, given: Mapping[str, Any], known: tuple[str, ...], optional: tuple[str, ...]) -> None:
    for name in given:
        _require(name in known, f"its {kind} {name!r} is unknown; a newer nspeed may run it")
    for name in known:
        _require(name in given or name in optional, f"it lacks the {kind} {name!r}")


def _node_width(node: Node, earlier: list[int], shapes: Shapes) -> int:
    _require(node.op in _OPS, "this op is unknown; a newer nspeed may run it")
    op = _OPS[node.op]
    inputs = max(1, len(node.inputs)) if op.inputs is None else op.inputs
    _require(len(node.inputs) == inputs, f"it has {len(node.inputs)} inputs, not {inputs}")
    _require(all(0 <= source < len(earlier) for source in node.inputs), "it reads a node that does not precede it")
    widths = [earlier[source] for source in node.inputs]
    _require(all((width == INDICES) == op.reads_indices for width in widths), "it mixes up indices and activations")
    _check_names("weight", node.weights, op.weights, op.optional)
    _check_names("attribute", node.attrs, tuple(op.attrs), op.optional)
    for name, value in node.attrs.items():
        _require(_has_type(value, op.attrs[name]), f"its attribute {name!r} is not a valid {op.attrs[name].__name__}")
    for tensor in node.weights.values():
        _require(tensor in shapes, f"there is no tensor {tensor!r}")
    return op.width(node.attrs, widths, {role: shapes[tensor] for role, tensor in node.weights.items()})


def infer_widths(entry: Entry, shapes: Shapes) -> list[int]:
    """Check every node against the tensors' shapes, and return the width of each node's value."""
    widths: list[int] = []
    for index, node in enumerate(entry.nodes):
        try:
            widths.append(_node_width(node, widths, shapes))
        except _MismatchError as problem:
            where = ", ".join([node.op, *node.weights.values()])
            raise ModelFileError(f"The model's graph is not valid at node {index} ({where}): {problem}.") from None
    for name, source in entry.outputs.items():
        if not 0 <= source < len(widths) or widths[source] == INDICES:
            raise ModelFileError(f"The model's graph is not valid: its output {name!r} is no computed value.")
    return widths
