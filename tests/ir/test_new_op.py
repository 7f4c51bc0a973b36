"""Each part of the toolchain follows the definition of a made-up op, or refuses the op by name."""

from dataclasses import replace

import numpy as np
import pytest

import nspeed
from nspeed import ir
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import save_model
from nspeed.formats.source import ModelSource, Tensor
from nspeed.ir.ops import Memory, Op, require
from nspeed.runtime.graph import compile_plan
from nspeed.runtime.parallel.sharding import ShardedGraph
from support.models.checkpoints import tiny_checkpoint
from support.weights.quantizing import formats_of

WIDTH = 72
SHAPES = {"mixer.mix": (WIDTH, WIDTH), "mixer.gain": (WIDTH,)}


def _width(_attrs, widths, shapes):
    require(shapes["mix"][1] == widths[0], "its mix does not fit")
    return shapes["mix"][0]


MIXER = Op(_width, weights={"mix": ir.WeightUse.MATRIX, "gain": ir.WeightUse.VECTOR})


@pytest.fixture
def define(monkeypatch):
    def define(**fields):
        monkeypatch.setitem(ir.OPS, "mixer", replace(MIXER, **fields))

    define()
    return define


@pytest.fixture
def model(define):
    """A graph with the new op between a token table and a head, and its tensors' shapes."""
    g = ir.Builder()
    mixed = g.emit("mixer", [g.embed(g.tokens, "table")], mix="mixer.mix", gain="mixer.gain")
    return g.decoder(g.linear(mixed, "table"), 32), {**SHAPES, "table": (64, WIDTH)}


@pytest.fixture(scope="module")
def f32_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny_checkpoint(folder, hidden_size=WIDTH)
    return nspeed.convert_model(folder, folder / "model.gguf")


@pytest.fixture
def path(define, f32_file, tmp_path):
    """A whole model file, with the new op before its head."""
    with ModelFile(f32_file) as file:
        source, (*nodes, head) = file.source(), file.graph.decoder.nodes
        mixer = ir.Node("mixer", head.inputs, {"mix": "mixer.mix", "gain": "mixer.gain"})
        entry = ir.Entry((*nodes, mixer, replace(head, inputs=(len(nodes),))), {ir.LOGITS: len(nodes) + 1})
        metadata = {**source.metadata, ir.GRAPH_KEY: ir.to_json(ir.Graph({ir.DECODER: entry}, 64))}
        arrays = {name: np.random.default_rng(0).standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
        new = {name: Tensor(x.shape, lambda start, stop, x=x: x[start:stop].copy()) for name, x in arrays.items()}
        save_model(tmp_path / "mixer.gguf", ModelSource(metadata, {**source.tensors, **new}), {})
    return tmp_path / "mixer.gguf"


def test_validation_applies_its_checks_and_counts_its_memory(model, define):
    graph, shapes = model
    assert ir.check_graph(graph, shapes)[ir.DECODER][-2] == WIDTH
    with pytest.raises(nspeed.ModelFileError, match=r"\(mixer, .*its mix does not fit"):
        ir.check_graph(graph, {**shapes, "mixer.mix": (WIDTH, 5)})
    define(memory=lambda *_: Memory(per_token=2**30))
    with pytest.raises(nspeed.ModelFileError, match="numbers for each token"):
        ir.check_graph(graph, shapes)


def test_the_builder_refuses_an_attribute_that_it_lacks(define):
    with pytest.raises(TypeError, match="mixer has no weight or attribute taps"):
        ir.Builder().emit("mixer", [], taps=2)


@pytest.mark.parametrize("state", ir.State)
def test_the_compiler_gives_it_every_token_if_it_has_state(model, define, state):
    graph, shapes = model
    define(state=state)
    plan = compile_plan(graph.decoder, ir.LOGITS, shapes, lambda name: None)
    assert (plan.fused_ops[plan.labels.index("mixer")].out in plan.selected) == (state is ir.State.NONE)


@pytest.mark.parametrize(
    ("sharding", "rows"), [(ir.Sharding.REPLICATED, [WIDTH, WIDTH]), (ir.Sharding.MATRIX_ROWS, [32, 40])]
)
def test_tensor_parallelism_shards_it_as_defined(model, define, sharding, rows):
    graph, shapes = model
    define(sharding=sharding)
    nodes, widths = graph.decoder.nodes, ir.infer_widths(graph.decoder, shapes)
    for rank, count in enumerate(rows):
        sharded = ShardedGraph(nodes, widths, len(nodes) - 1, shapes, rank, 2)
        mixer = ir.find(sharded.nodes, "mixer")
        assert sharded.widths[sharded.nodes.index(mixer)] == count
        if sharding is ir.Sharding.REPLICATED:
            assert mixer.weights == nodes[-2].weights
        else:
            assert sharded.shards[mixer.weights["mix"]].shape == (count, WIDTH)
            assert len(sharded.shards[mixer.weights["gain"]].run) == count


def test_the_quantizer_rounds_its_matrix_and_not_its_vector(path, tmp_path):
    formats = formats_of(nspeed.quantize_model(path, tmp_path / "int8.gguf", weight_dtype="int8", threads=1))
    assert formats["mixer.mix"].bits == 8
    assert formats["mixer.gain"].number == "f32"


@pytest.mark.parametrize("state", [ir.State.NONE, ir.State.RECURRENT])
def test_the_runtime_refuses_it_without_a_kernel(path, define, state):
    define(state=state)
    with pytest.raises(nspeed.ModelFileError, match=r"op 'mixer'.*no kernel"):
        nspeed.load(path, threads=1)


@pytest.mark.parametrize(
    ("use", "words"), [(ir.WeightUse.MATRIX, "op 'mixer'.*no kernel"), (ir.WeightUse.EXPERT_OUT, "inputs .* op mixer")]
)
def test_calibration_refuses_it_without_a_kernel_or_known_inputs(path, define, tmp_path, use, words):
    define(weights={**MIXER.weights, "mix": use})
    (tmp_path / "text.txt").write_text("The cat sat on the mat, and the dog ran off. " * 50)
    options = {"weight_dtype": "int4", "method": "gptq", "calib_iters": 2, "calib_len": 16, "threads": 1}
    with pytest.raises(nspeed.Error, match=words):
        nspeed.quantize_model(path, tmp_path / "gptq.gguf", calib=tmp_path / "text.txt", **options)


def test_the_default_method_rounds_to_nearest_without_known_inputs(path, define, tmp_path):
    define(weights={**MIXER.weights, "mix": ir.WeightUse.EXPERT_OUT})
    default, plain = (nspeed.quantize_model(path, tmp_path / f"{one}.gguf", method=one) for one in (None, "rtn"))
    assert default.read_bytes() == plain.read_bytes()
    with pytest.raises(nspeed.OptionError, match=r"damp needs calibration.*mixer"):
        nspeed.quantize_model(path, tmp_path / "damped.gguf", damp=0.1)


def test_the_exporter_refuses_it_without_a_lowering(path, tmp_path):
    with pytest.raises(nspeed.ModelFileError, match="cannot be lowered to ONNX: mixer"):
        nspeed.export_onnx(path, tmp_path / "onnx")
