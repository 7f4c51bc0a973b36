"""How best finds each matrix's bits. The oracles are real error feedback, and a search through every mix."""

import itertools

import numpy as np
import pytest

from nspeed.formats.save import QuantizedTensor
from nspeed.formats.weights.codes import Codes, decode
from nspeed.quantize import weight_types
from nspeed.quantize.calibration.hessian import Hessian
from nspeed.quantize.gptq import factor_hessian, round_gptq
from nspeed.quantize.mix.allocation import allocate_bits, stored_bytes
from nspeed.quantize.mix.probes import NOISY, ProbeNoise
from nspeed.quantize.rtn import round_to_nearest

WIDTH = 512
LADDER = [weight_types.integers(bits, 128, scale="f16") for bits in range(2, 9)]
INT3, INT8 = LADDER[1], LADDER[-1]


def held(matrix, shape=None):
    codes = round_to_nearest(INT8, matrix)
    return QuantizedTensor.of(shape or matrix.shape, INT8, lambda start, stop: codes.rows(slice(start, stop)))


def probe_errors(tensor, inputs):
    noisy = decode(NOISY, Codes.stacked(list(ProbeNoise(inputs, None).codes(tensor))))
    return noisy - tensor.read().reshape(noisy.shape)


def plain_errors(tensor):
    matrix = tensor.read().reshape(-1, tensor.shape[-1])
    return decode(INT3, round_to_nearest(INT3, matrix)) - matrix


def energy(errors, rows):
    return np.square(rows @ errors.T).mean()


@pytest.mark.parametrize("size", [0.3, 100], ids=["tiny", "huge"])
def test_probe_noise_spares_what_error_feedback_does(size):
    """Tokens share a mean, and every 128th is one that the others attend to."""
    random = np.random.default_rng(0)
    mean, sink = random.standard_normal((2, WIDTH), np.float32)
    inputs = random.standard_normal((8192, WIDTH), np.float32) + mean
    inputs[::128] = size * (sink + mean)
    tensor = held(random.standard_normal((256, WIDTH), np.float32))
    factor = factor_hessian(Hessian(inputs, 1.0).blocks(), 128, 0.01, True)
    real = decode(INT3, round_gptq(INT3, tensor.read(), factor)) - tensor.read()
    noisy, plain = probe_errors(tensor, [inputs[:256]]), plain_errors(tensor)

    assert max(energy(real, mean), energy(noisy, mean)) < 0.05 * energy(plain, mean)
    assert energy(noisy, inputs[0]) < energy(real, inputs[0]) < 0.5 * energy(plain, inputs[0])
    assert energy(noisy, inputs[1:128] - mean) == pytest.approx(energy(real, inputs[1:128] - mean), rel=0.35)


def test_each_matrix_of_a_stack_gets_noise_for_its_own_inputs():
    random = np.random.default_rng(1)
    means = random.standard_normal((3, WIDTH), np.float32)
    tensor = held(random.standard_normal((3 * 40, WIDTH), np.float32), (3, 40, WIDTH))
    errors = probe_errors(tensor, [random.standard_normal((256, WIDTH), np.float32) + mean for mean in means])
    losses = np.array([[energy(part, mean) for mean in means] for part in errors.reshape(3, 40, WIDTH)])
    assert losses.diagonal().max() < 0.05 * losses[~np.eye(3, dtype=bool)].min()


@pytest.mark.parametrize("inputs", [[], [np.zeros((64, WIDTH), np.float32)], [np.ones((7, WIDTH), np.float32)]])
def test_probe_noise_is_plain_rounding_where_the_inputs_tell_nothing(inputs):
    tensor = held(np.random.default_rng(2).standard_normal((16, WIDTH), np.float32))
    np.testing.assert_allclose(probe_errors(tensor, inputs), plain_errors(tensor), atol=0.03)


@pytest.mark.parametrize("seed", range(5))
def test_no_other_mix_of_that_size_loses_less(seed):
    random, shape = np.random.default_rng(seed), (64, WIDTH)
    matrix, losses = (
        random.standard_normal(shape, np.float32),
        dict(zip("abcd", 4 ** random.uniform(0, 4, 4), strict=True)),
    )
    no_feedback = factor_hessian(np.eye(WIDTH, dtype=np.float32), 128, 0.0, False)
    errors = {form: np.square(decode(form, round_gptq(form, matrix, no_feedback)) - matrix).mean() for form in LADDER}
    nbytes = int(4 * stored_bytes(INT8, shape) * random.uniform(0.3, 1))

    def total(mix):
        return sum(loss * errors[form] for loss, form in zip(losses.values(), mix, strict=True))

    fitting = [
        mix for mix in itertools.product(LADDER, repeat=4) if sum(stored_bytes(form, shape) for form in mix) <= nbytes
    ]
    chosen = tuple(allocate_bits(nbytes, dict.fromkeys(losses, LADDER), dict.fromkeys(losses, shape), losses).values())
    assert chosen in fitting
    assert total(chosen) == pytest.approx(min(map(total, fitting)), rel=0.02)
