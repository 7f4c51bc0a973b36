"""The graph's data types, and questions about its structure. A value is one row per token."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from nspeed.errors import ModelFileError
from nspeed.ir.ops import INTERNAL_OPS, OPS, Attrs, Op, Shapes, WeightUse
from nspeed.ir.untrusted import UPGRADE, UnknownError

# The names of entries.
DECODER = "decoder"
ENCODER = "encoder"
MTP = "mtp"
POOLED = "pooled"
# The names of outputs.
LOGITS = "logits"
STATES = "states"
ROWS = "rows"
DRAFT_LOGITS = "draft_logits"
EMBEDDING = "embedding"
SCORE = "score"


@dataclass(frozen=True)
class Node:
    """One op. `inputs` are earlier nodes, and `weights` maps each role ("weight", "bias") to a tensor's name."""

    op: str
    inputs: tuple[int, ...] = ()
    weights: Mapping[str, str] = field(default_factory=dict)
    attrs: Attrs = field(default_factory=dict)

    @property
    def definition(self) -> Op:
        if op := OPS.get(self.op) or INTERNAL_OPS.get(self.op):
            return op
        raise ModelFileError(f"The model's graph cannot be read: {UnknownError('op', self.op)}. {UPGRADE}")

    @property
    def weight_uses(self) -> list[tuple[str, WeightUse]]:
        """The name and the use of each of its weights, in the order of the op's definition."""
        return [(self.weights[role], use) for role, use in self.definition.weights.items() if role in self.weights]


@dataclass(frozen=True)
class Entry:
    """One entry point: nodes in running order, and the nodes that are its results."""

    nodes: tuple[Node, ...]
    outputs: Mapping[str, int]


class EntryKind(Enum):
    DECODER = auto()  # Maps tokens to logits.
    ENCODER = auto()  # Gives the states that the decoder's cross-attention reads.
    TOWER = auto()  # Maps features, such as an image's patches, to rows.
    MODALITY_DECODER = auto()  # Takes the decoder's place for prompts with images or sounds.
    MTP = auto()  # Multi-token prediction: guesses the token after the next.
    POOLED = auto()  # Maps a whole text to one row: an embedding, or a reranker's score.


@dataclass(frozen=True)
class Graph:
    """A model's entry points, and the longest sequence that it was made for."""

    entries: Mapping[str, Entry]
    context_length: int

    def kind(self, name: str) -> EntryKind | None:
        """A file states the kind by the names of the entry and its output. None is a kind of some later release."""
        outputs = self.entries[name].outputs
        if name == ENCODER:
            return EntryKind.ENCODER
        if name == MTP and DRAFT_LOGITS in outputs:
            return EntryKind.MTP
        if name == POOLED and outputs.keys() in ({EMBEDDING}, {SCORE}):
            return EntryKind.POOLED
        if LOGITS in outputs:
            return EntryKind.DECODER if name == DECODER else EntryKind.MODALITY_DECODER
        return EntryKind.TOWER if ROWS in outputs else None

    def of_kind(self, kind: EntryKind) -> dict[str, Entry]:
        return {name: entry for name, entry in self.entries.items() if self.kind(name) is kind}

    @property
    def decoder(self) -> Entry | None:
        return self.of_kind(EntryKind.DECODER).get(DECODER)

    @property
    def encoder(self) -> Entry | None:
        return self.entries.get(ENCODER)

    @property
    def pooled(self) -> Entry | None:
        return self.of_kind(EntryKind.POOLED).get(POOLED)

    @property
    def output(self) -> str:
        """What the model is for: LOGITS, EMBEDDING or SCORE."""
        return min(self.pooled.outputs) if self.pooled else LOGITS


class Role(Enum):
    """The place of a matrix in the model, by which the quantizer picks its format."""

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


def after_pooling(nodes: Sequence[Node]) -> set[int]:
    """The pools, and the nodes that read them, directly or not. Their values have a row for each sequence."""
    found: set[int] = set()
    for index, node in enumerate(nodes):
        if node.op == "pool" or not found.isdisjoint(node.inputs):
            found.add(index)
    return found


def find(nodes: Iterable[Node], op: str) -> Node | None:
    """The first node with this op."""
    return next((node for node in nodes if node.op == op), None)


def is_causal(nodes: Iterable[Node]) -> bool:
    return all(node.attrs.get("causal", True) for node in nodes)


def is_built_for_images(nodes: Iterable[Node]) -> bool:
    """Such a decoder may get its towers after it is loaded, from an mmproj file."""
    return any("spans" in node.attrs or "axes" in node.attrs for node in nodes)


def cache_owners(nodes: Sequence[Node], running: Iterable[int]) -> dict[int, int]:
    """For each running attention node that can read an earlier one's KV cache, that one.

    Bidirectional layers cannot, since they all overwrite the same room.
    """
    firsts: dict[tuple[int | None, ...], int] = {}
    owners = {
        index: firsts.setdefault((*node.inputs[1:], node.attrs["kv_heads"], node.attrs.get("window")), index)
        for index in sorted(running)
        if (node := nodes[index]).op == "attention" and is_causal([node])
    }
    return {index: owner for index, owner in owners.items() if owner != index}


def lookups(nodes: Sequence[Node], index_op: str) -> list[Node]:
    """The nodes that look up "tokens" or "positions" in a table."""
    return [node for node in nodes if node.op == "embed" and nodes[node.inputs[0]].op == index_op]


def table_sizes(nodes: Sequence[Node], shapes: Shapes, index_op: str, axis: int = 0) -> list[int]:
    """The rows, or the columns, of each table that "tokens" or "positions" are looked up in."""
    # Under tensor parallelism the weight is one rank's shard, and "table" names the whole.
    return [shapes[node.attrs.get("table", node.weights["weight"])][axis] for node in lookups(nodes, index_op)]


def output_heads(nodes: Sequence[Node]) -> set[int]:
    """The linear nodes that no other linear node depends on."""
    linears = {index for index, node in enumerate(nodes) if node.op == "linear"}
    return linears - ancestors(nodes, (nodes[index].inputs[0] for index in linears))


def matrix_roles(graph: Graph) -> dict[str, Role]:
    """The tensors that may be stored in fewer bits.

    Position tables, routers and what follows a pool are left out, since they are small and sensitive.
    """
    roles: dict[str, Role] = {}
    for name, entry in graph.entries.items():
        gives_logits = graph.kind(name) in (EntryKind.DECODER, EntryKind.MODALITY_DECODER, EntryKind.MTP)
        heads = output_heads(entry.nodes) if gives_logits else set()
        pooled = after_pooling(entry.nodes)
        for index, node in enumerate(entry.nodes):
            for tensor, use in () if index in pooled else node.weight_uses:
                if use.is_linear and index in heads:
                    roles[tensor] = Role.HEAD
                elif use.is_linear:
                    roles.setdefault(tensor, Role.LINEAR)
                elif use is WeightUse.TABLE and entry.nodes[node.inputs[0]].op == "tokens":
                    roles.setdefault(tensor, Role.EMBEDDING)
    return roles
