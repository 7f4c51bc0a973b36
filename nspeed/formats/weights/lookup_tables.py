"""Token tables that are only looked up. A text needs few of their rows, so the rest never enter memory."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from nspeed import ir
from nspeed.formats.weights.codes import PANEL_ROWS
from nspeed.formats.weights.ggml_weights import GgmlWeight
from nspeed.formats.weights.stored import Weight

# A smaller table costs less to load whole than to keep track of.
LEAST_BYTES = 16 << 20


def lookup_tables(graph: ir.Graph, weights: Mapping[str, Weight]) -> set[str]:
    """The large tables that serve for nothing but looking tokens up."""
    tables: set[str] = set()
    others: set[str] = set()
    for entry in graph.entries.values():
        tokens = {(index,) for index, node in enumerate(entry.nodes) if node.op == "tokens"}
        for node in entry.nodes:
            (tables if node.op == "embed" and node.inputs in tokens else others).update(node.weights.values())
    found = (tables - others) & weights.keys()
    return {name for name in found if len(weights[name].shape) == 2 and weights[name].data_bytes >= LEAST_BYTES}


@dataclass(frozen=True)
class LazyTable(GgmlWeight):
    """Its panels are re-tiled when a step first needs them. Until then the system gives them no memory."""

    @cached_property
    def _filled(self) -> set[int]:
        return set()

    @cached_property
    def _lock(self) -> threading.Lock:
        return threading.Lock()

    def load_rows(self, rows: Iterable[int]) -> None:
        assert self.panels is not None
        with self._lock:
            for panel in {row // PANEL_ROWS for row in rows if 0 <= row < self.shape[0]} - self._filled:
                self.panels[panel] = 0  # Ctrl-C may have left it half filled.
                self.fill(panel * PANEL_ROWS, min((panel + 1) * PANEL_ROWS, self.shape[0]))
                self._filled.add(panel)
