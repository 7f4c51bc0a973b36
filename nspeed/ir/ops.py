"""The closed set of ops: what each one takes, what that must satisfy, and the width of what it gives.

docs/file-format.md states the arithmetic. entries.py has the checks that span many nodes.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from nspeed import limits
from nspeed.errors import ModelFileError
from nspeed.ir.graph import Entry, Node
from nspeed.ir.serialize import UPGRADE, UnknownError, require_at_most, require_known

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "sigmoid", "silu", "tanh")
INDICES = 0  # The width of a value that holds one integer per token.


def require(condition: bool, problem: str) -> None:
    """`infer_widths` adds which node has the problem."""
    if not condition:
        raise ValueError(problem)


def _require_shape(shapes: Shapes, role: str, expected: tuple[int, ...]) -> None:
    found = shapes.get(role, expected)
    if found != expected:
        raise ValueError(f"its {role} has shape {list(found)}, not {list(expected)}")


def _require_heads(width: int, head_dim: int) -> None:
    require(head_dim > 0 and width % head_dim == 0, f"a width of {width} is not whole heads of {head_dim}")


def matrix(shapes: Shapes) -> tuple[int, int]:
    shape = shapes["weight"]
    require(len(shape) == 2 and min(shape) > 0, f"its weight has shape {list(shape)}, which is no matrix")
    require_at_most(shape[0], limits.MAX_ROWS, "rows in its weight")
    return shape[0], shape[1]


def linear(_attrs: Mapping[str, Any], widths: list[int], shapes: Shapes) -> int:
    rows, _ = matrix(shapes)
    _require_shape(shapes, "weight", (rows, widths[0]))
    _require_shape(shapes, "bias", (rows,))
    return rows


def norm(attrs: Mapping[str, Any], widths: list[int], shapes: Shapes) -> int:
    require(attrs["eps"] >= 0, "eps is negative")
    head_dim = attrs.get("head_dim", widths[0])
    _require_heads(widths[0], head_dim)
    for role in shapes:
        if shapes[role] not in ((head_dim,), (widths[0] // head_dim, head_dim)):
            _require_shape(shapes, role, (widths[0],))
    return widths[0]


def slice(attrs: Mapping[str, Any], widths: list[int], _shapes: Shapes) -> int:
    start, stop = attrs["start"], attrs["stop"]
    require(0 <= start < stop <= widths[0], f"columns {start} to {stop} are not inside a width of {widths[0]}")
    return int(stop - start)


def rope_angles(attrs: Mapping[str, Any], _widths: list[int], _shapes: Shapes) -> int:
    pairs = len(attrs["frequencies"])
    require(pairs > 0, "it has no frequencies")
    require_at_most(pairs, limits.MAX_HEAD_DIM // 2, "frequencies")
    long_rules = {"long_frequencies", "dynamic_factor"} & attrs.keys()
    require(
        len(long_rules) == ("long_after" in attrs), "long_after goes with one of long_frequencies and dynamic_factor"
    )
    require(attrs.get("long_after", 1) > 0, "long_after is not positive")
    require(attrs.get("dynamic_factor", 1) > 0, "dynamic_factor is not positive")
    require(len(attrs.get("long_frequencies", attrs["frequencies"])) == pairs, "its frequency lists differ in length")
    return 2 * pairs


def rope(attrs: Mapping[str, Any], widths: list[int], _shapes: Shapes) -> int:
    head_dim, turned = attrs["head_dim"], widths[1]
    _require_heads(widths[0], head_dim)
    require(turned % 2 == 0 and turned <= head_dim, f"it turns {turned} of a head's {head_dim} values")
    return widths[0]


def attention(attrs: Mapping[str, Any], widths: list[int], shapes: Shapes) -> int:
    heads, kv_heads = attrs["heads"], attrs["kv_heads"]
    require(0 < kv_heads <= heads and heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} KV heads")
    head_dim, value_dim = widths[0] // heads, widths[2] // kv_heads
    expected = [heads * head_dim, kv_heads * head_dim, kv_heads * value_dim]
    require(widths == expected, f"Q, K and V of widths {widths} do not fit {heads} heads and {kv_heads} KV heads")
    require_at_most(heads, limits.MAX_HEADS, "heads")
    require_at_most(max(head_dim, value_dim), limits.MAX_HEAD_DIM, "values in a head")
    require(attrs.get("window", 1) > 0, "window is not positive")
    require(attrs.get("softcap", 1) > 0, "softcap is not positive")
    require("alibi" not in attrs or len(attrs["alibi"]) == heads, f"alibi has not one slope for each of {heads} heads")
    require(("bias" in shapes) == ("buckets" in attrs), "a bias goes with buckets")
    if "bias" in shapes:
        buckets, rows = attrs["buckets"], shapes["bias"][0]
        _require_shape(shapes, "bias", (rows, heads))
        are_rows = {*map(type, buckets)} == {int} and 0 <= min(buckets) <= max(buckets) < rows
        require(len(buckets) % 2 == 1 and are_rows, "buckets is not an odd number of its bias's rows")
    if "prefix_before" in attrs or "prefix_of" in attrs or not attrs.get("causal", True):
        require(attrs.keys().isdisjoint({"window", "alibi"}), "a window or ALiBi needs causal attention")
    return int(heads * value_dim)


def features(attrs: Mapping[str, Any], _widths: list[int], _shapes: Shapes) -> int:
    require(attrs["width"] > 0, "its width is not positive")
    return int(attrs["width"])


def source(attrs: Mapping[str, Any], _widths: list[int], _shapes: Shapes) -> int:
    require(attrs["width"] > 0 and attrs.get("start_token", 0) >= 0, "its width or its start token is out of range")
    return int(attrs["width"])


def infill_positions(attrs: Mapping[str, Any], _widths: list[int], _shapes: Shapes) -> int:
    require(attrs["axis"] in (0, 1) and bool(attrs["blanks"]), "it needs the axis 0 or 1, and a blank")
    require_at_most(len(attrs["blanks"]), limits.MAX_BLANKS, "blanks")
    return INDICES


def prefix_positions(attrs: Mapping[str, Any], _widths: list[int], _shapes: Shapes) -> int:
    require(attrs["axis"] in (0, 1), "it needs the axis 0 or 1")
    return INDICES


def unfold(attrs: Mapping[str, Any], widths: list[int], _shapes: Shapes) -> int:
    require(attrs["taps"] > 0, "it has no taps")
    require_at_most(attrs["taps"], limits.MAX_TAPS, "taps")
    return int(attrs["taps"] * widths[0])


def conv(_attrs: Mapping[str, Any], widths: list[int], shapes: Shapes) -> int:
    taps = math.prod(shapes["weight"][1:])
    require_at_most(taps, limits.MAX_TAPS, "taps")
    if shapes["weight"] != (widths[0],):  # llama.cpp drops the second axis of a single tap.
        _require_shape(shapes, "weight", (widths[0], taps))
    _require_shape(shapes, "bias", (widths[0],))
    return widths[0]


def scan(_attrs: Mapping[str, Any], widths: list[int], shapes: Shapes) -> int:
    channels, _, size, _ = widths
    require(widths == [channels, channels, size, size], f"its inputs have widths {widths}")
    require_at_most(size, limits.MAX_STATE_SIZE, "numbers in a channel's state")
    _require_shape(shapes, "rates", (channels, size))
    _require_shape(shapes, "skip", (channels,))
    return channels


def limited(attrs: Mapping[str, Any], widths: list[int], _shapes: Shapes) -> int:
    require(attrs["limit"] > 0, "limit is not positive")
    return widths[0]


def activation(attrs: Mapping[str, Any], widths: list[int], _shapes: Shapes) -> int:
    require_known("activation", [attrs["kind"]], ACTIVATIONS)
    return widths[0]


def _stack(shapes: Shapes, role: str) -> tuple[int, ...]:
    """[matrices, outputs, inputs]. A plain matrix is a stack of one."""
    shape = shapes[role]
    require(
        len(shape) in (2, 3) and min(shape) > 0, f"its {role} has shape {list(shape)}, which is no stack of matrices"
    )
    require_at_most(math.prod(shape[:-1]), limits.MAX_ROWS, f"rows in its {role}")
    return (1, *shape)[-3:]


def head_linear(_attrs: Mapping[str, Any], widths: list[int], shapes: Shapes) -> int:
    heads, outputs, inputs = _stack(shapes, "weight")
    require_at_most(heads, limits.MAX_HEADS, "heads")
    fits = widths[0] % heads == 0 and widths[0] >= heads * inputs
    require(fits, f"a width of {widths[0]} is not {heads} heads of at least {inputs}")
    return widths[0] + heads * (outputs - inputs)


def experts(attrs: Mapping[str, Any], widths: list[int], shapes: Shapes) -> int:
    count, outputs, inner = _stack(shapes, "down")
    require_at_most(count, limits.MAX_EXPERTS, "experts")
    require_at_most(attrs["used"], limits.MAX_USED_EXPERTS, "experts for each token")
    expanding = {"gate": inner, "up": inner} if "up" in shapes else {"gate": 2 * inner}
    for role, rows in expanding.items():
        if _stack(shapes, role) != (count, rows, widths[0]):
            _require_shape(shapes, role, (count, rows, widths[0]))
    if (1, *shapes["router"]) != (count, widths[0]):  # llama-quantize stores a single row as a vector.
        _require_shape(shapes, "router", (count, widths[0]))
    _require_shape(shapes, "bias", (count,))
    activation(attrs, widths, shapes)
    require_known("scoring", [attrs["scoring"]], ("softmax", "sigmoid"))
    groups, kept, top = (attrs.get(name, 1) for name in ("groups", "groups_used", "group_top"))
    fits = 0 < kept <= groups and count % groups == 0 and 0 < top <= count // groups
    require(fits, f"it cannot choose {kept} of {groups} groups of {count} experts by the best {top} of each")
    require(0 < attrs["used"] <= count // groups * kept, f"it cannot choose {attrs['used']} of its experts")
    return outputs


def binary(_attrs: Mapping[str, Any], widths: list[int], _shapes: Shapes) -> int:
    require(widths[0] == widths[1], f"its inputs have widths {widths[0]} and {widths[1]}")
    return widths[0]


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
    "infill_positions": _Op(infill_positions, inputs=0, attrs={"axis": int, "blanks": list}),
    "features": _Op(features, inputs=0, attrs={"width": int}),
    "prefix_positions": _Op(prefix_positions, inputs=0, attrs={"axis": int}),
    "embed": _Op(
        lambda _attrs, _widths, shapes: matrix(shapes)[1],
        reads_indices=True,
        weights=("weight",),
        attrs={"factor": float},
        optional=("factor",),
    ),
    "linear": _Op(linear, weights=("weight", "bias"), optional=("bias",)),
    "norm": _Op(
        norm,
        weights=("weight", "bias"),
        attrs={"eps": float, "center": bool, "head_dim": int},
        optional=("bias", "head_dim"),
    ),
    "slice": _Op(slice, attrs={"start": int, "stop": int}),
    "rope_angles": _Op(
        rope_angles,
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
    "rope": _Op(rope, inputs=2, attrs={"head_dim": int, "interleaved": bool}),
    "attention": _Op(
        attention,
        inputs=3,
        weights=("bias",),
        attrs=_HEADS | _ATTENTION_OPTIONS,
        optional=("bias", *_ATTENTION_OPTIONS),
    ),
    "source": _Op(source, inputs=0, attrs={"width": int, "start_token": int}, optional=("start_token",)),
    "source_reached": _Op(lambda *_: INDICES, inputs=0),
    "cross_attention": _Op(attention, inputs=3, attrs=_HEADS),
    "unfold": _Op(unfold, attrs={"taps": int}),
    "conv": _Op(conv, weights=("weight", "bias"), optional=("bias",)),
    "scan": _Op(scan, inputs=4, weights=("rates", "skip")),
    "activation": _Op(activation, attrs={"kind": str}),
    "scale": _Op(lambda _attrs, widths, _shapes: widths[0], attrs={"factor": float}),
    "softcap": _Op(limited, attrs={"limit": float}),
    "clamp": _Op(limited, attrs={"limit": float}),
    "head_linear": _Op(head_linear, weights=("weight",)),
    "experts": _Op(
        experts,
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
    "add": _Op(binary, inputs=2),
    "mul": _Op(binary, inputs=2),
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
