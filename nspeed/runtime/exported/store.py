"""The pages of an export's KV cache, as NumPy arrays. To a `PagePool`, this stands in for the native program."""

from collections.abc import Mapping, Sequence

import numpy as np

from nspeed.formats.source import Floats
from nspeed.runtime.kv_cache import PAGE_TOKENS, CachedSequence, pages_for


class PageStore:
    window = 0  # The graph masks what a window has passed, and the pages stay.
    state_bytes = 0

    def __init__(self, shapes: Mapping[str, tuple[int, int]]) -> None:
        """`shapes` has the heads and the head size of each cached tensor."""
        self._arrays = {
            name: np.zeros((heads, 1, PAGE_TOKENS, size), np.float32) for name, (heads, size) in shapes.items()
        }
        self.page_bytes = sum(array.nbytes for array in self._arrays.values())
        self._count = 0

    def add_page(self, windowed: bool) -> int:
        for name, array in self._arrays.items():
            if array.shape[1] <= self._count:
                # A masked place still enters a product, with the weight 0, so it has to be finite.
                grown = np.zeros((len(array), 2 * self._count, *array.shape[2:]), np.float32)
                grown[:, : self._count] = array
                self._arrays[name] = grown
        self._count += 1
        return self._count - 1

    def copy_page(self, source: int, target: int, tokens: int) -> None:
        for array in self._arrays.values():
            array[:, target, :tokens] = array[:, source, :tokens]

    def read(self, sequences: Sequence[CachedSequence], pages: int) -> dict[str, Floats]:
        """Each tensor as [sequences, heads, the places of `pages` pages, size]. Places past a length need a mask."""
        table = np.zeros((len(sequences), pages), np.intp)
        for row, sequence in zip(table, sequences, strict=True):
            used = pages_for(sequence.length)
            row[:used] = sequence.pages[:used]
        past = {}
        for name, array in self._arrays.items():
            heads, _, _, size = array.shape
            gathered = array[np.arange(heads)[:, None], table[:, None]]
            past[name] = gathered.reshape(len(sequences), heads, pages * PAGE_TOKENS, size)
        return past

    def append(self, sequences: Sequence[CachedSequence], present: Mapping[str, Floats], count: int) -> None:
        """Store the last `count` places of each tensor after each sequence's length."""
        places = np.array([sequence.length for sequence in sequences])[:, None] + np.arange(count)
        pages = np.array([np.take(one.pages, row // PAGE_TOKENS) for one, row in zip(sequences, places, strict=True)])
        for name, array in self._arrays.items():
            array[:, pages, places % PAGE_TOKENS] = present[name][:, :, -count:].swapaxes(0, 1)
