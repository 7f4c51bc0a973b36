"""Writes a converted checkpoint: in one float type, exactly, or with the codes that it came with."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from nspeed.convert.quantized.keep_codes import METHOD_KEY, origins
from nspeed.convert.tensors import CheckpointTensor, Rearranged
from nspeed.errors import OptionError
from nspeed.formats.save import QuantizedTensor, float_formats, matrix_roles, save_model
from nspeed.formats.source import ModelSource, Progress, Tensor
from nspeed.formats.weights.codes import Codes
from nspeed.formats.weights.format_metadata import EXACT_KEY
from nspeed.formats.weights.weight_format import Compute, Format, Plain, numpy_type
from nspeed.quantize import weight_types
from nspeed.quantize.rtn import save_rounded
from nspeed.utils.validation import choose

log = logging.getLogger("nspeed")

FLOATS = {"f32": Plain("f32"), "f16": Plain("f16"), "bf16": Plain("bf16")}
_INT8_MAX = 127


def save_exact(path: Path, source: ModelSource, threads: int, progress: Progress | None) -> None:
    """Write each matrix in the narrowest type that changes none of its weights."""
    if METHOD_KEY in source.metadata:
        save_imported(path, source, None, None, threads, progress, advises=False)
        return
    formats = {name: _exact_format(source.tensors[name].matrix()) for name in matrix_roles(source)}
    marked = ModelSource({**source.metadata, EXACT_KEY: True}, source.tensors)
    save_model(path, marked, formats, threads=threads, progress=progress)


def _exact_format(matrix: Tensor) -> Format:
    """The values decide, not the checkpoint's type: an adapter or a family's mapping may have changed them."""
    for form in (FLOATS["bf16"], FLOATS["f16"]):
        blocks = (matrix.rows(*block) for block in matrix.blocks())
        with np.errstate(over="ignore"):
            if all(np.array_equal(rows.astype(numpy_type(form.number)).astype(np.float32), rows) for rows in blocks):
                return form
    return FLOATS["f32"]


def save_floats(path: Path, source: ModelSource, outtype: str, threads: int, progress: Progress | None) -> None:
    formats = float_formats(source, choose("outtype", outtype, ("f32", "f16", "bf16")))
    save_model(path, source, formats, threads=threads, progress=progress)


def save_imported(
    path: Path,
    source: ModelSource,
    outtype: str | None,
    compute: Compute | None,
    threads: int,
    progress: Progress | None,
    advises: bool = True,
) -> None:
    """Write a quantized checkpoint. `outtype` is for its float matrices, and None changes no weight.

    `advises` is for a caller that has the options which the notes name.
    """
    tensors = dict(source.tensors)
    formats: dict[str, Format] = {}
    for name in matrix_roles(source):
        if isinstance(tensor := tensors[name], QuantizedTensor):
            tensors[name] = _computed_in(tensor, compute)
        else:
            formats[name] = _unquantized_format(tensor, outtype, compute)
    source = ModelSource(source.metadata, tensors)
    save_rounded(path, source, formats, threads=threads, progress=progress)
    kept = [tensor.format for tensor in tensors.values() if isinstance(tensor, QuantizedTensor)]
    log.info("The codes of %d matrices are kept as they are.", len(kept))
    if advises and compute is None and any(form.map == "table" and form.compute != "int8" for form in kept):
        log.info("They run in floats. --compute_dtype int8 is faster, and rounds their table of values to bytes.")
    if advises and outtype is None and formats:
        types = " and ".join(sorted({form.label for form in formats.values()}))
        log.info("The other matrices stay %s. --outtype int8 makes the file smaller and faster.", types)


def _unquantized_format(tensor: Tensor, outtype: str | None, compute: Compute | None) -> Format:
    if outtype == "int8":
        return weight_types.describe("int8", weight_types.VOCABULARY_GROUP, False, "f16", compute or "int8")
    if outtype:
        return FLOATS[outtype]
    if isinstance(tensor, Rearranged) and not tensor.keeps_rows:  # Its values may have been computed.
        return FLOATS["f32"]
    types = {one.dtype.lower() if isinstance(one, CheckpointTensor) else "f32" for one in origins(tensor)}
    return FLOATS.get(types.pop() if len(types) == 1 else "f32", FLOATS["f32"])


def _computed_in(tensor: QuantizedTensor, compute: Compute | None) -> QuantizedTensor:
    if compute is None:
        return tensor
    form = replace(tensor.format, compute=compute)
    if compute != "int8" or form.map == "linear" or tensor.format.compute == "int8":
        return replace(tensor, format=form)
    if form.map != "table":
        raise OptionError(f"compute_dtype int8 cannot hold {form.name} weights. Use bf16, fp16 or fp32.")
    step = np.float32(max(map(abs, form.table)) / _INT8_MAX or 1)

    def codes(start: int, stop: int) -> Codes:
        parts = tensor.codes(start, stop)
        return replace(parts, scales=parts.scales * step)

    table = tuple(float(round(value / step)) for value in form.table)
    return QuantizedTensor.of(tensor.shape, replace(form, table=table), codes, tensor.transform)
