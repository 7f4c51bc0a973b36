"""The trellis encoder, against a search through all 2^16 paths of each ring."""

import numpy as np
import pytest

from nspeed.formats.source import Tensor
from nspeed.formats.weights.codes import Codes, code_values, decode, pack, unpack
from nspeed.formats.weights.trellis import path_bit, with_states
from nspeed.quantize.gptq import factor_hessian, round_gptq
from nspeed.quantize.matrices import round_matrix
from nspeed.quantize.rtn import round_to_nearest
from nspeed.quantize.weight_types import TRELLISES, describe
from support.kernels import ISAS

PATHS = (np.arange(1 << 16) >> np.arange(16)[:, None] & 1).astype(np.uint8)  # [row, path]


def trellis(name, group=32, scale="f16"):
    return describe(name, group, False, scale, "int8")


def least_losses(form, wanted, scales):
    """Of each column of one panel. Its missing rows have the path bit 0."""
    rows = len(wanted)
    paths = with_states(form, PATHS[:, : 1 << rows] << path_bit(form))[:rows]
    codes = np.arange(4 << form.bits)
    kinds = codes & ~((1 << form.bits) - 1 - (1 << path_bit(form)))  # A code's path bit and its state.
    losses = []
    for column, scale in zip(wanted.T.astype(np.float64), scales.T, strict=True):
        errors = np.square(column[:, None] - scale[:, None] * code_values(form))
        least = np.full(errors.shape, np.inf)
        np.minimum.at(least, (slice(None), kinds), errors)
        losses.append(np.take_along_axis(least, paths, axis=1).sum(axis=0).min())
    return losses


def relative_error(form, matrix):
    return float(np.square(matrix - decode(form, round_to_nearest(form, matrix))).sum() / np.square(matrix).sum())


@pytest.mark.parametrize("name", TRELLISES)
@pytest.mark.parametrize("rows", [16, 17, 27])
def test_each_ring_takes_the_best_of_all_paths(name, rows):
    form, random = trellis(name), np.random.default_rng(rows)
    matrix = (random.standard_t(4, (rows, 19)) * np.exp(random.standard_normal((rows, 1)))).astype(np.float32)
    matrix[5] = 0
    found = round_to_nearest(form, matrix)
    np.testing.assert_array_equal(unpack(form, pack(form, found), rows, 19).codes, found.codes)
    scales = np.repeat(found.per_group(form)[0], 19, axis=1)
    errors = np.square(matrix.astype(np.float64) - decode(form, found))
    for panel in (slice(start, start + 16) for start in range(0, rows, 16)):
        best = least_losses(form, matrix[panel], scales[panel])
        np.testing.assert_allclose(errors[panel].sum(axis=0), best, rtol=1e-4, atol=1e-10)


def test_with_feedback_each_ring_is_the_best_for_its_updated_weights():
    form, random = trellis("tcq3", 16), np.random.default_rng(0)
    mixing, matrix = random.standard_normal((60, 40)), random.standard_normal((16, 40), np.float32)
    hessian = mixing.T @ mixing
    factor = factor_hessian(hessian.astype(np.float32), 16, 0.0, True)
    found = round_gptq(form, matrix, factor)
    values, scales = decode(form, found), np.repeat(found.per_group(form)[0], 16, axis=1)
    weights, left = matrix.astype(np.float64), list(factor.order)
    while left:
        column, inverse = left[0], np.linalg.inv(hessian[np.ix_(left, left)])
        error = weights[:, column] - values[:, column]
        assert error @ error == pytest.approx(least_losses(form, weights[:, [column]], scales[:, [column]])[0], 1e-3)
        weights[:, left] -= np.outer(error, inverse[0] / inverse[0, 0])
        left.pop(0)


@pytest.mark.parametrize("bits", [2, 3, 4, 5])
@pytest.mark.parametrize("group", [32, 256, 0])
def test_gaussians_lose_less_than_with_the_best_scalar_quantizer(bits, group):
    lloyd_max = {2: 0.1175, 3: 0.03454, 4: 0.009497, 5: 0.002505}  # Max, 1960.
    matrix = np.random.default_rng(0).standard_normal((64, 1024), np.float32)
    assert relative_error(trellis(f"tcq{bits}", group), matrix) < 0.78 * lloyd_max[bits]


def test_an_outlier_is_not_cut_off():
    matrix = np.random.default_rng(0).standard_normal((32, 128), np.float32)
    matrix[np.arange(32), np.arange(32)] = 12 * (-1) ** np.arange(32)
    form = trellis("tcq4", 128)
    assert np.abs(decode(form, round_to_nearest(form, matrix)).diagonal()).min() > 10


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_wide_scales_hold_weights_of_any_size(size):
    matrix = np.random.default_rng(0).standard_normal((32, 64), np.float32)
    form = trellis("tcq4", scale="bf16")
    values = decode(form, round_to_nearest(form, matrix * np.float32(size))) / size
    assert np.square(values - matrix).mean() < 0.01


@pytest.mark.parametrize("scale", ["f32", "f16", "bf16", "e8m0"])
def test_the_bytes_depend_neither_on_the_instruction_set_nor_on_the_runs_of_rows(monkeypatch, scale):
    form = trellis("tcq4", scale=scale)
    matrix = np.random.default_rng(0).standard_t(4, (300, 100)).astype(np.float32)
    expected = pack(form, Codes.stacked([round_to_nearest(form, part) for part in np.split(matrix, [16, 80])]))
    for isa in ISAS:
        monkeypatch.setenv("NSPEED_ISA", isa)
        np.testing.assert_array_equal(pack(form, round_to_nearest(form, matrix)), expected)


@pytest.mark.parametrize("each", [5, 24, 280])
def test_a_stack_is_one_path_although_its_matrices_share_panels(each):
    form, random = trellis("tcq4"), np.random.default_rng(0)
    matrix, mixings = (
        random.standard_normal((3 * each, 64), np.float32),
        random.standard_normal((3, 70, 64), np.float32),
    )
    factors = [factor_hessian(mixing.T @ mixing, 32, 0.01, True) for mixing in mixings]
    stack = Tensor(matrix.shape, lambda start, stop: matrix[start:stop])
    found = Codes.stacked(list(round_matrix(form, stack, factors.__getitem__, 3, 2)))
    np.testing.assert_array_equal(unpack(form, pack(form, found), *matrix.shape).codes, found.codes)

    def losses(codes):
        return np.square((matrix - decode(form, codes)).reshape(3, each, 64) @ mixings.transpose(0, 2, 1)).sum((1, 2))

    assert (losses(found) <= (0.7 if each > 256 else 1) * losses(round_to_nearest(form, matrix))).all()
