"""Every format on every instruction set, against its NumPy decode in float64."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from nspeed import _native
from nspeed.formats.weights import codes as tiles
from nspeed.formats.weights.codes import Codes, decode
from nspeed.formats.weights.trellis import value_bits, with_states
from nspeed.formats.weights.weight_format import Plain, Tiled
from nspeed.quantize.weight_types import TRELLISES, describe
from support.kernels import ISAS, matmul, native_weight, random_weight, run_op

INT4 = describe("int4", 128, False, "f16", "int8")
TCQ4 = describe("tcq4", 0, False, "f16", "int8")
WHOLE_NUMBERS = [
    *(describe(f"int{bits}", 32, asym, "f16", "int8") for bits in range(2, 9) for asym in (False, True)),
    *(describe(f"int{bits}", 128, False, "f32", "int8") for bits in range(2, 9)),
    *(describe("int4", group, True, "bf16", "int8") for group in (16, 64, 256, 0)),
    describe("int8", 0, False, "e8m0", "int8"),
    describe("int3", 16, False, "f16", "int8"),
    describe("nf4", 64, False, "f16", "int8"),
    describe("fp4", 32, False, "e8m0", "int8"),
    *(describe(dtype, group, False, "f16", "int8") for dtype in TRELLISES for group in (32, 128)),
    *(describe("tcq4", group, False, "f32", "int8") for group in (16, 256, 0)),
    Tiled("minimum", 5, 32, offset="float"),
    Tiled("two levels", 4, 32, offset="float", sub_bits=6),
    Tiled("two levels", 2, 16, offset="float", sub_bits=4),
    Tiled("two levels", 6, 16, bias=32, sub_bits=8, sub_bias=128),
    Tiled("two levels", 4, 32, "table", table=tuple(range(-127, 128, 16)), sub_bits=6, sub_bias=32),
]
FORMATS = [
    *WHOLE_NUMBERS,
    *(replace(form, compute="f32") for form in WHOLE_NUMBERS),
    *(describe("nf4", 128, False, "f32", compute) for compute in ("f32", "f16", "bf16")),
    *(replace(TCQ4, compute=compute) for compute in ("f16", "bf16")),
    *(describe(dtype, 32, False, scale, "f32") for dtype in ("fp8", "fp8_e5m2") for scale in ("f32", "e8m0")),
    *(Plain(number, compute) for number in ("f32", "f16", "bf16") for compute in ("f32", "f16", "bf16")),
]


def name(form):
    return f"{form.label} {getattr(form, 'scale', '')} {form.compute}"


def scales_with_headroom(form, groups):
    """The least with which no 16-bit sum overflows. One has 16 products at 6 bits, and 8 at 7."""
    bits = value_bits(form)
    terms = 16 if bits == 6 else 8
    padded = np.pad(groups, ((0, 0), (0, 0), (0, -groups.shape[2] % 32)))
    sums = np.maximum(np.stack([padded, -padded], axis=2), 0).reshape(*groups.shape[:2], -1, terms // 8, 2, 2, 2, 2)
    for axis in (3, 3, 3, 4):  # In the kernels' order, since the last bit of a scale can change a code.
        sums = sums.sum(axis)
    return sums.max(axis=(2, 3))[..., None] / np.float32(32767 // (2**bits - 1) - terms // 2)


def as_computed(form, x, weights):
    """The operands after the rounding that the compute type stands for."""
    if form.compute == "int8":
        group = min(form.group or 128, 128)
        groups = np.pad(x, ((0, 0), (0, -x.shape[1] % group))).reshape(len(x), -1, group)
        scales = np.abs(groups).max(axis=2, keepdims=True) / np.float32(127)
        if form.map == "trellis":
            scales = np.maximum(scales, scales_with_headroom(form, groups))
        codes = np.rint(groups * (1 / np.where(scales > 0, scales, np.inf)))
        return (codes.astype(np.float64) * scales).reshape(len(x), -1)[:, : x.shape[1]], weights.astype(np.float64)
    dtype = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}[form.compute]
    return x.astype(dtype).astype(np.float64), weights.astype(dtype).astype(np.float64)


def assert_product(found, x, weights):
    # Float rounding grows with the sizes of the terms, not with their sum.
    bound = 1e-6 * (np.abs(x) @ np.abs(weights).T + np.abs(x).sum(1, keepdims=True) * np.abs(weights).max(1))
    assert (np.abs(found - x @ weights.T) <= bound).all()


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("form", FORMATS, ids=name)
def test_product_equals_the_decoded_weights_for_any_batch(isa, form):
    rng = np.random.default_rng(0)
    chunks = [*range(1, 16), 31]  # Every tile height of the few-token and many-token kernels.
    weight, values = random_weight(form, 85, 580, rng)
    x = rng.normal(size=(sum(chunks), 580)).astype(np.float32)
    together = matmul(isa, weight, x, 85)
    assert_product(together, *as_computed(form, x, values))
    np.testing.assert_array_equal(matmul(isa, weight, x, 85, chunks=chunks, threads=3), together)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("form", FORMATS, ids=name)
def test_embedding_rows_equal_the_decoded_weights(isa, form):
    weight, values = random_weight(form, 37, 300, np.random.default_rng(1))
    found = run_op(isa, lambda program, _, out: program.embed(weight, 1, out), [np.zeros((37, 1))], 300)
    np.testing.assert_allclose(found, values, rtol=0, atol=3e-7 * np.abs(values).max())


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    "form", [INT4, TCQ4, describe("int5", 16, True, "f16", "f32"), Plain("f32"), Plain("bf16")], ids=name
)
def test_every_edge_of_a_tile(isa, form):
    rng = np.random.default_rng(2)
    for rows in (1, 15, 16, 17, 63, 64, 65, 129):
        for columns in (1, 3, 15, 16, 17, 33, 64, 72, 127, 129, 256, 257):
            weight, values = random_weight(form, rows, columns, rng)
            x = rng.normal(size=(14, columns)).astype(np.float32)
            assert_product(matmul(isa, weight, x, rows, chunks=[1, 13]), *as_computed(form, x, values))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [*TRELLISES, "int2", "int3", "int4", "int5", "int6", "int8"])
def test_long_rows_of_whole_groups(isa, dtype):
    """They have kernels of their own, and a few tokens take them in several pieces."""
    rng = np.random.default_rng(4)
    form = describe(dtype, 256, False, "f16", "int8")
    chunks = [1, 2, 3, 4, 9, 37]
    weight, values = random_weight(form, 112, 2304, rng)
    x = rng.normal(size=(sum(chunks), 2304)).astype(np.float32)
    together = matmul(isa, weight, x, 112)
    assert_product(together, *as_computed(form, x, values))
    np.testing.assert_array_equal(matmul(isa, weight, x, 112, chunks=chunks), together)


@pytest.mark.parametrize("isa", ISAS)
def test_more_tokens_than_one_task_takes(isa):
    rng = np.random.default_rng(3)
    weight, values = random_weight(INT4, 70, 140, rng)
    x = rng.normal(size=(601, 140)).astype(np.float32)
    assert_product(matmul(isa, weight, x, 70, threads=2), *as_computed(INT4, x, values))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("bits", range(2, 9))
def test_extreme_codes_and_activations_do_not_saturate(isa, bits):
    form = describe(f"int{bits}", 128, False, "f32", "int8")
    top = (1 << bits) - 1
    codes = np.array([[top] * 512, [0] * 512, [top, 0] * 256, [top, top, 0, 0] * 128], np.uint8)
    parts = Codes(codes, np.ones((4, 4), np.float32))
    x = np.array([[127] * 512, [-127] * 512, [127, -127] * 256, [0] * 512] * 4, np.float32)
    weight = native_weight(form, codes.shape, tiles.pack(form, parts))
    np.testing.assert_array_equal(matmul(isa, weight, x, 4, chunks=[4, 12]), x @ decode(form, parts).T)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", TRELLISES)
@pytest.mark.parametrize("mode", ["per_batch_ic_block_sym", "per_batch_sym"])
def test_the_extremes_of_a_trellis_do_not_overflow(isa, dtype, mode):
    form = describe(dtype, 128, False, "f32", "int8")
    form = replace(form, table=(2.0 ** (value_bits(form) - 1) - 1,) * len(form.table), activations=mode)
    # One panel has the greatest value everywhere, and the other its mirror image, the least.
    codes = with_states(form, np.repeat(np.array([0, len(form.table) - 1], np.uint8), 16 * 256).reshape(32, 256))
    parts = Codes(codes, np.ones((32, 2), np.float32))
    # In the last pattern, every input of a sum is rounded up by almost a half.
    upward = [39.35, 31.51] * 2 + [31.51] * 28 if value_bits(form) == 6 else [33.43, 31.51] * 2 + [31.51] * 12
    patterns = [[127], [127, -127], [127, 127, 0, 0], [127] * 16 + [0] * 16, upward]
    x = np.array([sign * np.resize(one, 256) for one in patterns for sign in (1, -1)] * 4, np.float32)
    if mode == "per_batch_sym":
        x = np.sign(x) * 127
    rounded, values = (x, decode(form, parts)) if mode == "per_batch_sym" else as_computed(form, x, decode(form, parts))
    weight = native_weight(form, codes.shape, tiles.pack(form, parts))
    for chunks in ([1] * 40, [2] * 20, [10] * 4, [40]):
        assert_product(matmul(isa, weight, x, 32, chunks=chunks), rounded, values)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("group", [16, 32, 128])
def test_the_extremes_of_7_bit_codes_with_headroom_do_not_overflow(isa, group):
    rng, form = np.random.default_rng(0), describe("int7", group, False, "f32", "int8")
    codes = np.concatenate([np.full((16, 1280), 127), np.zeros((16, 1280)), rng.integers(128, size=(16, 1280))])
    parts = Codes(codes.astype(np.uint8), np.ones((48, 1280 // group), np.float32))
    patterns = [[127], [127, -127], [127, 127, 0, 0], [33.43, 31.51] * 2 + [31.51] * 12]
    x = [sign * np.resize(one, 1280) for one in patterns for sign in (1, -1)]
    x = np.array([*x, *rng.normal(size=(32, 1280))], np.float32)
    weight = native_weight(form, codes.shape, tiles.pack(form, parts))
    weight.leave_headroom()
    rounded, values = as_computed(describe("tcq5", group, False, "f32", "int8"), x, decode(form, parts))
    assert_product(together := matmul(isa, weight, x, 48), rounded, values)
    np.testing.assert_array_equal(matmul(isa, weight, x, 48, chunks=[1, 2, 7, 10, 20]), together)


@pytest.mark.parametrize(("dtype", "most"), [("tcq4", 1.1), ("tcq5", 1.4)])
def test_headroom_adds_little_to_the_rounding_error_of_normal_activations(dtype, most):
    rng = np.random.default_rng(7)
    weight, values = random_weight(describe(dtype, 128, False, "f16", "int8"), 64, 1024, rng)
    x = rng.normal(size=(64, 1024)).astype(np.float32)
    plain, values = as_computed(INT4, x, values)
    assert np.std(matmul(ISAS[0], weight, x, 64) - x @ values.T) < most * np.std((plain - x) @ values.T)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("form", [INT4, TCQ4], ids=name)
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_tiny_and_huge_activations(isa, form, size):
    rng = np.random.default_rng(4)
    weight, values = random_weight(form, 16, 200, rng)
    x = (rng.normal(size=(3, 200)) * size).astype(np.float32)
    assert_product(matmul(isa, weight, x, 16), *as_computed(form, x, values))


@pytest.mark.parametrize("isa", ISAS)
def test_fp16_compute_keeps_the_size_of_activations_that_are_too_large_for_it(isa):
    rng, form = np.random.default_rng(4), Plain("f16", "f16")
    weight, values = random_weight(form, 16, 200, rng)
    x = rng.normal(size=(3, 200)).astype(np.float32)
    rounded, values = as_computed(form, x, values)
    assert_product(matmul(isa, weight, x * 2**17, 16), rounded * 2**17, values)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("form", [INT4, TCQ4], ids=name)
def test_a_value_that_is_not_finite_spoils_its_own_row_only(isa, bad, form):
    weight, _ = random_weight(form, 16, 200, np.random.default_rng(5))
    x = np.ones((2, 200), np.float32)
    x[0, 3] = bad
    assert np.isfinite(matmul(isa, weight, x, 16)).any(axis=1).tolist() == [False, True]


@pytest.mark.parametrize("isa", ISAS)
def test_a_second_term_keeps_small_activations_beside_an_outlier(isa):
    rng = np.random.default_rng(6)
    weight, values = random_weight(INT4, 40, 256, rng)
    x = rng.normal(size=(20, 256)).astype(np.float32)
    x[:, [5, 200]] = 300
    exact = x.astype(np.float64) @ values.T
    one, two = (matmul(isa, weight, x, 40, two_terms=terms) for terms in (False, True))
    assert np.abs(two - exact).max() < np.abs(one - exact).max() / 100
    np.testing.assert_array_equal(matmul(isa, weight, x, 40, two_terms=True, chunks=[1, 2, 4, 13]), two)


@pytest.mark.parametrize("change", [-1, 1])
@pytest.mark.parametrize("form", [INT4, Plain("f16")], ids=name)
def test_bytes_that_do_not_fit_the_shape_are_refused(form, change):
    size = 16 * 128 * 2 if isinstance(form, Plain) else tiles.panel_layout(form, 128).nbytes
    native_weight(form, (16, 128), np.zeros(size, np.uint8))
    with pytest.raises(ValueError, match="size does not fit"):
        native_weight(form, (16, 128), np.zeros(size + change, np.uint8))


def test_a_view_outside_its_buffer_is_refused():
    program = _native.Program("scalar", 1, _native.CacheType.f32, [8, 8])
    with pytest.raises(ValueError, match="outside its buffer"):
        program.select(_native.View(1, 1, 8), _native.View(0, 0, 8))
