"""Weight formats as descriptions. The kernels read these fields, and know no format by name."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Number: TypeAlias = Literal["f32", "f16", "bf16", "e8m0"]
Compute: TypeAlias = Literal["int8", "f32", "f16", "bf16"]
CodeMap: TypeAlias = Literal["linear", "table", "e4m3", "e5m2", "trellis"]
Offset: TypeAlias = Literal["none", "zero_point", "float"]
# How int8 compute rounds its inputs. A "batch" is one token, and an "ic_block" a group of inputs.
Activations: TypeAlias = Literal[
    "per_batch_ic_block_sym",
    "per_batch_ic_block",
    "per_batch_sym",
    "per_batch",
    "per_ic_block_sym",
    "per_ic_block",
    "per_tensor_sym",
    "per_tensor",
    "static_sym",
    "static",
]
InputRange: TypeAlias = tuple[float, float]  # The least and the greatest input that a static scale covers.

DEFAULT_ACTIVATIONS: Activations = "per_batch_ic_block_sym"
NUMBER_BYTES: dict[Number, int] = {"f32": 4, "f16": 2, "bf16": 2, "e8m0": 1}
PER_CHANNEL = 0
SUPER_GROUP = 256
# FP4's values are doubled, and its scales halved, so that the int8 kernels hold it exactly. Bit 3 is the sign.
DOUBLED_E2M1 = tuple(float(sign * value) for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12))


def numpy_type(name: Number | CodeMap) -> np.dtype[Any]:
    """The NumPy type that holds a float format."""
    if name in ("f32", "f16"):
        return np.dtype(np.float32 if name == "f32" else np.float16)
    import ml_dtypes  # Running a model does not need it.

    types = {
        "bf16": ml_dtypes.bfloat16,
        "e8m0": ml_dtypes.float8_e8m0fnu,
        "e4m3": ml_dtypes.float8_e4m3fn,
        "e5m2": ml_dtypes.float8_e5m2,
    }
    dtype: np.dtype[Any] = np.dtype(types[name])
    return dtype


@dataclass(frozen=True)
class Plain:
    """Floats, row by row."""

    number: Literal["f32", "f16", "bf16"]
    compute: Compute = "f32"

    @property
    def label(self) -> str:
        return self.number


@dataclass(frozen=True, eq=False)
class Grid:
    """The runs of table codes that a matrix is made of (grids.py). Each 8 inputs take `index_bits`, and maybe signs."""

    points: NDArray[np.uint32]
    index_bits: int
    is_signed: bool

    @property
    def has_short_points(self) -> bool:
        """Whether a point has 4 codes, so that 8 inputs have two indices."""
        return self.index_bits == 16


@dataclass(frozen=True)
class Tiled:
    """Codes in tile order: value = scale x map(code) + offset, with a scale and an offset per group of inputs.

    The map is `code - bias`, a table of 16 values, an 8-bit float, or a trellis (trellis.py). A zero point takes the
    place of `bias`. With `sub_bits`, scales and offsets are kept per 256 inputs, and each group multiplies them by
    small integers, as in the super-blocks of ggml's K-quants.
    """

    name: str
    bits: int
    group: int
    map: CodeMap = "linear"
    bias: int = 0
    table: tuple[float, ...] = ()
    scale: Number = "f16"
    offset: Offset = "none"
    sub_bits: int = 0
    sub_bias: int = 0
    compute: Compute = "int8"
    activations: Activations = DEFAULT_ACTIVATIONS

    @property
    def label(self) -> str:
        words = [self.name, "per-channel" if self.group == PER_CHANNEL else f"g{self.group}"]
        if self.map == "linear":
            words.append("sym" if self.offset == "none" else "asym")
        if self.activations != DEFAULT_ACTIVATIONS:
            words.append(f"act={self.activations}")
        return " ".join(words)

    @property
    def shares_scales(self) -> bool:
        """Whether a token's activations are rounded with scales that depend on other tokens."""
        return self.activations.startswith(("per_tensor", "per_ic_block"))

    @property
    def is_static(self) -> bool:
        return self.activations.startswith("static")

    def scale_span(self, columns: int) -> int:
        """How many inputs of a row share a stored scale."""
        return SUPER_GROUP if self.sub_bits else self.group or columns

    @property
    def grid(self) -> Grid | None:
        """If there is one, the panels hold its indices in place of the codes."""
        return None

    def factor_values(self, factors: NDArray[np.uint8]) -> NDArray[np.float32]:
        """What the factors of a scale stand for."""
        return factors.astype(np.float32) - np.float32(self.sub_bias)


@dataclass(frozen=True)
class LoadedFormat(Tiled):
    """How the kernels hold a ggml type that we only read. No file describes it, so it may have more fields."""

    factors: Literal["linear", "halves", "e4m3"] = "linear"  # A factor c stands for c - sub_bias, c + 1/2, or fp8.
    sub_step: float = 1
    held_grid: Grid | None = None

    @property
    def label(self) -> str:
        return self.name

    @property
    def grid(self) -> Grid | None:
        return self.held_grid

    def factor_values(self, factors: NDArray[np.uint8]) -> NDArray[np.float32]:
        if self.factors == "e4m3":
            # As in the kernels and in ggml, the largest factor is 480 and not NaN.
            values = (factors.astype(np.uint32) << 20).view(np.float32) * np.float32(2.0**120)
        else:
            values = factors + np.float32(0.5) if self.factors == "halves" else super().factor_values(factors)
        return values * np.float32(self.sub_step)


Format: TypeAlias = Plain | Tiled
