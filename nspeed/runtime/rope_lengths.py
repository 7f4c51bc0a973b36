"""RoPE whose frequencies depend on the sequence's length, and so which cached keys suit which sequence.

Long RoPE has one set of frequencies up to its threshold and another past it, so a sequence that crosses is run again.
Dynamic NTK scaling has a new set for every length past its threshold. Running everything again for each token would
make the cache useless, so there a token keeps the frequencies that it was first run with, as in transformers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from nspeed import ir


@dataclass(frozen=True)
class RopeLengths:
    """The thresholds of a model's layers. It is false for a model that has none."""

    long: frozenset[int] = frozenset()
    dynamic: frozenset[int] = frozenset()

    @classmethod
    def of(cls, nodes: Sequence[ir.Node]) -> Self:
        scaled = [node.attrs for node in nodes if node.op == "rope_angles" and node.attrs.get("long_after")]
        return cls(
            frozenset(attrs["long_after"] for attrs in scaled if attrs.get("long_frequencies")),
            frozenset(attrs["long_after"] for attrs in scaled if not attrs.get("long_frequencies")),
        )

    def __bool__(self) -> bool:
        return bool(self.long or self.dynamic)

    def last_alike(self, length: int) -> float:
        """The greatest length that has this one's frequencies. Lengths that agree in it can share keys and steps."""
        return min([self.next_switch(length), *(max(length, threshold) for threshold in self.dynamic)])

    def next_switch(self, length: int) -> float:
        """How long a sequence of this length can grow before long RoPE makes it run again."""
        return min((threshold for threshold in self.long if threshold >= length), default=math.inf)
