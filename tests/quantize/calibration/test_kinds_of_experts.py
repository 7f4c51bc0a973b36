"""Calibration runs experts one at a time, and computes their inner values itself, so it must know every kind."""

import numpy as np
import pytest

from nspeed import ir
from nspeed.formats.model_file import ModelFile
from nspeed.quantize.calibration.graph import LayerwiseRunner
from nspeed.quantize.calibration.input_groups import group_inputs
from nspeed.quantize.calibration.session import FloatModel
from nspeed.quantize.calibration.store import Store
from nspeed.quantize.smoothquant.folding import ScaleFuser
from support.graphs import experts, interpret, mixed_model, write_graph

TOKENS = list(range(50))


@pytest.fixture
def model(tmp_path):
    with ModelFile(write_graph(tmp_path / "mixed.gguf", *mixed_model())) as file:
        yield FloatModel(file.source())


def _inner_values(node, x, tensors, expert):
    """The oracle's mixture of that one expert, with nothing after its activation."""
    roles = node.weights.keys() & {"gate", "up", "gate_bias", "up_bias"}
    own = {role: tensors[node.weights[role]][expert : expert + 1] for role in roles}
    down = np.eye(tensors[node.weights["down"]].shape[-1])[None]
    return experts(x, router=np.zeros((1, x.shape[1])), down=down, **own, **{**node.attrs, "used": 1})


def test_the_inputs_of_each_down_matrix_and_the_logits_are_the_graphs(model, tmp_path):
    (graph, tensors), checked = mixed_model(), 0
    with Store(model.tensors, tmp_path) as store:
        runner = LayerwiseRunner(model.calibration_graph, [TOKENS], store.weights, 1)
        for group in model.input_groups(model.roles):
            found = group_inputs(group, runner, model.tensors)
            if group.use is ir.WeightUse.EXPERT_OUT:
                node = runner.graph.nodes[group.at]
                scores = runner.values[node.inputs[-1]] @ tensors[node.weights["router"]].T
                chosen = np.argsort(-scores - tensors.get(node.weights.get("router_bias"), 0))[:, :2]
                for expert, rows in enumerate(found):
                    x = runner.values[node.inputs[0]][(chosen == expert).any(axis=1)]
                    np.testing.assert_allclose(rows, _inner_values(node, x, tensors, expert), atol=1e-4)
                checked += 1
        np.testing.assert_allclose(runner.logits(), interpret(graph, tensors, TOKENS), atol=2e-4)
    assert checked == 3


def test_smoothing_leaves_a_router_with_an_input_of_its_own_alone(model):
    groups = [group for group in model.input_groups(model.roles) if group.use is ir.WeightUse.EXPERT_IN]
    assert [len(ScaleFuser(model).fold(group).routers) for group in groups] == [1, 0, 0]
