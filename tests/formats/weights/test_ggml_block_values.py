import numpy as np
import pytest

from nspeed.formats.weights import codes
from nspeed.formats.weights.codes import decode
from nspeed.formats.weights.ggml_blocks import BLOCK_FORMATS
from support.weights.ggml_data import dequantized, random_blocks, to_codes


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_random_blocks_have_the_values_that_the_gguf_package_gives(name):
    data = random_blocks(name, 37, 768)
    np.testing.assert_array_equal(decode(BLOCK_FORMATS[name], to_codes(name, data, 768)), dequantized(name, data))


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_tiles_take_as_many_bytes_as_blocks(name):
    data = random_blocks(name, 32, 512)
    assert codes.pack(BLOCK_FORMATS[name], to_codes(name, data, 512)).nbytes == data.nbytes


def test_mxfp4_is_exact_at_every_scale_but_the_smallest():
    data = np.random.default_rng(0).integers(0, 256, (256, 17), np.uint8)
    data[:, 0] = np.arange(256)
    with np.errstate(over="ignore"):
        values = decode(BLOCK_FORMATS["MXFP4"], to_codes("MXFP4", data, 32))
    expected = dequantized("MXFP4", data)
    np.testing.assert_array_equal(values[1:], expected[1:])
    np.testing.assert_array_equal(values[0], 2 * expected[0])
