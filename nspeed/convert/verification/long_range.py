"""What a short prompt cannot show of a model in transformers: its windows, and RoPE's lowest frequencies."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from nspeed import ir

_LEAST_TOKENS = 256
_SPAN_KEY = re.compile(r"window|attention_chunk|floor_scale")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
# With only these settings, RoPE is the same at every length.
_STATIC_TYPES = ("default", "linear", "llama3", "yarn")
_STATIC_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", _ORIGINAL_LENGTH, "low_freq_factor"),
    *("high_freq_factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
}
_FREQUENCY_ROUNDING = 1e-5


def telling_length(graph: ir.Graph, config: dict[str, Any]) -> int:
    """A prompt's length that passes every position at which either model starts to compute differently."""
    ours = (node.attrs.get(name) for node in graph.entries[ir.DECODER].nodes for name in ("window", "long_after"))
    spans = [span for span in (*ours, *_spans(config)) if type(span) is int and span < graph.context_length]
    longest = max(spans, default=0)
    return min(longest + longest // 8 + _LEAST_TOKENS, graph.context_length)


def _spans(config: dict[str, Any]) -> Iterator[object]:
    for key, value in config.items():
        if _SPAN_KEY.search(key):
            yield from value if isinstance(value, list) else [value]
    parameters = config.get("rope_parameters") or {}
    for rope in [one for one in parameters.values() if isinstance(one, dict)] or [parameters]:
        if rope.get("rope_type", "default") not in _STATIC_TYPES or rope.keys() - _STATIC_KEYS:
            yield rope.get(_ORIGINAL_LENGTH) or config.get(_ORIGINAL_LENGTH) or config.get("max_position_embeddings")


def unmatched_frequencies(graph: ir.Graph, decoder: Any) -> int | None:
    """How many of the graph's tables of RoPE's frequencies `decoder` lacks. None if there are none to compare."""
    theirs = [
        values.float().numpy()
        for name, values in decoder.named_buffers()
        if name.endswith("inv_freq") and "original" not in name.rpartition(".")[2]
    ]
    nodes = graph.entries[ir.DECODER].nodes
    used = {index for node in nodes for index in node.inputs}
    ours = [
        np.array(node.attrs["frequencies"]) for at, node in enumerate(nodes) if node.op == "rope_angles" and at in used
    ]
    if not (theirs and ours):
        return None
    return sum(
        not any(one.shape == other.shape and np.allclose(one, other, _FREQUENCY_ROUNDING, 0) for other in theirs)
        for one in ours
    )
