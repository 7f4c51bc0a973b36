"""The Hessian's estimate, against its definition in float64."""

import numpy as np
import pytest

from nspeed.formats.weights.transforms import InputTransform
from nspeed.quantize.calibration.hessian import Hessian, hessian_blocks


def defined(inputs):
    """For tokens of which none is an outlier."""
    (tokens, width), units = inputs.shape, inputs / np.linalg.norm(inputs.astype(np.float64), axis=1, keepdims=True)
    return units.T @ units * width / tokens, width / (width + 50 * tokens)


def test_an_outlier_token_does_not_drown_the_others():
    inputs = np.random.default_rng(0).standard_normal((3000, 32), np.float32)
    inputs[0, 5] = 1e6
    hessian = Hessian(inputs, 1)
    assert hessian.diagonal[5] < 1.5 * hessian.diagonal[6]
    np.testing.assert_allclose(hessian.blocks()[0].diagonal(), hessian.diagonal, rtol=1e-3)


def test_tokens_count_alike_and_the_correlations_are_shrunk():
    random = np.random.default_rng(0)
    inputs = (random.uniform(-1, 1, (5000, 24)) @ random.standard_normal((24, 24))).astype(np.float32)
    expected = defined(inputs)[0] * np.where(np.eye(24), 1, 0.65)
    np.testing.assert_allclose(Hessian(inputs, 1).blocks()[0], expected, rtol=0.01, atol=1e-3)


def test_wide_inputs_get_blocks_that_are_shrunk_before_the_transform():
    random = np.random.default_rng(0)
    inputs = ((random.standard_normal((300, 2176)) + 1) * random.uniform(0.2, 2, 2176)).astype(np.float32)
    transform = InputTransform(scales=random.uniform(0.5, 2, 2176), hadamard=128)
    blocks, (products, prior) = Hessian(inputs, 1, threads=2).blocks(transform), defined(inputs)
    assert [len(block) for block in blocks] == [1280, 896]
    for block, columns in zip(blocks, (slice(1280), slice(1280, None)), strict=True):
        shrunk = products[columns, columns] * 0.65 * 300 / (300 + len(block) / 2)
        np.fill_diagonal(shrunk, products.diagonal()[columns] + prior)
        part = InputTransform(scales=transform.scales[columns], hadamard=128)
        expected = part.inputs(part.inputs(shrunk).T)
        assert np.linalg.norm(block - expected) < 0.003 * np.linalg.norm(expected)


@pytest.mark.parametrize("tokens", [0, 5])
def test_without_any_input_all_errors_cost_the_same(tokens):
    (block,) = Hessian(np.zeros((tokens, 32), np.float32), 1).blocks(InputTransform(hadamard=16))
    assert block[0, 0] > 0
    np.testing.assert_allclose(block, block[0, 0] * np.eye(32), atol=1e-7)


def test_blocks_cover_any_width_in_whole_tiles():
    for width in range(1, 30000, 37):
        blocks = hessian_blocks(width)
        sizes = [block.stop - block.start for block in blocks]
        assert [block.start for block in blocks] == np.cumsum([0, *sizes[:-1]]).tolist()
        assert (sum(sizes), len(sizes)) == (width, -(-width // 2048))
        assert max(sizes) <= 2048
        assert max(sizes) - min(sizes) < 512
        assert not any(size % 256 for size in sizes[:-1])
