"""Error feedback, against the textbook algorithm that inverts the Hessian anew for each input."""

import numpy as np
import pytest

from nspeed.formats.weights.codes import decode, pack
from nspeed.quantize.config import Settings
from nspeed.quantize.gptq import factor_hessian, round_gptq
from nspeed.quantize.rtn import round_to_nearest
from support.kernels import ISAS

FORMATS = [
    *({"weight_dtype": f"int{bits}", "group_size": 64} for bits in (2, 3, 4, 5, 8)),
    *({"weight_dtype": f"tcq{bits}", "group_size": size} for bits, size in ((2, 32), (3, 256), (4, -1), (5, 128))),
    {"group_size": -1, "alg": "asym"},
    {"group_size": 16, "alg": "asym", "scale_dtype": "fp8"},
    *({"weight_dtype": dtype, "group_size": 32} for dtype in ("nf4", "fp4", "fp8")),
    *({"precision": name} for name in ("q4_0", "q4_1", "q5_1", "q8_0", "q4_k", "q5_k", "q6_k", "iq4_nl")),
]


def correlated(width, seed=0):
    random = np.random.default_rng(seed)
    mixing = random.standard_normal((width, width)) * np.geomspace(1, 0.03, width)[:, None]
    mixing *= np.exp(0.5 * random.standard_normal(width))
    return (mixing.T @ mixing).astype(np.float32), random.standard_normal((40, width), np.float32)


def loss(error, hessian):
    return float(np.einsum("ri,ij,rj->", error, hessian, error))


@pytest.mark.parametrize("act_order", [False, True])
def test_codes_are_those_of_optimal_brain_surgery_on_the_same_scales(act_order):
    form = Settings(weight_dtype="int3", group_size=32).format
    hessian, matrix = correlated(168)
    factor = factor_hessian(hessian, 32, 0.01, act_order)
    found = round_gptq(form, matrix, factor)

    scales = np.repeat(found.per_group(form)[0], 32, axis=1)
    damped = hessian.astype(np.float64) + 0.01 * hessian.diagonal().mean() * np.eye(168)
    weights, left, wrong = matrix.astype(np.float64), list(factor.order), 0
    while left:
        column, inverse = left[0], np.linalg.inv(damped[np.ix_(left, left)])
        steps = weights[:, column] / scales[:, column]
        taken = found.codes[:, column].astype(int) - 4
        wrong += np.count_nonzero(np.abs(np.clip(steps, -4, 3) - taken) > 0.501)
        weights[:, left] -= np.outer(weights[:, column] - taken * scales[:, column], inverse[0] / inverse[0, 0])
        left.pop(0)
    assert wrong == 0
    assert (list(factor.order) != sorted(factor.order)) == act_order


@pytest.mark.parametrize("options", FORMATS, ids=lambda options: "-".join(map(str, options.values())))
def test_every_format_loses_far_less_than_with_its_nearest_codes(options):
    form = Settings(**options).format
    hessian, matrix = correlated(512 if "precision" in options else 300)
    factor = factor_hessian(hessian, form.scale_span(len(hessian)), 0.01, True)
    fed, nearest = round_gptq(form, matrix, factor), round_to_nearest(form, matrix)
    assert loss(matrix - decode(form, fed), hessian) < 0.5 * loss(matrix - decode(form, nearest), hessian)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("group", [16, 128, -1])
def test_int8_feedback_between_blocks_loses_hardly_more_than_exact_feedback(monkeypatch, isa, group):
    monkeypatch.setenv("NSPEED_ISA", isa)
    form = Settings(weight_dtype="int8", group_size=group).format
    hessian, matrix = correlated(840)
    hessian = 0.8 * hessian + 0.2 * np.diag(hessian.diagonal())
    factor = factor_hessian(hessian, form.scale_span(840), 0.0, True)
    found = round_gptq(form, matrix, factor)
    # With exact feedback, each input's error is uniform within a step, and costs what the factor says.
    # A group's extreme has nearly none.
    span = form.scale_span(840)
    steps = found.per_group(form)[0][:, factor.order // span] * np.sqrt(1 - 1 / span)
    assert loss(matrix - decode(form, found), hessian) == pytest.approx((steps**2 @ factor.costs).sum() / 12, rel=0.03)


@pytest.mark.parametrize("options", [{"weight_dtype": "tcq4"}, {"alg": "asym"}, {"precision": "q4_k"}], ids=str)
def test_threads_change_no_byte(options):
    form = Settings(**options).format
    hessian, _ = correlated(512)
    matrix = np.random.default_rng(1).standard_normal((1100, 512), np.float32)
    found = [
        pack(
            form, round_gptq(form, matrix, factor_hessian(hessian, form.scale_span(512), 0.01, True, threads), threads)
        )
        for threads in (1, 3)
    ]
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("options", [{"group_size": 64}, {"weight_dtype": "tcq4", "group_size": 256}], ids=str)
def test_each_block_of_a_hessian_serves_its_own_columns(options):
    form, blocks = Settings(**options).format, [correlated(width, width) for width in (512, 768, 300)]
    hessians, matrices = zip(*blocks, strict=True)
    found = round_gptq(form, np.hstack(matrices), factor_hessian(hessians, form.group, 0.0, True, threads=3))
    each = [round_gptq(form, matrix, factor_hessian(hessian, form.group, 0.0, True)) for hessian, matrix in blocks]
    np.testing.assert_array_equal(decode(form, found), np.hstack([decode(form, one) for one in each]))


@pytest.mark.parametrize("dtype", ["int4", "tcq4"])
def test_a_row_with_one_scale_keeps_a_block_that_is_far_larger(dtype):
    form = Settings(weight_dtype=dtype, group_size=-1).format
    hessians, matrices = zip(*(correlated(512, seed) for seed in range(2)), strict=True)
    matrix = np.hstack(matrices)
    matrix[:, 640:768] *= 8
    error = matrix - decode(form, round_gptq(form, matrix, factor_hessian(hessians, 1024, 0.01, True)))
    nearest = matrix - decode(form, round_to_nearest(form, matrix))
    for hessian, columns in zip(hessians, (slice(512), slice(512, None)), strict=True):
        assert loss(error[:, columns], hessian) < 0.5 * loss(nearest[:, columns], hessian)
    assert np.square(nearest[:, 640:768]).mean() < 0.03 * 64


def test_a_factor_for_other_inputs_is_refused():
    hessian, matrix = correlated(128)
    form = Settings(group_size=32).format
    with pytest.raises(ValueError, match="does not fit"):
        round_gptq(form, matrix, factor_hessian(hessian, 64, 0.01, True))
    with pytest.raises(ValueError, match="does not fit"):
        round_gptq(form, matrix[:, :96], factor_hessian(hessian, 32, 0.01, True))


def test_the_costs_predict_the_real_gain():
    form = Settings(weight_dtype="int6", group_size=64).format
    hessian, matrix = correlated(256)
    factor = factor_hessian(hessian, 64, 0.0, True)
    fed, nearest = round_gptq(form, matrix, factor), round_to_nearest(form, matrix)
    real = loss(matrix - decode(form, fed), hessian) / loss(matrix - decode(form, nearest), hessian)
    assert factor.costs.sum() / hessian.trace() == pytest.approx(real, rel=0.3)


@pytest.mark.parametrize("options", FORMATS, ids=lambda options: "-".join(map(str, options.values())))
@pytest.mark.parametrize("hessian", [np.zeros((256, 256)), np.ones((256, 256))], ids=["zero", "rank-one"])
def test_a_singular_hessian_and_extreme_rows_stay_finite_without_damping(options, hessian):
    form = Settings(**options).format
    matrix = np.random.default_rng(0).standard_normal((4, 256), np.float32) * np.float32([[0], [1e-30], [1], [1e4]])
    factor = factor_hessian(hessian.astype(np.float32), form.scale_span(256), 0.0, True)
    values = decode(form, round_gptq(form, matrix, factor))
    assert np.isfinite(values).all()
    assert np.abs(values[0]).max() < 1e-20
