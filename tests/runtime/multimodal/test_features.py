"""The op `features` gives the rows that come with a request."""

import numpy as np
import pytest

from nspeed import ir
from nspeed.runtime.runner import SequenceInput
from support.graphs import engine_for


def test_rows_of_the_request_reach_the_graph(tmp_path):
    rng, g = np.random.default_rng(0), ir.Builder()
    weight, rows = rng.normal(size=(7, 20)).astype(np.float32), rng.normal(size=(5, 20)).astype(np.float32)
    engine = engine_for(tmp_path / "m.gguf", g.decoder(g.linear(g.features(20), "w"), 16), {"w": weight})
    logits = engine.step([SequenceInput(engine.new_sequence(), [0] * 5, logits=3, embeddings=rows)])
    np.testing.assert_allclose(logits, rows[2:] @ weight.T, atol=1e-5)
    for wrong in (None, rows[:, :16].copy()):
        with pytest.raises(ValueError, match="features are missing or have the wrong width"):
            engine.step([SequenceInput(engine.new_sequence(), [0] * 5, embeddings=wrong)])
