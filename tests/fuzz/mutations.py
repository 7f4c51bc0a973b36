"""Changes to a draft. Each knows the structure of one part, so that many results get past the first checks."""

import json
from dataclasses import replace

import numpy as np
from fuzz.drafts import Stored

from nspeed import ir
from nspeed.formats.gguf.spec import GGML_TYPES
from nspeed.formats.weights.format_metadata import WEIGHTS_KEY
from nspeed.ir.ops import OPS

_EDGES = [
    0,
    1,
    2,
    3,
    15,
    16,
    17,
    64,
    65,
    255,
    256,
    1024,
    1025,
    4096,
    2**16,
    2**22,
    2**24 + 1,
    2**31 - 1,
    2**31,
    2**32 - 1,
]
_FLOATS = [0.0, -1.0, 1.0, 0.5, 1e-45, 1e-300, 3e38, -3e38, 1e300, float("inf"), float("nan")]
_WORDS = [*ir.ACTIVATIONS, "softmax", "f32", "bf16", "e8m0", "int8", "table", "e5m2", "zero_point", "float", "static"]
_WORDS += ["per_tensor", "yarn", "longrope", "none", "llama", "t5", "jamba", "", "\x1b[2J", "é" * 2000]
_ODD = [None, True, False, -1, 2**64, 0.5, "x", [], [[]], [0], [1e300], {}, {"a": 1}]
_FIELDS = """
    transform transformed input_range hadamard order scales activations sub_bits logits rows states
""".split()  # noqa: SIM905
_KEYS = """
    attention.key_length attention.value_length attention.head_count_kv attention.max_alibi_bias attention.scale
    attention.sliding_window attention.sliding_window_pattern rope.dimension_count rope.freq_base rope.scaling.type
    rope.scaling.factor rope.scaling.yarn_beta_fast rope.scaling.yarn_log_multiplier
    rope.scaling.original_context_length nextn_predict_layers expert_group_count logit_scale decoder_block_count
""".split()  # noqa: SIM905
_GENERAL_KEYS = """
    general.alignment general.type split.count split.no nspeed.eos_token_ids nspeed.towers nspeed.graph nspeed.weights
    nspeed.rope.dynamic_factor nspeed.activation nspeed.attention.relative_max_distance
""".split()  # noqa: SIM905


def _near(rng, number):
    return rng.choice([number + 1, number - 1, number * 2, number // 2, rng.randrange(8), rng.choice(_EDGES)])


def _other(rng, value, names):
    """Mostly a value of the same type."""
    if rng.random() < 0.1:
        return json.loads(json.dumps(rng.choice(_ODD)))
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return _near(rng, value)
    if isinstance(value, float):
        return rng.choice(_FLOATS)
    if isinstance(value, list):
        return rng.choice([value[1:], value * 2, value[::-1], value + value[:2]])
    return rng.choice(names if isinstance(value, str) and value in names else _WORDS)


def _places(value):
    """Each (container, key) of a JSON value."""
    for at, item in value.items() if isinstance(value, dict) else enumerate(value[:40]):
        yield value, at
        if isinstance(item, dict | list):
            yield from _places(item)


def _change_json(rng, document, draft):
    container, at = rng.choice(list(_places(document)))
    chance = rng.random()
    if chance < 0.15:
        del container[at]
    elif chance < 0.25 and isinstance(container, dict):
        container[rng.choice(_FIELDS)] = container[at]
    else:
        container[at] = _other(rng, container[at], list(draft.tensors))


def _in_json(name):
    """Makes a mutation of a function that changes the document under this key."""

    def wrap(change):
        def mutate(rng, draft):
            try:
                document = json.loads(draft.metadata[name])
                change(rng, document, draft)
            except (LookupError, TypeError, ValueError, AttributeError):
                return  # An earlier mutation has taken away what this one works on.
            draft.metadata[name] = json.dumps(document)

        return mutate

    return wrap


def _entry(rng, document):
    return rng.choice(list(document["entries"].values()))


any_of_graph = _in_json(ir.GRAPH_KEY)(_change_json)
any_of_formats = _in_json(WEIGHTS_KEY)(_change_json)


@_in_json(WEIGHTS_KEY)
def a_format(rng, document, draft):
    _change_json(rng, rng.choice(document["formats"]), draft)


@_in_json(ir.GRAPH_KEY)
def an_attribute(rng, document, _draft):
    node = rng.choice([node for node in _entry(rng, document)["nodes"] if OPS[node["op"]].attrs])
    name, kind = rng.choice(list(OPS[node["op"]].attrs.items()))
    attrs = node.setdefault("attrs", {})
    if name in attrs and rng.random() < 0.15:
        del attrs[name]
    else:
        attrs[name] = _other(rng, attrs.get(name, [1.0, 2.0] if kind is list else kind(1)), ())


@_in_json(ir.GRAPH_KEY)
def a_wire(rng, document, _draft):
    """This makes dead nodes, values with several readers, and orders that the planner may not expect."""
    entry = _entry(rng, document)
    at = rng.randrange(2, len(entry["nodes"]))
    if rng.random() < 0.2 or not (inputs := entry["nodes"][at].get("inputs")):
        entry["outputs"] = dict.fromkeys(entry["outputs"], at)
    else:
        inputs[rng.randrange(len(inputs))] = rng.randrange(at)


@_in_json(ir.GRAPH_KEY)
def new_nodes(rng, document, _draft):
    """Copies of one node, or a chain that widens a value and cuts it back, between a node and one of its inputs."""
    entry, count = _entry(rng, document), rng.choice([1, 1, 2, 5, 30])
    nodes, at = entry["nodes"], rng.randrange(3, len(entry["nodes"]))
    inputs, slot = nodes[at]["inputs"], rng.randrange(len(nodes[at]["inputs"]))
    steps = [{"op": "concat", "inputs": [0, 0]}, {"op": "unfold", "inputs": [0], "attrs": {"taps": 64}}]
    model = rng.choice([*steps, {"op": "add", "inputs": [0, 0]}, *rng.choices(_entry(rng, document)["nodes"], k=4)])
    added = [
        {**model, "inputs": [source] * len(model.get("inputs", []))}
        for source in (inputs[slot], *range(at, at + count - 1))
    ]
    if model in steps:
        added.append(
            {"op": "slice", "inputs": [at + count - 1], "attrs": {"start": 0, "stop": rng.choice([1, 16, 32])}}
        )
    for node in nodes[at:]:
        node["inputs"] = [source + len(added) * (source >= at) for source in node.get("inputs", [])]
    nodes[at]["inputs"][slot] = at + len(added) - 1
    nodes[at:at] = added
    entry["outputs"] = {name: source + len(added) * (source >= at) for name, source in entry["outputs"].items()}


@_in_json(ir.GRAPH_KEY)
def an_entry(rng, document, _draft):
    entry = json.loads(json.dumps(_entry(rng, document)))
    kinds = rng.sample([ir.LOGITS, ir.ROWS, ir.STATES], rng.choice([1, 1, 2]))
    entry["outputs"] = dict.fromkeys(kinds, max(entry["outputs"].values()))
    document["entries"][rng.choice([ir.DECODER, ir.ENCODER, "tower", "other", "token table"])] = entry


def a_key(rng, draft):
    own = f"{draft.metadata.get('general.architecture')!s:.20}.{rng.choice(_KEYS)}"
    name = rng.choice([own, rng.choice(_GENERAL_KEYS), *rng.choices(list(draft.metadata) or [own], k=3)])
    value, chance = draft.metadata.pop(name, None), rng.random()
    if value is None or chance < 0.1:
        value = rng.choice([4, 4, 1.0, 1.0, "", True, ["a"], np.arange(rng.randrange(3), dtype=np.int32)])
    elif chance < 0.2:
        return
    if isinstance(value, bool | str):
        value = _other(rng, value, ()) if isinstance(value, bool) and chance > 0.9 else rng.choice(_WORDS)
        value = value if isinstance(value, bool | str) else False
    elif isinstance(value, float | np.floating):
        value = np.float64(rng.choice(_FLOATS))
    elif isinstance(value, int | np.integer):
        value = np.int64(_near(rng, int(value))) if chance < 0.95 else np.uint64(2**64 - 1) >> np.uint64(2)
    draft.metadata[name] = value


def a_tensor(rng, draft):
    if not draft.tensors:
        return
    name, chance = rng.choice(list(draft.tensors)), rng.random()
    old = draft.tensors.pop(name)
    shape, kind = list(old.shape), old.kind
    if chance < 0.1:
        return
    if chance < 0.2:
        draft.tensors[name] = replace(old, shift=rng.choice([4, 32, -32, 2**63]))
        return
    if chance < 0.5:
        kind = rng.choice([0, 1, 30, *rng.choices(list(GGML_TYPES), k=3)])
    elif chance < 0.7 or not shape:
        shape = rng.choice([shape[1:], [1, *shape], [*shape, 1], shape[::-1], [2, *shape]])
    else:
        axis = rng.randrange(len(shape))
        shape[axis] = max(0, _near(rng, shape[axis]))
    is_small = GGML_TYPES[kind].nbytes(shape) < 1 << 18
    draft.tensors[name] = Stored.noise(shape, kind) if is_small else Stored(tuple(shape), kind, old.data)


def some_weights(rng, draft):
    """NaN, infinity, zeros and the extreme codes, in a run or everywhere."""
    for name in rng.sample(list(draft.tensors), min(len(draft.tensors), rng.randint(1, 3))):
        data = draft.tensors[name].data
        pattern = rng.choice([b"\xff", b"\0", b"\x7f", b"\x80", b"\0\x7c", b"\0\0\x80\x7f", rng.randbytes(61)])
        start, size = rng.choice([(0, len(data)), (rng.randrange(len(data) + 1) // 4 * 4, 64)])
        changed = data[:start] + pattern * (size // len(pattern) + 1) + data[start + size :]
        draft.tensors[name] = replace(draft.tensors[name], data=changed[: len(data)])


def header_bytes(rng, header, data):
    """The bytes of a file with a few of its header's changed, or cut short."""
    header = bytearray(header)
    for _ in range(rng.randint(1, 3)):
        at, width = rng.randrange(len(header)), rng.choice([1, 1, 4, 8])
        number = rng.choice([*_EDGES, 2**64 - 1, header[at] ^ 1 << rng.randrange(8), rng.randrange(48, 58)])
        header[at : at + width] = (number % 256**width).to_bytes(width, "little")
    return (header + data)[: rng.randrange(len(header) + len(data)) if rng.random() < 0.1 else None]


OF_OWN = [any_of_graph, any_of_formats, a_format, a_wire, new_nodes, an_entry, a_key, a_tensor]
OF_OWN += [an_attribute, an_attribute, a_wire, some_weights]
OF_FOREIGN = [a_key, a_key, a_key, a_tensor, some_weights]
