import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nspeed.formats.weights import codes as tiles
from nspeed.formats.weights.codes import Codes
from nspeed.formats.weights.weight_format import Tiled
from support.kernels import random_codes

ONE_LEVEL = st.builds(
    Tiled,
    name=st.just("one level"),
    bits=st.integers(2, 8),
    group=st.sampled_from([0, 16, 32, 64, 128, 256]),
    scale=st.sampled_from(["f32", "f16", "bf16", "e8m0"]),
    offset=st.sampled_from(["none", "zero_point", "float"]),
)
TWO_LEVELS = st.builds(
    Tiled,
    name=st.just("two levels"),
    bits=st.integers(2, 8),
    group=st.sampled_from([16, 32]),
    offset=st.sampled_from(["none", "float"]),
    sub_bits=st.integers(4, 8),
)


@given(ONE_LEVEL | TWO_LEVELS, st.integers(1, 50), st.integers(1, 800), st.integers(0, 1000))
def test_unpack_undoes_pack(form, rows, columns, seed):
    parts = random_codes(form, rows, columns, np.random.default_rng(seed))
    again = tiles.unpack(form, tiles.pack(form, parts), rows, columns)
    for field in ("codes", "scales", "offsets", "factors"):
        np.testing.assert_array_equal(getattr(again, field), getattr(parts, field), strict=True)


@given(st.integers(2, 8), st.integers(0, 15), st.integers(0, 31), st.integers(0, 7))
def test_each_bit_lies_where_the_file_format_says(bits, row, column, bit):
    bit %= bits
    codes = np.zeros((16, 32), np.uint8)
    codes[row, column] = 1 << bit
    packed = tiles.pack(Tiled("", bits, 32), Codes(codes, np.zeros((16, 1), np.float16)))[0]
    assert len(packed) == 32 + 16 * 32 * bits // 8

    unit, tile = column // 16, column % 16 // 4
    at = 32 + unit * 32 * bits
    for width in (width for width in (8, 4, 2, 1) if bits & width):
        if bit < width:
            break
        at, bit = at + 32 * width, bit - width
    if width == 1:
        at, shift = at + row % 8 * 4 + column % 4, row // 8 * 4 + tile
    else:
        at, shift = at + tile * width // 8 * 64 + row * 4 + column % 4, tile * width % 8 + bit
    assert {int(index): int(packed[index]) for index in np.flatnonzero(packed)} == {at: 1 << shift}
