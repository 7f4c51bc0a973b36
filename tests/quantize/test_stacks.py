"""Weights with a matrix for each expert, from the quantizer to the kernels."""

import numpy as np
import pytest

from nspeed import ir
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import ModelSource, Tensor
from nspeed.formats.weights.weight_format import Plain
from nspeed.quantize.config import Settings
from nspeed.quantize.options import RTN
from nspeed.quantize.pipeline import quantize
from nspeed.runtime.engine import Engine
from nspeed.tools.bench.run import traffic
from nspeed.tools.inspect import inspect_model
from support.graphs import interpret
from support.weights.quantizing import decoded, label, relative_error

TOKENS = list(range(10))
# 264 rows are not whole panels.
SHAPES = {"router": (4, 256), "gate": (4, 256, 256), "up": (4, 256, 256), "down": (4, 264, 256)}


def model():
    rng, g = np.random.default_rng(0), ir.Builder()
    arrays = {name: rng.normal(0, 1 / 16, shape).astype(np.float32) for name, shape in SHAPES.items()}
    arrays["embedding"] = rng.normal(size=(10, 256)).astype(np.float32)
    x = g.embed(g.tokens, "embedding")
    graph = g.decoder(g.experts(x, {name: name for name in SHAPES}, activation="silu", used=2, normalize=True), 16)
    tensors = {name: Tensor(x.shape, lambda start, stop, x=x: x[start:stop].copy()) for name, x in arrays.items()}
    return graph, arrays, ModelSource({ir.GRAPH_KEY: ir.to_json(graph)}, tensors)


@pytest.mark.parametrize(
    "options",
    [
        {"weight_dtype": "int4", "group_size": 128},
        {"weight_dtype": "int5", "group_size": -1, "alg": "asym"},
        {"weight_dtype": "nf4"},
        {"weight_dtype": "tcq4"},
        {"weight_dtype": "fp8"},
        {"weight_dtype": "bf16"},
        {"precision": "q4_0"},
        {"precision": "q6_k"},
    ],
    ids=label,
)
def test_experts_run_as_they_were_rounded(tmp_path, options):
    (graph, arrays, source), path = model(), tmp_path / "small.gguf"
    quantize(source, path, Settings(**options), options=RTN, threads=1)
    rounded = {name: decoded(path, name).reshape(x.shape) for name, x in arrays.items()}
    for name in ("gate", "up", "down"):
        assert 0 < relative_error(rounded[name], arrays[name]) < 0.13
    assert {one.name: one.shape for one in inspect_model(path).tensors} == {name: x.shape for name, x in arrays.items()}
    with ModelFile(path) as file:
        assert file.weights["router"].format == Plain("f32")
        np.testing.assert_allclose(file.source().tensors["down"].rows(1, 3), rounded["down"][1:3], rtol=1e-6, atol=1e-8)
        file.retile(threads=1)
        engine = Engine(file, threads=1)
    found = engine.extend(engine.new_sequence(), TOKENS, logits=len(TOKENS))
    assert relative_error(found, interpret(graph, rounded, TOKENS)) < 0.02


def test_a_token_is_charged_for_its_own_experts_only(tmp_path):
    _, arrays, source = model()
    quantize(source, tmp_path / "half.gguf", Settings(weight_dtype="bf16"), threads=1)
    with ModelFile(tmp_path / "half.gguf") as file:
        half_of_all = sum(arrays[name].size for name in ("gate", "up", "down")) // 2
        assert traffic(file, "f16").weight_bytes == arrays["router"].nbytes + 2 * half_of_all
