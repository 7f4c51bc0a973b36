"""The int8 Gram matrix and the sums of squares, against NumPy in float64."""

import numpy as np
import pytest

from nspeed.formats.source import Tensor
from nspeed.formats.weights.transforms import InputTransform
from nspeed.quantize.calibration.gram import add_diagonal, column_squares, gram_matrix, row_squares
from support.kernels import ISAS

# Both values of a product have noise with at most this share of their RMS.
NOISE = 0.025


def relative_errors(found, rows):
    expected = rows.T @ rows
    norms = np.sqrt(expected.diagonal())
    return (found - expected) / np.outer(norms, norms)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("tokens", "width", "hadamard"), [(700, 37, 0), (513, 320, 64), (256, 530, 0)])
def test_it_differs_from_the_exact_one_by_rounding_noise(monkeypatch, isa, tokens, width, hadamard):
    monkeypatch.setenv("NSPEED_ISA", isa)
    random = np.random.default_rng(0)
    x = (random.standard_normal((tokens, width)) * np.exp(3 * random.standard_normal(width))).astype(np.float32)
    factors = random.uniform(0.5, 2, tokens).astype(np.float32)
    transform = InputTransform(scales=random.uniform(-2, 2, width), hadamard=hadamard)
    found = gram_matrix(x, factors, transform, 0.5)
    errors = relative_errors(2 * found, transform.inputs(x.astype(np.float64) * factors[:, None]))
    assert np.abs(errors).max() < 6 * NOISE * np.sqrt(2 / tokens)
    np.testing.assert_array_equal(found, found.T)
    np.testing.assert_array_equal(found, gram_matrix(x, factors, transform, 0.5, threads=3))


@pytest.mark.parametrize("isa", ISAS)
def test_equal_columns_of_any_sparsity_do_not_overflow(monkeypatch, isa):
    monkeypatch.setenv("NSPEED_ISA", isa)
    ones = (np.arange(256)[:, None] <= np.arange(256)).astype(np.float32)
    x = np.concatenate([ones, -ones[:, ::5] * 1e-15, ones[:, ::7] * 1e15], axis=1)
    assert np.abs(relative_errors(gram_matrix(x, np.ones(256, np.float32), None, 1), x.astype(np.float64))).max() < 1e-4


@pytest.mark.parametrize("hadamard", [0, 16, 128])
def test_a_diagonal_goes_through_the_transform(hadamard):
    random = np.random.default_rng(0)
    transform = InputTransform(scales=random.uniform(-2, 2, 256), hadamard=hadamard)
    diagonal, found = random.uniform(0, 3, 256), np.ones((256, 256), np.float32)
    add_diagonal(found, diagonal, transform)
    rows = transform.inputs(np.diag(np.sqrt(diagonal)))
    np.testing.assert_allclose(found, 1 + rows.T @ rows, atol=1e-5)


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_squares_neither_overflow_nor_vanish(size):
    random = np.random.default_rng(0)
    x, factors = (size * random.standard_normal((600, 45))).astype(np.float32), random.random(600, np.float32)
    squares = np.square(x.astype(np.float64))
    np.testing.assert_allclose(row_squares(x, 2), squares.sum(axis=1), rtol=1e-5)
    np.testing.assert_allclose(column_squares(x, factors, 2), np.square(factors) @ squares, rtol=1e-5)
    tensor = Tensor(x.shape, lambda start, stop: x[start:stop])
    np.testing.assert_allclose(column_squares(tensor), squares.sum(axis=0), rtol=1e-5)


@pytest.mark.parametrize("columns", [slice(30, 70), slice(None, None, 2)])
def test_it_takes_some_columns_of_a_wider_array(columns):
    x = np.random.default_rng(0).standard_normal((300, 100), np.float32)[:, columns]
    np.testing.assert_array_equal(gram_matrix(x), gram_matrix(x.copy()))
