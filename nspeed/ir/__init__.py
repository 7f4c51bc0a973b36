"""A model's graph as plain data: ops, a builder, shape checks and serialisation."""

from nspeed.ir.analysis import Role, ancestors, matrix_roles, output_heads
from nspeed.ir.builder import Builder, Value
from nspeed.ir.entries import RECURRENT_OPS, SIGHT_ATTRIBUTES, check_graph
from nspeed.ir.graph import DECODER, ENCODER, LOGITS, ROWS, STATES, Attribute, Entry, Graph, Node
from nspeed.ir.ops import infer_widths
from nspeed.ir.rules import ACTIVATIONS, Shapes
from nspeed.ir.serialize import GRAPH_KEY, from_json, to_json

__all__ = [
    "ACTIVATIONS",
    "DECODER",
    "ENCODER",
    "GRAPH_KEY",
    "LOGITS",
    "RECURRENT_OPS",
    "ROWS",
    "SIGHT_ATTRIBUTES",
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
