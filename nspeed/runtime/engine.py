"""Engines run a model's steps. A step is one forward pass, over any number of new tokens of any number of sequences.

`BaseEngine` is the interface that the scheduler, the prefix cache and `Model` use. `Engine` runs a model file on the
native core, and onnx/engine.py has the other implementation.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed import ir
from nspeed.errors import Error, InputError, ModelFileError, OptionError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Floats
from nspeed.formats.weights.weight_format import Tiled
from nspeed.runtime.attention_mask import AttentionMask
from nspeed.runtime.cache.cache_type import choose_cache_type
from nspeed.runtime.cache.demand import Demand
from nspeed.runtime.cache.kv_cache import PAGE_TOKENS, CachedSequence, PagePool, RopeLengths, pages_for
from nspeed.runtime.cache.recurrent_state import StatePool
from nspeed.runtime.lowering import NativeWeights
from nspeed.runtime.memory import MemoryGuard, check_weights
from nspeed.runtime.parallel.job import current_leader
from nspeed.runtime.programs import Encoder, Programs
from nspeed.runtime.runner import MAX_STEP_TOKENS, CrossAttentionContext, Runner, SequenceInput
from nspeed.utils import system
from nspeed.utils.validation import token_list, when_out_of_memory, whole_number

NUMA_MODES = ("off", "interleave")
DEFAULT_PROMPT_CHUNK = 512

# The call that fails frees its pages, so the model stays usable.
RAN_OUT = "The system refused more memory while the model ran. Use fewer tokens, or a smaller batch or prompt_chunk."

# By a graph's output: what the model is, and how to use it.
_PURPOSES = {
    ir.LOGITS: ("a model that writes text", "generate, ns-run or /v1/chat/completions"),
    ir.EMBEDDING: ("an embedder, which turns texts into vectors", "embed, ns-embed or /v1/embeddings"),
    ir.SCORE: ("a reranker, which scores documents against a query", "rerank or /v1/rerank"),
}


def require_output(output: str, wanted: str) -> None:
    """Say what a model is for, if that is not what the caller wants of it."""
    if output != wanted:
        kind, uses = _PURPOSES[output]
        raise InputError(f"This is {kind}. Use it with {uses}. For this call, use {_PURPOSES[wanted][0]}.")


class BaseEngine(ABC):
    """A subclass gives `step` and the attributes without a value. The defaults are those of a causal decoder alone.

    It is safe to call from several threads, whose steps then take turns.
    """

    isa: str
    threads: int
    memory_dtype: str
    vocab_size: int
    known_tokens: int  # The rows of the token table, which may be more or fewer than there are logits.
    embedding_size: int
    hidden_size: int
    output = ir.LOGITS  # Or EMBEDDING or SCORE, whose one row for each sequence a step gives as its logits.
    ranks = 1
    rope = RopeLengths()
    encoder: Encoder | None = None
    states: StatePool | None = None
    shares_scales = False  # Whether the tokens of a step share activation scales, so that batching changes the logits.
    is_reproducible = False  # Whether a token's logits are the same, bit for bit, whatever else its step has.
    has_experts = False
    mtp: Runner | None = None  # The layer for multi-token prediction.
    scores_text = True  # Whether the logits at each token of a prompt come from the tokens up to it alone.
    _mask: AttentionMask | None = None

    def __init__(
        self, pages: PagePool[Any], guard: MemoryGuard, longest: int, context_length: int | None, chunk: int | None
    ) -> None:
        """`pages` is the decoder's KV cache, and `longest` the model's own context length."""
        self.pages, self.guard = pages, guard
        self.towers: dict[str, Runner] = {}
        self._modality_decoders: dict[str, Runner] = {}
        # For each modality decoder with cross-attention, the runner that stores an image's keys and values.
        self.cross_kv_runners: dict[str, Runner] = {}
        self._profile: dict[str, float] | None = None
        chunk = DEFAULT_PROMPT_CHUNK if chunk is None else chunk
        self.prompt_chunk = min(whole_number("prompt_chunk", chunk, 1), MAX_STEP_TOKENS)
        self.context_length = longest if context_length is None else whole_number("context_length", context_length, 1)
        if self.context_length > longest:
            raise OptionError(f"A context of {context_length} tokens is more than this model's {longest}.")

    @abstractmethod
    def step(self, inputs: Sequence[SequenceInput], out: Floats | None = None, hidden: Floats | None = None) -> Floats:
        """Append each input's tokens to its sequence, and return the wanted logits in order.

        `hidden`, of [wanted rows, hidden_size], gets the head's input for them. An encoder's source wants no logits.
        """

    def new_sequence(self, source: CachedSequence | None = None) -> CachedSequence:
        """An encoder-decoder needs a `source`, which is run before this sequence and released after it."""
        return CachedSequence(self.pages)

    def require(self, output: str) -> None:
        require_output(self.output, output)

    def pages_for(self, tokens: int) -> float:
        """The most cache that a sequence of this length needs, in units of a page of all layers."""
        # Beside its window, a sequence has a step's tokens, a page that it can take back, and one that is part used.
        in_window = min(tokens, self.pages.window + self.prompt_chunk + 2 * PAGE_TOKENS)
        nbytes = self.pages.bytes_of(pages_for(tokens), pages_for(in_window))
        return (nbytes + (self.states.bytes_for(tokens) if self.states else 0)) / self.pages.page_bytes

    @property
    def pages_in_use(self) -> float:
        """By the same measure."""
        return (self.pages.bytes_in_use + (self.states.bytes_in_use if self.states else 0)) / self.pages.page_bytes

    def limit_spare(self, most_pages: float) -> None:
        """Give back what is free if the cache takes more than this. Otherwise each kind could grow to the limit."""
        nbytes = self.pages.bytes_made + (self.states.bytes_made if self.states else 0)
        if (self.pages.window or self.states) and nbytes > most_pages * self.pages.page_bytes:
            Demand(self.pages, self.states).remove_surplus()

    @property
    def against_disk_cache(self) -> str | None:
        """Why the keys and values of a run of tokens cannot be saved by themselves, if there is a reason."""
        if self.ranks > 1:
            return "This model's KV cache is spread over several ranks"
        if self.output != ir.LOGITS:
            return "This model runs each text whole"
        if self.encoder or self._mask:
            return "This model's attention is not simply causal"
        return "The tokens of this model's steps share activation scales" if self.shares_scales else None

    def check_room(self, demand: Demand, context: int) -> None:
        """Refuse pages and states that are filled without a step, if they would not fit."""
        self.guard.check_step(demand, 0, context, 1)

    def modality_decoder(self, name: str) -> Runner:
        """A decoder that takes the text decoder's place for prompts with images or sounds."""
        if name not in self._modality_decoders:
            raise _lacking(name)
        return self._modality_decoders[name]

    def prefix_length(self, ids: Sequence[int]) -> int:
        """How many of a sequence's first tokens attend to each other, and so must run in one step."""
        return self._mask.prefix_length(ids) if self._mask else 0

    def leading(self, ids: Sequence[int]) -> int:
        """How many of the first tokens are an image prefix, which has no positions and so takes none of the context."""
        return self._mask.leading(enumerate(ids)) if self._mask else 0

    def placeholder_ids(self, count: int) -> list[int]:
        """The ids that stand for this many rows of `inputs_embeds`."""
        return self.checked([self._mask.placeholder_token() if self._mask else 0] * count)

    def chunk_end(self, ids: Sequence[int], start: int, chunk: int) -> int:
        """Where the chunk of a chunked prefill that begins at `start` ends, in a sequence of these ids."""
        return min(len(ids), max(start + chunk, 0 if start else self.prefix_length(ids)))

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

    def _check_step(self, inputs: Sequence[SequenceInput], own_pools: Container[object]) -> None:
        if len({id(one.sequence) for one in inputs if one.sequence.pool in own_pools}) != len(inputs):
            raise InputError("Each sequence of a step must belong to this model, and appear only once.")
        for one in inputs:
            whole_number("logits", one.logits, 0, len(self.checked(one.token_ids, one.sequence.position)))

    @when_out_of_memory(RAN_OUT)
    def run_tower(self, name: str, features: NDArray[Any], coordinates: NDArray[Any] | None = None) -> Floats:
        """A tower's output for one sequence of [tokens, width], or of ids. The steps of other threads wait."""
        if name not in self.towers:
            raise _lacking(name)
        rows = None if features.ndim == 1 else np.ascontiguousarray(features, np.float32)
        ids = features.tolist() if rows is None else [0] * len(rows)
        try:
            return self.towers[name].run_whole([(ids, rows)], profile=self._profile, coordinates=[coordinates])
        except ValueError as error:
            raise ModelFileError(
                f"The model's entry {name!r} does not fit its settings: {error}. Convert the checkpoint again."
            ) from None

    @when_out_of_memory(RAN_OUT)
    def extend(
        self,
        sequence: CachedSequence,
        token_ids: Sequence[int],
        logits: int = 1,
        cross_attention: CrossAttentionContext | None = None,
    ) -> Floats:
        """Append any number of tokens, a chunk per step, and return the logits of the last `logits` of them."""
        ids = self.checked(token_ids, sequence.position)
        self.guard.check_logits(whole_number("logits", logits, 0, len(ids)), self.vocab_size)
        out = np.empty((logits, self.vocab_size), np.float32)
        unwanted = len(ids) - logits
        first = min(len(ids), self.prompt_chunk) if sequence.length else self.chunk_end(ids, 0, self.prompt_chunk)
        for start, stop in pairwise([0, *range(first, len(ids), self.prompt_chunk), len(ids)]):
            rows = out[max(0, start - unwanted) : max(0, stop - unwanted)]
            chunk = SequenceInput(sequence, ids[start:stop], len(rows), len(ids) - stop, None, cross_attention)
            self.step([chunk], rows)
        return out

    def all_logits(
        self, ids: Sequence[int], source_ids: Sequence[int] | None = None, source_rows: Floats | None = None
    ) -> Floats:
        """The logits of every token of a sequence that is not kept. An encoder reads the source's ids or rows."""
        source_ids = source_ids if source_rows is None else [0] * len(source_rows)
        with ExitStack() as stack:
            source = None
            if self.encoder and source_ids is not None:
                source = stack.enter_context(self.encoder.new_sequence())
                self.step([SequenceInput(source, source_ids, 0, embeddings=source_rows)])
            return self.extend(stack.enter_context(self.new_sequence(source)), ids, logits=len(ids))

    @contextmanager
    def profile(self) -> Iterator[dict[str, float]]:
        """Adds up the seconds that each kind of fused op takes."""
        self._profile = defaultdict(float)
        try:
            yield self._profile
        finally:
            self._profile = None

    def close(self) -> None:
        """Ends the threads, and frees the cache and the weights."""
        self.pages.close()
        others = (self.towers, self._modality_decoders, self.cross_kv_runners)
        for runner in filter(None, (self.encoder, self.mtp, *(one for named in others for one in named.values()))):
            runner.pages.close()


class Engine(BaseEngine):
    """Runs a model file on the native core, with a `Runner` for each entry of its graph."""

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
        self.output = file.graph.output
        is_pooled = self.output != ir.LOGITS
        if leader and is_pooled:
            raise OptionError("An embedder or a reranker cannot be split over ranks. Give each process its own texts.")
        self.ranks = leader.group.ranks if leader else 1
        self.threads = leader.group.thread_count(threads) if leader else system.thread_count(threads)
        self.isa = system.chosen_isa()
        self.memory_dtype = choose_cache_type(memory_dtype, file)

        interleave = numa == "interleave"
        try:
            if leader:
                programs = leader.compile(file, self.isa, threads, self.memory_dtype, pin_threads, interleave)
            else:
                check_weights(file, interleave=interleave)
                file.retile(self.threads)
                weights = NativeWeights(file.weights, interleave=interleave, headroom=is_pooled)
                programs = Programs(file, weights, self.isa, self.threads, self.memory_dtype)
                self.mtp = programs.compile_mtp()
        except OptionError:
            raise
        except ValueError as error:
            raise ModelFileError(f"{file.path} is damaged: {error}.") from None
        except RuntimeError as error:
            raise OptionError(f"The system refused {self.threads} threads: {error}. Use fewer.") from None
        self.decoder = decoder = programs.decoder
        plan = decoder.plan
        # A buffer as wide as the logits is touched only in the rows that want them.
        token_bytes = 4 * sum(width for width in plan.buffer_widths if width < decoder.width or is_pooled)
        longest = min([file.graph.context_length, *programs.table_sizes("positions")])
        if is_pooled:  # A text runs in one step, which it may share with the chunks of other callers.
            longest = min(longest, MAX_STEP_TOKENS // 2)
        guard = MemoryGuard(token_bytes, self.memory_dtype)
        super().__init__(decoder.pages, guard, longest, context_length, prompt_chunk)
        self.encoder, self.towers, self.states = programs.encoder, programs.towers, decoder.states
        self._modality_decoders, self.cross_kv_runners = programs.modality_decoders, programs.cross_kv_runners
        self._decoders = {one.pages: one for one in (decoder, *self._modality_decoders.values())}
        for one in self._decoders.values():
            one.guard = guard
            if one.states and leader:  # A step that one rank refuses would still spoil the states of the others.
                one.states.in_place = False
        if self.mtp:
            self.mtp.guard = guard
        if pin_threads:
            try:
                self.pages.program.pin_threads(system.pinning_order())
            except RuntimeError as error:
                raise OptionError(f"The system refused to pin the threads: {error}. Leave pin_threads out.") from None
        self._mask = decoder.attention_mask
        self.scores_text = self.encoder is None and (self._mask is None or self._mask.scores_text)
        self.known_tokens = min(programs.table_sizes("tokens"), default=decoder.width)
        self.vocab_size = self.known_tokens if is_pooled else decoder.width
        needs_ids = any(node.attrs.get("ids_only") for node in plan.nodes)
        self.embedding_size = 0 if needs_ids else min(programs.table_sizes("tokens", axis=1), default=0)
        self.hidden_size = plan.views[plan.head.x].width if plan.head else 0
        self.rope = RopeLengths.of(plan.nodes)
        self.shares_scales = any(
            isinstance(one.format, Tiled) and one.format.shares_scales for one in file.weights.values()
        )
        # Under a mask of its own, a token may attend to the guesses after it.
        self.is_reproducible = not self.shares_scales and self._mask is None
        self.has_experts = ir.find(plan.nodes, "experts") is not None
        if context_length is not None:
            guard.check_context(self.context_length, int(self.pages_for(self.context_length) * self.pages.page_bytes))

    def new_sequence(self, source: CachedSequence | None = None) -> CachedSequence:
        self.require(ir.LOGITS)
        if self.encoder and source is None:
            raise InputError(
                "This model is an encoder-decoder: it answers a prompt, and cannot run or score a text by itself. "
                "Use it to generate."
            )
        return self.decoder.new_sequence(source)

    @when_out_of_memory(RAN_OUT)
    def step(self, inputs: Sequence[SequenceInput], out: Floats | None = None, hidden: Floats | None = None) -> Floats:
        """One native call for each entry that the inputs' sequences belong to."""
        if self.encoder:
            inputs = self._encode(self.encoder, inputs)
        self._check_step(inputs, self._decoders)
        pages = inputs[0].sequence.pool if inputs else self.pages
        if all(one.sequence.pool is pages for one in inputs):
            return self._run(self._decoders[pages], inputs, out, hidden)
        return self._run_by_decoder(inputs, out, hidden)

    def _run(
        self, runner: Runner, inputs: Sequence[SequenceInput], out: Floats | None = None, hidden: Floats | None = None
    ) -> Floats:
        if sum(len(one.token_ids) for one in inputs) > MAX_STEP_TOKENS:
            raise InputError(f"A step takes at most {MAX_STEP_TOKENS} tokens.")
        try:
            return runner.run(inputs, out, hidden, self._profile)
        except Error:
            raise
        except ValueError as error:  # Such as tokens for a decoder that takes features.
            raise InputError(f"The model cannot run this input: {error}.") from None

    def _run_by_decoder(self, inputs: Sequence[SequenceInput], out: Floats | None, hidden: Floats | None) -> Floats:
        for one in inputs:  # One decoder's step must be undone if the next one's fails.
            one.sequence.freeze()
        counts = [one.logits for one in inputs]
        out = np.empty((sum(counts), self.vocab_size), np.float32) if out is None else out
        for pages, decoder in self._decoders.items():
            if own := [one for one in inputs if one.sequence.pool is pages]:
                rows = np.repeat([one.sequence.pool is pages for one in inputs], counts)
                states = None if hidden is None else hidden[rows]
                out[rows] = self._run(decoder, own, hidden=states)
                if hidden is not None:
                    hidden[rows] = states
        return out

    def _encode(self, encoder: Encoder, inputs: Sequence[SequenceInput]) -> list[SequenceInput]:
        """Run the inputs that are the encoder's sources, and return the others."""
        if sources := [one for one in inputs if one.sequence.pool is encoder.pages]:
            if encoder.feature_width and any(one.embeddings is None for one in sources):
                raise InputError("This model transcribes speech, so it needs audio in place of text.")
            for one in sources:
                if not encoder.feature_width:  # Rows of features are not bound by the decoder's context.
                    self.checked(one.token_ids)
                one.sequence.release()
            self._run(encoder, [replace(one, logits=0, remaining=0) for one in sources])
        return [one for one in inputs if one.sequence.pool is not encoder.pages]


def _lacking(name: str) -> ModelFileError:
    return ModelFileError(f"The model lacks the entry {name!r}, which it needs. Convert the checkpoint again.")
