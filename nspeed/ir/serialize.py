"""The graph as the JSON text that a model file carries."""

import json
from typing import Any, TypeVar

from nspeed import limits
from nspeed.errors import ModelFileError
from nspeed.ir.graph import Entry, Graph, Node
from nspeed.ir.untrusted import UPGRADE, UnknownError, checked_name, parse, require_at_most, require_known

GRAPH_KEY = "nspeed.graph"
VERSION = 1

T = TypeVar("T")


def to_json(graph: Graph) -> str:
    def node_fields(node: Node) -> dict[str, Any]:
        fields = {"op": node.op, "inputs": node.inputs, "weights": dict(node.weights), "attrs": dict(node.attrs)}
        return {name: value for name, value in fields.items() if value}

    entries = {
        name: {"nodes": [node_fields(node) for node in entry.nodes], "outputs": dict(entry.outputs)}
        for name, entry in graph.entries.items()
    }
    document = {"version": VERSION, "context_length": graph.context_length, "entries": entries}
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def _expect(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _node(fields: dict[str, Any]) -> Node:
    require_known("field", fields, ("op", "inputs", "weights", "attrs"))
    inputs, attrs = _expect(fields.get("inputs", []), list), _expect(fields.get("attrs", {}), dict)
    if not {*map(type, inputs)} <= {int}:
        raise TypeError("an input is not a node's number")
    weights = _expect(fields.get("weights", {}), dict)
    for name in (*attrs, *weights, *weights.values()):
        checked_name(name)
    return Node(checked_name(fields["op"]), tuple(inputs), weights, attrs)


def _entry(fields: dict[str, Any]) -> Entry:
    require_known("field", fields, ("nodes", "outputs"))
    return Entry(
        tuple(_node(_expect(node, dict)) for node in fields["nodes"]),
        {checked_name(name): _expect(source, int) for name, source in _expect(fields["outputs"], dict).items()},
    )


def _graph(document: dict[str, Any]) -> Graph:
    version = _expect(document["version"], int)
    if version > VERSION:
        raise ModelFileError(
            f"The model file has format version {version!s:.20}, and this nspeed reads up to {VERSION}. {UPGRADE}"
        )
    require_known("field", document, ("version", "context_length", "entries"))
    context_length, entries = _expect(document["context_length"], int), _expect(document["entries"], dict)
    if not 0 < context_length <= limits.MAX_CONTEXT:
        raise ValueError(f"its context length is not from 1 to {limits.MAX_CONTEXT:,}")
    require_at_most(len(entries), limits.MAX_ENTRIES, "entries")
    nodes = sum(len(_expect(_expect(entry, dict)["nodes"], list)) for entry in entries.values())
    require_at_most(nodes, limits.MAX_NODES, "nodes")
    return Graph({checked_name(name): _entry(entry) for name, entry in entries.items()}, context_length)


def from_json(text: str) -> Graph:
    """Parse a graph. Its nodes are checked later, by `infer_widths`, which needs the tensors' shapes."""
    try:
        return _graph(_expect(parse(text), dict))
    except UnknownError as error:
        raise ModelFileError(f"The model's graph cannot be read: {error}. {UPGRADE}") from None
    except (KeyError, TypeError, ValueError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ModelFileError(f"The model's graph is damaged: {problem}. Convert the checkpoint again.") from None
