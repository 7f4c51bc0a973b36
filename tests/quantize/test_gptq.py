"""Error feedback, against the textbook algorithm that inverts the Hessian anew for each input."""

import numpy as np
import pytest

from nspeed.formats.weights.codes import decode
from nspeed.quantize.calibration.hessian import hessian_diagonal, hessian_of
from nspeed.quantize.config import Settings
from nspeed.quantize.gptq import factor_hessian, round_gptq
from nspeed.quantize.rtn import round_to_nearest

FORMATS = [
    *({"weight_dtype": f"int{bits}", "group_size": 64} for bits in (2, 3, 4, 5, 8)),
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


def test_an_outlier_token_does_not_drown_the_others():
    inputs = np.random.default_rng(0).standard_normal((3000, 32), np.float32)
    inputs[0, 5] = 1e6
    assert hessian_diagonal(inputs, 1)[5] < 1.5 * hessian_diagonal(inputs, 1)[6]
    np.testing.assert_allclose(hessian_of(inputs, 1).diagonal(), hessian_diagonal(inputs, 1), rtol=1e-4)


def test_the_hessian_keeps_four_fifths_of_the_correlations():
    random = np.random.default_rng(0)
    inputs = (random.uniform(-1, 1, (5000, 24)) @ random.standard_normal((24, 24))).astype(np.float32)
    expected = inputs.T @ inputs
    expected *= np.where(np.eye(24), 1, 0.8) / expected.diagonal().mean()
    np.testing.assert_allclose(hessian_of(inputs, 1), expected, rtol=0.01, atol=1e-3)
