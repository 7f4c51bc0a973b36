"""The entry of an embedder, on hand-made graphs."""

import numpy as np
import pytest

from nspeed import InputError, ModelFileError, ir
from nspeed.runtime.runner import SequenceInput
from support.graphs import engine_for, interpret

WIDTH = 144  # More than the columns of one task of a pool.
# On both sides of a chunk, a page and a span.
LENGTHS = [1, 2, 31, 33, 300, 5, 530]


def pooled_model(kinds, *, causal=False, window=7, shares=False):
    rng, g, tensors = np.random.default_rng(0), ir.Builder(), {}

    def tensor(*shape, spread=0.1):
        tensors[f"t{len(tensors)}"] = rng.normal(0, spread, shape).astype(np.float32)
        return f"t{len(tensors) - 1}"

    x = g.embed(g.tokens, tensor(50, WIDTH, spread=1)) + g.embed(g.token_types(), tensor(2, WIDTH, spread=1))
    for layer, reach in enumerate([window, None, window, window]):
        q, *own = (g.linear(x, tensor(16 * heads, WIDTH)) for heads in (4, 2, 2))
        if not (shares and layer == 3):
            k, v = own
        mixed = g.attention(q, k, v, heads=4, kv_heads=2, scale=0.4, causal=causal, window=reach)
        x = g.layer_norm(x + g.linear(mixed, tensor(WIDTH, 64)), tensor(WIDTH, spread=1), eps=1e-5)
    pooled = g.concat([g.pool(x, kind) for kind in kinds])
    y = g.rms_norm(g.linear(pooled, tensor(24, WIDTH * len(kinds))), None, eps=1e-9)
    return g.pooled(ir.EMBEDDING, y, 600), tensors


def texts():
    rng = np.random.default_rng(1)
    return [
        {"ids": rng.integers(50, size=n).tolist(), "types": rng.integers(2, size=n).tolist(), "start": n // 3}
        for n in LENGTHS
    ]


def run(engine, given):
    inputs = [
        SequenceInput(engine.decoder.new_sequence(), one["ids"], token_types=one["types"], pool_start=one["start"])
        for one in given
    ]
    try:
        return engine.step(inputs)
    finally:
        for one in inputs:
            one.sequence.release()


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        *(([kind], {}) for kind in ir.POOLINGS),
        (["cls", "max", "last"], {"window": 1}),
        (["mean"], {"window": 260}),
        (["last"], {"causal": True}),
        (["cls"], {"causal": True, "shares": True}),
        (["mean"], {"causal": True, "shares": True}),
    ],
)
def test_each_text_gives_the_graphs_row_alone_and_in_a_batch(tmp_path, kinds, options):
    graph, tensors = pooled_model(kinds, **options)
    engine, given = engine_for(tmp_path / "m.gguf", graph, tensors, threads=1), texts()
    together = run(engine, given)
    for one, row in zip(given, together, strict=True):
        expected = interpret(graph, tensors, one["ids"], token_types=one["types"], pool_start=one["start"])
        np.testing.assert_allclose(row, expected[0], atol=1e-4)
        assert np.array_equal(run(engine, [one])[0], row)
    assert engine.pages.pages_in_use == 0


def test_threads_change_no_bit(tmp_path):
    graph, tensors = pooled_model(["mean", "cls"])
    one, three = (engine_for(tmp_path / "m.gguf", graph, tensors, threads=threads) for threads in (1, 3))
    assert np.array_equal(run(one, texts()), run(three, texts()))


def test_causal_layers_use_the_same_room_for_their_keys(tmp_path):
    sizes = {
        engine_for(tmp_path / "m.gguf", *pooled_model(["last"], causal=causal), threads=1).pages.page_bytes
        for causal in (True, False)
    }
    assert sizes == {32 * 2 * (16 + 16) * 4}


@pytest.mark.parametrize(("types", "start"), [([0, 2], 0), ([0, 1], 2), ([0], 0)])
def test_types_and_starts_out_of_range_are_refused(tmp_path, types, start):
    engine = engine_for(tmp_path / "m.gguf", *pooled_model(["mean"]), threads=1)
    with pytest.raises(InputError, match="cannot run this input"):
        run(engine, [{"ids": [1, 2], "types": types, "start": start}])


def test_a_matrix_of_one_row_may_be_a_vector(tmp_path):
    g, rng = ir.Builder(), np.random.default_rng(0)
    tensors = {name: rng.normal(size=shape).astype(np.float32) for name, shape in {"t": (9, 8), "y": 8, "w": 8}.items()}
    x = g.embed(g.tokens, "t") + g.embed(g.token_types(), "y")
    engine = engine_for(tmp_path / "m.gguf", g.pooled(ir.SCORE, g.linear(g.pool(x, "last"), "w"), 9), tensors)
    score = run(engine, [{"ids": [3, 4], "types": None, "start": 0}])
    np.testing.assert_allclose(score, [[(tensors["t"][4] + tensors["y"]) @ tensors["w"]]], rtol=1e-5)


def test_what_follows_a_pool_is_not_quantized():
    g = ir.Builder()
    y = g.linear(g.pool(g.linear(g.embed(g.tokens, "table"), "before"), "mean"), "after")
    assert ir.matrix_roles(g.pooled(ir.EMBEDDING, y, 9)) == {"table": ir.Role.EMBEDDING, "before": ir.Role.LINEAR}


@pytest.mark.parametrize(
    ("finish", "words"),
    [
        (lambda g, x: g.pooled(ir.EMBEDDING, x, 9), "not pooled"),
        (lambda g, x: g.pooled(ir.EMBEDDING, g.pool(x, "cls") + x, 9), "cannot follow a pool"),
        (lambda g, x: g.pooled(ir.EMBEDDING, g.unfold(g.pool(x, "cls"), 2), 9), "cannot follow a pool"),
        (lambda g, x: g.pooled(ir.EMBEDDING, g.pool(g.pool(x, "cls"), "max"), 9), "pools twice"),
        (lambda g, x: g.pooled(ir.EMBEDDING, g.pool(x, "median"), 9), "median"),
        (lambda g, x: g.pooled(ir.SCORE, g.pool(x, "cls"), 9), "not one number"),
        (lambda g, x: g.decoder(g.pool(x, "cls"), 9), "ops of a pooled entry"),
    ],
)
def test_a_graph_that_pools_wrongly_is_refused(finish, words):
    g = ir.Builder()
    with pytest.raises(ModelFileError, match=words):
        ir.check_graph(finish(g, g.embed(g.tokens, "table")), {"table": (9, 8)})
