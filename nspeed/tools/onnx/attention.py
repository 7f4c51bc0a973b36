"""Attention over a cache, in standard ops. A fused op would tie the export to the few providers that have it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from nspeed.runtime.onnx import layout
from nspeed.tools.onnx.builder import FLOAT, INT64, Builder
from nspeed.tools.onnx.rowwise import softcap

_UNSEEN = -1e30  # Not -inf, which would make NaN of a padding token that sees nothing.
_END = 2**62


class Batch:
    """The inputs that all layers share. A value of the graph is [batch x tokens, width]."""

    def __init__(self, graph: Builder) -> None:
        g = self._graph = graph
        tokens = g.input(layout.TOKENS, INT64, ["batch", "tokens"])
        self._mask = g.input(layout.MASK, INT64, ["batch", "total"])
        self._kept = g.input(layout.KEPT_ROWS, INT64, [1])
        self._shape, self._batch = g("Shape", tokens), g("Shape", tokens, end=1)
        # Positions count the places that the mask lets through, so padding may lie anywhere.
        self._key_positions = g("Sub", g("CumSum", self._mask, np.array(1, np.int64)), [1])
        self._positions = g("Slice", self._key_positions, g("Neg", g("Shape", tokens, start=1)), [_END], [1])
        self.tokens, self.positions = g("Reshape", tokens, [-1]), g("Reshape", self._positions, [-1])
        self._visible: dict[int | None, str] = {}
        self._layers = 0

    @cached_property
    def final_lengths(self) -> str:
        """[batch x tokens, 1]: how long each token's sequence will be once its prompt is in."""
        g = self._graph
        lengths = g("Unsqueeze", g.input(layout.FINAL_LENGTH, INT64, ["batch"]), [1])
        return g("Cast", g("Reshape", g("Expand", lengths, self._shape), [-1, 1]), to=FLOAT)

    def by_sequence(self, x: str, *sizes: int) -> str:
        """[batch, tokens, *sizes]"""
        return self._graph("Reshape", x, self._graph("Concat", self._batch, [-1, *sizes], axis=0))

    def kept_rows(self, x: str, width: int) -> str:
        g = self._graph
        return g("Reshape", g("Slice", self.by_sequence(x, width), g("Neg", self._kept), [_END], [1]), [-1, width])

    @cached_property
    def _distance(self) -> str:
        """[batch, 1, 1, tokens, total]: how far each key lies before each query."""
        g = self._graph
        queries, keys = g("Unsqueeze", self._positions, [1, 2, 4]), g("Unsqueeze", self._key_positions, [1, 2, 3])
        return g("Cast", g("Sub", queries, keys), to=FLOAT)

    def _seen(self, window: int | None) -> str:
        g = self._graph
        if window not in self._visible:
            if window:
                self._visible[window] = g("And", self._seen(None), g("Less", self._distance, float(window)))
            else:
                present = g("Unsqueeze", g("Greater", self._mask, [0]), [1, 2, 3])
                self._visible[window] = g("And", present, g("GreaterOrEqual", self._distance, 0.0))
        return self._visible[window]

    def _cached(self, x: str, part: str, heads: int, size: int) -> str:
        g, name = self._graph, f"{self._layers}.{part}"
        past = g.input(layout.PAST + name, FLOAT, ["batch", heads, "past", size])
        present = g("Concat", past, g("Transpose", self.by_sequence(x, heads, size), perm=[0, 2, 1, 3]), axis=2)
        g.output(layout.PRESENT + name, present, ["batch", heads, "total", size])
        return present

    def attention(self, q: str, k: str, v: str, widths: list[int], attrs: Mapping[str, Any]) -> str:
        g, heads, kv_heads = self._graph, attrs["heads"], attrs["kv_heads"]
        group, size, value_size = heads // kv_heads, widths[1] // kv_heads, widths[2] // kv_heads
        keys, values = self._cached(k, "key", kv_heads, size), self._cached(v, "value", kv_heads, value_size)
        self._layers += 1
        # The heads that share a KV head become more rows of queries, so that the cache is not repeated for them.
        queries = g("Transpose", self.by_sequence(g("Mul", q, float(attrs["scale"])), heads, size), perm=[0, 2, 1, 3])
        stacked = g("MatMul", g("Reshape", queries, [0, kv_heads, -1, size]), g("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = g("Reshape", stacked, g("Concat", [0, kv_heads, group, -1], g("Shape", keys, start=2, end=3), axis=0))
        if attrs.get("softcap"):
            scores = softcap(g, scores, attrs["softcap"])
        if attrs.get("alibi"):
            slopes = np.array(attrs["alibi"], np.float32).reshape(kv_heads, group, 1, 1)
            scores = g("Sub", scores, g("Mul", self._distance, slopes))
        shares = g("Softmax", g("Where", self._seen(attrs.get("window")), scores, _UNSEEN), axis=-1)
        mixed = g("MatMul", g("Reshape", shares, g("Shape", stacked)), values)
        by_token = g("Transpose", g("Reshape", mixed, [0, heads, -1, value_size]), perm=[0, 2, 1, 3])
        return g("Reshape", by_token, [-1, heads * value_size])
