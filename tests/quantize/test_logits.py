"""Each format through quantize, load and logits, against transformers with the same rounding done in floats."""

import pytest

import nspeed
from nspeed.quantize.weight_types import PRECISIONS
from support.conversion import TOKENS
from support.models.checkpoints import tiny_checkpoint
from support.weights.quantizing import flags, label, relative_error
from support.weights.simulation import simulated_logits

NAMED = {
    "q4_j_i8_g128": flags("int4", 128, "int8", "fp32"),
    "q4_j_i8_g32": flags("int4", 32, "int8", "fp32"),
    "q4_j_f32_g128": flags("int4", 128, "fp32", "fp32"),
    "q4_j1_i8_g128": flags("int4", 128, "int8", "fp32", "asym"),
    "q4_j1_bf16_pc": flags("int4", -1, "bf16", "fp32", "asym"),
    "q3_j_i8_g128": flags("int3", 128, "int8", "fp32"),
    "q5_j_i8_g128": flags("int5", 128, "int8", "fp32"),
    "q3_j_i8_g128_asym": flags("int3", 128, "int8", "fp32", "asym"),
    "q5_j_i8_g128_asym": flags("int5", 128, "int8", "fp32", "asym"),
    "q3_j_i8_pc_asym": flags("int3", -1, "int8", "fp32", "asym"),
    "q5_j_i8_pc_asym": flags("int5", -1, "int8", "fp32", "asym"),
    "q8e4m3_j_f32_g128": flags("fp8", 128, "fp32", "fp32"),
    "q8e5m2_j_f32_g128": flags("fp8_e5m2", 128, "fp32", "fp32"),
    "q8e4m3_j_f32_g128_fp8": flags("fp8", 128, "fp32", "fp8"),
    "q8e5m2_j_f32_g128_fp8": flags("fp8_e5m2", 128, "fp32", "fp8"),
    "q4e2m1_j_f32_g128": flags("fp4", 128, "fp32", "fp32"),
    "nf4_j_f32_g128": flags("nf4", 128, "fp32", "fp32"),
}
OTHERS = [
    *(flags(f"int{bits}", 64, "int8", alg=alg) for bits in range(2, 9) for alg in ("sym", "asym")),
    *(flags("int4", group, "int8") for group in (16, 256, -1)),
    *(flags("int8", group, "int8", alg=alg) for group in (32, 128, -1) for alg in ("sym", "asym")),
    *(flags("int4", 32, compute, scale) for compute, scale in [("fp16", "bf16"), ("int8", "fp8"), ("fp32", "fp8")]),
    *(flags(dtype, 32, "int8") for dtype in ("nf4", "fp4")),
    *(flags(dtype, -1, compute) for dtype in ("fp8", "fp8_e5m2", "fp16", "bf16") for compute in ("fp32", "bf16")),
    flags("fp16", -1, "fp16"),
]
# What rounding the operands of every matmul does to the logits of two layers: from about one rounding step of the
# type to some ten. The lower ends show that no type is computed in a finer one.
ARITHMETIC_ERROR = {"fp32": (0, 1e-5), "fp16": (2e-4, 5e-3), "bf16": (2e-3, 4e-2), "int8": (4e-3, 8e-2)}


def assert_matches_simulation(path, checkpoint, options):
    with nspeed.load(path, threads=1, memory_dtype="f32") as model:
        error = relative_error(model.logits(TOKENS), simulated_logits(checkpoint, TOKENS, **options))
    least, most = ARITHMETIC_ERROR[options["compute_dtype"]]
    assert least <= error <= most


@pytest.mark.parametrize("options", OTHERS, ids=label)
def test_every_format(odd_checkpoint, odd_f32, out, options):
    assert_matches_simulation(nspeed.quantize_model(odd_f32, out, method="rtn", **options), odd_checkpoint, options)


@pytest.mark.parametrize("name", NAMED)
def test_every_named_precision_by_name_and_by_flags(odd_checkpoint, odd_f32, out, name):
    by_name = nspeed.quantize_model(odd_f32, out, precision=name, method="rtn").read_bytes()
    assert_matches_simulation(out, odd_checkpoint, NAMED[name])
    assert nspeed.quantize_model(odd_f32, out, method="rtn", **NAMED[name]).read_bytes() == by_name


def test_the_named_precisions_are_these_and_three_of_ggml():
    assert set(PRECISIONS) == {*NAMED, "q4_0", "q4_1", "q8_0"}


@pytest.mark.parametrize("compute", ["int8", "fp32"])
@pytest.mark.parametrize("width", [72, 576, 960])
def test_widths_that_are_no_multiple_of_the_group(tmp_path, out, width, compute):
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "head_dim": 16}
    checkpoint, options = tiny_checkpoint(tmp_path / "model", **sizes), flags("int4", 128, compute)
    assert_matches_simulation(nspeed.quantize_model(checkpoint, out, method="rtn", **options), checkpoint, options)
