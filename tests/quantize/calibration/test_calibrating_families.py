"""Calibration reads only the graph. Here it meets each kind of op, with the whole model as the oracle."""

import numpy as np
import pytest

import nspeed
from nspeed import ir
from nspeed.api.load import open_model_file
from nspeed.formats.source import ModelSource, Tensor
from nspeed.ir.ops import Op
from nspeed.quantize.calibration.graph import LayerwiseRunner
from nspeed.quantize.calibration.input_groups import group_inputs
from nspeed.quantize.calibration.session import FloatModel
from nspeed.quantize.calibration.store import Store
from nspeed.quantize.options import USUAL_WINDOWS
from support.models.family_cases import TOKENS, all_cases
from support.weights.quantizing import relative_error

# Parallel and post-norm layers, windows, experts, latent attention, recurrence, a prefix, restarts and an encoder.
FAMILIES = ("gpt_neox", "opt", "gemma2", "qwen2_moe", "granitemoe", "deepseek_v3", "jamba", "chatglm1", "yuan", "t5")
FAMILIES += ("qwen3_next", "qwen3_5")
FAMILIES += ("olmo3", "ministral3", "lfm3-biases")  # Norms after the layers, a scale by position, and gates.
FAMILIES += ("gemma4_text-e2b",)  # A second token table, and keys and values that later layers read.
FAMILIES += ("gemma4_text-a4b", "gpt_oss")  # A router with its own input; sinks, and experts with biases.
FAMILIES += ("nemotron_h-latent", "granitemoehybrid")  # Mamba-2, and experts without a gate in a latent space.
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


def test_running_from_one_input_group_to_the_next_gives_the_models_logits(f32, tmp_path):
    expected = logits(f32)
    with open_model_file(f32) as file, Store(file.source().tensors, tmp_path) as store:
        model = FloatModel(file.source())
        runner = LayerwiseRunner(model.calibration_graph, [TOKENS[:30], TOKENS], store.weights, 1)
        for group in model.input_groups(model.roles):
            for rows in group_inputs(group, runner, model.tensors):
                assert rows.shape[1] == model.tensors[group.names[0]].shape[-1]
        np.testing.assert_allclose(runner.logits()[-len(TOKENS) :], expected, atol=1e-4 * np.abs(expected).max())


# The tokenizer of the test checkpoint of ChatGLM 1 lacks the mask tokens that a text needs.
@pytest.mark.parametrize("f32", [name for name in FAMILIES if name != "chatglm1"], indirect=True)
def test_best_is_closer_than_plain_rounding(f32, tmp_path):
    plain = nspeed.quantize_model(f32, tmp_path / "plain.gguf", weight_dtype="int5", method="rtn", threads=1)
    options = {"method": "best", "calib_iters": 8, "calib_len": 32, "threads": 1}
    best = nspeed.quantize_model(f32, tmp_path / "best.gguf", weight_dtype="int6", **options)
    expected = logits(f32)
    assert relative_error(logits(best), expected) < relative_error(logits(plain), expected)


def test_the_default_fits_the_size_of_plain_rounding_and_is_closer(f32, tmp_path, monkeypatch):
    monkeypatch.setitem(USUAL_WINDOWS, "auto", 2)  # A flag would forbid the way out that ChatGLM 1 takes.
    plain, default = (nspeed.quantize_model(f32, tmp_path / one, method=one, threads=1) for one in ("rtn", "auto"))
    assert default.stat().st_size <= plain.stat().st_size
    expected = logits(f32)
    assert relative_error(logits(default), expected) <= relative_error(logits(plain), expected)


@pytest.mark.parametrize("use", [ir.WeightUse.MATRIX, ir.WeightUse.EXPERT_OUT])
def test_a_new_ops_inputs_follow_its_definition_or_it_is_refused_by_name(monkeypatch, tmp_path, use):
    monkeypatch.setitem(ir.OPS, "mixer", Op(lambda _attrs, widths, _shapes: widths[0], weights={"mix": use}))
    g = ir.Builder()
    graph = g.decoder(g.linear(g.emit("mixer", [g.embed(g.tokens, "table")], mix="mix"), "table"), 8)
    table = np.random.default_rng(0).standard_normal((16, 16), np.float32)
    tensors = dict.fromkeys(["table", "mix"], Tensor(table.shape, lambda start, stop: table[start:stop]))
    model = FloatModel(ModelSource({ir.GRAPH_KEY: ir.to_json(graph)}, tensors))
    (group,) = model.input_groups(["mix"])
    with Store(tensors, tmp_path) as store:
        runner = LayerwiseRunner(model.calibration_graph, [[3, 5]], store.weights, 1)
        if use is ir.WeightUse.MATRIX:
            np.testing.assert_array_equal(group_inputs(group, runner, tensors), [table[[3, 5]]])
        else:
            with pytest.raises(nspeed.OptionError, match=r"op mixer\. Use method rtn"):
                group_inputs(group, runner, tensors)
