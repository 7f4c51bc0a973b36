"""Error feedback, against the textbook algorithm that inverts the Hessian anew for each input."""

import numpy as np
import pytest

from nspeed.formats.weights.codes import decode
from nspeed.quantize import Settings
from nspeed.quantize.calibration.hessian import energies, hessian_of
from nspeed.quantize.gptq import plan_feedback, round_with_feedback
from nspeed.quantize.rounding import round_to_nearest
from nspeed.quantize.scales import Scales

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


def loss(error, moments):
    return float(np.einsum("ri,ij,rj->", error, moments, error))


@pytest.mark.parametrize("act_order", [False, True])
def test_codes_are_those_of_optimal_brain_surgery_on_the_same_scales(act_order):
    form = Settings("int3", 32).format
    moments, matrix = correlated(168)
    feedback = plan_feedback(moments, 32, 0.01, act_order)
    found = round_with_feedback(form, matrix, feedback)

    scales = np.repeat(Scales(found.scales).per_group(form)[0], 32, axis=1)
    damped = moments.astype(np.float64) + 0.01 * moments.diagonal().mean() * np.eye(168)
    weights, left, wrong = matrix.astype(np.float64), list(feedback.order), 0
    while left:
        column, inverse = left[0], np.linalg.inv(damped[np.ix_(left, left)])
        steps = weights[:, column] / scales[:, column]
        taken = found.codes[:, column].astype(int) - 4
        wrong += np.count_nonzero(np.abs(np.clip(steps, -4, 3) - taken) > 0.501)
        weights[:, left] -= np.outer(weights[:, column] - taken * scales[:, column], inverse[0] / inverse[0, 0])
        left.pop(0)
    assert wrong == 0
    assert (list(feedback.order) != sorted(feedback.order)) == act_order


@pytest.mark.parametrize("options", FORMATS, ids=lambda options: "-".join(map(str, options.values())))
def test_every_format_loses_far_less_than_with_its_nearest_codes(options):
    form = Settings(**options).format
    moments, matrix = correlated(512 if "precision" in options else 300)
    feedback = plan_feedback(moments, form.scale_span(len(moments)), 0.01, True)
    fed, nearest = round_with_feedback(form, matrix, feedback), round_to_nearest(form, matrix)
    assert loss(matrix - decode(form, fed), moments) < 0.5 * loss(matrix - decode(form, nearest), moments)


def test_the_costs_predict_the_real_gain():
    form = Settings("int6", 64).format
    moments, matrix = correlated(256)
    feedback = plan_feedback(moments, 64, 0.0, True)
    fed, nearest = round_with_feedback(form, matrix, feedback), round_to_nearest(form, matrix)
    real = loss(matrix - decode(form, fed), moments) / loss(matrix - decode(form, nearest), moments)
    assert feedback.costs.sum() / moments.trace() == pytest.approx(real, rel=0.3)


@pytest.mark.parametrize("options", FORMATS, ids=lambda options: "-".join(map(str, options.values())))
@pytest.mark.parametrize("moments", [np.zeros((256, 256)), np.ones((256, 256))], ids=["zero", "rank-one"])
def test_singular_moments_and_extreme_rows_stay_finite_without_damping(options, moments):
    form = Settings(**options).format
    matrix = np.random.default_rng(0).standard_normal((4, 256), np.float32) * np.float32([[0], [1e-30], [1], [1e4]])
    feedback = plan_feedback(moments.astype(np.float32), form.scale_span(256), 0.0, True)
    values = decode(form, round_with_feedback(form, matrix, feedback))
    assert np.isfinite(values).all()
    assert np.abs(values[0]).max() < 1e-20


def test_one_huge_token_does_not_drown_the_others():
    inputs = np.random.default_rng(0).standard_normal((3000, 32), np.float32)
    inputs[0, 5] = 1e6
    assert energies(inputs, 1)[5] < 1.5 * energies(inputs, 1)[6]
    np.testing.assert_allclose(hessian_of(inputs, 1).diagonal(), energies(inputs, 1), rtol=1e-4)


def test_second_moments_keep_four_fifths_of_the_correlations():
    random = np.random.default_rng(0)
    inputs = (random.uniform(-1, 1, (5000, 24)) @ random.standard_normal((24, 24))).astype(np.float32)
    expected = inputs.T @ inputs
    expected *= np.where(np.eye(24), 1, 0.8) / expected.diagonal().mean()
    np.testing.assert_allclose(hessian_of(inputs, 1), expected, rtol=0.01, atol=1e-3)
