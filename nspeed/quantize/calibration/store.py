"""Weights for the kernels while a model is being quantized. Rounded matrices wait in a temporary file."""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from nspeed.errors import ModelFileError
from nspeed.formats.save import check_finite, pack
from nspeed.formats.source import Bytes, Floats, Tensor, matrix_shape
from nspeed.formats.weights import tiles
from nspeed.formats.weights.codes import Codes
from nspeed.formats.weights.ggml_blocks import is_ggml_block
from nspeed.formats.weights.quantized import QuantizedTensor
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import Format, InputRange, Plain, Tiled


@dataclass(frozen=True)
class HeldWeight:
    shape: tuple[int, ...]
    format: Format
    data: Callable[[], Bytes]
    read: Callable[[], Floats]
    transform: InputTransform | None = None
    input_range: InputRange | None = None


class Store(Mapping[str, HeldWeight]):
    """Every tensor of a model: as it was `put`, or else as floats. The file has no name, so a kill leaves nothing."""

    def __init__(self, tensors: Mapping[str, Tensor], folder: Path) -> None:
        self._tensors, self._folder = tensors, folder
        with self._explained():
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  # Closed by __exit__.
        self._held: dict[str, HeldWeight] = {}
        self.rounded: dict[str, QuantizedTensor] = {}

    def put(
        self,
        name: str,
        form: Tiled,
        parts: Iterable[Codes],
        transform: InputTransform | None = None,
        input_range: InputRange | None = None,
    ) -> None:
        """`parts` are runs of rows, of any lengths."""
        shape, offset = self._tensors[name].shape, self._file.tell()
        rows, columns = matrix_shape(shape)
        for part in _whole_panels(parts):
            check_finite(name, *(some.astype(np.float32) for some in (part.scales, part.offsets) if some is not None))
            self._write(tiles.pack(form, part))

        def panels() -> Bytes:
            # Mapped anew for each use, so that its pages leave this process's memory afterwards.
            lead, tiled = offset % mmap.ALLOCATIONGRANULARITY, tiles.tiled_shape(form, rows, columns)
            length = lead + tiled[0] * tiled[1]
            mapped = mmap.mmap(self._file.fileno(), length, access=mmap.ACCESS_READ, offset=offset - lead)
            return np.frombuffer(mapped, np.uint8, offset=lead).reshape(tiled)

        def packed(start: int, stop: int) -> Bytes:
            data = np.array(panels()[start // tiles.PANEL_ROWS : tiles.ceil_div(stop, tiles.PANEL_ROWS)])
            # The kernels read tiles, while a file holds a ggml type in its own blocks.
            return pack(form, tiles.unpack(form, data, stop - start, columns)) if is_ggml_block(form) else data

        tensor = QuantizedTensor.of(shape, form, None, transform, packed=packed, input_range=input_range)
        self.rounded[name] = tensor
        self._held[name] = HeldWeight(shape, form, lambda: panels().reshape(-1), tensor.read, transform, input_range)

    def _write(self, data: Bytes) -> None:
        with self._explained():
            self._file.write(data.data)
            self._file.flush()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ModelFileError(f"Cannot write temporary data in {self._folder}: {error.strerror}.") from None

    def __getitem__(self, name: str) -> HeldWeight:
        if name in self._held:
            return self._held[name]
        tensor = self._tensors[name]

        def read() -> Floats:
            values = np.ascontiguousarray(tensor.read())
            check_finite(name, values)
            return values

        return HeldWeight(tensor.shape, Plain("f32"), lambda: read().reshape(-1).view(np.uint8), read)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):  # After a full disk, closing fails in the same way.
            self._file.close()


def _whole_panels(parts: Iterable[Codes]) -> Iterator[Codes]:
    rest: Codes | None = None
    for part in parts:
        joined = part if rest is None else Codes.stacked([rest, part])
        whole = len(joined.codes) - len(joined.codes) % tiles.PANEL_ROWS
        rest = joined.rows(slice(whole, None)) if whole < len(joined.codes) else None
        if whole:
            yield joined.rows(slice(whole))
    if rest is not None:
        yield rest
