import numpy as np
import pytest

import nspeed
from support.conversion import edit_config
from support.models.family_cases import TOKENS, all_cases


@pytest.mark.parametrize("end_at", [300, 520, 780])
def test_a_document_that_starts_several_spans_into_the_context(tmp_path, end_at):
    (case,) = (case for case in all_cases() if case.name == "yuan-documents")
    oracle = case.prepare(tmp_path)
    edit_config(tmp_path, max_position_embeddings=1024)
    ids = [token for token in np.random.default_rng(1).integers(8, 256, 820).tolist() if token != TOKENS[9]]
    ids[end_at] = TOKENS[9]
    with nspeed.load(nspeed.convert_model(tmp_path, tmp_path / "long.gguf")) as model:
        np.testing.assert_allclose(model.logits(ids), oracle.logits(ids), atol=1e-3, equal_nan=False)
