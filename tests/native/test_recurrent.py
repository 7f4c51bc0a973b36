"""Convolutions, Mamba's scans and the delta rule on every instruction set, against NumPy, in steps of any size."""

import numpy as np
import pytest

from nspeed import _native, ir
from support.graphs import engine_for

TOKENS = 23


def run(tmp_path, x, build, tensors):
    """The value that `build` makes of rows x, which must not depend on how the work is cut up."""
    g = ir.Builder()
    graph = g.decoder(build(g, g.embed(g.tokens, "x")), TOKENS)
    tensors = {name: tensor.astype(np.float32) for name, tensor in (tensors | {"x": x}).items()}
    results = []
    for threads, chunk in ((1, TOKENS), (3, 1), (2, 5)):
        engine = engine_for(tmp_path / f"{chunk}.gguf", graph, tensors, threads=threads, prompt_chunk=chunk)
        results.append(engine.extend(engine.new_sequence(), range(TOKENS), TOKENS))
        engine.close()
        np.testing.assert_array_equal(results[-1], results[0])
    return results[0]


@pytest.fixture(params=_native.available_isas(), autouse=True)
def isa(request, monkeypatch):
    monkeypatch.setenv("NSPEED_ISA", request.param)


@pytest.mark.parametrize(("width", "taps"), [(5, 1), (64, 4), (603, 7)])
def test_conv_and_unfold(tmp_path, width, taps):
    random = np.random.default_rng(0)
    x, weight, bias = (random.normal(size=shape) for shape in ((TOKENS, width), (width, taps), width))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((taps - 1, 0), (0, 0))), taps, axis=0)
    found = run(tmp_path, x, lambda g, x: g.conv(x, "weight", "bias"), {"weight": weight, "bias": bias})
    np.testing.assert_allclose(found, (windows * weight).sum(2) + bias, rtol=0, atol=1e-5)
    found = run(
        tmp_path,
        x,
        lambda g, x: g.conv(g.activation(g.conv(x, "w"), "relu"), "one"),
        {"w": weight, "one": np.ones(width)},
    )
    np.testing.assert_allclose(found, (windows * weight).sum(2).clip(0), rtol=0, atol=1e-5)
    found = run(tmp_path, x, lambda g, x: g.unfold(x, taps), {})
    np.testing.assert_array_equal(found, windows.swapaxes(1, 2).reshape(TOKENS, -1).astype(np.float32))


@pytest.mark.parametrize(("width", "size", "spread"), [(5, 1, 1), (64, 16, 3), (203, 5, 50)])
def test_scan(tmp_path, width, size, spread):
    random, widths = np.random.default_rng(0), [width, width, size, size]
    x, steps, b, c = (random.normal(size=(TOKENS, one)) for one in widths)
    steps, rates, skip = steps * spread, -np.exp(random.normal(size=(width, size))), random.normal(size=width)
    state, expected = np.zeros((width, size)), skip * x
    for token, step in enumerate(np.logaddexp(steps, 0)):
        state = np.exp(step[:, None] * rates) * state + np.outer(step * x[token], b[token])
        expected[token] += state @ c[token]

    def build(g, joint):
        return g.scan(*g.split(joint, widths), rates="rates", skip="skip")

    found = run(tmp_path, np.hstack([x, steps, b, c]), build, {"rates": rates, "skip": skip})
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize(("groups", "heads", "size", "head_dim"), [(1, 1, 1, 1), (2, 6, 7, 19), (1, 2, 128, 64)])
def test_ssd(tmp_path, groups, heads, size, head_dim):
    random, widths = np.random.default_rng(0), [heads * head_dim, heads, groups * size, groups * size]
    parts = [random.normal(size=(TOKENS, one)) * 3 for one in widths]
    rates, bias, skip = -np.exp(random.normal(size=heads) - 2), random.normal(size=heads), random.normal(size=heads)
    x, steps = parts[0].reshape(TOKENS, heads, -1), np.logaddexp(parts[1] + bias, 0)
    b, c = (part.reshape(TOKENS, groups, -1).repeat(heads // groups, axis=1) for part in parts[2:])
    state, expected = np.zeros((heads, size, head_dim)), skip[:, None] * x
    for token, step in enumerate(steps):
        state = np.exp(step * rates)[:, None, None] * state + np.einsum("h,hn,hv->hnv", step, b[token], x[token])
        expected[token] += np.einsum("hn,hnv->hv", c[token], state)

    def build(g, joint):
        return g.ssd(*g.split(joint, widths), rates="rates", bias="bias", skip="skip", groups=groups)

    found = run(tmp_path, np.hstack(parts), build, {"rates": rates[:, None], "bias": bias, "skip": skip})
    np.testing.assert_allclose(found, expected.reshape(TOKENS, -1), rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_dim", "value_dim", "tiled"),
    [(1, 1, 1, 1, False), (2, 6, 7, 19, False), (2, 6, 22, 5, True), (2, 2, 128, 128, True)],
)
def test_delta_rule(tmp_path, key_heads, heads, key_dim, value_dim, tiled):
    random, widths = np.random.default_rng(0), [key_heads * key_dim] * 2 + [heads * value_dim, heads, heads]
    parts = [random.normal(size=(TOKENS, one)) * 3 for one in widths]
    parts[1][4] = 0  # A key without a length.
    rates, bias = -np.exp(random.normal(size=heads) - 2), random.normal(size=heads)
    shared = np.arange(heads) % key_heads if tiled else np.arange(heads) // (heads // key_heads)
    q, k = (x.reshape(TOKENS, key_heads, -1)[:, shared] for x in parts[:2])
    q, k = (x / np.sqrt((x * x).sum(2, keepdims=True) + 0.01) for x in (q, k))
    v, decay = parts[2].reshape(TOKENS, heads, -1), np.exp(rates * np.logaddexp(parts[3] + bias, 0))
    beta = 1 / (1 + np.exp(-parts[4]))
    state, expected = np.zeros((heads, key_dim, value_dim)), np.empty_like(v)
    for token in range(TOKENS):
        state *= decay[token, :, None, None]
        error = v[token] - np.einsum("hk,hkv->hv", k[token], state)
        state += np.einsum("h,hk,hv->hkv", beta[token], k[token], error)
        expected[token] = np.einsum("hk,hkv->hv", q[token], state) / np.sqrt(key_dim)

    def build(g, x):
        return g.delta_rule(*g.split(x, widths), rates="rates", bias="bias", key_heads=key_heads, tiled=tiled, eps=0.01)

    found = run(tmp_path, np.hstack(parts), build, {"rates": rates, "bias": bias})
    np.testing.assert_allclose(found, expected.reshape(TOKENS, -1), rtol=0, atol=2e-6 * np.abs(expected).max())
