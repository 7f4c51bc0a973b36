"""Trellis formats, against a decoder that follows docs/file-format.md one bit at a time."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest

import nspeed
from nspeed.formats.weights import format_metadata
from nspeed.formats.weights.codes import decode, pack, unpack, unpack_rows
from nspeed.quantize.weight_types import TRELLISES, describe
from support.kernels import ISAS, native_weight, random_codes, run_op

FORMATS = [describe(name, 0, False, "f16", "int8") for name in TRELLISES]
TCQ4 = describe("tcq4", 32, False, "f16", "int8")


def stored_code(planes, bits, row, column):
    at, tile, code, low = column // 16 * 32 * bits, column % 16 // 4, 0, 0
    for width in (width for width in (4, 2, 1) if bits & width):
        if width == 1:
            field = planes[at + row % 8 * 4 + column % 4] >> row // 8 * 4 + tile
        else:
            field = planes[at + tile * width // 8 * 64 + row * 4 + column % 4] >> tile * width % 8
        code |= field % (1 << width) << low
        at, low = at + 32 * width, low + width
    return code


def walk_ring(form, stored):
    """The values of one input in the 16 rows of a panel."""
    top, values = 1 << form.bits - 1, [0] * 16
    b1, b2 = stored[7] // top, stored[15] // top
    for row in (0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15):
        path, rest = divmod(stored[row], top)
        if form.bits in (2, 4) and row:
            rest ^= stored[row - 1] % top
        value = form.table[(path ^ b2) * top + rest]
        values[row] = -1 - value if b1 else value
        b1, b2 = path, b1
    return values


@pytest.mark.parametrize("form", FORMATS, ids=TRELLISES)
def test_any_bytes_decode_as_the_file_format_says(form):
    planes = np.random.default_rng(form.bits).integers(0, 256, (2, 3 * 32 * form.bits), np.uint8)
    data = np.hstack([np.ones((2, 16), np.float16).view(np.uint8), planes])
    expected = np.hstack(
        [
            [walk_ring(form, [stored_code(panel, form.bits, row, column) for row in range(16)]) for column in range(48)]
            for panel in planes.tolist()
        ]
    ).T
    parts = unpack(form, data, 32, 48)
    np.testing.assert_array_equal(decode(form, parts), expected)
    np.testing.assert_array_equal(pack(form, parts), data)
    weight = native_weight(form, (32, 48), data)
    for isa in ISAS:
        found = run_op(isa, lambda program, _, out: program.embed(weight, 1, out), [np.zeros((32, 1))], 48)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("form", FORMATS, ids=TRELLISES)
@pytest.mark.parametrize(("start", "stop"), [(0, 37), (5, 6), (15, 33)])
def test_any_run_of_rows_has_the_codes_that_were_packed(form, start, stop):
    parts = random_codes(form, 37, 21, np.random.default_rng(0))
    data = pack(form, parts).reshape(-1)
    found = unpack_rows(form, 21, lambda begin, end: data[begin:end], start, stop)
    np.testing.assert_array_equal(found.codes, parts.codes[start:stop], strict=True)


def test_rows_that_were_parted_from_their_panel_are_not_packed():
    parts = random_codes(TCQ4, 32, 32, np.random.default_rng(0))
    with pytest.raises(ValueError, match="not a path"):
        pack(TCQ4, parts.rows(slice(8, 24)))


@pytest.mark.parametrize(
    "change",
    [
        {"bits": 6, "table": (0.0,) * 64},
        {"table": (0.0,) * 8},
        {"table": (32.0,) * 16},
        {"table": (-33.0,) * 16},
        {"table": (0.5,) * 16},
        {"bias": 8},
        {"offset": "float"},
        {"sub_bits": 6},
    ],
    ids=lambda change: str(change)[:20],
)
def test_a_trellis_that_the_kernels_cannot_hold_is_refused(change):
    form = replace(TCQ4, **change)
    with pytest.raises(nspeed.ModelFileError, match=r"damaged: .*trellis"):
        format_metadata.from_json(json.dumps({"formats": [asdict(form)], "tensors": {}}))
    with pytest.raises(ValueError, match="trellis"):
        native_weight(form, (16, 32), np.zeros(288, np.uint8))
