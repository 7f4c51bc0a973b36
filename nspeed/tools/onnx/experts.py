"""A mixture of experts, in which each expert multiplies only the tokens that chose it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nspeed import ir
from nspeed.formats.source import Floats, matrix_shape
from nspeed.formats.weights.stored import Weight
from nspeed.tools.onnx.builder import Builder
from nspeed.tools.onnx.matrices import Matrices
from nspeed.tools.onnx.rowwise import ACTIVATIONS


def experts(g: Builder, matrices: Matrices, weights: Mapping[str, Weight], node: ir.Node, x: str, width: int) -> str:
    names, used = node.weights, node.attrs["used"]
    count = matrix_shape(weights[names["router"]].shape)[0]
    inner = weights[names["down"]].shape[-1]
    bias = weights[names["bias"]].read() if "bias" in names else None
    chosen, shares = _route(g, matrices.multiply(x, names["router"], precise=True), count, bias, node.attrs)

    def product(value: str, role: str, index: int, rows: int) -> str:
        return matrices.multiply(value, names[role], range(index * rows, (index + 1) * rows))

    choices, slots, outputs = g("Reshape", chosen, [-1]), [], []
    for expert in range(count):
        slots.append(g("Squeeze", g("NonZero", g("Equal", choices, [expert])), [0]))
        own = g("Gather", x, g("Div", slots[-1], [used]))
        if "up" in names:
            gate, up = product(own, "gate", expert, inner), product(own, "up", expert, inner)
        else:
            gate, up = product(own, "gate", 2 * expert, inner), product(own, "gate", 2 * expert + 1, inner)
        outputs.append(product(g("Mul", ACTIVATIONS[node.attrs["kind"]](g, gate), up), "down", expert, width))
    by_expert = g("Concat", *outputs, axis=0)
    by_slot = g("ScatterND", by_expert, g("Unsqueeze", g("Concat", *slots, axis=0), [1]), by_expert)
    weighted = g("Mul", g("Reshape", by_slot, [-1, used, width]), g("Unsqueeze", shares, [2]))
    return g("ReduceSum", weighted, [1], keepdims=0)


def _route(g: Builder, logits: str, count: int, bias: Floats | None, attrs: Mapping[str, Any]) -> tuple[str, str]:
    """Each token's experts and their shares, as [tokens, used]."""
    scores = g("Sigmoid" if attrs["scoring"] == "sigmoid" else "Softmax", logits)
    merits = scores if bias is None else g("Add", scores, bias)
    if (groups := attrs.get("groups", 1)) > 1:
        grouped = g("Reshape", merits, [-1, groups, count // groups])
        totals = g("ReduceSum", g.several("TopK", 2, grouped, [attrs.get("group_top", 1)])[0], [2], keepdims=0)
        best = g("Unsqueeze", g.several("TopK", 2, totals, [attrs.get("groups_used", 1)])[1], [1])
        stays = g("ReduceMax", g("Equal", best, np.arange(groups, dtype=np.int64)[:, None]), [2])
        merits = g("Reshape", g("Where", stays, grouped, -np.inf), [-1, count])
    chosen = g.several("TopK", 2, merits, [attrs["used"]])[1]
    shares = g("GatherElements", scores, chosen, axis=1)
    if attrs["normalize"]:
        shares = g("Div", shares, g("Add", g("ReduceSum", shares, [1]), 1e-20))
    return chosen, shares
