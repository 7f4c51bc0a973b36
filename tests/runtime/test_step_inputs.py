"""What a step may bring besides its tokens, and layers that share a cache, against a direct reading of the graph."""

import numpy as np
import pytest

from nspeed import InputError, ir
from nspeed.runtime.cache.kv_cache import PAGE_TOKENS
from nspeed.runtime.runner import SequenceInput
from support.graphs import MIXED_WIDTH, engine_for, interpret, mixed_model

LENGTH = 300
RNG = np.random.default_rng(1)
TOKENS = RNG.integers(0, 50, LENGTH).tolist()
# One span is longer than the window, and one lies across a border at which attention splits its work.
FED = {
    "embeddings": RNG.normal(size=(LENGTH, MIXED_WIDTH)).astype(np.float32),
    "extras": RNG.normal(size=(LENGTH, 2 * MIXED_WIDTH)).astype(np.float32),
    "coordinates": RNG.integers(0, 60, (3, LENGTH)),
    "spans": [(3, 9), (9, 75), (250, 262)],
}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    return [engine_for(folder / f"{threads}.gguf", *mixed_model(), threads=threads) for threads in (1, 3)]


def part(sequence, stop, logits):
    at = slice(sequence.length, stop)
    fed = {"embeddings": FED["embeddings"][at], "extras": FED["extras"][at], "coordinates": FED["coordinates"][:, at]}
    return SequenceInput(sequence, TOKENS[at], logits, spans=FED["spans"], **fed)


@pytest.mark.parametrize("names", [(), *((name,) for name in FED), tuple(FED)], ids="-".join)
def test_each_input_gives_what_the_graph_says(engines, names):
    engine, fed = engines[0], {name: FED[name] for name in names}
    found = engine.step([SequenceInput(engine.new_sequence(), TOKENS, LENGTH, **fed)])
    np.testing.assert_allclose(found, interpret(*mixed_model(), TOKENS, **fed), atol=2e-4)


def test_chunks_threads_and_neighbours_change_no_bit(engines):
    alone, engine = engines
    expected = alone.step([part(alone.new_sequence(), LENGTH, LENGTH)])
    text = alone.extend(alone.new_sequence(), TOKENS[:8], 8)
    sequence, neighbour = engine.new_sequence(), engine.new_sequence()
    steps = [(1, 1), (9, 0), (80, 40), (81, 1), (249, 2), (265, 9), (266, 1), (300, 33)]
    for number, (stop, logits) in enumerate(steps):
        found = engine.step([SequenceInput(neighbour, [TOKENS[number]]), part(sequence, stop, logits)])
        np.testing.assert_array_equal(
            found, np.concatenate([text[number : number + 1], expected[stop - logits : stop]])
        )


def test_a_step_may_begin_inside_a_span_but_not_end_there(engines):
    engine = engines[0]
    expected = engine.step([part(sequence := engine.new_sequence(), 80, 40)])
    sequence.truncate(40)
    with pytest.raises(InputError, match="ends inside a span"):
        engine.step([part(sequence, 74, 1)])
    np.testing.assert_array_equal(engine.step([part(sequence, 80, 40)]), expected)


@pytest.mark.parametrize(
    ("fed", "message"),
    [
        ({"extras": np.zeros((2, MIXED_WIDTH), np.float32)}, "too narrow"),
        ({"extras": FED["extras"]}, "do not fit the tokens"),
        ({"coordinates": FED["coordinates"]}, "do not fit the tokens"),
        ({"coordinates": np.zeros((4, 2), int)}, "too many coordinates"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(engines, fed, message):
    with pytest.raises(InputError, match=message):
        engines[0].step([SequenceInput(engines[0].new_sequence(), [1, 2], **fed)])


def test_layers_that_share_a_cache_store_nothing_and_run_only_for_wanted_logits(engines):
    plan = engines[0].decoder.plan
    assert [op.writes[0] in plan.selected for op in plan.fused_ops if "attention" in op.label] == [0, 0, 1, 1]
    assert "rope" not in plan.labels
    layers, kv_heads, key, padded_value = 2, 2, 8, 16
    assert engines[0].pages.page_bytes == layers * kv_heads * (key + padded_value) * PAGE_TOKENS * 4


def test_a_tower_looks_its_patches_coordinates_up(tmp_path):
    g, table = ir.Builder(), RNG.normal(size=(5, 8)).astype(np.float32)
    g.tower("tower", g.features(8) + g.embed(g.coordinates(1), "table"))
    tower = engine_for(tmp_path / "m.gguf", g.decoder(g.embed(g.tokens, "table"), 16), {"table": table}).towers["tower"]
    batch = [([0] * 3, np.ones((3, 8), np.float32))]
    found = tower.run_whole(batch, coordinates=[np.array([[0, 0, 0], [4, 0, 2]])])
    np.testing.assert_array_equal(found, 1 + table[[4, 0, 2]])
    with pytest.raises(ValueError, match="beyond its embedding"):
        tower.run_whole(batch, coordinates=[np.array([[0, 0, 0], [5, 0, 2]])])
