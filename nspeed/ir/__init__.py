"""A model's graph as plain data: ops, a builder, shape checks and serialisation."""

from nspeed.ir.builder import Builder, Value
from nspeed.ir.graph import (
    DECODER,
    ENCODER,
    LOGITS,
    ROWS,
    STATES,
    Attribute,
    Entry,
    Graph,
    Node,
    Role,
    ancestors,
    matrix_roles,
    output_heads,
)
from nspeed.ir.ops import ACTIVATIONS, Shapes, infer_widths
from nspeed.ir.serialize import GRAPH_KEY, from_json, to_json
from nspeed.ir.validate import MASK_ATTRIBUTES, RECURRENT_OPS, check_graph

__all__ = [
    "ACTIVATIONS",
    "DECODER",
    "ENCODER",
    "GRAPH_KEY",
    "LOGITS",
    "MASK_ATTRIBUTES",
    "RECURRENT_OPS",
    "ROWS",
    "STATES",
    "Attribute",
    "Builder",
    "Entry",
    "Graph",
    "Node",
    "Role",
    "Shapes",
    "Value",
    "ancestors",
    "check_graph",
    "from_json",
    "infer_widths",
    "matrix_roles",
    "output_heads",
    "to_json",
]
