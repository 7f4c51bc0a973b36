"""Attention whose values are the ends of its keys, as in MLA."""

import numpy as np
import pytest
from native.test_attention import CACHE_TYPES, as_cached

from support import graphs
from support.kernels import ISAS, run_op


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("cache", [*CACHE_TYPES, "int8_rotated"])
@pytest.mark.parametrize(("dim", "value_dim"), [(80, 64), (27, 22)])
def test_values_are_read_from_the_cached_keys(isa, cache, dim, value_dim):
    rng, heads, chunks = np.random.default_rng(0), 5, [1, 2, 7, 23, 1, 221, 1, 1, 40]
    q, k = (rng.normal(size=(sum(chunks), width)).astype(np.float32) for width in (heads * dim, dim))

    def run(**options):
        def add(program, views, out):
            program.attention(*views, heads, 1, 0.2, None, False, out, values_in_keys=True)

        return run_op(isa, add, [q, k, k[:, -value_dim:]], heads * value_dim, cache=cache, **options)

    cached = as_cached(k, cache.removesuffix("_rotated"), dim)  # A rotation would mix the value with the rest.
    together = run()
    np.testing.assert_allclose(together, graphs.attention(q, cached, cached[:, -value_dim:], heads, 1, 0.2), atol=2e-5)
    np.testing.assert_array_equal(run(chunks=chunks, threads=3), together)
