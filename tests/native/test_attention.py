import ml_dtypes
import numpy as np
import pytest

from nspeed.runtime.cache import cache_type
from support import graphs
from support.kernels import ISAS, run_op

# Those whose arithmetic is f32. test_attention_int8.py has the other.
CACHE_TYPES = [name for name in cache_type.CACHE_TYPES if name != "int8_rotated"]

pytestmark = pytest.mark.parametrize("isa", ISAS)


def attend(isa, q, k, v, heads, kv_heads, **options):
    def add(program, views, out):
        program.attention(*views, heads, kv_heads, 0.3, None, False, out)

    return run_op(isa, add, [q, k, v], q.shape[1], **options)


def oracle(q, k, v, heads):
    torch = pytest.importorskip("torch")
    dim = q.shape[1] // heads
    q, k, v = (torch.tensor(x.astype(np.float64)).reshape(1, len(x), -1, dim).transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)
    return out[0].transpose(0, 1).flatten(1).numpy()


def operands(tokens, heads, kv_heads, dim):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(tokens, count * dim)).astype(np.float32) for count in (heads, kv_heads, kv_heads)]


def as_cached(x, cache, dim):
    if cache != "int8":
        types = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "fp8_e5m2": ml_dtypes.float8_e5m2}
        return x.astype(types[cache]).astype(np.float64)
    heads = x.reshape(len(x), -1, dim)
    scales = np.abs(heads).max(axis=2, keepdims=True) / np.float32(127)
    return (np.rint(heads * (1 / scales)).astype(np.float64) * scales).reshape(x.shape)


@pytest.mark.parametrize("cache", CACHE_TYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(2, 2, 64), (3, 1, 80), (14, 2, 7), (2, 1, 128), (9, 9, 17)])
def test_attention_across_pages_and_spans(isa, cache, heads, kv_heads, dim):
    # Steps of every small size, and ones that end on, before and after the borders of pages and spans.
    chunks = [1, 2, 3, 4, 5, 6, 7, 3, 1, 1, 222, 1, 1, 250, 9, 1, 13]
    q, k, v = operands(sum(chunks), heads, kv_heads, dim)
    together = attend(isa, q, k, v, heads, kv_heads, cache=cache)
    np.testing.assert_allclose(
        together, oracle(q, as_cached(k, cache, dim), as_cached(v, cache, dim), heads), atol=2e-5
    )
    for threads in (1, 2, 5):
        in_steps = attend(isa, q, k, v, heads, kv_heads, cache=cache, chunks=chunks, threads=threads)
        np.testing.assert_array_equal(in_steps, together)


@pytest.mark.parametrize("cache", ["f32", "int8"])
@pytest.mark.parametrize(
    "options",
    [{"window": 1}, {"window": 8}, {"window": 270, "softcap": 2.0}, {"alibi": [0.5, 0.1, 0.01, 0.0]}],
    ids=lambda options: "-".join(options),
)
def test_windows_caps_and_slopes_with_narrower_values(isa, cache, options):
    chunks = [1, 7, 1, 240, 6, 1, 1, 5, 245, 9, 1, 13]
    q, k, v = operands(sum(chunks), 4, 2, 24)
    v = v[:, :20]

    def add(program, views, out):
        program.attention(*views, 4, 2, 0.3, None, False, out, **options)

    together = run_op(isa, add, [q, k, v], 40, cache=cache)
    expected = graphs.attention(q, as_cached(k, cache, 24), as_cached(v, cache, 10), 4, 2, 0.3, **options)
    np.testing.assert_allclose(together, expected, atol=2e-5)
    for threads in (1, 3):
        in_steps = run_op(isa, add, [q, k, v], 40, cache=cache, chunks=chunks, threads=threads)
        np.testing.assert_array_equal(in_steps, together)


def test_more_heads_to_a_key_than_one_task_takes(isa):
    chunks = [2, 1, 31, 1]
    q, k, v = operands(sum(chunks), 48, 2, 576)
    q /= 8
    together = attend(isa, q, k, v, 48, 2)
    np.testing.assert_allclose(together, oracle(q, k, v, 48), atol=2e-5)
    np.testing.assert_array_equal(attend(isa, q, k, v, 48, 2, chunks=chunks, threads=3), together)


def test_scores_that_overflow_a_plain_softmax(isa):
    q, k, v = operands(300, 1, 1, 16)
    q, k = np.rint(q * 40), np.rint(k * 40)
    np.testing.assert_allclose(attend(isa, q, k, v, 1, 1), oracle(q, k, v, 1), atol=5e-3)


@pytest.mark.parametrize("cache", CACHE_TYPES)
@pytest.mark.parametrize("size", [2.0**-40, 2.0**17, 2.0**60])
def test_every_cache_holds_keys_and_values_of_any_size(isa, cache, size):
    q, k, v = operands(70, 2, 2, 24)
    k, v = (as_cached(x, cache, 24).astype(np.float32) for x in (k, v))
    found = attend(isa, q / size, k * size, v * size, 2, 2, cache=cache)
    np.testing.assert_allclose(found / size, oracle(q, k, v, 2), atol=2e-5)


@pytest.mark.parametrize("cache", ["f16", "fp8_e5m2"])
def test_a_late_outlier_changes_no_bit_before_it_however_the_steps_are_cut(isa, cache):
    q, k, v = operands(300, 2, 2, 24)
    k, v = (as_cached(x, cache, 24).astype(np.float32) for x in (k, v))
    ordinary = attend(isa, q, k, v, 2, 2, cache=cache)
    q[270:, 3] *= 2.0**-20
    k[270, 3], v[280, 5] = 2.0**20, -(2.0**18)
    together = attend(isa, q, k, v, 2, 2, cache=cache)
    np.testing.assert_array_equal(together[:270], ordinary[:270])
    np.testing.assert_array_equal(together[:, 24:], ordinary[:, 24:])
    np.testing.assert_allclose(together, oracle(q, k, v, 2), rtol=1e-5, atol=2e-5)
    for threads in (1, 5):
        in_steps = attend(isa, q, k, v, 2, 2, cache=cache, chunks=[255, 14, 1, 1, 9, 20], threads=threads)
        np.testing.assert_array_equal(in_steps, together)


def test_the_f16_cache_rounds_as_numpy_does(isa):
    rng = np.random.default_rng(1)
    ties = (np.arange(256) + 0.5) * 2.0**-24, 1 + (np.arange(256) + 0.5) * 2.0**-10
    v = np.concatenate([*ties, rng.normal(size=512) * 10.0 ** rng.uniform(-9, 4, 512)]).astype(np.float32)[None]
    np.testing.assert_array_equal(attend(isa, v * 0, v * 0, v, 1, 1, cache="f16"), v.astype(np.float16))


@pytest.mark.parametrize("cache", ["bf16", "fp8_e5m2"])
def test_the_narrow_float_caches_round_as_ml_dtypes_does(isa, cache):
    rng = np.random.default_rng(2)
    ties = (np.arange(64) + 0.5) * 2.0**-16, 1 + (np.arange(128) + 0.5) * 2.0**-7, -1 - (np.arange(64) + 0.5) / 4
    v = np.concatenate([*ties, rng.normal(size=768) * 10.0 ** rng.uniform(-9, 4, 768)]).astype(np.float32)[None]
    np.testing.assert_array_equal(attend(isa, v * 0, v * 0, v, 1, 1, cache=cache), as_cached(v, cache, 1))


@pytest.mark.parametrize(("cache", "bits"), [("f16", 11), ("fp8_e5m2", 3)])
@pytest.mark.parametrize("value", [57344, 61440, 65504, 65520, 1e6, 1e38, 6e-5, 1e-30])
def test_a_value_at_the_ends_of_the_range_keeps_the_precision_of_its_type(isa, cache, bits, value):
    v = np.array([[value, -value / 3, 0]], np.float32)
    np.testing.assert_allclose(attend(isa, v * 0, v * 0, v, 1, 1, cache=cache), v, rtol=2.0**-bits)
