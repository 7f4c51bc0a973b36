"""What becomes of a matrix's values, ordinary or not, and how many bytes they take."""

import numpy as np
import pytest

import nspeed
from support.quantizing import GGML_TYPES, decoded, flags, label, quantize_matrix, relative_error, stored_tensors
from support.simulation import simulate

INTEGERS = [f"int{bits}" for bits in range(2, 9)]
SCALES = ["fp32", "fp16", "bf16", "fp8"]
OURS = [
    *(flags(dtype, 32, "int8", scale, alg) for dtype in INTEGERS for scale in SCALES for alg in ("sym", "asym")),
    *(flags(dtype, 32, "fp32", scale) for dtype in ("nf4", "fp4", "fp8", "fp8_e5m2") for scale in SCALES),
    flags("nf4", 32, "int8"),
]
GGML = [{"precision": name} for name in GGML_TYPES]
NOISE = np.random.default_rng(0).standard_t(5, (32, 256)).astype(np.float32) / 20


@pytest.mark.parametrize("options", OURS, ids=label)
def test_values_equal_the_simulation(out, options):
    matrix = NOISE[:19, :200]
    found = decoded(quantize_matrix(out, matrix, **options))
    np.testing.assert_allclose(found, simulate(matrix, **options), rtol=2e-7)


def test_the_extreme_of_a_group_takes_the_lowest_code_whatever_its_sign(out):
    ramp = np.arange(-8, 8, dtype=np.float32) / 4
    matrix = np.stack([ramp, -ramp])
    np.testing.assert_array_equal(decoded(quantize_matrix(out, matrix, group_size=16)), matrix)


@pytest.mark.parametrize(
    ("options", "bits"),
    [
        *(({"weight_dtype": f"int{bits}", "group_size": 128}, bits + 16 / 128) for bits in range(2, 9)),
        *(({"weight_dtype": dtype}, 4 + 16 / 128) for dtype in ("nf4", "fp4")),
        *(({"weight_dtype": dtype}, 8 + 16 / 256) for dtype in ("int8", "fp8", "fp8_e5m2")),
        *(({"weight_dtype": dtype}, 16) for dtype in ("fp16", "bf16")),
        ({"weight_dtype": "int3", "alg": "asym"}, 3 + 24 / 128),
        ({"group_size": 16, "scale_dtype": "fp32"}, 6),
        ({"group_size": 32, "scale_dtype": "fp8"}, 4.25),
        ({"group_size": 64, "scale_dtype": "bf16"}, 4.25),
        ({"precision": "q4_k"}, 4.5),
    ],
    ids=str,
)
def test_codes_and_scales_are_densely_packed(out, options, bits):
    assert 8 * stored_tensors(quantize_matrix(out, NOISE, **options))["inner.weight"].n_bytes == bits * NOISE.size


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", OURS + GGML, ids=label)
def test_zero_tiny_and_huge_groups_stay_finite_and_spoil_no_other_row(out, options):
    largest = np.finfo(np.float32).max
    sizes = [0, 1e-44, 1e-38, 1e-20, 1e-7, 1e7, 1e20, largest]
    shapes = [NOISE[0] / abs(NOISE[0]).max(), np.ones(256), -np.ones(256), np.tile([1, -1], 128), np.eye(256)[3]]
    awkward = np.array([size * shape.astype(np.float64) for size in sizes for shape in shapes], np.float32)
    found = decoded(quantize_matrix(out, np.vstack([awkward, NOISE]), **options))
    assert np.isfinite(found).all()
    assert not found[: len(shapes)].any()
    assert abs(found[: 4 * len(shapes)]).max() < 1e-19
    np.testing.assert_array_equal(
        found[len(awkward) :], decoded(quantize_matrix(out.with_name("alone.gguf"), NOISE, **options))
    )


@pytest.mark.parametrize("options", [{}, {"alg": "asym"}, *GGML], ids=label)
def test_values_beyond_fp16_scales_are_reported(out, caplog, options):
    quantize_matrix(out, NOISE, **options)
    assert "too large" not in caplog.text
    quantize_matrix(out, NOISE * 1e11, **options)
    assert "inner.weight were too large" in caplog.text


@pytest.mark.parametrize("size", [1e-20, 1e20])
@pytest.mark.parametrize("scale", ["fp32", "bf16", "fp8"])
def test_the_other_scales_hold_any_size(out, caplog, scale, size):
    matrix = NOISE * np.float32(size)
    found = decoded(quantize_matrix(out, matrix, weight_dtype="int8", group_size=32, scale_dtype=scale))
    assert relative_error(found, matrix) < 0.02
    assert not caplog.text


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("options", [{}, {"precision": "q4_k"}, {"weight_dtype": "bf16"}], ids=label)
def test_a_value_that_is_not_finite_names_its_tensor_and_keeps_the_old_file(out, options, bad):
    matrix = NOISE.copy()
    matrix[-1, -1] = bad
    out.write_text("precious")
    with pytest.raises(nspeed.ModelFileError, match=r"inner\.weight holds NaN or infinity"):
        quantize_matrix(out, matrix, **options)
    assert [path.read_text() for path in out.parent.iterdir()] == ["precious"]


def test_a_value_beyond_fp16_weights_is_refused(out):
    with pytest.raises(nspeed.ModelFileError, match=r"inner\.weight .* too large for f16"):
        quantize_matrix(out, NOISE * 1e7, weight_dtype="fp16")
