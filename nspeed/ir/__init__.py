"""A model's graph as plain data: ops, a builder, shape checks and serialisation."""

from nspeed.ir.builder import Builder, Value
from nspeed.ir.graph import (
    DECODER,
    ENCODER,
    LOGITS,
    ROWS,
    STATES,
    Entry,
    EntryKind,
    Graph,
    Node,
    Role,
    ancestors,
    find,
    is_causal,
    lookups,
    matrix_roles,
    output_heads,
    table_sizes,
)
from nspeed.ir.ops import ACTIVATIONS, MASK_ATTRIBUTES, OPS, Shapes, Sharding, State, WeightUse
from nspeed.ir.serialize import GRAPH_KEY, from_json, to_json
from nspeed.ir.validate import check_graph, infer_widths

__all__ = [
    "ACTIVATIONS",
    "DECODER",
    "ENCODER",
    "GRAPH_KEY",
    "LOGITS",
    "MASK_ATTRIBUTES",
    "OPS",
    "ROWS",
    "STATES",
    "Builder",
    "Entry",
    "EntryKind",
    "Graph",
    "Node",
    "Role",
    "Shapes",
    "Sharding",
    "State",
    "Value",
    "WeightUse",
    "ancestors",
    "check_graph",
    "find",
    "from_json",
    "infer_widths",
    "is_causal",
    "lookups",
    "matrix_roles",
    "output_heads",
    "table_sizes",
    "to_json",
]
