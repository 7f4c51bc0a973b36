"""Weights for the kernels while a model is being quantized. Rounded matrices wait in a temporary file."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from nspeed.errors import ModelFileError
from nspeed.formats.save import QuantizedTensor, check_finite
from nspeed.formats.source import Bytes, Floats, Tensor
from nspeed.formats.weights.codes import PANEL_ROWS, Codes, pack, unpack_rows
from nspeed.formats.weights.stored import HeldWeight
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import Plain, Tiled


class Store(AbstractContextManager["Store"]):
    """`weights` has every tensor, as it was `put` or else as floats. The file has no name, so a kill leaves nothing."""

    def __init__(self, tensors: Mapping[str, Tensor], folder: Path) -> None:
        self._folder = folder
        with self._explained():
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  # Closed by __exit__.
        self.weights = {name: _as_floats(name, tensor) for name, tensor in tensors.items()}
        self.rounded: dict[str, QuantizedTensor] = {}

    def put(self, name: str, form: Tiled, parts: Iterable[Codes], transform: InputTransform | None = None) -> None:
        """`parts` are runs of rows, of any lengths."""
        shape, offset = self.weights[name].shape, self._file.tell()
        for part in _whole_panels(parts):
            check_finite(name, *part.as_floats())
            with self._explained():
                self._file.write(pack(form, part).data)
                self._file.flush()
        end, lead = self._file.tell(), offset % mmap.ALLOCATIONGRANULARITY

        def data() -> Bytes:
            # Mapped anew for each use, so that its pages leave this process's memory afterwards.
            mapped = mmap.mmap(self._file.fileno(), lead + end - offset, access=mmap.ACCESS_READ, offset=offset - lead)
            return np.frombuffer(mapped, np.uint8, offset=lead)

        codes = partial(unpack_rows, form, shape[-1], lambda start, stop: data()[start:stop])
        self.rounded[name] = QuantizedTensor.of(shape, form, codes, transform)
        self.weights[name] = HeldWeight(shape, form, data, self.rounded[name].read, transform)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ModelFileError(f"Cannot write temporary data in {self._folder}: {error.strerror}.") from None

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):  # After a full disk, closing fails in the same way.
            self._file.close()


def _as_floats(name: str, tensor: Tensor) -> HeldWeight:
    def read() -> Floats:
        values = np.ascontiguousarray(tensor.read())
        check_finite(name, values)
        return values

    return HeldWeight(tensor.shape, Plain("f32"), lambda: read().reshape(-1).view(np.uint8), read)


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
