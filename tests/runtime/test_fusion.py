"""The ops of each family's block, and the buffers of a step. test_graph.py checks that plans compute their graphs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nspeed import _native, ir
from nspeed.convert import build_graph
from nspeed.convert.binding import bind
from nspeed.convert.config import Config
from nspeed.convert.families import tensor_map_for
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import ModelSource
from nspeed.formats.weights.ggml_blocks import BLOCK_FORMATS
from nspeed.formats.weights.weight_format import Plain, Tiled
from nspeed.quantize.weight_types import describe
from nspeed.runtime.engine import Engine
from nspeed.runtime.graph import plan_nodes
from nspeed.runtime.parallel.sharding import ShardedGraph
from support.kernels import ISAS, matmul, random_weight
from support.models.empty_checkpoints import empty_checkpoint

FIVE = ["attention", "matmul", "matmul", "matmul", "matmul"]
GEMMA4_DENSE = {"hidden_size_per_layer_input": 0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}


def plan_of(model_type, ranks=1, **config):
    """At the sizes that a config has by default."""
    tensor_map = tensor_map_for(Config({"model_type": model_type, **config}, "config.json"))
    tensors = bind(tensor_map, empty_checkpoint(tensor_map))
    entry = build_graph(ModelSource(tensor_map.metadata, tensors)).decoder
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    graph = entry.nodes, ir.infer_widths(entry, shapes), entry.outputs[ir.LOGITS]
    if ranks > 1:
        sharded = ShardedGraph(*graph, shapes, 0, ranks)
        graph = sharded.nodes, sharded.widths, sharded.output
    return plan_nodes(*graph, lambda name: None)


def second_block(plan):
    """From the second attention or recurrence to the third."""
    kinds = [label.split()[0] for label in plan.labels]
    starts = [at for at, kind in enumerate(kinds) if kind in ("attention", "conv")]
    return kinds[starts[1] : starts[2]]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        *((name, {}) for name in ("llama", "granite", "gemma", "gemma2", "gemma3_text", "phi3", "glm", "glm4")),
        ("phi3", {"intermediate_size": 1000}),
        ("gemma4_text", GEMMA4_DENSE),
    ],
)
def test_a_block_takes_five_ops(model_type, config, ranks):
    assert [kind for kind in second_block(plan_of(model_type, ranks, **config)) if kind != "gather"] == FIVE


@pytest.mark.parametrize(
    ("model_type", "config", "expected"),
    [
        ("olmo2", {}, [*FIVE, "norm"]),  # Its QK norms span all heads.
        ("gemma4_text", {}, [*FIVE, "matmul", "matmul"]),  # Two more matrices bring in its per-layer embeddings.
        ("gemma4_text", GEMMA4_DENSE | GEMMA4_EXPERTS, [*FIVE, "norm+scale", "experts"]),
        ("qwen3_5_text", {}, ["conv", "delta_rule", *FIVE[1:]]),
        ("granitemoehybrid", {}, ["conv", "ssd", "matmul", "matmul", "matmul", "experts", "matmul"]),
    ],
)
def test_other_blocks_take_no_op_for_what_precedes_a_matmul(model_type, config, expected):
    assert sorted(second_block(plan_of(model_type, **config))) == sorted(expected)


def test_a_joint_gate_and_up_are_multiplied_as_they_are_computed():
    plan = plan_of("phi3", intermediate_size=8192)
    assert max(plan.buffer_widths[1:]) < 2 * 8192
    assert all(not op.prologue.steps for op in plan.fused_ops if op.label == "matmul ffn_down")


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    "form",
    [
        Plain("bf16"),
        Plain("f32"),
        BLOCK_FORMATS["Q4_K"],
        describe("tcq4", 0, False, "f16", "int8"),
        describe("fp8", 32, False, "f32", "f32"),
        *(replace(Tiled("int4", 4, 32, bias=8), activations=mode) for mode in ("per_batch_ic_block", "per_batch")),
    ],
    ids=str,
)
def test_some_rows_of_a_weight_give_those_columns_of_its_product(isa, form):
    rng = np.random.default_rng(0)
    (weight, _), x = random_weight(form, 100, 300, rng), rng.normal(size=(9, 300))
    whole = matmul(isa, weight, x, 100)
    for start, stop in ((0, 48), (48, 96), (16, 37), (80, 100)):
        found = matmul(isa, weight.rows(start, stop - start), x, stop - start, chunks=[1, 8])
        np.testing.assert_array_equal(found, whole[:, start:stop])
    for start, count in ((8, 16), (96, 5), (-16, 16), (16, 0)):
        with pytest.raises(ValueError, match="no such rows"):
            weight.rows(start, count)


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_layer_of_mla_has_its_values_in_its_keys(ranks):
    plan = plan_of("deepseek_v3", ranks, num_hidden_layers=2)
    assert [op.values_in_keys for op in plan.fused_ops if op.label == "attention"] == [True, True]


def test_a_released_mla_file_caches_its_latent_once():
    with ModelFile(Path(__file__).parents[1] / "released" / "v1" / "deepseek_v3.gguf") as file:
        keys = file.metadata["deepseek2.block_count"] * file.metadata["deepseek2.attention.key_length"]
        engine = Engine(file, memory_dtype="f32", threads=1)
    assert engine.decoder.pages.page_bytes == 4 * _native.PAGE_TOKENS * keys


def test_narrow_values_use_wide_buffers():
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
    plan = plan_of("qwen3_5_text", **sizes, linear_num_value_heads=16)
    # A convolution's input and result, the gate and the residual stream all live at once.
    least = 2 * 6144 + 2048 + 1024
    assert least <= sum(plan.buffer_widths[1:]) <= 1.15 * least


def test_no_value_of_all_tokens_lies_in_a_buffer_as_wide_as_the_logits():
    plan = plan_of("gemma2", ranks=4)
    used = {view.buffer for value, view in plan.views.items() if value not in plan.selected and view.buffer >= 0}
    assert max(plan.buffer_widths[buffer] for buffer in used) <= 9216 < sorted(plan.buffer_widths)[-2]
