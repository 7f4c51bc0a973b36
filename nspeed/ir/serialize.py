"""The graph as the JSON text that a model file carries. Its size and depth are checked before any of it is built."""

import json
from collections.abc import Container, Iterable
from typing import Any, TypeVar

import numpy as np

from nspeed import limits
from nspeed.errors import ModelFileError
from nspeed.ir.graph import Entry, Graph, Node

UPGRADE = "Upgrade nspeed."

_NOT_MARKS = bytes(set(range(256)) - set(b'[]{},"'))
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class UnknownError(ValueError):
    """A name that a later release may have added."""

    def __init__(self, kind: str, name: object) -> None:
        super().__init__(f"the {kind} {name!r:.80} is unknown, though a newer nspeed may read it")


def require_known(kind: str, names: Iterable[str], known: Container[str]) -> None:
    for name in names:
        if name not in known:
            raise UnknownError(kind, name)


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it has {count:,} {what}, and the limit is {limit:,}")


def checked_name(name: object) -> str:
    """Names end up in messages and listings, where a control character would act on the terminal."""
    if not isinstance(name, str) or len(name) > limits.MAX_NAME_BYTES or not name.isprintable():
        raise ValueError(f"{name!r:.80} is not valid as a name")
    return name


def parse(text: str) -> Any:
    """Raises ValueError."""
    require_at_most(len(text), limits.MAX_JSON_LENGTH, "characters")
    unescaped = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_MARKS), np.uint8)
    require_at_most(marks.size, limits.MAX_JSON_MARKS, "brackets, commas and quotes")
    # The parser recurses, and in a host that has raised Python's recursion limit it would overflow the stack.
    in_text = np.logical_xor.accumulate(marks == ord('"'))
    require_at_most(int(_DEPTH_STEPS[marks[~in_text]].cumsum().max(initial=0)), limits.MAX_JSON_DEPTH, "levels")
    return json.loads(text)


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
