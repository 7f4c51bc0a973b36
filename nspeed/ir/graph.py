"""The graph's data types, and questions about its structure. A value is one row per token."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeAlias

DECODER = "decoder"
LOGITS = "logits"
ENCODER = "encoder"
STATES = "states"
ROWS = "rows"  # The output of a tower.

Attribute: TypeAlias = bool | int | float | str | list[float]


@dataclass(frozen=True)
class Node:
    """One op. `inputs` are earlier nodes, and `weights` maps each role ("weight", "bias") to a tensor's name."""

    op: str
    inputs: tuple[int, ...] = ()
    weights: Mapping[str, str] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Entry:
    """One entry point: nodes in running order, and the nodes that are its results."""

    nodes: tuple[Node, ...]
    outputs: Mapping[str, int]


@dataclass(frozen=True)
class Graph:
    """A model's entry points, and the longest sequence that it was made for."""

    entries: Mapping[str, Entry]
    context_length: int

    @property
    def variants(self) -> dict[str, Entry]:
        """The entries that take the decoder's place for prompts with images or sounds."""
        return {name: entry for name, entry in self.entries.items() if name != DECODER and LOGITS in entry.outputs}


class Role(Enum):
    LINEAR = "linear"
    EMBEDDING = "embedding"  # Looked up by token.
    HEAD = "head"  # The last linear map before an output; it may be the embedding too.


def ancestors(nodes: Sequence[Node], roots: Iterable[int]) -> set[int]:
    """The roots, and every node that they read, directly or not."""
    found = set(roots)
    waiting = list(found)
    while waiting:
        for source in nodes[waiting.pop()].inputs:
            if source not in found:
                found.add(source)
                waiting.append(source)
    return found


def output_heads(nodes: Sequence[Node]) -> set[int]:
    """The linear nodes that no other linear node depends on."""
    linears = {index for index, node in enumerate(nodes) if node.op == "linear"}
    return linears - ancestors(nodes, (nodes[index].inputs[0] for index in linears))


def matrix_roles(graph: Graph) -> dict[str, Role]:
    """The tensors that may be stored in fewer bits: not position tables or routers, which are small and sensitive."""
    roles: dict[str, Role] = {}
    for entry in graph.entries.values():
        heads = output_heads(entry.nodes) if LOGITS in entry.outputs else set()
        for index, node in enumerate(entry.nodes):
            if index in heads:
                roles[node.weights["weight"]] = Role.HEAD
            elif node.op in ("linear", "head_linear", "experts"):
                for role in ("weight", "gate", "up", "down"):
                    if role in node.weights:
                        roles.setdefault(node.weights[role], Role.LINEAR)
            elif node.op == "embed" and entry.nodes[node.inputs[0]].op == "tokens":
                roles.setdefault(node.weights["weight"], Role.EMBEDDING)
    return roles
