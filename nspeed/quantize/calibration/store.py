"""Weights for the kernels while a model is being quantized. Rounded matrices wait in a temporary file."""

import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from nspeed.formats.save import QuantizedTensor, check_finite
from nspeed.formats.source import Bytes, Tensor
from nspeed.formats.weights.codes import PANEL_ROWS, Codes, pack, panel_layout, unpack_rows
from nspeed.formats.weights.stored import HeldWeight
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import InputRange, Tiled
from nspeed.quantize.calibration.floats import FloatWeight, KeptWeight
from nspeed.utils.files import write_errors
from nspeed.utils.platform.mapping import MAP_ALIGNMENT, map_file


@dataclass(frozen=True)
class Placed:
    """Where a store's file holds a rounded matrix."""

    name: str
    format: Tiled
    transform: InputTransform | None
    offset: int
    end: int
    checksum: int


class Store(AbstractContextManager["Store"]):
    """`weights` has every tensor, as it was `put` or else as floats.

    Without a journal's `file`, it makes one with no name, so a kill leaves nothing.
    """

    def __init__(self, tensors: Mapping[str, Tensor], folder: Path, file: IO[bytes] | None = None) -> None:
        self.tensors, self._folder = tensors, folder
        with write_errors(folder):
            self._file = file or tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  # Closed by __exit__.
        self.weights: dict[str, HeldWeight] = {
            name: (KeptWeight if isinstance(one, QuantizedTensor) else FloatWeight).of(name, one)
            for name, one in tensors.items()
        }
        self.rounded: dict[str, QuantizedTensor] = {}
        self.placed: list[Placed] = []
        self.count: Callable[[int], None] = lambda _: None  # Hears how many weights each part of a matrix has.

    def put(
        self,
        name: str,
        form: Tiled,
        parts: Iterable[Codes],
        transform: InputTransform | None = None,
        input_range: InputRange | None = None,
    ) -> None:
        """`parts` are runs of rows, of any lengths."""
        offset, checksum = self._file.tell(), 0
        for part in _whole_panels(parts):
            check_finite(name, *part.as_floats())
            packed = pack(form, part).data
            checksum = zlib.crc32(packed, checksum)
            with write_errors(self._folder):
                self._file.write(packed)
                self._file.flush()
            self.count(part.codes.size)
        self.adopt(Placed(name, form, transform, offset, self._file.tell(), checksum), input_range)

    def adopt(self, placed: Placed, input_range: InputRange | None = None) -> None:
        """Takes a matrix that the file holds already."""
        name, form, shape = placed.name, placed.format, self.tensors[placed.name].shape
        lead, panel_bytes = placed.offset % MAP_ALIGNMENT, panel_layout(form, shape[-1]).nbytes

        def data() -> Bytes:
            # Mapped anew for each use, so that its pages leave this process's memory afterwards.
            start = placed.offset - lead
            mapped = map_file(self._file.fileno(), start, placed.end - start)
            return np.frombuffer(mapped, np.uint8, offset=lead)

        def panels(start: int, stop: int) -> Bytes:
            return data().reshape(-1, panel_bytes)[start // PANEL_ROWS : -(-stop // PANEL_ROWS)]

        codes = partial(unpack_rows, form, shape[-1], lambda start, stop: data()[start:stop])
        tensor = QuantizedTensor.of(shape, form, codes, placed.transform, input_range=input_range)
        self.rounded[name] = replace(tensor, panels=panels)
        self.weights[name] = HeldWeight(shape, form, data, tensor.read, placed.transform, input_range)
        self.placed.append(placed)

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):  # After a full disk, closing fails in the same way.
            self._file.close()


def _whole_panels(parts: Iterable[Codes]) -> Iterator[Codes]:
    """The same rows, in runs that the kernels' tiles can be packed from."""
    rest: Codes | None = None
    for part in parts:
        joined = part if rest is None else Codes.stacked([rest, part])
        whole = len(joined.codes) - len(joined.codes) % PANEL_ROWS
        rest = joined.rows(slice(whole, None)) if whole < len(joined.codes) else None
        if whole:
            yield joined.rows(slice(whole))
    if rest is not None:
        yield rest
