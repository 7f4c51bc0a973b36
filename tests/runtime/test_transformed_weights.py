"""Whole graphs whose weights have input transforms, or other ways to round their inputs."""

from dataclasses import replace

import numpy as np
import pytest

from nspeed import ir
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import save_model
from nspeed.formats.source import ModelSource, Tensor
from nspeed.formats.weights.ggml_blocks import BLOCK_FORMATS
from nspeed.formats.weights.weight_format import Tiled
from nspeed.runtime.engine import Engine
from nspeed.runtime.runner import SequenceInput
from nspeed.tools.inspect import inspect_model
from support.graphs import interpret
from support.weights.transforms import quantized, random_transform

INT8 = Tiled("int8", 8, 32, bias=128)
SHAPES = {
    "table": (50, 64),
    **dict.fromkeys(["q", "k", "v", "o"], (64, 64)),
    "heads": (2, 32, 32),
    **dict.fromkeys(["gate", "up"], (3, 96, 64)),
    "down": (3, 64, 96),
}
TOKENS = list(range(3, 43))


def graph():
    g = ir.Builder()
    x = g.embed(g.tokens, "table")
    normed = g.rms_norm(x, "norm", eps=1e-5)
    attended = g.attention(*(g.linear(normed, name) for name in "qkv"), heads=2, kv_heads=2, scale=0.2)
    x = x + g.linear(g.head_linear(attended, "heads"), "o")
    roles = {role: role for role in ("router", "gate", "up", "down")}
    x = x + g.experts(g.rms_norm(x, "norm", eps=1e-5), roles, activation="silu", used=2, normalize=True)
    return g.decoder(g.linear(g.rms_norm(x, "norm", eps=1e-5), "table"), 64)


def write(path, form, sharing=("qkv", ("gate", "up")), **forms):
    """Returns the values that the tensors stand for."""
    rng = np.random.default_rng(0)
    transforms = {name: random_transform(shape[-1], rng, hadamard=32) for name, shape in SHAPES.items()}
    transforms |= {name: transforms[names[0]] for names in sharing for name in names}
    tensors = {
        name: quantized(rng.normal(0, 0.1, shape), forms.get(name, form), transforms[name], input_range=(-6, 7))
        for name, shape in SHAPES.items()
    }
    for name, x in {"norm": rng.uniform(0.5, 1.5, 64), "router": rng.normal(size=(3, 64))}.items():
        tensors[name] = Tensor(x.shape, lambda start, stop, x=x: x[start:stop].astype(np.float32))
    save_model(path, ModelSource({ir.GRAPH_KEY: ir.to_json(graph())}, tensors), {})
    return {name: tensor.read() for name, tensor in tensors.items()}


def opened(path, **options):
    with ModelFile(path) as file:
        return Engine(file, memory_dtype="f32", **options)


def logits(engine):
    return engine.extend(engine.new_sequence(), TOKENS, len(TOKENS))


@pytest.mark.parametrize("sharing", [(), ("qkv", ("gate", "up"))], ids=["apart", "shared"])
@pytest.mark.parametrize(
    ("form", "tolerance"),
    [
        (replace(INT8, compute="f32"), 1e-5),
        (BLOCK_FORMATS["Q8_0"], 0.03),
        (replace(INT8, activations="per_batch_ic_block"), 0.03),
    ],
    ids=["f32", "q8_0", "zero points"],
)
def test_every_op_applies_its_weights_transform(tmp_path, sharing, form, tolerance):
    expected = interpret(graph(), write(tmp_path / "m.gguf", form, sharing), TOKENS)
    engine = opened(tmp_path / "m.gguf", threads=1)
    with engine.profile() as steps:
        found = logits(engine)
    assert np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)) < tolerance
    assert ("matmul q+k+v" in steps) == bool(sharing)
    for chunk in (1, 7):
        assert np.array_equal(logits(opened(tmp_path / "m.gguf", threads=3, prompt_chunk=chunk)), found)


@pytest.mark.parametrize("mode", ["per_tensor", "per_ic_block_sym", "static"])
def test_no_sequence_changes_the_scales_of_another(tmp_path, mode):
    write(tmp_path / "m.gguf", INT8, **dict.fromkeys([*"qkvo", "table"], replace(INT8, activations=mode)))
    engine = opened(tmp_path / "m.gguf", threads=2)
    requests = [(TOKENS[:9], 3), (TOKENS[9:11], 0), (TOKENS[11:12], 1), (TOKENS[12:], 6)]
    together = engine.step([SequenceInput(engine.new_sequence(), *request) for request in requests])
    alone = [engine.step([SequenceInput(engine.new_sequence(), *request)]) for request in requests]
    assert np.array_equal(together, np.vstack(alone))


def test_inspection_names_the_transform_and_the_mode(tmp_path):
    write(tmp_path / "m.gguf", INT8, q=replace(INT8, activations="per_tensor"))
    tensors = {tensor.name: tensor for tensor in inspect_model(tmp_path / "m.gguf").tensors}
    assert tensors.keys() == {*SHAPES, "norm", "router"}
    assert (tensors["q"].format, tensors["q"].transform) == ("int8 g32 sym act=per_tensor", "order+scales+hadamard32")
