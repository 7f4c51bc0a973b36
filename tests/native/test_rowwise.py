from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as functional

from nspeed import _native
from nspeed.ir import ACTIVATIONS
from nspeed.quantize.weight_types import describe
from support.kernels import ISAS, NONE, random_weight, run_op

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


def run_steps(isa, add_steps, inputs, width):
    def add(program, views, out):
        add_steps(steps := _native.RowSteps(), views, out)
        program.row_steps(steps, False)

    return run_op(isa, add, inputs, width)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations(isa, kind):
    extremes = [0, 1e-30, 59, 61, 87, 89, 200, 1e10]
    x = np.concatenate([np.linspace(-12, 12, 2001), extremes, np.negative(extremes)]).astype(np.float32)[None]

    def add(steps, views, out):
        steps.elementwise(views[0], out, _native.Activation[kind])

    expected = ORACLES[kind](torch.from_numpy(x).double()).numpy()
    np.testing.assert_allclose(run_steps(isa, add, [x], x.shape[1]), expected, rtol=5e-7, atol=5e-7)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("width", [2, 15, 16, 17, 100, 576])
def test_norms(isa, center, width):
    rng = np.random.default_rng(0)
    x, (weight, bias) = rng.normal(1, 1, (4, width)).astype(np.float32), rng.normal(size=(2, width)).astype(np.float32)
    x[1], x[2, 0] = 0, 3000
    norm = _native.Norm(weight, bias, 1e-5, center)
    found = run_steps(isa, lambda steps, views, out: steps.norm(views[0], norm, out), [x], width)
    oracle = functional.layer_norm if center else functional.rms_norm
    expected = oracle(torch.from_numpy(x).double(), [width], eps=1e-5).numpy() * weight + bias
    np.testing.assert_allclose(found, expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head_dim", "pairs"), [(2, 1), (64, 32), (64, 8), (80, 19)])
def test_rope_is_a_complex_product(isa, interleaved, head_dim, pairs):
    rng = np.random.default_rng(1)
    x, turns = rng.normal(size=(3, 2, head_dim)), np.exp(1j * rng.uniform(0, 7, (3, 1, pairs)))

    def add(steps, views, out):
        steps.rope(*views, head_dim, interleaved, 1, out)

    angles = np.concatenate([turns.real, turns.imag], axis=2)[:, 0]
    found = run_steps(isa, add, [x.reshape(3, -1), angles], 2 * head_dim)
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = (x[..., first] + 1j * x[..., second]) * turns
    x[..., first], x[..., second] = turned.real, turned.imag
    np.testing.assert_allclose(found, x.reshape(3, -1), atol=1e-6)


@pytest.mark.parametrize("mode", ["per_batch_ic_block_sym", "per_tensor"])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_prologue_gives_the_bits_of_separate_ops_and_stores_its_results(isa, mode, threads):
    """Up to four rows, every thread runs the prologue for itself."""
    rng, width, chunks = np.random.default_rng(2), 200, [1, 1, 2, 4, 5, 30]
    inputs = [*rng.normal(size=(2, sum(chunks), width)), *np.zeros((3, sum(chunks), width))]
    norm = _native.Norm(rng.normal(size=width).astype(np.float32), None, 1e-5, False)
    form = replace(describe("int4", 32, False, "f16", "int8"), activations=mode)
    weight, _ = random_weight(form, width, width, rng)

    def run(*, fused):
        def add(program, views, out):
            branch, x, normed, total, product = views
            normed = _native.View(-1, 0, width) if fused else normed
            (steps := _native.RowSteps()).norm(branch, norm, normed)
            if not fused:
                program.row_steps(steps, False)
                steps = _native.RowSteps()
            steps.elementwise(normed, total, addend=x)
            if not fused:
                program.row_steps(steps, False)
            products = [_native.Product(weight, None, NONE, None, None, None, product)]
            program.matmul(total, norm, products, False, False, steps if fused else None)
            (last := _native.RowSteps()).concat([total, product], out)
            program.row_steps(last, False)

        return run_op(isa, add, inputs, 2 * width, threads=threads, chunks=chunks)

    np.testing.assert_array_equal(run(fused=True), run(fused=False))


def test_a_temporary_must_be_written_before_it_is_read(isa):
    program, steps = _native.Program(isa, 1, _native.CacheType.f32, [8, 8]), _native.RowSteps()
    steps.elementwise(_native.View(-1, 0, 8), _native.View(-2, 0, 8))
    with pytest.raises(ValueError, match="outside its buffer"):
        steps.elementwise(_native.View(-2, 1, 8), _native.View(1, 0, 8))
    with pytest.raises(ValueError, match="no such buffer"):
        program.row_steps(steps, False)
