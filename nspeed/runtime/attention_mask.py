"""Attention masks other than the causal one: bidirectional, prefix-LM, packed documents and an image prefix.

The native core is causal unless a request says otherwise. So a causal model has no mask object, and its prompts never
come here. To add a mask, override what differs in `AttentionMask`, and name the class in `attention_mask_of`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from nspeed import _native, ir
from nspeed.errors import InputError, OptionError

Marks: TypeAlias = tuple[tuple[int, int], ...]  # The position and the id of each special token of a sequence.


class AttentionMask:
    """Says which keys each token attends to, and which positions it has. Every default is that of a causal mask."""

    scores_text = True  # Whether the logits at each token of a text come from the tokens up to it alone.

    def __init__(self, attrs: Mapping[str, Any]) -> None:
        self._attrs = attrs
        named = (attrs.get(name) for name in ("prefix_before", "restart_after", "prefix_of"))
        self._special_tokens = {*named, *attrs.get("blanks", ())}

    def marks(self, ids: Sequence[int], past: int = 0) -> Marks:
        """All that a sequence has to remember of these tokens, the first of which is at position `past`."""
        return tuple((position, token) for position, token in enumerate(ids, past) if token in self._special_tokens)

    def leading(self, marks: Iterable[tuple[int, int]]) -> int:
        """How many of the first tokens take no positions."""
        return 0

    def prefix_length(self, ids: Sequence[int]) -> int:
        """How many of the first tokens must run in one step."""
        return 0

    def reach(self, marks: Marks, length: int) -> int:
        """`length` if a sequence can be cut back to it, or else 0. The keys of a prefix depend on all of it."""
        return length

    def placeholder_token(self) -> int:
        """An id that stands for a row of `inputs_embeds`, and does not make a prefix."""
        return 0

    def apply(self, request: _native.Request, marks: Marks, positions: range) -> None:
        """Give the request, whose tokens are at `positions`, their key ranges and any position axes."""
        prefix = self._bidirectional_length(marks, positions)
        request.set_key_ranges(self._first_keys(marks, positions), [max(at + 1, prefix) for at in positions])
        if axes := self._position_axes(marks, positions):
            request.set_axes(axes)

    def _bidirectional_length(self, marks: Marks, positions: range) -> int:
        return 0

    def _first_keys(self, marks: Marks, positions: range) -> list[int]:
        return [0] * len(positions)

    def _position_axes(self, marks: Marks, positions: range) -> list[list[int]]:
        return []


class Bidirectional(AttentionMask):
    """Encoders and towers: every token attends to all."""

    def _bidirectional_length(self, marks: Marks, positions: range) -> int:
        return positions.stop


class PackedDocuments(AttentionMask):
    """Yuan: the tokens after a separator attend to nothing up to it."""

    def _first_keys(self, marks: Marks, positions: range) -> list[int]:
        firsts = [0] * len(positions)
        for position, token in marks:
            if token == self._attrs["restart_after"]:
                after = min(max(0, position + 1 - positions.start), len(positions))
                firsts[after:] = [position + 1] * (len(positions) - after)
        return firsts


class PrefixLM(AttentionMask):
    """ChatGLM 1: the tokens before BOS all attend to each other, and those after it fill in their mask token."""

    scores_text = False

    def prefix_length(self, ids: Sequence[int]) -> int:
        return self._prefix(self.marks(ids))[0] + 1

    def reach(self, marks: Marks, length: int) -> int:
        return length if any(token == self._attrs["prefix_before"] and at < length for at, token in marks) else 0

    def placeholder_token(self) -> int:
        raise OptionError("This model takes its positions from the prompt's tokens, which inputs_embeds lacks.")

    def _bidirectional_length(self, marks: Marks, positions: range) -> int:
        return self._prefix(marks)[0]

    def _position_axes(self, marks: Marks, positions: range) -> list[list[int]]:
        """GLM's 2D positions: a token's place in the prefix, and its place in the text that fills the blank."""
        prefix, blank = self._prefix(marks)
        return [[at if at < prefix else blank for at in positions], [max(0, at + 1 - prefix) for at in positions]]

    def _prefix(self, marks: Marks) -> tuple[int, int]:
        """The length of the prefix, and the position of its mask token."""
        end_token, mask_tokens = self._attrs["prefix_before"], [*map(int, self._attrs.get("blanks", ()))]
        length = next((at for at, token in marks if token == end_token), None)
        blanks = [at for wanted in mask_tokens for at, token in marks if token == wanted and at < (length or 0)]
        if length is None or (mask_tokens and not blanks):
            mask = f"a mask token ({' or '.join(map(str, mask_tokens))}) and then " if mask_tokens else ""
            raise InputError(
                f"This model needs {mask}the token {end_token} in its prompt. "
                "Give it text, or the ids that its tokenizer makes with special tokens."
            )
        return length, blanks[0] if blanks else 0


class PackedPrefixLM(PackedDocuments, PrefixLM):
    """The file format lets a graph have both."""


class ImagePrefix(AttentionMask):
    """GIT: the image tokens at the start all attend to each other, and take no positions."""

    def leading(self, marks: Iterable[tuple[int, int]]) -> int:
        image_token = self._attrs["prefix_of"]
        return sum(mark == (number, image_token) for number, mark in enumerate(marks))

    def prefix_length(self, ids: Sequence[int]) -> int:
        return self.leading(enumerate(ids))

    def reach(self, marks: Marks, length: int) -> int:
        return length if length >= self.leading(marks) else 0

    def placeholder_token(self) -> int:
        return int(self._attrs["prefix_of"] == 0)

    def _bidirectional_length(self, marks: Marks, positions: range) -> int:
        return self.leading(marks)

    def _position_axes(self, marks: Marks, positions: range) -> list[list[int]]:
        """A token's position in the text, and whether it belongs to the image."""
        prefix = self.leading(marks)
        return [[max(0, at - prefix) for at in positions], [int(at < prefix) for at in positions]]


def attention_mask_of(nodes: Sequence[ir.Node], whole_graph: Sequence[ir.Node] | None = None) -> AttentionMask | None:
    """None if it is causal. Nodes that were cut out of `whole_graph` keep its special tokens, for their positions."""
    if not ir.is_causal(nodes):
        return Bidirectional({})
    # In a valid graph, all nodes agree on these attributes.
    attrs = {
        name: value for node in whole_graph or nodes for name, value in node.attrs.items() if name in ir.MASK_ATTRIBUTES
    }
    if "prefix_before" in attrs:
        return PackedPrefixLM(attrs) if "restart_after" in attrs else PrefixLM(attrs)
    if "restart_after" in attrs:
        return PackedDocuments(attrs)
    return ImagePrefix(attrs) if "prefix_of" in attrs else None
