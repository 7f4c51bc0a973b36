"""Runs single native ops on NumPy arrays, and makes random weights of any format."""

from types import SimpleNamespace

import numpy as np

from nspeed import _native
from nspeed.formats.weights import codes
from nspeed.formats.weights.codes import Codes, code_values, decode
from nspeed.formats.weights.trellis import with_states
from nspeed.formats.weights.weight_format import SUPER_GROUP, Plain, numpy_type
from nspeed.runtime.lowering import NativeWeights

ISAS = _native.available_isas()
NONE = _native.Activation.none


def native_weight(form, shape, data, transform=None, input_range=None):
    stored = SimpleNamespace(format=form, shape=shape, transform=transform, input_range=input_range)
    stored.data = lambda: data.reshape(-1).view(np.uint8)
    return NativeWeights({"w": stored}).matrix("w")


def random_codes(form, rows, columns, rng):
    usable = np.flatnonzero(np.isfinite(code_values(form)))
    spans = codes.panel_layout(form, columns).spans

    def numbers():
        sizes = rng.uniform(0.01, 0.1, (rows, spans))
        return (sizes if form.scale == "e8m0" else sizes * rng.choice([-1, 1], sizes.shape)).astype(
            numpy_type(form.scale)
        )

    zero_points = rng.integers(0, 1 << form.bits, (rows, spans), np.uint8)
    offsets = {"none": None, "zero_point": zero_points, "float": numbers()}[form.offset]
    factors = None
    if form.sub_bits:
        shape = (rows, spans, 1 if offsets is None else 2, SUPER_GROUP // form.group)
        factors = rng.integers(0, 1 << form.sub_bits, shape, np.uint8)
    if form.map == "trellis":
        bare = np.pad(rng.integers(0, 1 << form.bits, (rows, columns), np.uint8), ((0, -rows % 16), (0, 0)))
        return Codes(with_states(form, bare)[:rows], numbers())
    return Codes(rng.choice(usable, (rows, columns)).astype(np.uint8), numbers(), offsets, factors)


def random_weight(form, rows, columns, rng, **inputs):
    """The native weight, and its values."""
    if isinstance(form, Plain):
        stored = rng.normal(size=(rows, columns)).astype(numpy_type(form.number))
        return native_weight(form, (rows, columns), stored, **inputs), stored.astype(np.float32)
    parts = random_codes(form, rows, columns, rng)
    return native_weight(form, (rows, columns), codes.pack(form, parts), **inputs), decode(form, parts)


def run_op(isa, add_op, inputs, width, *, threads=1, cache="f32", chunks=None):
    """`add_op(program, views of the inputs, view of the result)`; the rows are fed in steps of the sizes `chunks`."""
    inputs = [np.ascontiguousarray(x, np.float32) for x in inputs]
    widths = [width, width, *(x.shape[1] for x in inputs)]
    program = _native.Program(isa, threads, _native.CacheType[cache], widths)
    output, result, *views = (_native.View(buffer, 0, size) for buffer, size in enumerate(widths))
    for x, view in zip(inputs, views, strict=True):
        program.embed(native_weight(Plain("f32"), x.shape, x), 1, view)
    add_op(program, views, result)
    program.select(result, output)
    rows = len(inputs[0])
    pages = [program.add_page() for _ in range(0, rows, _native.PAGE_TOKENS)][::-1]
    window_pages = [program.add_page(windowed=True) for _ in pages]
    out, past = np.empty((rows, width), np.float32), 0
    for count in chunks or [rows]:
        request = _native.Request([0] * count, past, past + count, count, pages, None, window_pages)
        program.run([request], out[past : past + count], False)
        past += count
    assert past == rows
    return out


def matmul(isa, weight, x, rows, *, two_terms=False, **options):
    def add(program, views, out):
        program.matmul(views[0], None, [_native.Product(weight, None, NONE, None, None, None, out)], two_terms, False)

    return run_op(isa, add, [x], rows, **options)
