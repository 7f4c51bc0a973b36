"""Attention over the rotated int8 cache, which multiplies in integers."""

import numpy as np
import pytest
from scipy.linalg import hadamard

from support import graphs
from support.kernels import ISAS, run_op

pytestmark = pytest.mark.parametrize("isa", ISAS)
LARGEST_WORD = 127 * 257
# Steps of every small size, and ones that end on, before and after the borders of pages and spans.
CHUNKS = [1, 2, 3, 4, 5, 6, 7, 3, 1, 1, 222, 1, 1, 250, 9, 1, 13]


def attend(isa, q, k, v, heads, kv_heads, shape=None, cache="int8_rotated", **options):
    def add(program, views, out):
        program.attention(*views, heads, kv_heads, 0.25, None, False, out, **(shape or {}))

    return run_op(isa, add, [q, k, v], v.shape[1] // kv_heads * heads, cache=cache, **options)


def unrounded(rng, tokens, heads, dim, largest, size=1.0):
    """Heads whose rotations are whole numbers up to `largest` times a scale, so that rounding them loses nothing."""
    codes = np.rint(rng.normal(size=(tokens, heads, dim)) * largest / 3).clip(-largest, largest)
    codes[..., 3] = largest * rng.choice([-1, 1], (tokens, heads))
    block = dim & -dim
    rotated = (codes * rng.uniform(2, 4, (tokens, heads, 1)) * size / largest).reshape(-1, block)
    return (rotated @ hadamard(block) / block**0.5).reshape(tokens, -1).astype(np.float32)


def operands(tokens, heads, kv_heads, dim, value_dim=None):
    rng = np.random.default_rng(0)
    q = unrounded(rng, tokens, heads, dim, LARGEST_WORD // (1 + (dim > 512)), size=(64 / dim) ** 0.5)
    return q, unrounded(rng, tokens, kv_heads, dim, 127), unrounded(rng, tokens, kv_heads, value_dim or dim, 127)


def assert_within_the_rounding_of_weights(found, expected, size=1.0):
    # In a span, each of 256 weights is off by up to half a word, evenly spread, and the largest weight is at most the
    # sum of all. Values have a root mean square of about 1. This is four standard deviations of the worst such case.
    np.testing.assert_allclose(found / size, expected / size, rtol=0, atol=4 * (256 / 12) ** 0.5 / LARGEST_WORD)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "value_dim"),
    [(2, 2, 64, 64), (3, 1, 80, 80), (14, 2, 16, 32), (4, 1, 128, 128), (2, 1, 192, 128), (1, 1, 1024, 16)],
)
def test_attention_across_pages_and_spans(isa, heads, kv_heads, dim, value_dim):
    q, k, v = operands(sum(CHUNKS), heads, kv_heads, dim, value_dim)
    together = attend(isa, q, k, v, heads, kv_heads)
    assert_within_the_rounding_of_weights(together, graphs.attention(q, k, v, heads, kv_heads, 0.25))
    for threads in (1, 2, 5):
        np.testing.assert_array_equal(attend(isa, q, k, v, heads, kv_heads, chunks=CHUNKS, threads=threads), together)


@pytest.mark.parametrize(
    "shape",
    [
        {"window": 1},
        {"window": 8},
        {"window": 270, "softcap": 2.0},
        {"alibi": [0.5, 0.1, 0.01, 0.0]},
        {"sinks": np.array([-1, 0, 3, 9], np.float32)},
    ],
    ids=lambda shape: "-".join(shape),
)
def test_windows_caps_slopes_and_sinks(isa, shape):
    q, k, v = operands(sum(CHUNKS), 4, 2, 32)
    together = attend(isa, q, k, v, 4, 2, shape)
    assert_within_the_rounding_of_weights(together, graphs.attention(q, k, v, 4, 2, 0.25, **shape))
    for threads in (1, 3):
        np.testing.assert_array_equal(attend(isa, q, k, v, 4, 2, shape, chunks=CHUNKS, threads=threads), together)


@pytest.mark.parametrize("size", [2.0**-40, 2.0**17, 2.0**60])
def test_it_holds_keys_and_values_of_any_size(isa, size):
    q, k, v = operands(70, 2, 2, 32)
    found = attend(isa, q / size, k * size, v * size, 2, 2)
    assert_within_the_rounding_of_weights(found, graphs.attention(q, k, v, 2, 2, 0.25) * size, size)


@pytest.mark.parametrize("dim", [512, 1024])
def test_the_largest_sums_do_not_overflow(isa, dim):
    """One spike rotates to a row of equal codes. The first key scores the most, and the rest the least."""
    q, k, v = np.zeros((3, 256, dim), np.float32)
    q[:, 0], k[:, 0], v[:, 0] = 1, -80, 1
    k[0, 0], v[0, 0] = 80, -3
    np.testing.assert_allclose(attend(isa, q, k, v, 1, 1)[:, 0], -3, rtol=1e-5)
    np.testing.assert_allclose(attend(isa, q * 0, k, np.abs(v).clip(0, 1), 1, 1)[:, 0], 1, rtol=1e-5)


def test_outliers_cost_less_than_without_the_rotation(isa):
    q, k, v = np.random.default_rng(1).normal(size=(3, 200, 64)).astype(np.float32)
    q[:, 5], k[:, 5], v[:, 9] = 0, 30, 30
    exact = graphs.attention(q, k, v, 1, 1, 0.25)
    plain, rotated = (np.std(attend(isa, q, k, v, 1, 1, cache=cache) - exact) for cache in ("int8", "int8_rotated"))
    assert rotated < plain / 3


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_number_that_is_not_finite_shows_and_spoils_no_earlier_token(isa, operand, bad):
    qkv = operands(300, 1, 1, 32)
    ordinary = attend(isa, *qkv, 1, 1)
    qkv[operand][272, 7] = bad
    found = attend(isa, *qkv, 1, 1)
    np.testing.assert_array_equal(found[:272], ordinary[:272])
    assert np.isnan(found[272]).all()


def test_heads_that_are_not_whole_vectors_are_plain_int8(isa):
    q, k, v = np.random.default_rng(2).normal(size=(3, 40, 48)).astype(np.float32)
    np.testing.assert_array_equal(attend(isa, q, k, v, 2, 2), attend(isa, q, k, v, 2, 2, cache="int8"))
