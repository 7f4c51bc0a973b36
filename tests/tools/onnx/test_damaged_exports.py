"""Whatever an export says about itself, it works or is refused."""

import copy
import json
import random

import onnx
import pytest

import nspeed
from nspeed.errors import ModelFileError
from nspeed.runtime.onnx import layout
from support.mutations import ROUNDS, TINY_FILE, assert_some_work_and_the_rest_are_refused, mutated_json


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = nspeed.export_onnx(TINY_FILE, tmp_path_factory.mktemp("damaged"))
    return path, onnx.load(path, load_external_data=False)


def use(exported, text=None, change=None):
    path, graph = exported[0], copy.deepcopy(exported[1])
    graph.metadata_props[0].value = text or graph.metadata_props[0].value
    if change:
        change(graph.graph)
    path.write_bytes(graph.SerializeToString())
    with nspeed.load(path, threads=1) as model:
        model.generate([{"role": "user", "content": "fox"}], max_new_tokens=2, do_sample=True, seed=0)


def test_mutated_metadata(exported):
    seeded = random.Random(0)
    cases = (mutated_json(exported[1].metadata_props[0].value, seeded) for _ in range(ROUNDS // 2))
    assert_some_work_and_the_rest_are_refused(lambda text: use(exported, text), cases)


@pytest.mark.parametrize("key", [layout.CONTEXT_KEY, layout.KNOWN_TOKENS_KEY, layout.EMBEDDING_KEY])
def test_a_size_must_be_positive(exported, key):
    with pytest.raises(ModelFileError, match=key):
        use(exported, json.dumps(json.loads(exported[1].metadata_props[0].value) | {key: -1}))


@pytest.mark.parametrize("shape", [[1, 2**20, 1, 2**20], [1, "heads", 1, 8], [1, 2]])
def test_a_cache_of_an_odd_shape_is_refused(exported, shape):
    extra = onnx.helper.make_tensor_value_info(f"{layout.PAST}extra", onnx.TensorProto.FLOAT, shape)
    with pytest.raises(ModelFileError, match="inputs and outputs"):
        use(exported, change=lambda graph: graph.input.append(extra))


def test_an_output_of_another_shape_than_declared_is_refused(exported):
    def double_the_batch(graph):
        (maker,) = (node for node in graph.node if layout.LOGITS in node.output)
        maker.output[0] = "once"
        graph.node.append(onnx.helper.make_node("Concat", ["once", "once"], [layout.LOGITS], axis=0))

    with pytest.raises(ModelFileError, match="inputs and outputs"):
        use(exported, change=double_the_batch)
