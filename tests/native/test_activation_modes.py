from dataclasses import replace

import numpy as np
import pytest

from nspeed import _native
from nspeed.formats.weights.ggml_blocks import BLOCK_FORMATS
from nspeed.formats.weights.weight_format import DEFAULT_ACTIVATIONS, Tiled
from nspeed.quantize.weight_types import describe
from support.kernels import ISAS, matmul, random_weight
from support.weights.activations import MODES, rounded

pytestmark = pytest.mark.parametrize("isa", ISAS)

INT8 = Tiled("int8", 8, 0, bias=128)
FORMATS = [
    INT8,
    Tiled("int4", 4, 32, bias=8, offset="zero_point"),
    Tiled("int3", 3, 256, offset="float"),
    BLOCK_FORMATS["IQ4_NL"],
    BLOCK_FORMATS["Q4_K"],
]
# In the default mode these leave headroom, which test_matmul.py simulates.
TRELLISES = [describe("tcq4", 0, False, "f16", "int8"), describe("tcq5", 32, False, "f16", "int8")]
ROWS, COLUMNS, CHUNKS = 83, 300, [1, 2, 3, 5, 41]
RANGE = (-1.5, 6.0)


def inputs(rng):
    x = rng.normal(1, 1, (sum(CHUNKS), COLUMNS)) * rng.uniform(0.1, 3, (sum(CHUNKS), 1))
    x[0], x[4, :128], x[5] = 0, 0, -np.abs(x[5])
    return x.astype(np.float32)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_rounds_as_the_simulation_does(isa, mode):
    rng = np.random.default_rng(0)
    x = inputs(rng)
    for form in FORMATS if mode == DEFAULT_ACTIVATIONS else FORMATS + TRELLISES:
        weight, values = random_weight(replace(form, activations=mode), ROWS, COLUMNS, rng, input_range=RANGE)
        block = min(form.group or 128, 128)
        seen = np.vstack([rounded(part, mode, block, RANGE) for part in np.vsplit(x, np.cumsum(CHUNKS)[:-1])])
        found = matmul(isa, weight, x, ROWS, chunks=CHUNKS)
        np.testing.assert_allclose(found, seen @ values.T, atol=1e-6 * (np.abs(x) @ np.abs(values).T).max())
        assert np.array_equal(matmul(isa, weight, x, ROWS, chunks=CHUNKS, threads=3), found)
        assert np.array_equal(matmul(isa, weight, x, ROWS), found) == ("batch" in mode or "static" in mode)


@pytest.mark.parametrize("mode", MODES)
def test_a_nan_is_passed_on(isa, mode):
    rng = np.random.default_rng(0)
    x = inputs(rng)
    x[7, 200] = np.nan
    weight, _ = random_weight(replace(INT8, activations=mode), ROWS, COLUMNS, rng, input_range=RANGE)
    assert np.flatnonzero(np.isnan(matmul(isa, weight, x, ROWS)).any(axis=1)).tolist() == [7]


def test_a_stack_refuses_scales_that_tokens_share(isa):
    weight, _ = random_weight(replace(INT8, activations="per_tensor"), 32, 16, np.random.default_rng(0))
    program = _native.Program(isa, 1, _native.CacheType.f32, [32, 32, 32])
    with pytest.raises(ValueError, match="cannot share activation scales"):
        program.head_linear(_native.View(1, 0, 32), weight, 2, _native.View(2, 0, 32), False)
