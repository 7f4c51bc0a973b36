"""One runner runs any entry of a graph on a ragged batch."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from nspeed import OutOfMemoryError, ir
from nspeed.runtime.memory import MemoryBudget
from support.graphs import engine_for

WIDTH = 16


def _self_attention(x, causal):
    scores = x @ x.T / 4
    if causal:
        scores[np.triu_indices(len(x), 1)] = -np.inf
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True) @ x


@pytest.mark.parametrize("causal", [True, False])
def test_the_sequences_of_a_ragged_batch_attend_only_to_themselves(tmp_path, causal):
    rng, g = np.random.default_rng(0), ir.Builder()
    x = g.features(WIDTH)
    g.tower("tower", g.attention(x, x, x, heads=1, kv_heads=1, scale=0.25, causal=causal))
    graph = g.decoder(g.linear(g.features(WIDTH), "w"), 16)
    runner = engine_for(tmp_path / "m.gguf", graph, {"w": np.ones((7, WIDTH), np.float32)}).towers["tower"]
    features = [rng.normal(size=(length, WIDTH)).astype(np.float32) for length in (40, 1, 7)]
    batch = [([0] * len(rows), rows) for rows in features]

    found = runner.run_whole(batch)
    np.testing.assert_allclose(found, np.concatenate([_self_attention(rows, causal) for rows in features]), atol=1e-5)
    np.testing.assert_array_equal(found, np.concatenate([runner.run_whole([one]) for one in batch]))
    assert runner.pages.pages_in_use == 0


@pytest.fixture
def wide_tower(tmp_path):
    """A patch takes 64 kB between its two matrices."""
    g, ones = ir.Builder(), np.ones((1 << 14, 1), np.float32)
    g.tower("tower", g.linear(g.linear(g.features(1), "up"), "down"))
    graph = g.decoder(g.linear(g.features(1), "up"), 16)
    return engine_for(tmp_path / "m.gguf", graph, {"up": ones, "down": ones.T}, threads=1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory in use from /proc")
def test_a_tower_gives_its_large_buffers_back(wide_tower):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    before = resident()
    for value in (1, 2):
        np.testing.assert_array_equal(wide_tower.run_tower("tower", np.full((1024, 1), value)), value << 14)
    assert resident() - before < 16 << 20


def test_an_image_that_cannot_fit_is_refused_and_a_smaller_one_runs(wide_tower, monkeypatch):
    monkeypatch.setattr("nspeed.runtime.runner.free_memory", lambda: MemoryBudget(40 << 20, "this machine"))
    with pytest.raises(OutOfMemoryError, match=r"1,024 patches is too large for memory.*smaller image_size"):
        wide_tower.run_tower("tower", np.ones((1024, 1)))
    assert wide_tower.run_tower("tower", np.ones((512, 1))).shape == (512, 1)
