"""Token tables that are only looked up. A text needs few of their rows, so the rest never enter memory."""

import mmap
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from nspeed import ir
from nspeed.errors import OutOfMemoryError
from nspeed.formats.gguf.reader import without_huge_pages
from nspeed.formats.weights.codes import PANEL_ROWS
from nspeed.formats.weights.ggml_weights import GgmlWeight
from nspeed.formats.weights.stored import Weight
from nspeed.utils.files import size_text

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


def read_on_demand(table: Weight) -> Weight:
    """The same table, of which a lookup brings in little more than its row."""
    if not isinstance(table, GgmlWeight):
        table.file.expect_scattered_reads(table.name)
        return table
    if table.panels is not None:
        return table
    try:
        memory = mmap.mmap(-1, table.data_bytes, access=mmap.ACCESS_COPY)
    except OSError:
        raise OutOfMemoryError(
            f"The system refused to reserve {size_text(table.data_bytes)} for {table.name}. Use a smaller file."
        ) from None
    without_huge_pages(memory, 0, len(memory))
    kept = {field.name: getattr(table, field.name) for field in fields(table)}
    panels = np.frombuffer(memory, np.uint8).reshape(table.panels_shape)
    return LazyTable(**kept | {"file": table.file.duplicate(), "panels": panels})
