"""Tensors that a file holds as ggml blocks. The kernels cannot read them from the map, so they are re-tiled at load."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nspeed.errors import ModelFileError
from nspeed.formats.gguf.reader import GgufFile
from nspeed.formats.gguf.spec import GGML_TYPES, GgmlType
from nspeed.formats.source import Bytes, Floats, matrix_shape
from nspeed.formats.weights import codes
from nspeed.formats.weights.codes import Codes, decode
from nspeed.formats.weights.ggml_readers import BlockReader, block_reader
from nspeed.formats.weights.stored import CopiedWeight, Weight, load_copies
from nspeed.formats.weights.weight_format import Tiled

_CACHE_SCALE = re.compile(r"blk\.\d+\.attn_([kv])\.\1_scale")


@dataclass(frozen=True)
class GgmlWeight(CopiedWeight):
    format: Tiled
    kind: GgmlType
    reader: BlockReader = field(compare=False, repr=False)
    # Each multiplies an equal share of the stored rows, such as one expert's.
    outer_scales: Floats | None = field(default=None, kw_only=True, compare=False, repr=False)

    def data(self) -> Bytes:
        return retiled([self], threads=1)[0].data() if self.panels is None else super().data()

    def stored_values(self, start: int, stop: int) -> Floats:
        with np.errstate(invalid="ignore", over="ignore"):
            if len(self.shape) == 1:
                return decode(self.format, self.codes(0, 1))[0, start:stop]
            return decode(self.format, self.codes(start, stop))

    def codes(self, start: int, stop: int) -> Codes:
        parts = self.reader.codes(self._blocks(start, stop))
        if self.outer_scales is None:
            return parts
        share = matrix_shape(self.file.tensors[self.name].shape)[0] // len(self.outer_scales)
        rows = np.concatenate([np.arange(run.start, run.stop) for run in self._stored_runs(start, stop)])
        return replace(parts, scales=parts.scales * self.outer_scales[rows // share, None])

    def _stored_runs(self, start: int, stop: int) -> Iterable[range]:
        """Which of the file's rows these are."""
        return [range(start, stop)]

    def _blocks(self, start: int, stop: int) -> Bytes:
        size = self.kind.nbytes(self.shape[-1:])
        runs = [self.file.read(self.name, run.start * size, run.stop * size) for run in self._stored_runs(start, stop)]
        data = runs[0] if len(runs) == 1 else np.concatenate(runs)
        return data.reshape(-1, size // self.kind.block_bytes, self.kind.block_bytes)

    def fill(self, start: int, stop: int) -> None:
        assert self.panels is not None
        panels = self.panels[start // codes.PANEL_ROWS : codes.ceil_div(stop, codes.PANEL_ROWS)]
        if self.reader.fill:
            blocks = self._blocks(start, stop)
            if missing := -len(blocks) % codes.PANEL_ROWS:
                blocks = np.pad(blocks, ((0, missing), (0, 0), (0, 0)))
            self.reader.fill(blocks, panels)
        else:
            panels[...] = codes.pack(self.format, self.codes(start, stop))
        if not _are_finite(self.format, panels[:, : codes.panel_layout(self.format, self.shape[-1]).offsets_end]):
            raise ModelFileError(f"{self.file.path} is damaged: {self.name} holds NaN or infinity. Fetch it again.")


def _are_finite(form: Tiled, numbers: Bytes) -> bool:
    if form.scale == "f16":  # One whose exponent is all ones is NaN or infinite.
        return bool((numbers.view(np.uint16) & 0x7C00).max() < 0x7C00)
    return form.scale != "f32" or bool(np.isfinite(numbers.view(np.float32)).all())


def open_ggml_weight(file: GgufFile, name: str) -> GgmlWeight:
    info = file.tensors[name]
    kind = GGML_TYPES[info.ggml_type]
    if (reader := block_reader(kind.name)) is None:
        raise ModelFileError(
            f"{file.path} holds {name} as {kind.name}, which nspeed does not read. "
            "Use a file of another type, such as Q4_K_M, or convert the checkpoint with ns-convert."
        )
    return GgmlWeight(file, name, info.shape, reader.format, kind, reader)


def with_outer_scales(stored: Mapping[str, Weight]) -> dict[str, Weight]:
    """Joins each NVFP4 or fp8 matrix with the scale that llama.cpp keeps beside it.

    Activations and the cache are rounded in our own way, so their scales are left out.
    """
    weights = {name: weight for name, weight in stored.items() if not _CACHE_SCALE.fullmatch(name)}
    for name, weight in stored.items():
        if not (isinstance(weight, GgmlWeight) and weight.reader.takes_scale and name.endswith(".weight")):
            continue
        layer = name.removesuffix("weight")
        weights.pop(f"{layer}input_scale", None)
        if (scales := weights.pop(f"{layer}scale", None)) is None:
            continue
        if scales.shape not in ((1,), (math.prod(weight.shape[:-2]),)):
            raise ModelFileError(
                f"{weight.file.path} is damaged: {scales.name} has the shape {list(scales.shape)}, "
                f"and not one scale for each matrix of {name}. Fetch it again."
            )
        weights[name] = replace(weight, outer_scales=scales.read())
    return weights


def retiled(matrices: Sequence[GgmlWeight], threads: int) -> list[GgmlWeight]:
    return load_copies(matrices, threads) if matrices else []
