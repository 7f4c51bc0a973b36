"""Runs a model's graph on the native core. A step takes any number of new tokens for any number of sequences."""

from collections.abc import Sequence

import numpy as np

from nspeed import _native
from nspeed.errors import InputError, ModelFileError, OptionError, when_out_of_memory
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Floats
from nspeed.formats.weights.weight_format import Plain, Tiled
from nspeed.runtime.attention_mask import AttentionMask
from nspeed.runtime.base_engine import MAX_STEP_TOKENS, RAN_OUT, BaseEngine, SequenceInput
from nspeed.runtime.cache.recurrent_state import StatePool
from nspeed.runtime.cache.tracked_sequence import TrackedSequence
from nspeed.runtime.footprint import MemoryGuard
from nspeed.runtime.lowering import NativeWeights, step_label
from nspeed.runtime.memory import check_weights
from nspeed.runtime.parallel.job import current_leader
from nspeed.runtime.rope_lengths import RopeLengths
from nspeed.runtime.runner import Encoder, compile_programs
from nspeed.utils import system
from nspeed.utils.validation import choose, whole_number

CACHE_TYPES = ("f32", "f16", "bf16", "int8", "fp8_e5m2")
NUMA_MODES = ("off", "interleave")


def _cache_type(memory_dtype: object, file: ModelFile) -> str:
    name = choose("memory_dtype", memory_dtype, ("auto", *CACHE_TYPES))
    if name == "auto":
        return "f32" if all(weight.format == Plain("f32") for weight in file.weights.values()) else "f16"
    return name


class Engine(BaseEngine):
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
        self.threads = leader.team.thread_count(threads) if leader else system.thread_count(threads)
        self.isa = system.chosen_isa()
        self.memory_dtype = _cache_type(memory_dtype, file)

        interleave = numa == "interleave"
        try:
            if leader:
                programs = leader.compile(file, self.isa, threads, self.memory_dtype, pin_threads, interleave)
            else:
                check_weights(file, interleave=interleave)
                file.retile(self.threads)
                weights = NativeWeights(file.weights, interleave=interleave)
                programs = compile_programs(file, weights, self.isa, self.threads, self.memory_dtype)
        except OptionError:
            raise
        except ValueError as error:
            raise ModelFileError(f"{file.path} is damaged: {error}.") from None
        except RuntimeError as error:
            raise OptionError(f"The system refused {self.threads} threads: {error}. Use fewer.") from None
        longest = min([file.graph.context_length, *programs.table_sizes("positions")])
        super().__init__(programs.pages, longest, context_length, prompt_chunk)
        plan, self.encoder = programs.plan, programs.encoder
        self.towers, self._variants = programs.towers, programs.variants
        if pin_threads:
            self._pin_threads()
        self._labels = {self.pages: [step_label(step) for step in plan.steps]}  # By the pages of each decoder.
        self._labels |= {variant.pages: variant.labels for variant in self._variants.values()}
        self.states = StatePool(self.pages) if self.pages.program.state_bytes else None
        self.attention_mask = AttentionMask.of(plan.nodes)
        self.scores_text = self.encoder is None and (
            self.attention_mask is None or self.attention_mask.prefix_end_token is None
        )
        self.vocab_size = plan.buffer_widths[0]
        self.embedding_size = min(programs.table_sizes("tokens", axis=1), default=0)
        self.hidden_size = plan.places[plan.head.x].width if plan.head else 0
        self.rope = RopeLengths.of(plan.nodes)
        self.shares_scales = any(
            isinstance(one.format, Tiled) and one.format.shares_scales for one in file.weights.values()
        )
        self.known_tokens = min(programs.table_sizes("tokens"), default=self.vocab_size)
        # A buffer as wide as the logits is touched only in the rows that want them.
        token_bytes = 4 * sum(width for width in plan.buffer_widths if width < self.vocab_size)
        self.footprint = MemoryGuard(token_bytes, self.memory_dtype)
        if context_length is not None:
            self.footprint.check_context(self.pages, self.context_length)

    def _pin_threads(self) -> None:
        try:
            self.pages.program.pin_threads(system.pinning_order())
        except RuntimeError as error:
            raise OptionError(f"The system refused to pin the threads: {error}. Leave pin_threads out.") from None

    @when_out_of_memory(RAN_OUT)
    def step(self, feeds: Sequence[SequenceInput], out: Floats | None = None, hidden: Floats | None = None) -> Floats:
        """One native call."""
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
            self.footprint.check_step(pages, feeds)
            requests = []
            for feed, ids in zip(feeds, tokens, strict=True):
                sequence, wanted = feed.sequence, whole_number("logits", feed.logits, 0, len(ids))
                self.footprint.make_room(sequence, len(ids))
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
            try:
                seconds = program.run(requests, out, self._profile is not None, hidden)
            except ValueError as error:  # Such as tokens for a decoder that takes features.
                raise InputError(f"The model cannot run this input: {error}.") from None
            for feed, ids in zip(feeds, tokens, strict=True):
                feed.sequence.length += len(ids)
            self._record(self._labels[pages], seconds)
        return out

    def _step_apart(self, feeds: Sequence[SequenceInput], out: Floats | None, hidden: Floats | None) -> Floats:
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

    def _encode(self, encoder: Encoder, feeds: Sequence[SequenceInput]) -> list[SequenceInput]:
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
