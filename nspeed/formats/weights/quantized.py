"""A tensor that is quantized already, whose codes go into a file as they are."""

from collections.abc import Callable
from dataclasses import dataclass

from nspeed.formats.source import Floats, Tensor
from nspeed.formats.weights.codes import Codes, decode
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import InputRange, Tiled


@dataclass(frozen=True, kw_only=True)
class QuantizedTensor(Tensor):
    """`rows` gives the floats that it stands for, with its transform undone.

    `codes` takes a run of the rows of `matrix()`, and must be safe to call from several threads.
    """

    format: Tiled
    codes: Callable[[int, int], Codes]
    transform: InputTransform | None = None
    input_range: InputRange | None = None  # Of the transformed input, for static activation scales.

    @staticmethod
    def of(
        shape: tuple[int, ...],
        format: Tiled,
        codes: Callable[[int, int], Codes],
        transform: InputTransform | None = None,
        *,
        input_range: InputRange | None = None,
    ) -> "QuantizedTensor":
        def rows(start: int, stop: int) -> Floats:
            stored = decode(format, codes(start, stop))
            return transform.restore(stored) if transform else stored

        floats = Tensor.from_matrix(shape, rows)
        return QuantizedTensor(
            shape,
            floats.rows,
            matrix_rows=floats.matrix_rows,
            format=format,
            codes=codes,
            transform=transform,
            input_range=input_range,
        )
