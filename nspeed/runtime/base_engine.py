"""What every engine offers, whatever runs its steps: sequences, the limits of their input, and prompts in chunks."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import InputError, ModelFileError, OptionError, OutOfMemoryError, when_out_of_memory
from nspeed.formats.source import Floats
from nspeed.runtime.attention_mask import AttentionMask
from nspeed.runtime.cache.kv_cache import CachedSequence, PagePool
from nspeed.runtime.cache.recurrent_state import StatePool
from nspeed.runtime.cache.tracked_sequence import TrackedSequence
from nspeed.runtime.memory import MemoryMonitor
from nspeed.runtime.rope_lengths import RopeLengths
from nspeed.runtime.runner import TOKEN_TABLE, CrossAttentionContext, Encoder, ModalityDecoder, Tower
from nspeed.utils.files import size_text
from nspeed.utils.validation import token_list, whole_number

DEFAULT_PROMPT_CHUNK = 512
MAX_STEP_TOKENS = 65536

# The call that fails frees its pages, so the model stays usable.
RAN_OUT = "The system refused more memory while the model ran. Use fewer tokens, or a smaller batch or prompt_chunk."


@dataclass(frozen=True)
class SequenceInput:
    """A sequence's part of a step."""

    sequence: CachedSequence
    token_ids: Sequence[int]
    logits: int = 1  # How many of the last tokens' logits are wanted.
    remaining: int = 0  # Prompt tokens that are still to come. Rope that depends on the length counts them in.
    embeddings: Floats | None = None  # A row for each token, to use in place of the token table's.
    look: CrossAttentionContext | None = None  # For a variant that attends to images.


class BaseEngine(ABC):
    """It starts as a plain decoder in one process. Safe to call from several threads, whose steps then take turns."""

    isa: str
    threads: int
    memory_dtype: str
    vocab_size: int
    known_tokens: int  # The rows of the token table, which may be more or fewer than there are logits.
    embedding_size: int
    hidden_size: int
    ranks = 1
    rope = RopeLengths()
    shares_scales = False
    scores_text = True  # Whether the logits at each token of a prompt come from the tokens up to it alone.

    def __init__(self, pages: PagePool, longest: int, context_length: int | None, prompt_chunk: int | None) -> None:
        """`longest` is the model's own context."""
        self.pages = pages
        self.encoder: Encoder | None = None
        self.states: StatePool | None = None
        self.attention_mask: AttentionMask | None = None
        self.towers: dict[str, Tower] = {}
        self._variants: dict[str, ModalityDecoder] = {}
        self._profile: dict[str, float] | None = None
        self._gauge = MemoryMonitor()
        self._set_limits(longest, context_length, prompt_chunk)

    @property
    def depends_on_length(self) -> bool:
        return bool(self.rope)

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

    @abstractmethod
    def step(self, feeds: Sequence[SequenceInput], out: Floats | None = None, hidden: Floats | None = None) -> Floats:
        """Append each feed's tokens to its sequence, and return the wanted logits in order.

        `hidden`, of [wanted rows, hidden_size], gets what the head read for them. The feeds of sources want no logits.
        """

    def new_sequence(self, source: CachedSequence | None = None) -> CachedSequence:
        """A model with an encoder needs a `source`, which is fed before this sequence and released after it."""
        if self.encoder and source is None:
            raise InputError(
                "This model is an encoder-decoder: it answers a prompt, and cannot run or score a text by itself. "
                "Use it to generate."
            )
        if self.states or self.attention_mask or source:
            return TrackedSequence(self.pages, self.states, self.attention_mask, source)
        return CachedSequence(self.pages)

    def variant(self, name: str) -> ModalityDecoder:
        if name not in self._variants:
            raise _lacking(name)
        return self._variants[name]

    def chunk_end(self, ids: Sequence[int], start: int, chunk: int) -> int:
        """Where the chunk from `start` on ends, in a sequence of these ids. A prefix that sees itself is one chunk."""
        return min(
            len(ids),
            max(start + chunk, self.attention_mask.first_step(ids) if self.attention_mask and not start else 0),
        )

    def leading(self, ids: Sequence[int]) -> int:
        """How many of a sequence's first tokens take no positions, and so do not count against the context."""
        return (
            self.attention_mask.leading(self.attention_mask.marks(ids))
            if self.attention_mask and self.attention_mask.leading_token is not None
            else 0
        )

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

    def run_tower(self, name: str, features: NDArray[Any]) -> Floats:
        """What a tower makes of one sequence of [tokens, width], or of ids. The steps of other threads wait."""
        if features.ndim == 1:
            return self._run_tower(name, features.tolist(), None)
        return self._run_tower(name, [0] * len(features), np.ascontiguousarray(features, np.float32))

    def token_rows(self, ids: Sequence[int]) -> Floats:
        """What a feed's `embeddings` must hold for these tokens to run as they do without any."""
        return self._run_tower(TOKEN_TABLE, ids, None)

    @when_out_of_memory(RAN_OUT)
    def _run_tower(self, name: str, ids: Sequence[int], features: Floats | None) -> Floats:
        if name not in self.towers:
            raise _lacking(name)
        with self.pages.lock:
            rows, seconds = self.towers[name].run(ids, features, self._profile is not None)
            self._record(self.towers[name].labels, seconds)
        return rows

    def _record(self, labels: Sequence[str], seconds: Sequence[float]) -> None:
        if self._profile is not None:
            # The last op only hands out hidden states, and has no label.
            for label, spent in zip(labels, seconds, strict=False):
                self._profile[label] += spent

    @when_out_of_memory(RAN_OUT)
    def extend(
        self,
        sequence: CachedSequence,
        token_ids: Sequence[int],
        logits: int = 1,
        look: CrossAttentionContext | None = None,
    ) -> Floats:
        """Append any number of tokens, a chunk per step, and return the logits of the last `logits` of them."""
        ids = self.checked(token_ids, sequence.position)
        nbytes = whole_number("logits", logits, 0, len(ids)) * self.vocab_size * 4
        if room := self._gauge.shortage(nbytes):
            raise OutOfMemoryError(
                f"The logits of {logits:,} tokens are too large for memory: they need {size_text(nbytes)}, and {room}. "
                "Ask for fewer at a time."
            )
        out = np.empty((logits, self.vocab_size), np.float32)
        unwanted = len(ids) - logits
        first = min(len(ids), self.prompt_chunk) if sequence.length else self.chunk_end(ids, 0, self.prompt_chunk)
        for start, stop in pairwise([0, *range(first, len(ids), self.prompt_chunk), len(ids)]):
            rows = out[max(0, start - unwanted) : max(0, stop - unwanted)]
            self.step([SequenceInput(sequence, ids[start:stop], len(rows), len(ids) - stop, look=look)], rows)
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


def _lacking(name: str) -> ModelFileError:
    return ModelFileError(f"The model lacks the entry {name!r}, which it needs. Convert the checkpoint again.")
