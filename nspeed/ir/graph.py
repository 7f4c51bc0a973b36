"""The graph's data types. Every value is one row per token, and is named by the index of the node that makes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
