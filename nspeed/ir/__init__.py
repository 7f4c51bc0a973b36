"""A model's graph as plain data: ops, a builder, shape checks and serialisation."""

# Every name that is imported here is for use as `ir.NAME`.
# ruff: noqa: F401
# mypy: implicit-reexport

from nspeed.ir.builder import Builder, Value
from nspeed.ir.graph import (
    DECODER,
    DRAFT_LOGITS,
    EMBEDDING,
    ENCODER,
    LOGITS,
    MTP,
    POOLED,
    ROWS,
    SCORE,
    STATES,
    Entry,
    EntryKind,
    Graph,
    Node,
    Role,
    after_pooling,
    ancestors,
    cache_owners,
    find,
    is_built_for_images,
    is_causal,
    lookups,
    matrix_roles,
    output_heads,
    table_sizes,
)
from nspeed.ir.ops import ACTIVATIONS, MASK_ATTRIBUTES, OPS, POOLINGS, Shapes, Sharding, State, WeightUse
from nspeed.ir.serialize import GRAPH_KEY, from_json, to_json
from nspeed.ir.validate import check_graph, infer_widths
