"""Estimates how much errors in each matrix hurt, from its name and shape alone. probes.py measures the same thing."""

import math
import re
from collections.abc import Mapping

_NAME = re.compile(r"(?P<stack>(?:\w+\.)?)blk\.(?P<layer>\d+)\.(?:cross_)?(?P<kind>\w+)\.weight")

# The loss per weight, as measured by probes and rounded.
_PER_WEIGHT = {
    "attn_q": 0.45,
    "attn_k": 0.6,
    "attn_v": 2.0,
    "attn_qkv": 1.3,
    "attn_output": 0.8,
    "ffn_gate": 0.7,
    "ffn_up": 1.0,
    "ffn_down": 1.25,
}
_OUTER_MLP = 2.5


def estimate_losses(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, float]:
    """What equally coarse codes would cost each matrix, up to a common factor."""
    losses = {}
    for name, shape in shapes.items():
        match = _NAME.fullmatch(name)
        losses[name] = math.prod(shape) * _PER_WEIGHT.get(match["kind"] if match else "", 1.5)
    return losses
