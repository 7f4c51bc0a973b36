"""The one definition of each op. The checks, the compiler, the quantizer and tensor parallelism all read `OPS`.

Adding an op:

1. Add an `Op` to `OPS`, with a function that checks its shapes and returns its width. Validation, the choice of the
   weights to quantize, calibration, row selection and tensor parallelism follow from that.
2. Add a method to `Builder` in builder.py, and state the arithmetic in docs/file-format.md.
3. Write the kernel in native/ops/, bind it as a method of `Program`, and add a case to `_Lowering.single` in
   runtime/lowering.py. Until then, the runtime and calibration refuse the op by name.
4. To export it, add it to tools/onnx/decoder.py. Until then, the exporter refuses it by name.
5. Test the kernel against NumPy, and use the op in tests/fuzz/seed_graphs.py, since the fuzzer must reach every op.

A new `WeightUse` also needs its inputs in quantize/calibration/, and a new `Sharding` its rule in
runtime/parallel/sharding.py. The names of ops, attributes and weights are part of the file format.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from nspeed import limits
from nspeed.ir.untrusted import require_at_most, require_known

Attrs: TypeAlias = Mapping[str, Any]
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "sigmoid", "silu", "tanh")
POOLINGS = ("cls", "last", "mean", "max", "mean_sqrt_len", "weighted_mean")
# The attributes that describe the attention mask, which all layers of an entry share.
MASK_ATTRIBUTES = ("causal", "prefix_before", "restart_after", "prefix_of", "blanks")
INDICES = 0  # The width of a value that holds one integer per token.
COORDINATES = 3  # A token's axes, such as an image's time, height and width.
_LANES = 16  # The native code pads to whole vectors.


class WeightUse(Enum):
    """What an op does with one of its weights."""

    MATRIX = auto()  # Multiplies the op's first input.
    PER_HEAD = auto()  # A stack of matrices, each of which multiplies the start of one head of the first input.
    EXPERT_IN = auto()  # A stack with a matrix for each expert, which multiplies the first input.
    EXPERT_OUT = auto()  # A stack with a matrix for each expert, which multiplies that expert's inner value.
    ROUTER = auto()  # Multiplies the last input. It is small and sensitive, so it is not quantized.
    TABLE = auto()  # Its rows are looked up.
    VECTOR = auto()  # Read as floats at load, as a bias or a norm's weight is.

    @property
    def is_linear(self) -> bool:
        """Whether it is the matrix of a linear layer, which may be quantized."""
        return self not in (WeightUse.ROUTER, WeightUse.TABLE, WeightUse.VECTOR)


class State(Enum):
    """What an op keeps of a sequence from one step to the next."""

    NONE = auto()
    KV_CACHE = auto()
    CROSS_KV_CACHE = auto()  # The keys and values of the source, which are stored once.
    RECURRENT = auto()  # Of a fixed size, whatever the sequence's length.


class Sharding(Enum):
    """How tensor parallelism divides an op among the ranks."""

    REPLICATED = auto()  # Every rank computes all of it from whole inputs, which is right for any op.
    ELEMENTWISE = auto()  # A column needs only the same column of each input, and that entry of each vector.
    WITHIN_HEADS = auto()  # With the attribute head_dim, a head needs only the same head of the first input.
    VIEW = auto()  # The columns of its input from the attribute start on.
    MATRIX_ROWS = auto()  # A rank has some rows of each matrix, and those entries of each vector.
    STACKED_HEADS = auto()  # A rank has some matrices of the stack "weight".
    ATTENTION_HEADS = auto()  # A rank has some of the attribute heads, and their kv_heads, of the inputs Q, K and V.
    EXPERT_ROWS = auto()  # A rank has some rows of every expert.
    VOCABULARY = auto()  # A rank has some rows of a token table.


class Memory(NamedTuple):
    """The numbers that a node takes besides its value. A graph that asks for too many is refused."""

    per_token: int = 0  # In the KV cache, or in scratch buffers.
    copied: int = 0  # Made from its weights at load. Matrices do not count, since they stay in the mapped file.


def _bias_memory(_attrs: Attrs, _widths: list[int], shapes: Shapes) -> Memory:
    return Memory(copied=math.prod(shapes.get("bias", (0,))))


@dataclass(frozen=True)
class Op:
    """`width` and `memory` take a node's attributes, its inputs' widths, and its weights' shapes by role."""

    width: Callable[[Attrs, list[int], Shapes], int]  # Raises ValueError if they do not fit together.
    inputs: int | None = 1  # None for any number from 1.
    optional_inputs: int = 0  # How many more it may have.
    weights: Mapping[str, WeightUse] = field(default_factory=dict)  # By role.
    attrs: Mapping[str, type] = field(default_factory=dict)
    optional: tuple[str, ...] = ()  # The weights and attributes that a node may leave out.
    reads_indices: bool = False
    gives_indices: bool = False
    state: State = State.NONE
    sharding: Sharding = Sharding.REPLICATED
    memory: Callable[[Attrs, list[int], Shapes], Memory] = _bias_memory
    runs_on_source: bool = False  # Whether it may take the source's rows, on their way to cross-attention.
    # For SmoothQuant: whether scaling a row of all its weights scales that column of its value,
    absorbs_scales: bool = False
    # and the inputs, best first, for which a positive factor on a column comes out on the same column.
    passes_scales: Callable[[Attrs], tuple[int, ...]] = lambda _attrs: ()

    @property
    def needs_every_token(self) -> bool:
        """Whether it must run for tokens whose logits are not wanted: it reads the step's inputs, or has state."""
        return self.inputs == 0 or self.reads_indices or self.state is not State.NONE

    @property
    def follows_from_tokens(self) -> bool:
        """Whether the tokens and their positions give its value, without any weight."""
        return self.gives_indices or (self.reads_indices and not self.weights)


def require(condition: bool, problem: str) -> None:
    """The caller adds which node has the problem."""
    if not condition:
        raise ValueError(problem)


def _require_shape(shapes: Shapes, role: str, expected: tuple[int, ...]) -> None:
    found = shapes.get(role, expected)
    if found != expected:
        raise ValueError(f"its {role} has shape {list(found)}, not {list(expected)}")


def _require_heads(width: int, head_dim: int) -> None:
    require(head_dim > 0 and width % head_dim == 0, f"a width of {width} is not whole heads of {head_dim}")


def _matrix(shapes: Shapes) -> tuple[int, int]:
    shape = shapes["weight"]
    if len(shape) == 1:  # llama-quantize stores a single row as a vector.
        shape = (1, *shape)
    require(len(shape) == 2 and min(shape) > 0, f"its weight has shape {list(shape)}, which is no matrix")
    require_at_most(shape[0], limits.MAX_ROWS, "rows in its weight")
    return shape[0], shape[1]


def _linear(_attrs: Attrs, widths: list[int], shapes: Shapes) -> int:
    rows, columns = _matrix(shapes)
    if columns != widths[0]:
        _require_shape(shapes, "weight", (rows, widths[0]))
    _require_shape(shapes, "bias", (rows,))
    return rows


def _norm(attrs: Attrs, widths: list[int], shapes: Shapes) -> int:
    require(attrs["eps"] >= 0, "eps is negative")
    head_dim = attrs.get("head_dim", widths[0])
    _require_heads(widths[0], head_dim)
    for role in shapes:
        if shapes[role] not in ((head_dim,), (widths[0] // head_dim, head_dim)):
            _require_shape(shapes, role, (widths[0],))
    return widths[0]


def _norm_memory(_attrs: Attrs, widths: list[int], shapes: Shapes) -> Memory:
    return Memory(copied=widths[0] * (1 + ("bias" in shapes)))


def _slice(attrs: Attrs, widths: list[int], _shapes: Shapes) -> int:
    start, stop = attrs["start"], attrs["stop"]
    require(0 <= start < stop <= widths[0], f"columns {start} to {stop} are not inside a width of {widths[0]}")
    return int(stop - start)


def _rope_angles(attrs: Attrs, _widths: list[int], _shapes: Shapes) -> int:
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
    axes = attrs.get("axes", [0] * pairs)
    are_axes = {*map(type, axes)} == {int} and 0 <= min(axes) <= max(axes) < COORDINATES
    require(len(axes) == pairs and are_axes, f"axes has not one of {COORDINATES} axes for each frequency")
    return 2 * pairs


def _rope(attrs: Attrs, widths: list[int], _shapes: Shapes) -> int:
    head_dim, rotary_dim = attrs["head_dim"], widths[1]
    _require_heads(widths[0], head_dim)
    require(rotary_dim % 2 == 0 and rotary_dim <= head_dim, f"it turns {rotary_dim} of a head's {head_dim} values")
    sections = attrs.get("sections", 1)
    require(sections > 0 and rotary_dim % (2 * sections) == 0, f"its angles are not {sections} equal sections")
    return widths[0]


def _attention(attrs: Attrs, widths: list[int], shapes: Shapes) -> int:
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
    require(not ("alibi" in attrs and attrs.get("spans")), "ALiBi cannot look ahead in a span")
    _require_shape(shapes, "sinks", (heads,))
    require(("bias" in shapes) == ("buckets" in attrs), "a bias goes with buckets")
    if "bias" in shapes:
        buckets, rows = attrs["buckets"], shapes["bias"][0]
        _require_shape(shapes, "bias", (rows, heads))
        are_rows = {*map(type, buckets)} == {int} and 0 <= min(buckets) <= max(buckets) < rows
        require(len(buckets) % 2 == 1 and are_rows, "buckets is not an odd number of its bias's rows")
    if "prefix_before" in attrs or "prefix_of" in attrs:
        require(attrs.keys().isdisjoint({"window", "alibi"}), "a window or ALiBi needs causal attention")
    require(attrs.get("causal", True) or "alibi" not in attrs, "ALiBi needs causal attention")
    return int(heads * value_dim)


def _attention_memory(attrs: Attrs, widths: list[int], shapes: Shapes) -> Memory:
    cached = widths[1] + widths[2] + _LANES * attrs["kv_heads"]
    by_offset = 2 * attrs["heads"] * (len(attrs["buckets"]) + _LANES) if "buckets" in attrs else 0
    return Memory(cached, by_offset + sum(map(math.prod, shapes.values())))


def _features(attrs: Attrs, _widths: list[int], _shapes: Shapes) -> int:
    require(attrs["width"] > 0, "its width is not positive")
    return int(attrs["width"])


def _extras(attrs: Attrs, _widths: list[int], _shapes: Shapes) -> int:
    require(0 <= attrs["start"] < attrs["stop"], "it has no columns")
    require_at_most(attrs["stop"], limits.MAX_WIDTH, "columns")
    return int(attrs["stop"] - attrs["start"])


def _coordinates(attrs: Attrs, _widths: list[int], _shapes: Shapes) -> int:
    require(0 <= attrs["axis"] < COORDINATES, f"it needs one of {COORDINATES} axes")
    return INDICES


def _source(attrs: Attrs, _widths: list[int], _shapes: Shapes) -> int:
    require(attrs["width"] > 0 and attrs.get("start_token", 0) >= 0, "its width or its start token is out of range")
    return int(attrs["width"])


def _infill_positions(attrs: Attrs, _widths: list[int], _shapes: Shapes) -> int:
    require(attrs["axis"] in (0, 1) and bool(attrs["blanks"]), "it needs the axis 0 or 1, and a blank")
    require_at_most(len(attrs["blanks"]), limits.MAX_BLANKS, "blanks")
    return INDICES


def _prefix_positions(attrs: Attrs, _widths: list[int], _shapes: Shapes) -> int:
    require(attrs["axis"] in (0, 1), "it needs the axis 0 or 1")
    return INDICES


def _unfold(attrs: Attrs, widths: list[int], _shapes: Shapes) -> int:
    require(attrs["taps"] > 0, "it has no taps")
    require_at_most(attrs["taps"], limits.MAX_TAPS, "taps")
    return int(attrs["taps"] * widths[0])


def _conv(_attrs: Attrs, widths: list[int], shapes: Shapes) -> int:
    taps = math.prod(shapes["weight"][1:])
    require_at_most(taps, limits.MAX_TAPS, "taps")
    if shapes["weight"] != (widths[0],):  # llama.cpp drops the second axis of a single tap.
        _require_shape(shapes, "weight", (widths[0], taps))
    _require_shape(shapes, "bias", (widths[0],))
    return widths[0]


def _conv_memory(_attrs: Attrs, widths: list[int], shapes: Shapes) -> Memory:
    return Memory(copied=widths[0] + math.prod(shapes["weight"]))


def _scan(_attrs: Attrs, widths: list[int], shapes: Shapes) -> int:
    channels, _, size, _ = widths
    require(widths == [channels, channels, size, size], f"its inputs have widths {widths}")
    require_at_most(size, limits.MAX_STATE_SIZE, "numbers in a channel's state")
    _require_shape(shapes, "rates", (channels, size))
    _require_shape(shapes, "skip", (channels,))
    return channels


def _scan_memory(_attrs: Attrs, widths: list[int], shapes: Shapes) -> Memory:
    return Memory(copied=(widths[0] + _LANES) * (shapes["rates"][1] + 1))


def _delta_rule(attrs: Attrs, widths: list[int], shapes: Shapes) -> int:
    keys, _, values, heads, _ = widths
    key_heads = attrs["key_heads"]
    require(key_heads > 0 and heads % key_heads == 0, f"{heads} heads cannot share {key_heads} key heads")
    fits = widths == [keys, keys, values, heads, heads] and keys % key_heads == values % heads == 0
    require(fits, f"its inputs of widths {widths} do not fit {heads} heads and {key_heads} key heads")
    require_at_most(heads, limits.MAX_HEADS, "heads")
    require_at_most(max(keys // key_heads, values // heads), limits.MAX_HEAD_DIM, "values in a head")
    require(attrs["eps"] > 0, "eps is not positive")
    _require_shape(shapes, "rates", (heads,))
    _require_shape(shapes, "bias", (heads,))
    return values


def _delta_rule_memory(attrs: Attrs, widths: list[int], _shapes: Shapes) -> Memory:
    """No weight is as large as its state, so that counts as what a token caches."""
    keys, _, values, heads, _ = widths
    return Memory(keys // attrs["key_heads"] * (values + _LANES * heads), 2 * heads)


def _ssd(attrs: Attrs, widths: list[int], shapes: Shapes) -> int:
    values, heads, keys, _ = widths
    groups = attrs["groups"]
    require(groups > 0 and heads % groups == 0, f"{heads} heads cannot be in {groups} groups")
    fits = widths[3] == keys and keys % groups == values % heads == 0
    require(fits, f"its inputs of widths {widths} do not fit {heads} heads and {groups} groups")
    require_at_most(heads, limits.MAX_HEADS, "heads")
    require_at_most(max(keys // groups, values // heads), limits.MAX_HEAD_DIM, "values in a head")
    for role in shapes:
        if shapes[role] != (heads, 1):  # As llama.cpp has them.
            _require_shape(shapes, role, (heads,))
    return values


def _ssd_memory(attrs: Attrs, widths: list[int], _shapes: Shapes) -> Memory:
    values, heads, keys, _ = widths
    return Memory(keys // attrs["groups"] * (values + _LANES * heads), 3 * heads)


def _limited(attrs: Attrs, widths: list[int], _shapes: Shapes) -> int:
    require(attrs["limit"] > 0, "limit is not positive")
    return widths[0]


def _clip(attrs: Attrs, widths: list[int], _shapes: Shapes) -> int:
    require(attrs["low"] <= attrs["high"], "low is more than high")
    return widths[0]


def _activation(attrs: Attrs, widths: list[int], _shapes: Shapes) -> int:
    require_known("activation", [attrs["kind"]], ACTIVATIONS)
    return widths[0]


def _pool(attrs: Attrs, widths: list[int], _shapes: Shapes) -> int:
    require_known("pooling", [attrs["kind"]], POOLINGS)
    return widths[0]


def _stack(shapes: Shapes, role: str) -> tuple[int, ...]:
    """[matrices, outputs, inputs]. A plain matrix is a stack of one."""
    shape = shapes[role]
    require(
        len(shape) in (2, 3) and min(shape) > 0, f"its {role} has shape {list(shape)}, which is no stack of matrices"
    )
    require_at_most(math.prod(shape[:-1]), limits.MAX_ROWS, f"rows in its {role}")
    return (1, *shape)[-3:]


def _head_linear(_attrs: Attrs, widths: list[int], shapes: Shapes) -> int:
    heads, outputs, inputs = _stack(shapes, "weight")
    require_at_most(heads, limits.MAX_HEADS, "heads")
    fits = widths[0] % heads == 0 and widths[0] >= heads * inputs
    require(fits, f"a width of {widths[0]} is not {heads} heads of at least {inputs}")
    return widths[0] + heads * (outputs - inputs)


def _experts(attrs: Attrs, widths: list[int], shapes: Shapes) -> int:
    count, outputs, inner = _stack(shapes, "down")
    require_at_most(count, limits.MAX_EXPERTS, "experts")
    require_at_most(attrs["used"], limits.MAX_USED_EXPERTS, "experts for each token")
    expanding = {role: inner if "up" in shapes else 2 * inner for role in ("gate", "up") if role in shapes}
    require(bool(expanding), "it lacks both gate and up")
    for role, rows in expanding.items():
        if _stack(shapes, role) != (count, rows, widths[0]):
            _require_shape(shapes, role, (count, rows, widths[0]))
    for role in ("gate", "up"):
        require(role in shapes or f"{role}_bias" not in shapes, f"it has {role}_bias without {role}")
    biases = {f"{role}_bias": rows for role, rows in {**expanding, "down": outputs}.items()}
    for role, columns in {**biases, "router": widths[-1]}.items():
        if (1, *shapes.get(role, ())) != (count, columns):  # llama-quantize stores a single row as a vector.
            _require_shape(shapes, role, (count, columns))
    for role in ("bias", "router_bias", "scales"):
        _require_shape(shapes, role, (count,))
    require("gate" in shapes or attrs.keys().isdisjoint(_GATING), "limit, alpha and up_offset need a gate")
    require(attrs.get("limit", 1) > 0 and attrs.get("alpha", 1) > 0, "limit or alpha is not positive")
    _activation(attrs, widths, shapes)
    require_known("scoring", [attrs["scoring"]], ("softmax", "sigmoid"))
    groups, kept, top = (attrs.get(name, 1) for name in ("groups", "groups_used", "group_top"))
    fits = 0 < kept <= groups and count % groups == 0 and 0 < top <= count // groups
    require(fits, f"it cannot choose {kept} of {groups} groups of {count} experts by the best {top} of each")
    require(0 < attrs["used"] <= count // groups * kept, f"it cannot choose {attrs['used']} of its experts")
    return outputs


def _experts_memory(attrs: Attrs, widths: list[int], shapes: Shapes) -> Memory:
    routed = 2 * attrs["used"] * (shapes["down"][-1] + widths[0] + 8 * _LANES) + shapes["router"][0]
    return Memory(routed, sum(math.prod(shapes.get(role, (0,))) for role in _EXPERT_VECTORS))


def _binary(_attrs: Attrs, widths: list[int], _shapes: Shapes) -> int:
    require(widths[0] == widths[1], f"its inputs have widths {widths[0]} and {widths[1]}")
    return widths[0]


def _first(_attrs: Attrs, widths: list[int], _shapes: Shapes) -> int:
    return widths[0]


def _elementwise(width: Callable[[Attrs, list[int], Shapes], int], **fields: Any) -> Op:
    return Op(width, sharding=Sharding.ELEMENTWISE, runs_on_source=True, **fields)


_INDEX_INPUT = Op(lambda *_: INDICES, inputs=0, gives_indices=True)
_VECTORS = {"weight": WeightUse.VECTOR, "bias": WeightUse.VECTOR}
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
    "spans": bool,
}
_ROPE_SCALING: dict[str, type] = {"long_after": int, "long_frequencies": list, "dynamic_factor": float}
_EXPERT_GROUPS: dict[str, type] = {"groups": int, "groups_used": int, "group_top": int}
_GATING: dict[str, type] = {"limit": float, "alpha": float, "up_offset": float}
_EXPERT_VECTORS = ("bias", "router_bias", "scales", "gate_bias", "up_bias", "down_bias")

OPS = {
    "tokens": _INDEX_INPUT,
    "positions": _INDEX_INPUT,
    "token_types": _INDEX_INPUT,
    "source_reached": _INDEX_INPUT,
    "infill_positions": Op(_infill_positions, inputs=0, attrs={"axis": int, "blanks": list}, gives_indices=True),
    "prefix_positions": Op(_prefix_positions, inputs=0, attrs={"axis": int}, gives_indices=True),
    "coordinates": Op(_coordinates, inputs=0, attrs={"axis": int}, gives_indices=True),
    "extras": Op(_extras, inputs=0, attrs={"start": int, "stop": int}),
    "features": Op(_features, inputs=0, attrs={"width": int}),
    "source": Op(_source, inputs=0, attrs={"width": int, "start_token": int}, optional=("start_token",)),
    "embed": Op(
        lambda _attrs, _widths, shapes: _matrix(shapes)[1],
        weights={"weight": WeightUse.TABLE},
        attrs={"factor": float, "ids_only": bool},
        optional=("factor", "ids_only"),
        reads_indices=True,
        sharding=Sharding.VOCABULARY,
    ),
    "linear": Op(
        _linear,
        weights={"weight": WeightUse.MATRIX, "bias": WeightUse.VECTOR},
        optional=("bias",),
        sharding=Sharding.MATRIX_ROWS,
        runs_on_source=True,
        absorbs_scales=True,
    ),
    "head_linear": Op(_head_linear, weights={"weight": WeightUse.PER_HEAD}, sharding=Sharding.STACKED_HEADS),
    "experts": Op(
        _experts,
        optional_inputs=1,
        weights={
            "router": WeightUse.ROUTER,
            **dict.fromkeys(_EXPERT_VECTORS, WeightUse.VECTOR),
            "gate": WeightUse.EXPERT_IN,
            "up": WeightUse.EXPERT_IN,
            "down": WeightUse.EXPERT_OUT,
        },
        attrs={"kind": str, "used": int, "scoring": str, "normalize": bool, **_EXPERT_GROUPS, **_GATING},
        optional=("gate", "up", *_EXPERT_VECTORS, *_EXPERT_GROUPS, *_GATING),
        sharding=Sharding.EXPERT_ROWS,
        memory=_experts_memory,
    ),
    "norm": Op(
        _norm,
        weights=_VECTORS,
        attrs={"eps": float, "center": bool, "head_dim": int},
        optional=("weight", "bias", "head_dim"),
        sharding=Sharding.WITHIN_HEADS,
        memory=_norm_memory,
        runs_on_source=True,
        absorbs_scales=True,
    ),
    "rope_angles": Op(
        _rope_angles,
        attrs={"frequencies": list, "magnitude": float, "axes": list, **_ROPE_SCALING},
        optional=("axes", *_ROPE_SCALING),
        reads_indices=True,
    ),
    "rope": Op(
        _rope,
        inputs=2,
        attrs={"head_dim": int, "interleaved": bool, "sections": int},
        optional=("sections",),
        sharding=Sharding.WITHIN_HEADS,
    ),
    "attention": Op(
        _attention,
        inputs=3,
        weights={"bias": WeightUse.VECTOR, "sinks": WeightUse.VECTOR},
        attrs=_HEADS | _ATTENTION_OPTIONS,
        optional=("bias", "sinks", *_ATTENTION_OPTIONS),
        state=State.KV_CACHE,
        sharding=Sharding.ATTENTION_HEADS,
        memory=_attention_memory,
        # With GQA, one column of V reaches several columns of the value.
        passes_scales=lambda attrs: (2,) if attrs["heads"] == attrs["kv_heads"] else (),
    ),
    "cross_attention": Op(
        _attention,
        inputs=3,
        attrs=_HEADS,
        state=State.CROSS_KV_CACHE,
        sharding=Sharding.ATTENTION_HEADS,
        memory=_attention_memory,
    ),
    "unfold": Op(_unfold, attrs={"taps": int}, state=State.RECURRENT),
    "conv": Op(_conv, weights=_VECTORS, optional=("bias",), state=State.RECURRENT, memory=_conv_memory),
    "scan": Op(
        _scan,
        inputs=4,
        weights={"rates": WeightUse.VECTOR, "skip": WeightUse.VECTOR},
        state=State.RECURRENT,
        memory=_scan_memory,
    ),
    "delta_rule": Op(
        _delta_rule,
        inputs=5,
        weights={"rates": WeightUse.VECTOR, "bias": WeightUse.VECTOR},
        attrs={"key_heads": int, "tiled": bool, "eps": float},
        state=State.RECURRENT,
        memory=_delta_rule_memory,
    ),
    "ssd": Op(
        _ssd,
        inputs=4,
        weights=dict.fromkeys(("rates", "bias", "skip"), WeightUse.VECTOR),
        attrs={"groups": int},
        state=State.RECURRENT,
        memory=_ssd_memory,
    ),
    "pool": Op(_pool, attrs={"kind": str}),
    "slice": Op(_slice, attrs={"start": int, "stop": int}, sharding=Sharding.VIEW, runs_on_source=True),
    "concat": Op(lambda _attrs, widths, _shapes: sum(widths), inputs=None),
    "activation": _elementwise(
        _activation, attrs={"kind": str}, passes_scales=lambda attrs: (0,) if attrs["kind"] == "relu" else ()
    ),
    "scale": _elementwise(_first, attrs={"factor": float}, passes_scales=lambda _attrs: (0,)),
    "softcap": _elementwise(_limited, attrs={"limit": float}),
    "clamp": _elementwise(_limited, attrs={"limit": float}),
    "clip": _elementwise(_clip, attrs={"low": float, "high": float}),
    "add": _elementwise(_binary, inputs=2),
    # A gated MLP has its up projection last.
    "mul": _elementwise(_binary, inputs=2, passes_scales=lambda _attrs: (1, 0)),
}

# The compiler's passes insert these, and no file may have them.
INTERNAL_OPS = {
    # Keeps the rows of the tokens whose logits are wanted.
    "select": Op(_first),
    # Writes the keys and values of one cross-attention to the cache. It has no value.
    "store": Op(lambda *_: 1, inputs=2, attrs=_HEADS, state=State.CROSS_KV_CACHE),
    # Attention over the cache of the node `owner`. It stores nothing, so it need not run for every token.
    "shared_attention": Op(_first, weights=OPS["attention"].weights),
    # The all-gather of tensor parallelism.
    "gather": Op(lambda attrs, _widths, _shapes: sum(attrs["widths"]), attrs={"widths": list}),
}
