"""One runner runs any entry of a graph on a ragged batch."""

import numpy as np
import pytest

from nspeed import ir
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
