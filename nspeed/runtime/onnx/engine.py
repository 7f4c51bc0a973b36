"""The engine for an ONNX export, which `open_export` makes.

The graph takes the KV cache as dense tensors, so `PageStore` holds the pages and gathers them for each step. The
functions at the end start the ONNX Runtime session on an execution provider.
"""

import ctypes
import logging
import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from nspeed.errors import Error, ModelFileError, OptionError
from nspeed.formats.gguf.metadata import get_int
from nspeed.formats.source import Floats, Metadata
from nspeed.runtime.cache.kv_cache import PAGE_TOKENS, CachedSequence, PagePool, RopeLengths, pages_for
from nspeed.runtime.engine import BaseEngine
from nspeed.runtime.memory import MemoryGuard
from nspeed.runtime.onnx import layout
from nspeed.runtime.parallel.job import current_leader
from nspeed.runtime.runner import SequenceInput
from nspeed.utils.extras import require
from nspeed.utils.forks import after_fork
from nspeed.utils.system import thread_count

_log = logging.getLogger("nspeed")

CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4  # Its errors reach us as exceptions, and would be printed a second time.
_ERRORS = 3  # But only its log says why a provider did not start.
_HEAVY_OPS = {"FusedGemm", "FusedMatMul", "Gemm", "MatMul", "MatMulNBits"}
MOST_CACHED_VALUES = 1 << 23  # For each token. The largest models have 1.3 million.
MOST_WIDTH = 1 << 22


class PageStore:
    """The KV pages, in NumPy arrays."""

    window = 0  # The graph masks what a window has passed, and the pages stay.
    window_page_bytes = state_bytes = 0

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
            row[:used] = sequence.block_table[:used]
        past = {}
        for name, array in self._arrays.items():
            heads, _, _, size = array.shape
            gathered = array[np.arange(heads)[:, None], table[:, None]]
            past[name] = gathered.reshape(len(sequences), heads, pages * PAGE_TOKENS, size)
        return past

    def append(self, sequences: Sequence[CachedSequence], present: Mapping[str, Floats], count: int) -> None:
        """Store the last `count` places of each tensor after each sequence's length."""
        places = np.array([sequence.length for sequence in sequences])[:, None] + np.arange(count)
        pages = np.array(
            [np.take(one.block_table, row // PAGE_TOKENS) for one, row in zip(sequences, places, strict=True)]
        )
        for name, array in self._arrays.items():
            array[:, pages, places % PAGE_TOKENS] = present[name][:, :, -count:].swapaxes(0, 1)


class OnnxEngine(BaseEngine):
    memory_dtype = "f32"
    pages: PagePool[PageStore]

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
            raise self._malformed() from None
        sizes = [self.vocab_size, self.hidden_size, *(size for shape in shapes.values() for size in shape)]
        if not all(isinstance(size, int) and 0 < size <= MOST_WIDTH for size in sizes):
            raise self._malformed()
        if sum(map(math.prod, shapes.values())) > MOST_CACHED_VALUES:
            raise self._malformed()
        if layout.FINAL_LENGTH in inputs:
            self.rope = self._rope_lengths()
        self.embedding_size = layout.size(metadata, layout.EMBEDDING_KEY)
        self.known_tokens = layout.size(metadata, layout.KNOWN_TOKENS_KEY)
        longest, guard = layout.size(metadata, layout.CONTEXT_KEY), MemoryGuard(0, self.memory_dtype)
        super().__init__(PagePool(PageStore(shapes)), guard, longest, context_length, prompt_chunk)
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

        with _explained(f"Cannot read the graph of {self._path}"):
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

    def _malformed(self) -> ModelFileError:
        return ModelFileError(f"{self._path} lacks the inputs and outputs that ns-export gave it. Export again.")

    def step(self, inputs: Sequence[SequenceInput], out: Floats | None = None, hidden: Floats | None = None) -> Floats:
        """Inputs with equally many tokens run as one batch."""
        if any(one.embeddings is not None for one in inputs):
            raise OptionError("An ONNX export takes only tokens. Run the model file for inputs_embeds.")
        self._check_step(inputs, [self.pages])
        with self.pages.lock:
            store = self.pages.program
            batches: dict[int, list[int]] = defaultdict(list)
            for index, one in enumerate(inputs):
                batches[len(one.token_ids)].append(index)
            starts = list(accumulate((one.logits for one in inputs), initial=0))
            out = np.empty((starts[-1], self.vocab_size), np.float32) if out is None else out
            for indices in batches.values():
                results = self._run(store, [inputs[index] for index in indices])
                for target, rows in zip((out, hidden), results, strict=True):
                    for index, own in zip(indices, rows, strict=True):
                        if target is not None:
                            target[starts[index] : starts[index + 1]] = own[len(own) - inputs[index].logits :]
            for one in inputs:
                one.sequence.length += len(one.token_ids)
        return out

    def _run(self, store: PageStore, batch: Sequence[SequenceInput]) -> tuple[Floats, Floats]:
        sequences, count = [one.sequence for one in batch], len(batch[0].token_ids)
        lengths = np.array([sequence.length for sequence in sequences], np.int64)
        pages = pages_for(int(lengths.max()))
        mask = np.ones((len(batch), pages * PAGE_TOKENS + count), np.int64)
        mask[:, :-count] = np.arange(pages * PAGE_TOKENS) < lengths[:, None]
        inputs: dict[str, Any] = {layout.PAST + name: past for name, past in store.read(sequences, pages).items()}
        inputs[layout.TOKENS] = np.array([one.token_ids for one in batch], np.int64)
        inputs[layout.MASK] = mask
        inputs[layout.KEPT_ROWS] = np.array([max(1, *(one.logits for one in batch))], np.int64)
        if self.rope:
            inputs[layout.FINAL_LENGTH] = lengths + count + [one.remaining for one in batch]
        wanted = [layout.LOGITS, layout.HIDDEN, *(layout.PRESENT + name for name in self._cached)]
        started = time.perf_counter()
        with _explained(f"{self.isa} failed to run the export"):
            logits, hidden, *present = self._session.run(wanted, inputs)
        if self._profile is not None:
            self._profile[self.isa] += time.perf_counter() - started
        # ONNX Runtime does not hold a graph to the shapes that it declares.
        kept = int(inputs[layout.KEPT_ROWS][0])
        pasts = [inputs[layout.PAST + name].shape for name in self._cached]
        expected: list[tuple[int, ...]] = [(len(batch), kept, width) for width in (self.vocab_size, self.hidden_size)]
        expected += [(rows, heads, places + count, size) for rows, heads, places, size in pasts]
        if [getattr(one, "shape", None) for one in (logits, hidden, *present)] != expected:
            raise self._malformed()
        for sequence in sequences:
            sequence.make_room(count)
        store.append(sequences, dict(zip(self._cached, present, strict=True)), count)
        return logits, hidden

    def close(self) -> None:
        with self.pages.lock:
            super().close()
            self._session = None


def refuse_options(memory_dtype: str, pin_threads: bool, numa: str, tokenizer: object, revision: object) -> None:
    """The options of `load` that only a model file can honour."""
    given = {
        f"memory_dtype {memory_dtype}": memory_dtype not in ("auto", "f32"),
        "pin_threads": pin_threads,
        "numa": numa != "off",
        "tokenizer": tokenizer is not None,
        "revision": revision is not None,
        "mpiexec": current_leader() is not None,
    }
    if refused := [name for name, is_given in given.items() if is_given]:
        raise OptionError(f"An ONNX export cannot honour {' or '.join(refused)}. Leave it out, or run the model file.")


def open_export(
    path: Path, provider: str, provider_options: Mapping[str, object] | None, threads: int | None, **limits: int | None
) -> tuple[OnnxEngine, Metadata]:
    threads = thread_count(threads)
    session = _open_session(path, provider, provider_options, threads)
    try:
        metadata = layout.metadata_from_json(session.get_modelmeta().custom_metadata_map[layout.METADATA_KEY])
    except (KeyError, ValueError):
        raise ModelFileError(f"{path} has lost its tokenizer and settings. Export the model again.") from None
    if get_int(metadata, layout.VERSION_KEY) > layout.VERSION:
        raise ModelFileError(f"A newer nspeed exported {path}. Upgrade, or export the model again.")
    return OnnxEngine(path, session, metadata, threads=threads, **limits), metadata


def _open_session(path: Path, provider: object, options: Mapping[str, object] | None, threads: int) -> Any:
    require("onnx", "onnxruntime")
    # Running a model sends nothing anywhere, unless the user has set this otherwise.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    name = _full_name(provider, onnxruntime.get_available_providers())
    if options is not None and not isinstance(options, Mapping):
        raise OptionError(f"provider_options must map names to values, and cannot be {options!r:.60}.")
    if options and name == CPU:
        raise OptionError(f"{CPU} takes no options. Leave out {', '.join(map(str, options))}.")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = _FATAL_ONLY if name == CPU else _ERRORS
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    given = {str(key): str(value) for key, value in (options or {}).items()}
    with _explained(f"{name} cannot load {path}"):
        session = onnxruntime.InferenceSession(str(path), settings, providers=[(name, given)], enable_fallback=False)
    if name not in session.get_providers():
        raise Error(f"{name} did not start. Check its driver and libraries, or use the provider cpu.")
    if name != CPU:
        _check_placement(session, name)
    return session


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    """ONNX Runtime's exceptions have no base class of their own."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ModelFileError(f"{failure}: {' '.join(str(error).split())[:400].rstrip('.')}.") from None


def _short_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def _full_name(provider: object, available: Sequence[str]) -> str:
    for name in available:
        if isinstance(provider, str) and _short_name(provider) == _short_name(name):
            return name
    raise OptionError(
        f"The provider {provider!r} is not available. This ONNX Runtime has {', '.join(available)}. "
        "Others come with their own builds of it, such as onnxruntime-gpu."
    )


def _check_placement(session: Any, name: str) -> None:
    parts = session.get_provider_graph_assignment_info()
    if not any(part.ep_name == name for part in parts):
        raise Error(f"{name} takes none of this model's ops, so all would run on the CPU. Use another provider.")
    # Arithmetic on shapes always stays on the CPU, and costs nothing.
    left = Counter(node.op_type for part in parts if part.ep_name == CPU for node in part.get_nodes())
    if heavy := [f"{count} {op}" for op, count in sorted(left.items()) if op in _HEAVY_OPS]:
        _log.warning("%s does not take these ops, which run on the CPU: %s.", name, ", ".join(heavy))
