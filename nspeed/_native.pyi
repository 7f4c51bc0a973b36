"""The compiled core. It checks its arguments, and raises ValueError for any that could make it read out of bounds."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import overload

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS: int
LOG_TOKENS: int
PRODUCT_BLOCK: int

class Number(Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    e8m0 = 3

class CacheType(Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    int8 = 3
    fp8_e5m2 = 4
    int8_rotated = 5

class Compute(Enum):
    int8 = 0
    f32 = 1
    f16 = 2
    bf16 = 3

class Pooling(Enum):
    cls = 0
    last = 1
    mean = 2
    max = 3
    mean_sqrt_len = 4
    weighted_mean = 5

class CodeMap(Enum):
    linear = 0
    table = 1
    e4m3 = 2
    e5m2 = 3
    trellis = 4

class Factors(Enum):
    linear = 0
    halves = 1
    e4m3 = 2

class Offset(Enum):
    none = 0
    zero_point = 1
    float = 2

class Scope(Enum):
    per_batch_ic_block = 0
    per_batch = 1
    per_ic_block = 2
    per_tensor = 3
    static = 4

class Activation(Enum):
    none = 0
    gelu = 1
    gelu_tanh = 2
    quick_gelu = 3
    relu = 4
    relu2 = 5
    silu = 6
    sigmoid = 7
    tanh = 8
    softcap = 9
    clamp = 10

class View:
    def __init__(self, buffer: int, offset: int, width: int, /) -> None: ...

class Grid:
    def __init__(self, points: Sequence[int], index_bits: int, is_signed: bool, /) -> None: ...

class Coding:
    def __init__(
        self,
        bits: int,
        map: CodeMap,
        bias: int,
        table: Sequence[float],
        group: int,
        offset: Offset,
        sub_bits: int,
        sub_bias: int,
        /,
    ) -> None: ...
    def set_factors(self, factors: Factors, step: float, /) -> None: ...
    def set_grid(self, grid: Grid, /) -> None: ...

class Frequencies:
    def __init__(
        self,
        normal: Sequence[float],
        magnitude: float,
        long_after: int,
        long_ones: Sequence[float],
        dynamic_factor: float,
        /,
    ) -> None: ...

class Request:
    def __init__(
        self,
        tokens: Sequence[int],
        past: int,
        final_length: int,
        outputs: int,
        block_table: Sequence[int],
        embeddings: NDArray[np.float32] | None = None,
        window_block_table: Sequence[int] = (),
    ) -> None: ...
    def set_states(self, state: int, log: int, replayed: int, snapshots: Sequence[tuple[int, int]], /) -> None: ...
    def set_source(self, block_table: Sequence[int], length: int, /) -> None: ...
    def set_key_ranges(self, firsts: Sequence[int], stops: Sequence[int], /) -> None: ...
    def set_coordinates(self, axes: Sequence[Sequence[int]], /) -> None: ...
    def set_spans(self, spans: Sequence[tuple[int, int]], /) -> None: ...
    def set_extras(self, rows: NDArray[np.float32], /) -> None: ...
    def set_pool_start(self, start: int, /) -> None: ...
    def set_axes(self, axes: Sequence[Sequence[int]], /) -> None: ...

class InputTransform:
    def __init__(self, order: Sequence[int], scales: NDArray[np.float32] | None, hadamard: int) -> None: ...

class Weight:
    def __init__(
        self, data: NDArray[np.uint8], rows: int, columns: int, number: Number, compute: Compute, coding: Coding | None
    ) -> None: ...
    def set_transform(self, transform: InputTransform, /) -> None:
        """Weights can share a matmul only if they are given the same object."""
    def rows(self, first: int, count: int, /) -> Weight:
        """Some of its rows, from the start of a panel on. Nothing is copied."""
    def leave_headroom(self) -> None:
        """Rounds the input of linear codes as for the trellis whose values they hold."""
    def set_rounding(self, scope: Scope, asymmetric: bool, low: float, high: float, /) -> None: ...
    @property
    def operand(self) -> tuple[object, ...]:
        """How its input is prepared. Weights that agree in this can share a matmul."""

class Norm:
    def __init__(
        self, weight: NDArray[np.float32], bias: NDArray[np.float32] | None, eps: float, center: bool, head_dim: int = 0
    ) -> None: ...

class Product:
    def __init__(
        self,
        weight: Weight,
        bias: NDArray[np.float32] | None,
        activation: Activation,
        factor: Weight | None,
        factor_bias: NDArray[np.float32] | None,
        addend: View | None,
        out: View,
        limit: float = 0.0,
        scale: float = 1.0,
    ) -> None: ...

class RowSteps:
    """Steps that run in turn on each row. A view with a negative buffer number is a temporary between them."""

    def __init__(self) -> None: ...
    def clip(self, x: View, low: float, high: float, out: View, /) -> None: ...
    def concat(self, parts: Sequence[View], out: View, /) -> None: ...
    def norm(self, x: View, norm: Norm, out: View, /) -> None: ...
    def rope(self, x: View, angles: View, head_dim: int, interleaved: bool, sections: int, out: View, /) -> None: ...
    def elementwise(
        self,
        x: View,
        out: View,
        activation: Activation = ...,
        limit: float = 0.0,
        scale: float = 1.0,
        factor: View | None = None,
        addend: View | None = None,
    ) -> None: ...

class Routing:
    def __init__(
        self,
        used: int,
        sigmoid: bool,
        normalize: bool,
        scale: float,
        groups: int,
        groups_used: int,
        group_top: int,
        bias: Sequence[float],
        logit_bias: Sequence[float],
        scales: Sequence[float],
        /,
    ) -> None: ...

class Gating:
    def __init__(self, limit: float, alpha: float, up_offset: float, /) -> None: ...

class Channel:
    def __init__(
        self, iallgatherv: int, test: int, comm: int, float_type: int, handle_bytes: int, rank: int, ranks: int, /
    ) -> None: ...
    def vote(self, ready: bool, /) -> None: ...
    @property
    def vetoed(self) -> bool: ...
    @property
    def bytes_sent(self) -> int: ...

class Division:
    def __init__(self, channel: Channel, widths: Sequence[int], /) -> None: ...

class Program:
    @overload
    def __init__(self, isa: str, threads: int, cache: CacheType, buffer_widths: Sequence[int], /) -> None: ...
    @overload
    def __init__(self, encoder: Program, buffer_widths: Sequence[int], /) -> None: ...
    def features(self, out: View, /) -> None: ...
    def embed(self, table: Weight, index: int, out: View, factor: float = 1.0, ids_only: bool = False) -> None: ...
    def extras(self, start: int, out: View, /) -> None: ...
    def rope_angles(self, frequencies: Frequencies, indices: Sequence[int], out: View, /) -> None: ...
    def pool(self, x: View, kind: Pooling, out: View, /) -> None: ...
    def select(self, x: View, out: View, /) -> None: ...
    def hidden(self, x: View, norm: Norm | None) -> None: ...
    def row_steps(self, steps: RowSteps, selected: bool, /) -> None: ...
    def matmul(
        self,
        x: View,
        norm: Norm | None,
        products: Sequence[Product],
        two_terms: bool,
        selected: bool,
        prologue: RowSteps | None = None,
    ) -> None: ...
    def experts(
        self,
        x: View,
        norm: Norm | None,
        router: Weight,
        routing: Routing,
        gate: Weight | None,
        up: Weight | None,
        down: Weight,
        activation: Activation,
        addend: View | None,
        out: View,
        selected: bool,
        inner: Division | None = None,
        router_input: View | None = None,
        gate_bias: NDArray[np.float32] | None = None,
        up_bias: NDArray[np.float32] | None = None,
        down_bias: NDArray[np.float32] | None = None,
        gating: Gating | None = None,
    ) -> None:
        """Without `up`, each expert's part of `gate` holds its gate rows and then its up rows."""
    def vote(self, channel: Channel, /) -> None: ...
    def gather(self, x: View, division: Division, out: View, selected: bool, /) -> None: ...
    def split_embed(
        self, table: Weight, channel: Channel, borders: Sequence[int], out: View, factor: float, ids_only: bool, /
    ) -> None: ...
    def head_linear(self, x: View, weight: Weight, heads: int, out: View, selected: bool, /) -> None: ...
    def attention(
        self,
        q: View,
        k: View | None,
        v: View | None,
        heads: int,
        kv_heads: int,
        scale: float,
        angles: View | None,
        interleaved: bool,
        out: View,
        window: int = 0,
        softcap: float = 0.0,
        alibi: Sequence[float] = (),
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
        bias: NDArray[np.float32] | None = None,
        whole_sequences: bool = False,
        sinks: NDArray[np.float32] | None = None,
        spans: bool = False,
        shares: int | None = None,
        selected: bool = False,
        values_in_keys: bool = False,
        v_norm: Norm | None = None,
    ) -> int:
        """Returns the number of its cache. A later call may give that as `shares`, in place of K and V."""
    def store(self, k: View, v: View, kv_heads: int, /) -> None: ...
    def cross_attention(self, q: View, store: int, heads: int, scale: float, out: View, /) -> None: ...
    def unfold(self, x: View, taps: int, out: View, /) -> None: ...
    def conv(
        self, x: View, weights: NDArray[np.float32], bias: NDArray[np.float32] | None, activation: Activation, out: View
    ) -> None: ...
    def scan(
        self, x: View, step: View, b: View, c: View, rates: NDArray[np.float32], skip: NDArray[np.float32], out: View, /
    ) -> None: ...
    def delta_rule(
        self,
        q: View,
        k: View,
        v: View,
        step: View,
        strength: View,
        rates: NDArray[np.float32],
        step_bias: NDArray[np.float32],
        key_heads: int,
        tiled: bool,
        eps: float,
        out: View,
        /,
    ) -> None: ...
    def ssd(
        self,
        x: View,
        step: View,
        b: View,
        c: View,
        rates: NDArray[np.float32],
        step_bias: NDArray[np.float32],
        skip: NDArray[np.float32],
        groups: int,
        out: View,
        /,
    ) -> None: ...
    @property
    def state_bytes(self) -> int: ...
    @property
    def log_bytes(self) -> int: ...
    def add_state(self, log: bool, /) -> int: ...
    def remove_state(self, state: int, /) -> None: ...
    def state_length(self, state: int, /) -> int: ...
    def state_memory(self, state: int, /) -> NDArray[np.uint8]: ...
    def adopt_state(self, state: int, length: int, /) -> None: ...
    def page_memory(self, page: int, /) -> NDArray[np.uint8]: ...
    def adopt_page(self, page: int, tokens: int, /) -> None: ...
    @property
    def page_bytes(self) -> int: ...
    @property
    def window_page_bytes(self) -> int: ...
    @property
    def window(self) -> int: ...
    def add_page(self, windowed: bool = False) -> int: ...
    def remove_page(self, page: int, /) -> None: ...
    def copy_page(self, source: int, target: int, tokens: int = ...) -> None: ...
    def free_buffers(self) -> None: ...
    def pin_threads(self, cpus: Sequence[int], /) -> None: ...
    def run(
        self,
        requests: Sequence[Request],
        out: NDArray[np.float32],
        timed: bool,
        hidden: NDArray[np.float32] | None = None,
    ) -> list[float]: ...

class BitMove:
    def __init__(self, at: int, shift: int, step: int, width: int, tile: int, low: int, /) -> None: ...

class Retiler:
    def __init__(self, block_bytes: int, count: int, bits: int, flip: int, moves: Sequence[BitMove], /) -> None: ...
    def run(self, rows: NDArray[np.uint8], panels: NDArray[np.uint8], at: int) -> None: ...

class ByteMatrix:
    """Floats that are rounded to int8, in blocks of PRODUCT_BLOCK rows."""

    def __init__(self, isa: str, rows: int, columns: int, /) -> None: ...
    def set(
        self,
        index: int,
        rows: NDArray[np.float32],
        factors: NDArray[np.float32] | None = None,
        scales: NDArray[np.float32] | None = None,
        hadamard: int = 0,
    ) -> None: ...
    def gram_tile(self, i: int, j: int, factor: float, out: NDArray[np.float32]) -> None: ...

class Codebook:
    def __init__(
        self,
        map: CodeMap,
        offset: Offset,
        scale: Number,
        bits: int,
        bias: int,
        largest_scale: float,
        values: Sequence[float],
        path_bit: int,
        ring: Sequence[int],
        /,
    ) -> None: ...

class ScaleSearch:
    def __init__(self, tries: int, least_ratio: float, rms: float, reach: float, error: float, /) -> None: ...

class Feedback:
    def __init__(
        self,
        order: Sequence[int],
        costs: NDArray[np.float32],
        widening: NDArray[np.float32],
        lower: NDArray[np.float32],
        upper: Sequence[ByteMatrix | None],
        /,
    ) -> None: ...

def round_rows(
    isa: str,
    book: Codebook,
    search: ScaleSearch,
    span: int,
    group: int,
    feedback: Feedback | None,
    finder: Callable[[int, NDArray[np.float32]], tuple[NDArray[np.float32], NDArray[np.float32]]] | None,
    weights: NDArray[np.float32],
    codes: NDArray[np.uint8],
    scales: NDArray[np.float32],
    zeros: NDArray[np.float32],
) -> None: ...
def transform_rows(
    isa: str, x: NDArray[np.float32], scales: NDArray[np.float32] | None, hadamard: int, out: NDArray[np.float32]
) -> None: ...
def add_squares(isa: str, x: NDArray[np.float32], factors: NDArray[np.float32], sums: NDArray[np.float32]) -> None: ...
def interleaved_copy(data: NDArray[np.uint8], /) -> NDArray[np.uint8]: ...
def available_isas() -> list[str]: ...
def measure_read_rate(isa: str, threads: int, nbytes: int, /) -> float: ...
def measure_int8_rate(isa: str, threads: int, /) -> float: ...
