"""A host program's floating-point mode does not reach the kernels."""

import ctypes
import ctypes.util
import platform
import sys
from pathlib import Path

import numpy as np

import nspeed

MODEL = Path(__file__).parents[1] / "released/v1-int4.gguf"


def c_library_and_directed_rounding():
    if sys.platform == "win32":
        return ctypes.CDLL("ucrtbase"), 0x200
    return ctypes.CDLL(ctypes.util.find_library("m")), 0x800 if platform.machine() == "x86_64" else 0x400000


def test_the_callers_rounding_mode_changes_no_logit_and_is_kept():
    library, directed = c_library_and_directed_rounding()
    with nspeed.load(MODEL, threads=1) as model:
        expected = model.logits([1, 5, 9, 13])
        before = library.fegetround()
        assert library.fesetround(directed) == 0
        try:
            logits, after = model.logits([1, 5, 9, 13]), library.fegetround()
        finally:
            library.fesetround(before)
    np.testing.assert_array_equal(logits, expected)
    assert after == directed
