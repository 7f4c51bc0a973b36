"""Graphs whose nodes each look right, and that would fail in the planner or in a step."""

import gc
import sys
import time

import pytest
from fuzz.graph_files import doubled, entry, model, node

import nspeed
from nspeed import ir

HEADS = {"heads": 1, "kv_heads": 1, "scale": 1}
CROSSING = [node("source", width=16), node("cross_attention", 1, 2, 2, **HEADS)]

HOSTILE = {
    "columns, and the limit": model(*doubled(30)),
    "numbers for each token": model(*doubled(17)),
    "numbers in its norms, biases": model(
        *[
            node("attention", 1, 1, 1, heads=16, kv_heads=16, scale=1, buckets=[0] * 9999)
            | {"weights": {"bias": "short"}}
        ]
        * 9
    ),
    "outputs of several kinds": model(
        others={"both": entry(*CROSSING) | {"outputs": {"logits": 3, "rows": 3}}},
    ),
    "infill positions need attention": model(
        node("attention", 1, 1, 1, **HEADS, prefix_before=1),
        node("infill_positions", axis=0, blanks=[2]),
        node("rope_angles", 3, frequencies=[1], magnitude=1),
    ),
    "fewer than 32 rows": model(
        node("prefix_positions", axis=0),
        node("embed", 2, weight="table"),
        node("attention", 3, 3, 3, **HEADS, prefix_of=1),
    ),
    "fewer than 2 rows": model(others={"variant": entry(node("source_reached"), node("embed", 2, weight="short"))}),
    "differ in width": model(node("embed", 0, weight="wide"), node("concat", 1, 2), shapes={"wide": (8, 17)}),
    "'factor' is not a valid float": model(node("scale", 1, factor=1e300)),
    r"'\\x1b\[2J' is not valid as a name": model(node("\x1b[2J")),
}


@pytest.mark.parametrize("message", HOSTILE)
def test_it_is_refused_at_load(tmp_path, message):
    with pytest.raises(nspeed.ModelFileError, match=message):
        nspeed.load(HOSTILE[message].write(tmp_path / "m.gguf"), threads=1)


def test_a_variant_with_a_smaller_table_shortens_the_context(tmp_path):
    variant = entry(node("positions"), node("embed", 2, weight="table"))
    with nspeed.load(model(others={"variant": variant}).write(tmp_path / "m.gguf"), threads=1) as loaded:
        assert loaded.engine.context_length == 8


def test_nodes_that_each_cross_attention_gets_a_copy_of_count_each_time(tmp_path):
    chain = [node("source", width=16, start_token=0), *(node("slice", at, start=0, stop=16) for at in range(2, 502))]
    crossings = [node("cross_attention", 1, 502, 502, **HEADS)] * 300
    draft = model(*chain, *crossings, others={"encoder": entry(output="states")})
    with pytest.raises(nspeed.ModelFileError, match="limit of 131,072 nodes"):
        nspeed.load(draft.write(tmp_path / "m.gguf"), threads=1)


def test_planning_time_follows_the_number_of_a_norms_readers(tmp_path):
    def seconds(readers):
        nodes = [node("norm", 1, weight="gain", eps=1, center=False)]
        for at in range(3, 3 + 2 * readers, 2):
            nodes += [node("linear", 2, weight="square"), node("add", at, at - 1 if at > 3 else 1)]
        path, start = model(*nodes).write(tmp_path / f"{readers}.gguf"), time.process_time()
        nspeed.load(path, threads=1).close()
        return time.process_time() - start

    gc.disable()  # One full collection, with torch's objects in the process, takes longer than either load.
    try:
        assert seconds(4000) < 20 * seconds(500)
    finally:
        gc.enable()


def test_deep_json_is_refused_where_python_would_not_stop_the_recursion():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(10**7)
    try:
        for text in ("[" * 10**6, '["]",' * 10**5, r'["\"]\\",' * 10**5):
            with pytest.raises(nspeed.ModelFileError, match="levels, and the limit is 16"):
                ir.from_json(text)
    finally:
        sys.setrecursionlimit(before)
