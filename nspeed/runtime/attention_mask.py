"""Models in which special tokens decide what each token attends to, and which position it has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from nspeed import _native, ir
from nspeed.errors import InputError

Marks: TypeAlias = tuple[tuple[int, int], ...]  # The position and the id of each special token of a sequence.


@dataclass(frozen=True)
class AttentionMask:
    prefix_end_token: int | None  # The tokens before the first of these are a prefix, in which all see each other.
    blanks: tuple[int, ...]  # The tokens after the prefix fill in the first of these that it has.
    boundary: int | None  # The tokens after one of these see nothing up to it.
    leading_token: int | None = None  # A run of these at the start all see each other, and take no positions.

    @staticmethod
    def of(nodes: Sequence[ir.Node]) -> AttentionMask | None:
        """None for plain causal attention. In a valid graph, all nodes agree on these attributes."""
        found = {name: value for node in nodes for name, value in node.attrs.items() if name in ir.MASK_ATTRIBUTES}
        prefix_end_token, boundary = found.get("prefix_before"), found.get("restart_after")
        if prefix_end_token is None and boundary is None and "prefix_of" not in found:
            return None
        return AttentionMask(
            prefix_end_token, tuple(map(int, found.get("blanks", ()))), boundary, found.get("prefix_of")
        )

    def marks(self, ids: Sequence[int], past: int = 0) -> Marks:
        special = {self.prefix_end_token, self.boundary, self.leading_token, *self.blanks}
        return tuple((position, token) for position, token in enumerate(ids, past) if token in special)

    def leading(self, marks: Marks) -> int:
        """The length of the leader's run."""
        return sum(mark == (number, self.leading_token) for number, mark in enumerate(marks))

    def first_step(self, ids: Sequence[int]) -> int:
        """How many of a sequence's first tokens must be run together."""
        return self.leading(self.marks(ids)) if self.prefix_end_token is None else self._prefix(self.marks(ids))[0] + 1

    def reach(self, marks: Marks, length: int) -> int:
        """A part of a prefix is of no use: its keys and values depend on the rest."""
        opened = any(token == self.prefix_end_token and position < length for position, token in marks)
        return length if (self.prefix_end_token is None or opened) and length >= self.leading(marks) else 0

    def describe(self, request: _native.Request, marks: Marks, positions: range) -> None:
        firsts, prefix = [0] * len(positions), 0
        for mark, token in marks:
            if token == self.boundary:
                after = min(max(0, mark + 1 - positions.start), len(positions))
                firsts[after:] = [mark + 1] * (len(positions) - after)
        if self.prefix_end_token is not None:
            prefix, blank = self._prefix(marks)
            in_text = [position if position < prefix else blank for position in positions]
            request.set_axes([in_text, [max(0, position + 1 - prefix) for position in positions]])
        elif self.leading_token is not None:
            prefix = self.leading(marks)
            request.set_axes([[max(0, at - prefix) for at in positions], [int(at < prefix) for at in positions]])
        request.set_key_ranges(firsts, [max(position + 1, prefix) for position in positions])

    def _prefix(self, marks: Marks) -> tuple[int, int]:
        """The length of the prefix, and the position of its blank."""
        length = next((position for position, token in marks if token == self.prefix_end_token), None)
        blanks = [at for blank in self.blanks for at, token in marks if token == blank and at < (length or 0)]
        if length is None or (self.blanks and not blanks):
            mask = f"a mask token ({' or '.join(map(str, self.blanks))}) and then " if self.blanks else ""
            raise InputError(
                f"This model needs {mask}the token {self.prefix_end_token} in its prompt. "
                "Give it text, or the ids that its tokenizer makes with special tokens."
            )
        return length, blanks[0] if blanks else 0
