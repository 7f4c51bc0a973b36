"""Calibration reads only the graph. Here it meets each kind of op, with the whole model as the oracle."""

import numpy as np
import pytest

import nspeed
from nspeed.api.load import open_model_file
from nspeed.quantize.calibration.input_groups import find_sites, site_inputs
from nspeed.quantize.calibration.runner import LayerwiseRunner
from nspeed.quantize.calibration.session import route_of
from nspeed.quantize.calibration.store import Store
from support.family_cases import TOKENS, all_cases
from support.quantizing import relative_error

# Parallel and post-norm layers, windows, experts, latent attention, recurrence, a prefix, restarts and an encoder.
FAMILIES = ("gpt_neox", "opt", "gemma2", "qwen2_moe", "granitemoe", "deepseek_v3", "jamba", "chatglm1", "yuan", "t5")
CASES = {name: next(case for case in all_cases() if case.name.startswith(name)) for name in FAMILIES}


@pytest.fixture(scope="module", params=FAMILIES)
def f32(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    CASES[request.param].prepare(folder)
    return nspeed.convert_model(folder, tmp_path_factory.mktemp("model") / "f32.gguf")


def logits(path):
    with nspeed.load(path, threads=1) as model:
        encoder = model.engine.encoder
        return model.logits(TOKENS, decoder_input_ids=[encoder.start_token, *TOKENS[:-1]] if encoder else None)


def test_a_walk_from_site_to_site_gives_the_models_logits(f32, tmp_path):
    expected = logits(f32)
    with open_model_file(f32) as file, Store(file.source().tensors, tmp_path) as store:
        source = file.source()
        walk = LayerwiseRunner(route_of(source), [TOKENS[:30], TOKENS], store, 1)
        for site in find_sites(walk.route, nspeed.ir.matrix_roles(file.graph)):
            for rows in site_inputs(site, walk, source.tensors):
                assert rows.shape[1] == source.tensors[site.names[0]].shape[-1]
        np.testing.assert_allclose(walk.logits()[-len(TOKENS) :], expected, atol=1e-4 * np.abs(expected).max())


# The tokenizer of the test checkpoint of ChatGLM 1 lacks the mask tokens that a text needs.
@pytest.mark.parametrize("f32", [name for name in FAMILIES if name != "chatglm1"], indirect=True)
def test_best_is_closer_than_plain_rounding(f32, tmp_path):
    plain = nspeed.quantize_model(f32, tmp_path / "plain.gguf", weight_dtype="int5", threads=1)
    options = {"method": "best", "calib_iters": 8, "calib_len": 32, "threads": 1}
    best = nspeed.quantize_model(f32, tmp_path / "best.gguf", weight_dtype="int6", **options)
    expected = logits(f32)
    assert relative_error(logits(best), expected) < relative_error(logits(plain), expected)
