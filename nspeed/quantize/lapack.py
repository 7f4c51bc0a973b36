"""SciPy's LAPACK for use on our own threads."""

import ctypes
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from nspeed.formats.source import Floats


def without_blas_threads() -> AbstractContextManager[Any]:
    """BLAS's own threads spin while they wait, and the order of its sums depends on their number."""
    limit: AbstractContextManager[Any] = _libraries().limit(limits=1)
    return limit


def cholesky_in_place(matrix: Floats) -> bool:
    """Replaces the lower triangle by its factor, without the GIL. It is false if that is not positive definite."""
    assert matrix.dtype == np.float32
    assert matrix.flags.c_contiguous
    assert matrix.shape == (len(matrix), len(matrix))
    size, failed = ctypes.c_int(len(matrix)), ctypes.c_int()
    # LAPACK counts columns first, so this is its upper triangle.
    _spotrf()(b"U", ctypes.byref(size), matrix.ctypes.data, ctypes.byref(size), ctypes.byref(failed))
    return not failed.value


@functools.cache
def _libraries() -> Any:
    import scipy.linalg  # noqa: F401  # Its BLAS must be loaded before it can be limited.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@functools.cache
def _spotrf() -> Callable[..., None]:
    """SciPy's Python wrapper holds the GIL, so this takes the routine that it exports to Cython."""
    from scipy.linalg import cython_lapack

    capsule, api = cython_lapack.__pyx_capi__["spotrf"], ctypes.pythonapi
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", api))
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_void_p] * 4)(pointer_of(capsule, name))
