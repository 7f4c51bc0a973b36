"""What becomes of a matrix's values, ordinary or not, and how many bytes they take."""

import re

import numpy as np
import pytest

import nspeed
from nspeed.formats.source import ModelSource, Tensor
from nspeed.quantize.rtn import save_rounded
from support.weights.quantizing import (
    GGML_TYPES,
    decoded,
    flags,
    formats_of,
    label,
    quantize_matrix,
    relative_error,
    stored_tensors,
)
from support.weights.simulation import simulate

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
    sizes = [0, 1e-44, 1e-38, 1e-20, 1e-7, 5e4]
    if options.get("scale_dtype", "fp16") != "fp16":
        sizes += [1e7, 1e20, 1e37]
    shapes = [NOISE[0] / abs(NOISE[0]).max(), np.ones(256), -np.ones(256), np.tile([1, -1], 128), np.eye(256)[3]]
    awkward = np.array([size * shape.astype(np.float64) for size in sizes for shape in shapes], np.float32)
    found = decoded(quantize_matrix(out, np.vstack([awkward, NOISE]), **options))
    assert np.isfinite(found).all()
    assert not found[: len(shapes)].any()
    assert abs(found[: 4 * len(shapes)]).max() < 1e-19
    np.testing.assert_array_equal(
        found[len(awkward) :], decoded(quantize_matrix(out.with_name("alone.gguf"), NOISE, **options))
    )


@pytest.mark.parametrize("size", [1e-20, 1e-7, 1e11])
@pytest.mark.parametrize("alg", ["sym", "asym"])
@pytest.mark.parametrize("dtype", ["int2", "int4", "int8"])
def test_default_scales_hold_a_single_group_of_any_size_in_the_same_bytes(out, dtype, alg, size):
    options = {"weight_dtype": dtype, "group_size": 32, "alg": alg}
    ordinary = stored_tensors(quantize_matrix(out.with_name("ordinary.gguf"), NOISE, **options))["inner.weight"]
    matrix = NOISE.copy()
    matrix[20, 64:96] *= size
    expected = simulate(matrix, **flags(dtype, 32, "int8", "bf16", alg))
    np.testing.assert_allclose(decoded(quantize_matrix(out, matrix, **options)), expected, rtol=2e-7)
    assert stored_tensors(out)["inner.weight"].n_bytes == ordinary.n_bytes


@pytest.mark.parametrize("dtype", ["int2", "int4", "int8", "nf4", "fp8", "fp8_e5m2"])
def test_an_ordinary_matrix_with_an_empty_row_keeps_fp16_scales(out, dtype):
    matrix = np.vstack([NOISE / 10, np.zeros((1, 256))])
    assert formats_of(quantize_matrix(out, matrix, weight_dtype=dtype, group_size=16))["inner"].scale == "f16"


@pytest.mark.parametrize("options", [{"scale_dtype": "fp16"}, {"scale_dtype": "fp16", "alg": "asym"}, *GGML], ids=label)
def test_fp16_scales_that_were_named_either_hold_the_weights_or_are_refused(out, options):
    unit = NOISE / abs(NOISE).max()
    usual, refused = relative_error(decoded(quantize_matrix(out, unit, **options)), unit), []
    for size in (1e-9, 2e-4, 1e-2, *np.geomspace(5e4, 1e9, 15)):
        matrix = unit * np.float32(size)
        try:
            found = decoded(quantize_matrix(out, matrix, **options))
        except nspeed.ModelFileError as error:
            refused.append(size)
            assert re.search(r"inner\.weight .* too (large|small) for .*fp16 scales.*bf16", str(error))
        else:
            assert relative_error(found, matrix) < 1.3 * usual
    assert (refused[0], refused[-1]) == (1e-9, pytest.approx(1e9))
    assert not any(1e-3 < size < 65504 for size in refused)


@pytest.mark.parametrize(("size", "scale"), [(1, "f16"), (1e11, "bf16")])
def test_matrices_are_read_twice_only_if_one_needs_other_scales_and_progress_never_falls(out, size, scale):
    form, reads, seen = formats_of(quantize_matrix(out, NOISE))["inner"], [], []

    def tensor(matrix):
        return Tensor(matrix.shape, lambda start, stop: reads.append(stop - start) or matrix[start:stop])

    tensors = {"a": tensor(NOISE), "b": tensor(NOISE), "c": tensor(NOISE * np.float32(size))}
    written = save_rounded(
        out, ModelSource({}, tensors), dict.fromkeys(tensors, form), progress=lambda *step: seen.append(step)
    )
    assert [one.scale for one in written.values()] == ["f16", "f16", scale]
    assert (sum(reads) == 3 * len(NOISE)) == (scale == "f16")
    assert seen == sorted(seen)
    assert seen[-1][0] == seen[-1][1]
    assert list(out.parent.iterdir()) == [out]


def test_weights_beyond_every_scale_are_refused(out):
    with pytest.raises(nspeed.ModelFileError, match=r"too large for any scale.*inner=f32"):
        quantize_matrix(out, np.full((2, 32), 3e38))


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


@pytest.mark.parametrize(("size", "word"), [(1e7, "large"), (1e-7, "small")])
def test_a_matrix_beyond_fp16_weights_is_refused(out, size, word):
    with pytest.raises(nspeed.ModelFileError, match=rf"inner\.weight .* too {word} for f16. Use bf16"):
        quantize_matrix(out, NOISE * size, weight_dtype="fp16")


def test_tiny_weights_that_fp16_holds_exactly_are_kept(out):
    matrix = (NOISE * 1e-6).astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(decoded(quantize_matrix(out, matrix, weight_dtype="fp16")), matrix)
