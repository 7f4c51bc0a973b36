"""Every family and variant, from a tiny random checkpoint to logits, generated tokens and an int8 file."""

import numpy as np
import pytest

import nspeed
from nspeed import ir
from nspeed.convert import build_graph, model_types
from nspeed.formats.model_file import ModelFile
from support.models.encoders import ENCODERS
from support.models.family_cases import TOKENS, all_cases

CASES = all_cases()
PROMPT = TOKENS[:21]
GREEDY = {"max_new_tokens": 16, "min_new_tokens": 16}
BEAMS = {"max_new_tokens": 6, "num_beams": 3, "num_return_sequences": 3}
# Each 8-bit rounding costs about 0.5%, and a few dozen add up in two blocks. A wrong tensor costs over 30%.
INT8_ERROR = 0.08


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_family_agrees_with_its_oracle(tmp_path, case):
    (folder := tmp_path / "checkpoint").mkdir()
    oracle = case.prepare(folder)
    expected = oracle.logits(TOKENS)

    path = nspeed.convert_model(folder, tmp_path / "f32.gguf")
    with ModelFile(path) as file:
        assert ir.to_json(build_graph(file.source())) == file.metadata[ir.GRAPH_KEY]

    with nspeed.load(path, threads=1) as model:
        np.testing.assert_allclose(oracle.our_logits(model, TOKENS), expected, rtol=0, atol=1e-4)
        assert model.generate(PROMPT, **GREEDY).token_ids == oracle.greedy(PROMPT, **GREEDY)
        found, (tokens, scores) = model.generate(PROMPT, **BEAMS).sequences, oracle.beams(PROMPT, **BEAMS)
        assert [one.token_ids for one in found] == tokens
        np.testing.assert_allclose([one.score for one in found], scores, rtol=0, atol=1e-4)

    small = nspeed.quantize_model(path, tmp_path / "int8.gguf", weight_dtype="int8", group_size=32, threads=1)
    with nspeed.load(small, threads=1) as model:
        errors = np.linalg.norm(oracle.our_logits(model, TOKENS) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # The median, because rounding may send a few tokens to another expert.
    assert np.isfinite(errors).all()
    assert 1e-4 < np.median(errors) < INT8_ERROR


def test_every_model_type_has_a_case():
    # Whisper reads no prompt, so tests/runtime/whisper has its cases. Encoders give no logits: see test_encoders.py.
    assert sorted({case.model_type for case in CASES} | {"whisper", *ENCODERS}) == sorted(model_types())


def test_case_names_are_unique():
    assert len({case.name for case in CASES}) == len(CASES)
