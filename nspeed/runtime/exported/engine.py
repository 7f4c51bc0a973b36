"""An engine whose steps run in ONNX Runtime."""

import ctypes
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, cast

import numpy as np

from nspeed import _native
from nspeed.errors import InputError, ModelFileError, OptionError
from nspeed.extras import require
from nspeed.formats.source import Floats, Metadata
from nspeed.runtime.base_engine import BaseEngine, Feed
from nspeed.runtime.checks import whole_number
from nspeed.runtime.exported import layout
from nspeed.runtime.exported.session import CPU, explained
from nspeed.runtime.exported.store import PageStore
from nspeed.runtime.forks import after_fork
from nspeed.runtime.kv_cache import PAGE_TOKENS, PagePool, pages_for
from nspeed.runtime.rope_lengths import RopeLengths

MOST_CACHED_VALUES = 1 << 23  # For each token. The largest models have 1.3 million.
MOST_WIDTH = 1 << 22


class OnnxEngine(BaseEngine):
    memory_dtype = "f32"

    def __init__(
        self,
        path: Path,
        session: Any,
        metadata: Metadata,
        *,
        threads: int,
        context_length: int | None,
        prompt_chunk: int | None,
    ) -> None:
        self._session, self._path, self.threads, self.isa = session, path, threads, session.get_providers()[0]
        try:
            inputs = {value.name: value.shape for value in session.get_inputs()}
            outputs = {value.name: value.shape for value in session.get_outputs()}
            self._cached = [name.removeprefix(layout.PAST) for name in inputs if name.startswith(layout.PAST)]
            shapes = {name: (inputs[layout.PAST + name][1], inputs[layout.PAST + name][3]) for name in self._cached}
            self.vocab_size, self.hidden_size = outputs[layout.LOGITS][2], outputs[layout.HIDDEN][2]
        except (LookupError, ValueError):
            raise self._misshapen() from None
        sizes = [self.vocab_size, self.hidden_size, *(size for shape in shapes.values() for size in shape)]
        if not all(isinstance(size, int) and 0 < size <= MOST_WIDTH for size in sizes):
            raise self._misshapen()
        if sum(map(math.prod, shapes.values())) > MOST_CACHED_VALUES:
            raise self._misshapen()
        if layout.FINAL_LENGTH in inputs:
            self.rope = self._rope_lengths()
        self.embedding_size = layout.size(metadata, layout.EMBEDDING_KEY)
        self.known_tokens = layout.size(metadata, layout.KNOWN_TOKENS_KEY)
        pages = PagePool(cast(_native.Program, PageStore(shapes)))
        super().__init__(pages, layout.size(metadata, layout.CONTEXT_KEY), context_length, prompt_chunk)
        after_fork(self._after_fork)

    def _after_fork(self) -> None:
        if self.threads > 1 or self.isa != CPU:
            self.pages.abandon("after ONNX Runtime had started its threads")
            # Freeing the session, also at exit, would wait for those threads. So it is never freed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))

    def _rope_lengths(self) -> RopeLengths:
        """Only the graph has the thresholds, each as Where(Greater(length, threshold), long, usual)."""
        require("onnx", "onnx")
        import onnx

        with explained(f"Cannot read the graph of {self._path}"):
            graph = onnx.load(self._path, format="protobuf", load_external_data=False).graph
            constants = {one.name: one for one in graph.initializer if one.data_location == one.DEFAULT}
            limits = {node.output[0]: node.input[1] for node in graph.node if node.op_type == "Greater"}
            of_length = {layout.FINAL_LENGTH}
            long, dynamic = set[int](), set[int]()
            for node in graph.node:
                if not of_length.intersection(node.input):
                    continue
                if node.op_type == "Where":
                    threshold = int(onnx.numpy_helper.to_array(constants[limits[node.input[0]]]))
                    (dynamic if node.input[1] in of_length else long).add(threshold)
                else:
                    of_length.update(node.output)
        return RopeLengths(frozenset(long), frozenset(dynamic))

    def _misshapen(self) -> ModelFileError:
        return ModelFileError(f"{self._path} lacks the inputs and outputs that ns-export gave it. Export again.")

    def step(self, feeds: Sequence[Feed], out: Floats | None = None, hidden: Floats | None = None) -> Floats:
        """Feeds with equally many tokens run as one batch."""
        if len({id(feed.sequence) for feed in feeds if feed.sequence.pool is self.pages}) != len(feeds):
            raise InputError("Each sequence of a step must belong to this model, and appear only once.")
        if any(feed.embeddings is not None for feed in feeds):
            raise OptionError("An ONNX export takes only tokens. Run the model file for inputs_embeds.")
        with self.pages.lock:
            store = cast(PageStore, self.pages.program)
            batches: dict[int, list[int]] = defaultdict(list)
            for index, feed in enumerate(feeds):
                count = len(self.checked(feed.token_ids, feed.sequence.length))
                whole_number("logits", feed.logits, 0, count)
                batches[count].append(index)
            starts = list(accumulate((feed.logits for feed in feeds), initial=0))
            out = np.empty((starts[-1], self.vocab_size), np.float32) if out is None else out
            for indices in batches.values():
                results = self._run(store, [feeds[index] for index in indices])
                for target, rows in zip((out, hidden), results, strict=True):
                    for index, own in zip(indices, rows, strict=True):
                        if target is not None:
                            target[starts[index] : starts[index + 1]] = own[len(own) - feeds[index].logits :]
            for feed in feeds:
                feed.sequence.length += len(feed.token_ids)
        return out

    def _run(self, store: PageStore, feeds: Sequence[Feed]) -> tuple[Floats, Floats]:
        sequences, count = [feed.sequence for feed in feeds], len(feeds[0].token_ids)
        lengths = np.array([sequence.length for sequence in sequences], np.int64)
        pages = pages_for(int(lengths.max()))
        mask = np.ones((len(feeds), pages * PAGE_TOKENS + count), np.int64)
        mask[:, :-count] = np.arange(pages * PAGE_TOKENS) < lengths[:, None]
        inputs: dict[str, Any] = {layout.PAST + name: past for name, past in store.read(sequences, pages).items()}
        inputs[layout.TOKENS] = np.array([feed.token_ids for feed in feeds], np.int64)
        inputs[layout.MASK] = mask
        inputs[layout.KEPT_ROWS] = np.array([max(1, *(feed.logits for feed in feeds))], np.int64)
        if self.rope:
            inputs[layout.FINAL_LENGTH] = lengths + count + [feed.remaining for feed in feeds]
        wanted = [layout.LOGITS, layout.HIDDEN, *(layout.PRESENT + name for name in self._cached)]
        started = time.perf_counter()
        with explained(f"{self.isa} failed to run the export"):
            logits, hidden, *present = self._session.run(wanted, inputs)
        self._record([self.isa], [time.perf_counter() - started])
        # ONNX Runtime does not hold a graph to the shapes that it declares.
        kept = int(inputs[layout.KEPT_ROWS][0])
        pasts = [inputs[layout.PAST + name].shape for name in self._cached]
        expected: list[tuple[int, ...]] = [(len(feeds), kept, width) for width in (self.vocab_size, self.hidden_size)]
        expected += [(batch, heads, places + count, size) for batch, heads, places, size in pasts]
        if [getattr(one, "shape", None) for one in (logits, hidden, *present)] != expected:
            raise self._misshapen()
        for sequence in sequences:
            sequence.make_room(count)
        store.append(sequences, dict(zip(self._cached, present, strict=True)), count)
        return logits, hidden

    def close(self) -> None:
        with self.pages.lock:
            super().close()
            self._session = None
