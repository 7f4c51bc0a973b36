import numpy as np
import pytest

from nspeed.formats.weights.weight_format import Plain, Tiled
from support.kernels import ISAS, matmul, random_weight, run_op
from support.weights.activations import rounded
from support.weights.transforms import dense, random_transform

pytestmark = pytest.mark.parametrize("isa", ISAS)

INT4 = Tiled("int4", 4, 32, bias=8)
CHUNKS = [1, 2, 4, 5, 38]
TRANSFORMS = [
    (83, {"scales": False}),
    (83, {"order": False}),
    (83, {}),
    (48, {"hadamard": 16}),
    (96, {"hadamard": 32, "order": False}),
    (192, {"hadamard": 64, "order": False, "scales": False}),
    (384, {"hadamard": 128, "scales": False}),
    (512, {"hadamard": 256}),
]


@pytest.mark.parametrize(("width", "parts"), TRANSFORMS)
def test_the_product_reads_the_transformed_input(isa, width, parts):
    rng = np.random.default_rng(0)
    transform, x = random_transform(width, rng, **parts), rng.normal(size=(sum(CHUNKS), width)).astype(np.float32)
    exact = x @ dense(transform, width).T
    # Rounding can go either way at a tie, which moves one input by a step.
    cases = [(Plain("f32"), False, exact, 1e-6), (INT4, False, rounded(exact, INT4.activations, 32), 5e-4)]
    for form, two_terms, seen, tolerance in [*cases, (INT4, True, exact, 1e-4)]:
        weight, values = random_weight(form, 70, width, rng, transform=transform)
        found = matmul(isa, weight, x, 70, two_terms=two_terms)
        assert np.linalg.norm(found - seen @ values.T) < tolerance * np.linalg.norm(found)
        assert np.array_equal(matmul(isa, weight, x, 70, two_terms=two_terms, chunks=CHUNKS, threads=3), found)


@pytest.mark.parametrize(("width", "parts"), TRANSFORMS)
def test_a_lookup_restores_the_row(isa, width, parts):
    rng = np.random.default_rng(0)
    transform = random_transform(width, rng, **parts)
    table, values = random_weight(INT4, 20, width, rng, transform=transform)
    found = run_op(isa, lambda program, _, out: program.embed(table, 1, out, 2.0), [values], width)
    np.testing.assert_allclose(found, 2 * values @ dense(transform, width), atol=1e-5)
