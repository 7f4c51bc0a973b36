"""The graph as the JSON text that a model file carries."""

import json
from typing import Any, TypeVar

from nspeed.errors import ModelFileError
from nspeed.ir.graph import Entry, Graph, Node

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
    return Node(
        _expect(fields["op"], str),
        tuple(_expect(source, int) for source in _expect(fields.get("inputs", []), list)),
        {role: _expect(name, str) for role, name in _expect(fields.get("weights", {}), dict).items()},
        _expect(fields.get("attrs", {}), dict),
    )


def _entry(fields: dict[str, Any]) -> Entry:
    return Entry(
        tuple(_node(_expect(node, dict)) for node in _expect(fields["nodes"], list)),
        {name: _expect(source, int) for name, source in _expect(fields["outputs"], dict).items()},
    )


def from_json(text: str) -> Graph:
    """Parse a graph. Its nodes are checked later, by `infer_widths`, which needs the tensors' shapes."""
    try:
        document = _expect(json.loads(text), dict)
        version = _expect(document["version"], int)
        if version > VERSION:
            raise ModelFileError(
                f"The model file has format version {version}, and this nspeed reads up to {VERSION}. Upgrade nspeed."
            )
        context_length = _expect(document["context_length"], int)
        if not 0 < context_length < 2**31:
            raise ValueError(f"a context length of {context_length}")
        entries = {name: _entry(_expect(entry, dict)) for name, entry in _expect(document["entries"], dict).items()}
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ModelFileError(f"The model's graph is damaged: {problem}. Convert the checkpoint again.") from None
    return Graph(entries, context_length)
