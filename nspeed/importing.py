"""Writes a checkpoint that was quantized already: its codes as they are, and the rest as the user chooses."""

import logging
import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np

from nspeed.convert.quantized.keep import METHOD_KEY, origins
from nspeed.convert.tensors import CheckpointTensor, Rearranged
from nspeed.errors import OptionError
from nspeed.formats.codes import Codes
from nspeed.formats.metadata import get_str
from nspeed.formats.quantized import QuantizedTensor
from nspeed.formats.save import matrix_roles
from nspeed.formats.source import ModelSource, Progress, Tensor
from nspeed.formats.weight_format import PER_CHANNEL, Compute, Format, Plain
from nspeed.quantize import catalog
from nspeed.quantize.nearest import save_rounded
from nspeed.runtime.hardware import default_threads
from nspeed.spelling import choose

log = logging.getLogger("nspeed")

_FLOATS = {"f32": Plain("f32"), "f16": Plain("f16"), "bf16": Plain("bf16")}
_COMPUTES: dict[str, Compute] = {name: name for name in get_args(Compute)}
_LARGEST_BYTE = 127


def is_imported(source: ModelSource) -> bool:
    return METHOD_KEY in source.metadata


@dataclass(frozen=True)
class Import:
    """`outtype` is for the matrices that have no codes. Where a choice is None, no weight changes its value."""

    outtype: str | None
    compute: Compute | None

    @staticmethod
    def of(outtype: str | None, compute_dtype: str) -> "Import":
        compute = choose("compute_dtype", compute_dtype, ("auto", *_COMPUTES))
        return Import(
            None if outtype is None else choose("outtype", outtype, (*_FLOATS, "int8")), _COMPUTES.get(compute)
        )

    def refuse_for_floats(self, model: object) -> None:
        if self.outtype == "int8" or self.compute:
            option = "compute_dtype" if self.compute else "outtype int8"
            raise OptionError(
                f"{option} is for a checkpoint that is quantized already, and {model} is not. Use ns-quantize."
            )

    def file_name(self, source: ModelSource, model: str) -> str:
        """The method, the format of most weights, and what the user chose."""
        method, counts = get_str(source.metadata, METHOD_KEY), Counter[str]()
        for tensor in source.tensors.values():
            if isinstance(tensor, QuantizedTensor):
                form = tensor.format
                counts[f"{form.name}-{'pc' if form.group == PER_CHANNEL else f'g{form.group}'}"] += math.prod(
                    tensor.shape
                )
        words = [model] if method in model.lower() else [model, method]
        words.append(counts.most_common(1)[0][0] if counts else "decoded")
        words += (f"{word}_{value}" for word, value in (("rest", self.outtype), ("compute", self.compute)) if value)
        return "-".join(words) + ".gguf"

    def save(self, source: ModelSource, path: Path, progress: Progress | None) -> None:
        tensors = dict(source.tensors)
        formats: dict[str, Format] = {}
        for name in matrix_roles(source):
            if isinstance(tensor := tensors[name], QuantizedTensor):
                tensors[name] = _computed_in(tensor, self.compute)
            else:
                formats[name] = self._leftover_format(tensor)
        source = ModelSource(source.metadata, tensors)
        save_rounded(path, source, formats, threads=default_threads(), progress=progress)
        kept = [tensor.format for tensor in tensors.values() if isinstance(tensor, QuantizedTensor)]
        log.info("The codes of %d matrices are kept as they are.", len(kept))
        if self.compute is None and any(form.map == "table" for form in kept):
            log.info("They run in floats. --compute_dtype int8 is faster, and rounds their table of values to bytes.")
        if self.outtype is None and formats:
            types = " and ".join(sorted({form.label for form in formats.values()}))
            log.info("The other matrices stay %s. --outtype int8 makes the file smaller and faster.", types)

    def _leftover_format(self, tensor: Tensor) -> Format:
        if self.outtype == "int8":
            return catalog.describe("int8", catalog.VOCABULARY_GROUP, False, "f16", self.compute or "int8")
        if self.outtype:
            return _FLOATS[self.outtype]
        if isinstance(tensor, Rearranged) and not tensor.keeps_rows:  # Its values may have been computed.
            return _FLOATS["f32"]
        types = {one.dtype.lower() if isinstance(one, CheckpointTensor) else "f32" for one in origins(tensor)}
        return _FLOATS.get(types.pop() if len(types) == 1 else "f32", _FLOATS["f32"])


def _computed_in(tensor: QuantizedTensor, compute: Compute | None) -> QuantizedTensor:
    if compute is None:
        return tensor
    form = replace(tensor.format, compute=compute)
    if compute != "int8" or form.map == "linear":
        return replace(tensor, format=form)
    if form.map != "table":
        raise OptionError(f"compute_dtype int8 cannot hold {form.name} weights. Use bf16, fp16 or fp32.")
    step = np.float32(max(map(abs, form.table)) / _LARGEST_BYTE or 1)

    def codes(start: int, stop: int) -> Codes:
        parts = tensor.codes(start, stop)
        return replace(parts, scales=parts.scales * step)

    table = tuple(float(round(value / step)) for value in form.table)
    return QuantizedTensor.of(tensor.shape, replace(form, table=table), codes, tensor.transform)
