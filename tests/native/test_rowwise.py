import numpy as np
import pytest
import torch
import torch.nn.functional as functional

from nspeed import _native
from nspeed.ir import ACTIVATIONS
from support.kernels import ISAS, run_op

pytestmark = pytest.mark.parametrize("isa", ISAS)

ORACLES = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x) ** 2,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "tanh": torch.tanh,
}


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations(isa, kind):
    extremes = [0, 1e-30, 59, 61, 87, 89, 200, 1e10]
    x = np.concatenate([np.linspace(-12, 12, 2001), extremes, np.negative(extremes)]).astype(np.float32)[None]

    def add(program, views, out):
        program.elementwise(views[0], _native.Activation[kind], None, None, out, False)

    expected = ORACLES[kind](torch.from_numpy(x).double()).numpy()
    np.testing.assert_allclose(run_op(isa, add, [x], x.shape[1]), expected, rtol=5e-7, atol=5e-7)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("width", [2, 15, 16, 17, 100, 576])
def test_norms(isa, center, width):
    rng = np.random.default_rng(0)
    x, (weight, bias) = rng.normal(1, 1, (4, width)).astype(np.float32), rng.normal(size=(2, width)).astype(np.float32)
    x[1], x[2, 0] = 0, 3000
    norm = _native.Norm(weight, bias, 1e-5, center)
    found = run_op(isa, lambda program, views, out: program.norm(views[0], norm, out, False), [x], width)
    oracle = functional.layer_norm if center else functional.rms_norm
    expected = oracle(torch.from_numpy(x).double(), [width], eps=1e-5).numpy() * weight + bias
    np.testing.assert_allclose(found, expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head_dim", "pairs"), [(2, 1), (64, 32), (64, 8), (80, 19)])
def test_rope_is_a_complex_product(isa, interleaved, head_dim, pairs):
    rng = np.random.default_rng(1)
    x, turns = rng.normal(size=(3, 2, head_dim)), np.exp(1j * rng.uniform(0, 7, (3, 1, pairs)))

    def add(program, views, out):
        program.rope(*views, head_dim, interleaved, out, False)

    angles = np.concatenate([turns.real, turns.imag], axis=2)[:, 0]
    found = run_op(isa, add, [x.reshape(3, -1), angles], 2 * head_dim)
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = (x[..., first] + 1j * x[..., second]) * turns
    x[..., first], x[..., second] = turned.real, turned.imag
    np.testing.assert_allclose(found, x.reshape(3, -1), atol=1e-6)
