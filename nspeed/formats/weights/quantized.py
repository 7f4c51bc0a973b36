"""A tensor that is quantized already, whose codes go into a file as they are."""

from collections.abc import Callable
from dataclasses import dataclass

from nspeed.formats.source import Bytes, Floats, Tensor, matrix_shape
from nspeed.formats.weights import tiles
from nspeed.formats.weights.codes import Codes, decode
from nspeed.formats.weights.ggml_blocks import is_ggml_block, to_codes
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import InputRange, Tiled


@dataclass(frozen=True, kw_only=True)
class QuantizedTensor(Tensor):
    """`rows` gives the floats that it stands for, with its transform undone.

    `codes` and `packed` take a run of the rows of `matrix()`, and must be safe to call from several threads.
    """

    format: Tiled
    codes: Callable[[int, int], Codes]
    transform: InputTransform | None = None
    input_range: InputRange | None = None  # Of the transformed input, for static activation scales.
    packed: Callable[[int, int], Bytes] | None = None

    @staticmethod
    def of(
        shape: tuple[int, ...],
        format: Tiled,
        codes: Callable[[int, int], Codes] | None = None,
        transform: InputTransform | None = None,
        *,
        packed: Callable[[int, int], Bytes] | None = None,
        input_range: InputRange | None = None,
    ) -> "QuantizedTensor":
        """Takes `codes` or else `packed`, which gives the bytes that `save.pack` makes of those rows.

        `packed` is asked only for runs that start at a multiple of 16 rows, and stop at one or at the end.
        """
        if codes is None:
            if packed is None:
                raise TypeError("a quantized tensor needs codes or packed bytes")
            codes = _unpacking(format, *matrix_shape(shape), packed)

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
            packed=packed,
        )


def _unpacking(
    form: Tiled, rows: int, columns: int, packed: Callable[[int, int], Bytes]
) -> Callable[[int, int], Codes]:
    def codes(start: int, stop: int) -> Codes:
        first, last = start - start % tiles.PANEL_ROWS, min(stop + -stop % tiles.PANEL_ROWS, rows)
        data = packed(first, last)
        if is_ggml_block(form):
            parts = to_codes(form.name, data.reshape(last - first, -1), columns)
        else:
            parts = tiles.unpack(form, data, last - first, columns)
        return parts.rows(slice(start - first, stop - first))

    return codes
