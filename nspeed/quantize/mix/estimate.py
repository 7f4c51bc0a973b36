"""Estimates how much errors in each matrix hurt, from its name, shape and depth. probes.py measures the same thing.

The numbers are rounded from probes of three dense models. A further bit cuts a loss to about a quarter, so they need
not be close: a matrix's bits change only where its loss per weight is off by a factor of two.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from nspeed import ir
from nspeed.quantize.policy import PER_LAYER_TABLE

_NAME = re.compile(r"(?P<stack>(?:\w+\.)?)blk\.(?P<layer>\d+)\.(?P<kind>\w+?)(?:_exps|_shexp)?\.weight")
_PER_WEIGHT = {
    "attn_q": 0.55,
    "attn_k": 0.7,
    "attn_v": 1.1,
    "attn_qkv": 1.2,
    "attn_output": 0.8,
    # These two run as one op only if their formats are alike, so they get one number.
    "ffn_gate": 0.8,
    "ffn_up": 0.8,
    "ffn_down": 1.1,
}
# Such as the projections of latent attention and of recurrent layers. Too many bits cost less than too few.
_OTHER_KINDS = 2.0
# Not probed. They can be half of all weights, so they count like an MLP's and neither give bits away nor take them.
_PER_LAYER_EMBEDDINGS = 0.8
# As shares of all the layers' losses.
_VOCABULARY = {ir.Role.HEAD: 0.25, ir.Role.EMBEDDING: 0.1}
_FIRST_LAYER, _LAST_MLP = 1.5, 2.5
_EARLY, _LATE = 1.15, 0.85


def estimate_losses(graph: ir.Graph, shapes: ir.Shapes) -> dict[str, float]:
    """What equally coarse codes would cost each of the graph's matrices, up to a common factor."""
    # No text reaches an MTP layer, and it must not count as the last one.
    graph = replace(graph, entries={name: entry for name, entry in graph.entries.items() if name != ir.MTP})
    roles = ir.matrix_roles(graph)
    matches = {name: match for name in roles if (match := _NAME.fullmatch(name))}
    last_layers: dict[str, int] = {}
    for match in matches.values():
        last_layers[match["stack"]] = max(last_layers.get(match["stack"], 0), int(match["layer"]))
    shares, losses = _shares_in_use(graph, shapes), {}
    for name in (name for name, role in roles.items() if role is ir.Role.LINEAR):
        losses[name] = _OTHER_KINDS * math.prod(shapes[name])
        if match := matches.get(name):
            kind = match["kind"].removeprefix("cross_")
            # With GQA, an error in a key or a value reaches all the heads that share it.
            queries = re.sub(r"attn_[kv]\.weight", "attn_q.weight", name)
            # Likewise, one output of DeltaNet's gates reaches all the values of a head.
            reached = re.sub(r"ssm_(alpha|beta|ba)\.weight", "ssm_out.weight", queries)
            size = max(math.prod(shapes[name]), math.prod(shapes.get(reached, ()))) * shares.get(name, 1)
            by_depth = _by_depth(kind, int(match["layer"]), last_layers[match["stack"]])
            losses[name] = size * _PER_WEIGHT.get(kind, _OTHER_KINDS) * by_depth
    total = sum(losses.values()) or 1.0
    losses |= {name: total * _VOCABULARY[role] for name, role in roles.items() if role is not ir.Role.LINEAR}
    if PER_LAYER_TABLE in roles:
        losses[PER_LAYER_TABLE] = _PER_LAYER_EMBEDDINGS * math.prod(shapes[PER_LAYER_TABLE])
    return losses


def _by_depth(kind: str, layer: int, last: int) -> float:
    if layer == last and kind.startswith("ffn"):
        return _LAST_MLP
    return _FIRST_LAYER if layer == 0 else _EARLY + (_LATE - _EARLY) * layer / last


def _shares_in_use(graph: ir.Graph, shapes: ir.Shapes) -> Mapping[str, float]:
    """For each stack of experts, the share of it that a token reads."""
    return {
        name: node.attrs["used"] / math.prod(shapes[name][:-2])
        for entry in graph.entries.values()
        for node in entry.nodes
        for name, use in node.weight_uses
        if use in (ir.WeightUse.EXPERT_IN, ir.WeightUse.EXPERT_OUT)
    }
