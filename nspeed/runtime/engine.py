"""Runs a model's graph, one step at a time. A step takes any number of new tokens for any number of sequences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed import _native
from nspeed.errors import InputError, ModelFileError, OptionError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Floats
from nspeed.formats.weight_format import Plain, Tiled
from nspeed.runtime import hardware
from nspeed.runtime.checks import token_list, whole_number
from nspeed.runtime.encoder import Encoder
from nspeed.runtime.kv_cache import CachedSequence
from nspeed.runtime.lowering import NativeWeights, step_label
from nspeed.runtime.parallel.job import current_leader
from nspeed.runtime.programs import compile_programs
from nspeed.runtime.sights import Sights
from nspeed.runtime.states import StatePool
from nspeed.runtime.towers import TOKEN_TABLE
from nspeed.runtime.tracked_sequence import TrackedSequence
from nspeed.runtime.variants import Look, Variant
from nspeed.spelling import choose

DEFAULT_PROMPT_CHUNK = 512
MAX_STEP_TOKENS = 65536

CACHE_TYPES = ("f32", "f16", "bf16", "int8", "fp8_e5m2")
NUMA_MODES = ("off", "interleave")


@dataclass(frozen=True)
class Feed:
    """A sequence's part of a step."""

    sequence: CachedSequence
    token_ids: Sequence[int]
    logits: int = 1  # How many of the last tokens' logits are wanted.
    remaining: int = 0  # Prompt tokens that are still to come. Rope that depends on the length counts them in.
    embeddings: Floats | None = None  # A row for each token, to use in place of the token table's.
    look: Look | None = None  # For a variant that attends to images.


def _cache_type(memory_dtype: object, file: ModelFile) -> str:
    name = choose("memory_dtype", memory_dtype, ("auto", *CACHE_TYPES))
    if name == "auto":
        return "f32" if all(weight.format == Plain("f32") for weight in file.weights.values()) else "f16"
    return name


class Engine:
    """Safe to call from several threads, whose steps then take turns."""

    def __init__(
        self,
        file: ModelFile,
        *,
        threads: int | None = None,
        context_length: int | None = None,
        prompt_chunk: int | None = None,
        memory_dtype: str = "auto",
        pin_threads: bool = False,
        numa: str = "off",
    ) -> None:
        if numa not in NUMA_MODES:
            raise OptionError(f"numa cannot be {numa!r}. Use {' or '.join(NUMA_MODES)}.")
        leader = current_leader()
        self.ranks = leader.team.ranks if leader else 1
        self.threads = leader.team.thread_count(threads) if leader else hardware.thread_count(threads)
        self.isa = hardware.chosen_isa()
        self.memory_dtype = _cache_type(memory_dtype, file)

        interleave = numa == "interleave"
        try:
            if leader:
                programs = leader.compile(file, self.isa, threads, self.memory_dtype, pin_threads, interleave)
            else:
                file.retile(self.threads)
                weights = NativeWeights(file.weights, interleave=interleave)
                programs = compile_programs(file, weights, self.isa, self.threads, self.memory_dtype)
        except OptionError:
            raise
        except ValueError as error:
            raise ModelFileError(f"{file.path} is damaged: {error}.") from None
        except RuntimeError as error:
            raise OptionError(f"The system refused {self.threads} threads: {error}. Use fewer.") from None
        plan, self.pages, self.encoder = programs.plan, programs.pages, programs.encoder
        self.towers, self._variants = programs.towers, programs.variants
        if pin_threads:
            self._pin_threads()
        self._labels = {self.pages: [step_label(step) for step in plan.steps]}  # By the pages of each decoder.
        self._labels |= {variant.pages: variant.labels for variant in self._variants.values()}
        self._profile: dict[str, float] | None = None
        self.states = StatePool(self.pages) if self.pages.program.state_bytes else None
        self.sights = Sights.of(plan.nodes)
        # Whether the logits at each token of a prompt come from the tokens up to it alone.
        self.scores_text = self.encoder is None and (self.sights is None or self.sights.opener is None)
        self.vocab_size = plan.buffer_widths[0]
        self.embedding_size = min(programs.table_sizes("tokens", axis=1), default=0)
        self.hidden_size = plan.places[plan.head.x].width if plan.head else 0
        self.depends_on_length = any(node.op == "rope_angles" and node.attrs.get("long_after") for node in plan.nodes)
        self.shares_scales = any(
            isinstance(one.format, Tiled) and one.format.shares_scales for one in file.weights.values()
        )
        self.known_tokens = min(programs.table_sizes("tokens"), default=self.vocab_size)
        longest = min([file.graph.context_length, *programs.table_sizes("positions")])
        self._set_limits(longest, context_length, prompt_chunk)

    def _set_limits(self, longest: int, context_length: int | None, prompt_chunk: int | None) -> None:
        chunk = DEFAULT_PROMPT_CHUNK if prompt_chunk is None else prompt_chunk
        self.prompt_chunk = min(whole_number("prompt_chunk", chunk, 1), MAX_STEP_TOKENS)
        self.context_length = longest
        if context_length is not None:
            if whole_number("context_length", context_length, 1) > self.context_length:
                raise OptionError(
                    f"A context of {context_length} tokens is more than this model's {self.context_length}."
                )
            self.context_length = int(context_length)

    def _pin_threads(self) -> None:
        try:
            self.pages.program.pin_threads(hardware.pinning_order())
        except RuntimeError as error:
            raise OptionError(f"The system refused to pin the threads: {error}. Leave pin_threads out.") from None

    def new_sequence(self, source: CachedSequence | None = None) -> CachedSequence:
        """A model with an encoder needs a `source`, which is fed before this sequence and released after it."""
        if self.encoder and source is None:
            raise InputError(
                "This model is an encoder-decoder: it answers a prompt, and cannot run or score a text by itself. "
                "Use it to generate."
            )
        if self.states or self.sights or source:
            return TrackedSequence(self.pages, self.states, self.sights, source)
        return CachedSequence(self.pages)

    def variant(self, name: str) -> Variant:
        if name not in self._variants:
            raise ModelFileError(f"The model lacks the entry {name!r}, which it needs. Convert the checkpoint again.")
        return self._variants[name]

    def chunk_end(self, ids: Sequence[int], start: int, chunk: int) -> int:
        """Where the chunk from `start` on ends, in a sequence of these ids. A prefix that sees itself is one chunk."""
        return min(len(ids), max(start + chunk, self.sights.first_step(ids) if self.sights and not start else 0))

    def leading(self, ids: Sequence[int]) -> int:
        """How many of a sequence's first tokens take no positions, and so do not count against the context."""
        return self.sights.leading(self.sights.marks(ids)) if self.sights and self.sights.leader is not None else 0

    def checked(self, token_ids: object, past: int = 0) -> list[int]:
        """The ids as a list, if the model knows them all and they fit into the context."""
        ids = token_list(token_ids, self.known_tokens)
        if not ids:
            raise InputError("There are no tokens to run: the input is empty.")
        if past + len(ids) - (0 if past else self.leading(ids)) > self.context_length:
            raise InputError(
                f"The input has {past + len(ids)} tokens, and the context holds {self.context_length}. "
                "Shorten it, or use a longer context if the model has one."
            )
        return ids

    def step(self, feeds: Sequence[Feed], out: Floats | None = None, hidden: Floats | None = None) -> Floats:
        """Append each feed's tokens to its sequence, in one native call, and return the wanted logits in order.

        `hidden`, of [wanted rows, hidden_size], gets what the head read for them. The feeds of sources want no logits.
        """
        if self.encoder:
            feeds = self._encode(self.encoder, feeds)
        if len({id(feed.sequence) for feed in feeds if feed.sequence.pool in self._labels}) != len(feeds):
            raise InputError("Each sequence of a step must belong to this model, and appear only once.")
        pages = feeds[0].sequence.pool if feeds else self.pages
        if any(feed.sequence.pool is not pages for feed in feeds):
            return self._step_apart(feeds, out, hidden)
        with pages.lock:
            program = pages.program
            tokens = [self.checked(feed.token_ids, feed.sequence.position) for feed in feeds]
            if sum(map(len, tokens)) > MAX_STEP_TOKENS:
                raise InputError(f"A step takes at most {MAX_STEP_TOKENS} tokens.")
            requests = []
            for feed, ids in zip(feeds, tokens, strict=True):
                sequence, wanted = feed.sequence, whole_number("logits", feed.logits, 0, len(ids))
                sequence.make_room(len(ids))
                horizon = sequence.length + len(ids) + feed.remaining
                requests.append(
                    _native.Request(
                        ids, sequence.length, horizon, wanted, sequence.pages, feed.embeddings, sequence.window_pages
                    )
                )
                if isinstance(sequence, TrackedSequence):
                    sequence.complete(requests[-1], ids, wanted)
                if feed.look:
                    feed.look.describe(requests[-1], len(ids))
            if out is None:
                out = np.empty((sum(feed.logits for feed in feeds), self.vocab_size), np.float32)
            seconds = program.run(requests, out, self._profile is not None, hidden)
            for feed, ids in zip(feeds, tokens, strict=True):
                feed.sequence.length += len(ids)
            self._record(self._labels[pages], seconds)
        return out

    def _step_apart(self, feeds: Sequence[Feed], out: Floats | None, hidden: Floats | None) -> Floats:
        """A native call for each decoder that the feeds belong to."""
        counts = [whole_number("logits", feed.logits, 0) for feed in feeds]
        out = np.empty((sum(counts), self.vocab_size), np.float32) if out is None else out
        for pages in self._labels:
            if own := [feed for feed in feeds if feed.sequence.pool is pages]:
                rows = np.repeat([feed.sequence.pool is pages for feed in feeds], counts)
                states = None if hidden is None else hidden[rows]
                out[rows] = self.step(own, hidden=states)
                if hidden is not None:
                    hidden[rows] = states
        return out

    def _encode(self, encoder: Encoder, feeds: Sequence[Feed]) -> list[Feed]:
        """Run the feeds of sources, and return the others."""
        if sources := [feed for feed in feeds if feed.sequence.pool is encoder.pages]:
            if encoder.feature_width and any(feed.embeddings is None for feed in sources):
                raise InputError("This model transcribes speech, so it needs audio in place of text.")
            # Rows of features are not bound by the decoder's context.
            checked = list if encoder.feature_width else self.checked
            inputs = [(feed.sequence, checked(feed.token_ids), feed.embeddings) for feed in sources]
            if sum(len(ids) for _, ids, _ in inputs) > MAX_STEP_TOKENS:
                raise InputError(f"A step takes at most {MAX_STEP_TOKENS} tokens.")
            with self.pages.lock:
                self._record(encoder.labels, encoder.run(inputs, self._profile is not None))
        return [feed for feed in feeds if feed.sequence.pool is not encoder.pages]

    def run_tower(self, name: str, features: NDArray[Any]) -> Floats:
        """What a tower makes of one sequence of [tokens, width], or of ids. The steps of other threads wait."""
        if features.ndim == 1:
            return self._run_tower(name, features.tolist(), None)
        return self._run_tower(name, [0] * len(features), np.ascontiguousarray(features, np.float32))

    def token_rows(self, ids: Sequence[int]) -> Floats:
        """What a feed's `embeddings` must hold for these tokens to run as they do without any."""
        return self._run_tower(TOKEN_TABLE, ids, None)

    def _run_tower(self, name: str, ids: Sequence[int], features: Floats | None) -> Floats:
        if name not in self.towers:
            raise ModelFileError(f"The model lacks the entry {name!r}, which it needs. Convert the checkpoint again.")
        with self.pages.lock:
            rows, seconds = self.towers[name].run(ids, features, self._profile is not None)
            self._record(self.towers[name].labels, seconds)
        return rows

    def _record(self, labels: Sequence[str], seconds: Sequence[float]) -> None:
        if self._profile is not None:
            # The last op only hands out hidden states, and has no label.
            for label, spent in zip(labels, seconds, strict=False):
                self._profile[label] += spent

    def extend(
        self, sequence: CachedSequence, token_ids: Sequence[int], logits: int = 1, look: Look | None = None
    ) -> Floats:
        """Append any number of tokens, a chunk per step, and return the logits of the last `logits` of them."""
        ids = self.checked(token_ids, sequence.position)
        out = np.empty((whole_number("logits", logits, 0, len(ids)), self.vocab_size), np.float32)
        unwanted = len(ids) - logits
        first = min(len(ids), self.prompt_chunk) if sequence.length else self.chunk_end(ids, 0, self.prompt_chunk)
        for start, stop in pairwise([0, *range(first, len(ids), self.prompt_chunk), len(ids)]):
            rows = out[max(0, start - unwanted) : max(0, stop - unwanted)]
            self.step([Feed(sequence, ids[start:stop], len(rows), len(ids) - stop, look=look)], rows)
        return out

    @contextmanager
    def profile(self) -> Iterator[dict[str, float]]:
        """Adds up the seconds that each kind of step takes."""
        self._profile = defaultdict(float)
        try:
            yield self._profile
        finally:
            self._profile = None

    def close(self) -> None:
        """Ends the threads, and frees the cache and the weights."""
        self.pages.close()
        for tower in self.towers.values():
            tower.pages.close()
        for variant in self._variants.values():
            variant.close()
        if self.encoder:
            self.encoder.pages.close()
