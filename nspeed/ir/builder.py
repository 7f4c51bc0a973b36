"""Writes a graph in the notation of a model's forward pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from nspeed import limits
from nspeed.errors import ModelFileError
from nspeed.ir.graph import DECODER, DRAFT_LOGITS, ENCODER, LOGITS, MTP, POOLED, ROWS, STATES, Entry, Graph, Node
from nspeed.ir.ops import OPS


@dataclass(frozen=True)
class Value:
    """The result of a node: one row per token."""

    builder: Builder
    node: int

    def __add__(self, other: Value) -> Value:
        return self.builder.emit("add", [self, other])

    def __mul__(self, other: Value) -> Value:
        return self.builder.emit("mul", [self, other])


def _as_json(value: Any, kind: type) -> Any:
    """Callers often hold NumPy's numbers, which the json module cannot write."""
    return np.asarray(value).tolist() if kind is list else kind(value)


class Builder:
    """Collects nodes. Weights are given by tensor name, and a bias may be None."""

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._count = self._listed = 0
        self._begin()

    def _begin(self) -> None:
        self._nodes: list[Node] = []
        self.tokens = self.emit("tokens", [])
        self.positions = self.emit("positions", [])

    def emit(self, op: str, inputs: Sequence[Value], **named: Any) -> Value:
        """Append a node. `named` has the weights and attributes of the op's definition, and None is left out."""
        given = {name: value for name, value in named.items() if value is not None}
        weights = {name: given.pop(name) for name in list(given) if name in OPS[op].weights}
        attrs = {name: _as_json(given.pop(name), kind) for name, kind in OPS[op].attrs.items() if name in given}
        if given:
            raise TypeError(f"The op {op} has no weight or attribute {', '.join(given)}.")
        node = Node(op, tuple(value.node for value in inputs), weights, attrs)
        # Another tool's file can ask for any number of heads and layers, so this cannot wait for the finished graph.
        self._count += 1
        self._listed += len(node.inputs) + sum(len(value) for value in node.attrs.values() if isinstance(value, list))
        if self._count > limits.MAX_NODES or self._listed > limits.MAX_JSON_MARKS:
            raise ModelFileError(
                f"The model's graph is too large: the limits are {limits.MAX_NODES:,} nodes and "
                f"{limits.MAX_JSON_MARKS:,} numbers."
            )
        self._nodes.append(node)
        return Value(self, len(self._nodes) - 1)

    def embed(self, indices: Value, weight: str, *, factor: float | None = None, ids_only: bool = False) -> Value:
        """`factor` multiplies the table's rows. Unlike `scale`, it skips embeddings given in place of tokens.

        A table that is `ids_only` is looked up even for a token that comes with such an embedding.
        """
        return self.emit("embed", [indices], weight=weight, factor=factor, ids_only=ids_only or None)

    def features(self, width: int) -> Value:
        """The row that the caller gives for each token, such as an image's patch or a few frames of sound."""
        return self.emit("features", [], width=width)

    def extras(self, start: int, stop: int) -> Value:
        """Columns of a further row that the caller may give for each token, as for DeepStack. Zeros without one."""
        return self.emit("extras", [], start=start, stop=stop)

    def coordinates(self, axis: int) -> Value:
        """Each token's place on an axis of an image. It is the token's position, unless the caller gives it."""
        return self.emit("coordinates", [], axis=axis)

    def token_types(self) -> Value:
        """Which text of a pair each token belongs to. It is 0 unless the caller gives it."""
        return self.emit("token_types", [])

    def linear(self, x: Value, weight: str, bias: str | None = None) -> Value:
        return self.emit("linear", [x], weight=weight, bias=bias)

    def rms_norm(self, x: Value, weight: str | None, *, eps: float, head_dim: int | None = None) -> Value:
        """With `head_dim`, each head is normalised by itself, and the weight is as wide as one head or as all."""
        return self.emit("norm", [x], weight=weight, eps=eps, center=False, head_dim=head_dim)

    def layer_norm(
        self, x: Value, weight: str, bias: str | None = None, *, eps: float, head_dim: int | None = None
    ) -> Value:
        return self.emit("norm", [x], weight=weight, bias=bias, eps=eps, center=True, head_dim=head_dim)

    def split(self, x: Value, widths: Sequence[int]) -> list[Value]:
        """Cut `x` into consecutive runs of columns."""
        borders = accumulate(map(int, widths), initial=0)
        return [self.emit("slice", [x], start=start, stop=stop) for start, stop in pairwise(borders)]

    def concat(self, parts: Sequence[Value]) -> Value:
        return self.emit("concat", parts)

    def head_linear(self, x: Value, weight: str) -> Value:
        """For MLA: a weight of [heads, outputs, inputs] multiplies each head's start. The head's rest goes first."""
        return self.emit("head_linear", [x], weight=weight)

    def experts(
        self,
        x: Value,
        weights: Mapping[str, str],
        *,
        activation: str,
        used: int,
        normalize: bool,
        scoring: str = "softmax",
        groups: tuple[int, int, int] | None = None,
        router_input: Value | None = None,
        **gating: float | None,
    ) -> Value:
        """A mixture of experts (MoE): the sum of the top `used` MLPs, each times its score.

        `weights` names the router, gate, up and down, and any biases and scales. `groups` is how many groups of experts
        there are, how many of them a token may use, and by how many of its best experts a group is judged. `gating`
        has the `limit`, `alpha` and `up_offset` of a clamped SwiGLU.
        """
        attrs = {"kind": activation, "used": used, "scoring": scoring, "normalize": normalize}
        grouping = dict(zip(("groups", "groups_used", "group_top"), groups, strict=True)) if groups else {}
        return self.emit(
            "experts", [x, router_input] if router_input else [x], **weights, **attrs, **grouping, **gating
        )

    def rope_angles(
        self, frequencies: Sequence[float], *, magnitude: float = 1.0, positions: Value | None = None, **options: Any
    ) -> Value:
        """RoPE's cosines and sines of position x frequency, times `magnitude`. Make them once for all layers.

        A sequence longer than `long_after` uses `long_frequencies`, or dynamic NTK scaling by `dynamic_factor`.
        For M-RoPE, `axes` says by which of a token's coordinates each frequency turns.
        """
        inputs = [positions or self.positions]
        return self.emit("rope_angles", inputs, frequencies=frequencies, magnitude=magnitude, **options)

    def infill_positions(self, blanks: Sequence[int]) -> list[Value]:
        """For tokens that fill in a blank of the prefix: the position in the text, and the one within the blank."""
        return [self.emit("infill_positions", [], axis=axis, blanks=blanks) for axis in (0, 1)]

    def prefix_positions(self) -> list[Value]:
        """For attention with `prefix_of`: the position among the tokens after the prefix, and 1 inside it, else 0."""
        return [self.emit("prefix_positions", [], axis=axis) for axis in (0, 1)]

    def rope(self, x: Value, angles: Value, *, head_dim: int, interleaved: bool, sections: int | None = None) -> Value:
        """RoPE on the first values of each head, in pairs (2i, 2i + 1) if interleaved, else (i, i + pairs).

        With `sections`, the angles are that many side by side, and each turns the next run of the head.
        """
        return self.emit("rope", [x, angles], head_dim=head_dim, interleaved=interleaved, sections=sections)

    def attention(
        self, q: Value, k: Value, v: Value, *, heads: int, kv_heads: int, scale: float, **options: Any
    ) -> Value:
        """Attention over the sequence's KV cache, with GQA. The heads of V may have another size than Q's and K's.

        A sliding `window` counts the query's own position, and reaches as far ahead if attention is not causal.
        The scaled scores get the `softcap`, and then ALiBi with the slopes `alibi`.
        For T5's relative position bias, `buckets` names the row of `bias` at each offset.
        `sinks` names a score for each head, which joins the softmax. Nodes with the same K, V and window share a cache.

        `causal=False` lifts the attention mask, and token ids can shape it: the tokens before the first `prefix_before`
        all see each other, as does a run of `prefix_of` at the start, and no token sees back past a `restart_after`.
        With `spans`, the tokens of a span that the caller marks, such as an image, also see its later ones.
        """
        if options.get("causal"):
            del options["causal"]  # A file states only the exception.
        options["spans"] = options.get("spans") or None
        return self.emit("attention", [q, k, v], heads=heads, kv_heads=kv_heads, scale=scale, **options)

    def cross_attention(self, q: Value, k: Value, v: Value, *, heads: int, kv_heads: int, scale: float) -> Value:
        """K and V are made from the value of `encoder`, and each query sees all of their rows."""
        return self.emit("cross_attention", [q, k, v], heads=heads, kv_heads=kv_heads, scale=scale)

    def unfold(self, x: Value, taps: int) -> Value:
        """The rows of the last `taps` tokens side by side. A linear map of this is a causal convolution."""
        return self.emit("unfold", [x], taps=taps)

    def conv(self, x: Value, weight: str, bias: str | None = None) -> Value:
        """A causal depthwise convolution."""
        return self.emit("conv", [x], weight=weight, bias=bias)

    def scan(self, x: Value, delta: Value, b: Value, c: Value, *, rates: str, skip: str) -> Value:
        """Mamba's selective scan, whose A and D are `rates` and `skip`. `delta` is taken before its softplus."""
        return self.emit("scan", [x, delta, b, c], rates=rates, skip=skip)

    def ssd(
        self, x: Value, delta: Value, b: Value, c: Value, *, rates: str, bias: str, skip: str, groups: int
    ) -> Value:
        """Mamba-2's recurrence (state space duality): a scan with one `delta`, A and D for each head of x.

        Neighbouring heads share one of the `groups` of B and C. `delta` is taken before its `bias` and softplus.
        """
        return self.emit("ssd", [x, delta, b, c], rates=rates, bias=bias, skip=skip, groups=groups)

    def delta_rule(
        self,
        q: Value,
        k: Value,
        v: Value,
        delta: Value,
        beta: Value,
        *,
        rates: str,
        bias: str,
        key_heads: int,
        tiled: bool,
        eps: float,
    ) -> Value:
        """Gated DeltaNet's recurrence. Q and K are taken before their L2 norm, and `beta` before its sigmoid.

        A head's state decays by exp(rates * softplus(delta + bias)). If `tiled`, value head h has key head
        h % key_heads. Otherwise neighbouring value heads share one, as in GQA.
        """
        attrs = {"key_heads": key_heads, "tiled": tiled, "eps": eps}
        return self.emit("delta_rule", [q, k, v, delta, beta], rates=rates, bias=bias, **attrs)

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.emit("scale", [x], factor=factor)

    def softcap(self, x: Value, cap: float) -> Value:
        """The soft cap: cap * tanh(x / cap)."""
        return self.emit("softcap", [x], limit=cap)

    def clamp(self, x: Value, limit: float) -> Value:
        """Cut values off at -limit and limit."""
        return self.emit("clamp", [x], limit=limit)

    def clip(self, x: Value, low: float, high: float) -> Value:
        return self.emit("clip", [x], low=low, high=high)

    def activation(self, x: Value, kind: str) -> Value:
        return self.emit("activation", [x], kind=kind)

    def pool(self, x: Value, kind: str) -> Value:
        """One row for a whole sequence. `kind` is one of `POOLINGS`."""
        return self.emit("pool", [x], kind=kind)

    def pooled(self, output: str, value: Value, context_length: int) -> Graph:
        """Finish the graph of an embedder or a reranker, whose `output` is EMBEDDING or SCORE."""
        return Graph({POOLED: Entry(tuple(self._nodes), {output: value.node})}, int(context_length))

    def tower(self, name: str, rows: Value) -> None:
        """Finish an entry that maps `features` to rows, and begin the next."""
        self._entries[name] = Entry(tuple(self._nodes), {ROWS: rows.node})
        self._begin()

    def mtp(self, logits: Value, states: Value) -> None:
        """Finish the entry of a multi-token prediction layer, and begin the decoder."""
        self._entries[MTP] = Entry(tuple(self._nodes), {DRAFT_LOGITS: logits.node, STATES: states.node})
        self._begin()

    def encoder(self, states: Value, *, width: int, start_token: int) -> Value:
        """Finish the encoder, and begin a decoder with tokens of its own. Returns the states as that reads them."""
        self._entries[ENCODER] = Entry(tuple(self._nodes), {STATES: states.node})
        self._begin()
        return self.emit("source", [], width=width, start_token=start_token)

    def decoder(self, logits: Value, context_length: int) -> Graph:
        """Finish the graph with the entry point that maps tokens to logits."""
        return Graph({**self._entries, DECODER: Entry(tuple(self._nodes), {LOGITS: logits.node})}, int(context_length))
