"""A graph comes from a file, so nothing in it is trusted."""

import json

import numpy as np
import pytest

from nspeed import ModelFileError, ir

SHAPES = {"table": (10, 8), "gain": (8,), "matrix": (24, 8)}


def small_graph():
    g = ir.Builder()
    x = g.embed(g.tokens, "table")
    q, k, v = g.split(g.linear(g.rms_norm(x, "gain", eps=1e-5), "matrix"), [8, 8, 8])
    q = g.rope(q, g.rope_angles([1.0, 0.5]), head_dim=4, interleaved=True)
    y = g.activation(g.attention(q, k, v, heads=2, kv_heads=2, scale=0.5), "silu")
    return g.decoder(g.linear(x + y, "table"), 32)


def check(document):
    return ir.infer_widths(ir.from_json(json.dumps(document)).entries[ir.DECODER], SHAPES)


def test_a_graph_survives_serialisation():
    assert ir.from_json(ir.to_json(small_graph())) == small_graph()
    assert check(json.loads(ir.to_json(small_graph())))[-1] == 10


def test_roles_come_from_the_graph():
    assert ir.matrix_roles(small_graph()) == {"table": ir.Role.HEAD, "matrix": ir.Role.LINEAR}


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("add", {"op": "teleport"}, "newer nspeed"),
        ("add", {"inputs": [2, 99]}, "does not precede"),
        ("add", {"inputs": [2, 4]}, "widths 8 and 24"),
        ("add", {"inputs": [0, 2]}, "mixes up indices"),
        ("linear", {"weights": {"weight": "gone"}}, "no tensor 'gone'"),
        ("linear", {"weights": {"weight": "matrix", "bias": "gain"}}, r"bias has shape \[8\], not \[24\]"),
        ("slice", {"attrs": {"start": 20, "stop": 28}}, "not inside"),
        ("norm", {"attrs": {"eps": float("nan"), "center": False}}, "'eps' is not a valid float"),
        ("attention", {"attrs": {"heads": 2, "kv_heads": 2, "scale": 1, "moons": 4}}, "'moons' is unknown"),
        ("attention", {"attrs": {"heads": 3, "kv_heads": 3, "scale": 1}}, "do not fit 3 heads"),
        ("attention", {"weights": {"sinks": "gain"}}, r"sinks has shape \[8\], not \[2\]"),
        ("rope_angles", {"attrs": {"frequencies": [1, 2], "magnitude": 1, "axes": [0, 3]}}, "one of 3 axes"),
        ("rope", {"attrs": {"head_dim": 4, "interleaved": True, "sections": 3}}, "not 3 equal sections"),
        ("rope", {"attrs": {"head_dim": 2, "interleaved": True}}, "turns 4 of a head's 2"),
    ],
)
def test_a_wrong_node_is_named(op, change, message):
    document = json.loads(ir.to_json(small_graph()))
    next(node for node in document["entries"][ir.DECODER]["nodes"] if node["op"] == op).update(change)
    with pytest.raises(ModelFileError, match=message):
        check(document)


def test_a_newer_version_says_to_upgrade():
    with pytest.raises(ModelFileError, match="Upgrade nspeed"):
        ir.from_json('{"version": 1000}')


def test_a_value_of_any_other_type_is_refused_or_harmless():
    rng = np.random.default_rng(0)
    oddities = [None, True, -1, 0, 2**40, 0.5, "x", [], [[]], {}, {"a": 1}]
    refused = 0
    for _ in range(1000):
        document = parent = json.loads(ir.to_json(small_graph()))
        while True:
            key = rng.choice(list(parent)) if isinstance(parent, dict) else rng.integers(len(parent))
            if not isinstance(parent[key], dict | list) or rng.random() < 0.1:
                break
            parent = parent[key]
        parent[key] = oddities[rng.integers(len(oddities))]
        try:
            for entry in ir.from_json(json.dumps(document)).entries.values():
                ir.infer_widths(entry, SHAPES)
        except ModelFileError:
            refused += 1
    assert refused > 700
